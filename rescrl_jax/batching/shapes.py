"""Checks of shapes, made while tracing, where one part of the package hands arrays to another."""

from typing import Any


def assert_shape(array: Any, shape: tuple[int | None, ...]) -> None:
    import chex  # slow to import, and not needed until something is compiled

    chex.assert_shape(array, shape)

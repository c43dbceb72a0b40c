"""Checks of shapes, made while tracing, where one part of the package hands arrays to another."""

from jax import Array


def assert_shape(array: Array, shape: tuple[int, ...]) -> None:
    assert array.shape == shape, f"an array has shape {array.shape}, but must have {shape}"

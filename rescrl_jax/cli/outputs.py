"""Checks of where a command will write, made before it starts to work."""

import os
from collections.abc import Iterable
from pathlib import Path

from rescrl_jax.files import require_writable_folder
from rescrl_jax.model import checks


def require_writable(paths: Iterable[Path], overwrite: bool) -> None:
    for path in paths:
        require_writable_folder(path.parent)
        if not path.parent.exists():
            raise ValueError(f"the folder {path.parent} does not exist")
        if not path.exists():
            continue
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a device or a pipe"
            raise ValueError(f"{path} is {kind}, but a file is needed there")
        if not overwrite:
            raise ValueError(f"{path} already exists. Choose another place, or pass --overwrite.")
        if not os.access(path, os.W_OK):
            raise ValueError(f"{path} is read-only")


def require_picture_format(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if not path.suffix:
        raise ValueError(f"--plot {path} needs an extension that names its format, such as .png")
    endings = [f".{name}" for name in FigureCanvasBase.get_supported_filetypes()]
    if path.suffix.lower() not in endings:
        raise checks.unknown("format for --plot:", path.suffix, endings)


def require_other_files(source: Path, outputs: list[Path | None], overwrite: bool) -> None:
    """Each output that was asked for must be writable, and must not be the input."""
    paths = [path for path in outputs if path]
    for path in paths:
        if path.resolve() == source.resolve():
            raise ValueError(f"{path} is the model itself: write somewhere else")
    require_writable(paths, overwrite)

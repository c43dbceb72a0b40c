"""Shared by all stored files: atomic writes, locks and format versions."""

import contextlib
import errno
import glob
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from rescrl_jax.model import checks

# The errors from `flock` on cluster file systems. The last is Linux's own ENOTSUPP.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` if the block succeeds."""
    try:
        path.parent.stat()  # or else the lock would create a mistyped folder
        with locked(path.with_name(f".{path.name}.lock"), wait=True), _scratch(path) as scratch:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    prefix = f".{path.stem}."
    suffix = f".partial{path.suffix}"
    # Writers of one path are serialised, so these were left by a killed process.
    for leftover in path.parent.glob(glob.escape(prefix) + "?" * 8 + glob.escape(suffix)):
        leftover.unlink()
    scratch = path.with_name(prefix + uuid.uuid4().hex[:8] + suffix)
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock that ends with the process. If it is taken, wait or raise TimeoutError.

    On a file system with no locks there is none, as a marker file would outlive a killed process.
    """
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, blocking=wait, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            if not wait:
                message = f"{path.parent} is on a file system with no locks"
                warnings.warn(f"{message}, so make sure that no other run uses it", stacklevel=2)
        try:
            yield
        finally:
            # Safe while it is held: whoever then locks the unlinked file is made to try again.
            # Windows refuses, and removes the file on release.
            with contextlib.suppress(OSError):
                path.unlink()


def require_writable_folder(folder: Path) -> None:
    """It need not exist yet, if it can be made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file, but a folder is needed there")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError(f"the folder {nearest} is read-only")


def require_known_format(version: object, newest: int, subject: object = "it") -> None:
    if checks.whole(version, "format_version") > newest:
        raise ValueError(f"{subject} has format version {version}: upgrade rescrl-jax to read it")

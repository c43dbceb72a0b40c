"""The on-disk cache of compiled code, for later processes.

Loading an entry runs it, so only a folder that nobody else can write to is used. Any failure to
read or write costs only the time to compile.
"""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import platformdirs

MOST_BYTES = 2**28
_HEADER = b"rescrl-jax cache entry, format 1\n"
_PACKAGE = Path(__file__).parents[1]
_chosen_folder: Path | None = None


def use_compilation_cache(folder: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled programs in this folder, for later processes.

    The default is `JAX_COMPILATION_CACHE_DIR`, or else the user's cache folder. To keep none, set
    `JAX_ENABLE_COMPILATION_CACHE=false`, or JAX's option of that name.
    """
    global _chosen_folder
    _chosen_folder = Path(folder).expanduser().absolute() if folder else None


def cache_folder() -> Path | None:
    """Where the entries are, or None if the cache is switched off or cannot be trusted."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    root = _chosen_folder or _default_folder()
    entries = root / "programs"
    try:
        for folder in (root, entries):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(folder.stat()):
                warnings.warn(
                    f"others can write to {folder}, so compiled programs are not kept there. Make "
                    "it yours alone (chmod go-w), or choose another with use_compilation_cache.",
                    stacklevel=1,
                )
                return None
    except OSError:
        return None
    return entries


def _default_folder() -> Path:
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_local = folder and "://" not in folder
    return Path(folder if is_local else platformdirs.user_cache_dir("rescrl-jax"))


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows, whose mode bits say nothing of other users
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _preamble(key: str, content: bytes) -> bytes:
    """Its checksum covers the key too, so that a renamed entry is not taken for another."""
    return _HEADER + hashlib.sha256(key.encode() + content).digest()


def read_entry(key: str) -> bytes | None:
    """None if there is no sound entry. One that is cut off is replaced by the next write."""
    if (folder := cache_folder()) is None:
        return None
    try:
        with (folder / key).open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            preamble = file.read(len(_preamble("", b"")))
            content = file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(folder / key)  # so that it is the last to be evicted
    return content if preamble == _preamble(key, content) else None


def write_entry(key: str, content: bytes) -> None:
    if (folder := cache_folder()) is None or len(content) > MOST_BYTES // 4:
        return
    with contextlib.suppress(OSError):
        descriptor, scratch = tempfile.mkstemp(dir=folder, suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.write(_preamble(key, content) + content)
            os.replace(scratch, folder / key)
        finally:
            Path(scratch).unlink(missing_ok=True)
        _evict(folder)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    if (content := read_entry(key)) is None:
        content = make()
        write_entry(key, content)
    return content


def _evict(folder: Path) -> None:
    """Keep the most recently used entries that fit. Those of killed writers age like any other."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process may have just renamed it
            if _is_entry(path):
                entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _is_entry(path: Path) -> bool:
    """The folder may also hold the user's own files."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER


def _source_files() -> dict[str, tuple[int, int]]:
    """The size and modification time of each of the package's files."""
    files = {}
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".h")) and not name.startswith("."):
                path = os.path.join(folder, name)
                status = os.stat(path)
                files[path] = status.st_size, status.st_mtime_ns
    return files


@functools.cache
def source_at_import() -> dict[str, tuple[int, int]]:
    """The package calls it before it imports any more of itself."""
    return _source_files()


def source_digest() -> str | None:
    """A hash of the package's code. None once that changes on disk, as either may be loaded."""
    contents = hashlib.sha256()
    try:
        for path in source_at_import():
            contents.update(Path(path).read_bytes())
        return contents.hexdigest() if _source_files() == source_at_import() else None
    except OSError:
        return None

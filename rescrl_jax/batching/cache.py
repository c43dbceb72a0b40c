"""JAX's cache of compiled programs on disk."""

import glob
import os
import re
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

_COMPLAINT = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(.+?)'")


def use_compilation_cache(folder: str | os.PathLike[str] | None = None) -> None:
    """Keep compiled programs on disk, as the commands do, so that a later process finds them.

    It changes JAX's settings for the whole process. The default folder is
    `JAX_COMPILATION_CACHE_DIR`, or else the user's cache folder.
    """
    chosen = folder or jax.config.values["jax_compilation_cache_dir"]
    chosen = chosen or platformdirs.user_cache_dir("rescrl-jax")
    jax.config.update("jax_compilation_cache_dir", os.fspath(chosen))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # or JAX keeps to what it found at its first compiling


def mend_cache(warning: object) -> bool:
    """If JAX warns of a cut-off entry, remove it and return True.

    JAX writes an entry in place and never replaces one, so a kill or a full disk spoils it for
    good. Its warning is the only sign of that, short of reading the whole cache at every start.
    """
    complaint = _COMPLAINT.match(str(warning))
    if not complaint:
        return False
    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    try:
        entries = folder.glob(f"{glob.escape(complaint[1])}-*-cache")
        damaged = [entry for entry in entries if not _is_whole(entry.read_bytes())]
        for entry in damaged:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(damaged)


def _is_whole(entry: bytes) -> bool:
    from jax._src.compilation_cache import decompress_executable

    try:
        decompress_executable(entry)
    except Exception:  # JAX picks one of three compressors, each with its own error
        return False
    return True

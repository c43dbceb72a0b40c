"""Where verdicts and emulated kernels are kept for later processes."""

import hashlib
from pathlib import Path

import jax
import platformdirs


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cached(suffix: str, *key: object) -> Path:
    """Beside JAX's compiled programs if those are kept on this machine, or in the user's cache."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or "://" in folder:
        folder = platformdirs.user_cache_dir("rescrl-jax")
    return Path(folder, "kernels", digest(*key) + suffix)

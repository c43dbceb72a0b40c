"""Where verdicts and emulated kernels are kept for later processes."""

import functools
import tempfile
from pathlib import Path

from rescrl_jax.batching.cache import cache_folder, digest

_scratch = functools.cache(tempfile.TemporaryDirectory)


def cached(suffix: str, *key: object) -> Path:
    """Beside the compiled programs. If none are kept, it lasts only as long as this process."""
    return (cache_folder() or Path(_scratch().name)) / (digest(*key) + suffix)

"""A trial of Storm's parsers in a child process.

Storm folds constants in exact arithmetic as it parses, and a division by zero there ends the
process with a signal that Python cannot catch. So input that may hold one is tried here first.
The child runs this file as a script, and imports neither JAX nor the package's `__init__`.
"""

import contextlib
import json
import re
import signal
import subprocess
import sys
import types
from pathlib import Path

_FOUND_ZERO = 3  # the child's exit code for a zero divisor that Storm survives
_DIVIDES_BY_ZERO = (
    "an expression in the model or the query divides by zero, or takes mod 0 or a negative power "
    "of 0. Check the divisors, and the values of the constants in them"
)
# A divisor that does not begin with a non-zero digit, a remainder, or a power.
_MAY_DIVIDE_BY_ZERO = re.compile(r"(?<!/)/(?!/|\s*[1-9])|\b(mod|pow)\b|[%^]")


def require_parsable(
    text: str, scratch: Path, query: str | None, constants: dict[str, str]
) -> None:
    """The arguments are those of `parse`. Any other error is left for that to raise."""
    if not _MAY_DIVIDE_BY_ZERO.search(f"{text}\n{query}"):
        return
    request = [sys.path, text, str(scratch), query if isinstance(query, str) else None, constants]
    child = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps(request, default=str).encode(),
        capture_output=True,
        check=False,
    )
    if child.returncode in (-signal.SIGFPE, _FOUND_ZERO):
        raise ValueError(_DIVIDES_BY_ZERO)
    if child.returncode < 0:
        raise ValueError(f"Storm's parser crashed on it: {signal.strsignal(-child.returncode)}")


def _try_parsing() -> None:
    sys.path[:], text, scratch, query, constants = json.load(sys.stdin)
    package = sys.modules["rescrl_jax"] = types.ModuleType("rescrl_jax")
    package.__path__ = [str(Path(__file__).parents[1])]
    with contextlib.suppress(ImportError):  # a crash that is expected should leave no core file
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    from rescrl_jax.io.storm_parsing import parse, query_tree, read_drn
    from rescrl_jax.io.storm_syntax import has_zero_divisor, model_tree

    parsed = parse(text, Path(scratch), query, constants)
    if scratch.endswith(".drn"):
        read_drn(text, Path(scratch))
    # Storm would divide a variable by 0 in floating point, and continue with the NaN.
    if has_zero_divisor(query_tree(parsed)) or has_zero_divisor(model_tree(parsed.program)):
        sys.exit(_FOUND_ZERO)


if __name__ == "__main__":
    _try_parsing()

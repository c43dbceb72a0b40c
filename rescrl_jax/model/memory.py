"""The memory limit, which is checked before anything large is allocated."""

import os

from rescrl_jax.batching import machine

_VARIABLE = "RESCRL_MEMORY_GB"
MOST_LIMITS = 5000


def memory_limit() -> float:
    """In bytes: 80% of what this process may use, or RESCRL_MEMORY_GB."""
    setting = os.environ.get(_VARIABLE)
    try:
        return float(setting) * 1e9 if setting else 0.8 * machine.memory()
    except ValueError:
        raise ValueError(f"{_VARIABLE} is {setting!r}, but must be a number") from None


def require_memory(needed: float, what: str, remedy: str) -> None:
    limit = memory_limit()
    if needed > limit:
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.2f} GB of memory, and the limit is "
            f"{limit / 1e9:,.2f} GB. {remedy}, or raise the limit with {_VARIABLE}."
        )


def require_few_constraints(constraints: int) -> None:
    if constraints > MOST_LIMITS:
        raise ValueError(
            f"the problem has {constraints:,} constraints, and the limit is {MOST_LIMITS:,}. The "
            "solvers' work grows as the cube of their number."
        )


def require_problem_fits(states: int, actions: int, transitions: int, constraints: int) -> None:
    require_few_constraints(constraints)
    needed = 80 * transitions + states * actions * (100 + 50 * constraints)
    size = f"{states:,} states, {actions:,} actions and {transitions:,} transitions"
    require_memory(needed, f"a problem with {size}", "Use a smaller model")


def require_horizon_fits(steps: int | None, pairs: int) -> None:
    """The solution stores a policy for each step, and solving needs a few more such arrays."""
    if steps is not None:
        what = f"a policy for {steps:,} steps and {pairs:,} (state, action) pairs"
        require_memory(steps * (64 * pairs + 64), what, "Use a shorter horizon, or long_run=True")

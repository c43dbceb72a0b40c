"""What the commands say and do when there is no policy that can be used."""

from collections.abc import Collection

from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.model.problem import Problem

NO_POLICY = 3  # the exit code


def is_usable(run: Solution) -> bool:
    """Whether its policy meets the constraints, after any relaxation. It need not be optimal."""
    if run.status == Status.NOT_CONVERGED:
        return bool(run.violation == 0)
    return run.status not in (Status.INFEASIBLE, Status.NONFINITE)


def what_a_price_would_do(problem: Problem, conflict: Collection[str], how: str) -> str | None:
    """Advice for conflicting soft constraints with no relaxation cost. `how` says how to add it."""
    soft = [
        rule.name for rule in problem.constraints.rules if rule.name in conflict and not rule.hard
    ]
    if not soft:
        return None
    return (
        f"No relaxation cost was given, so every constraint was hard. {how} allows relaxing "
        f"{', '.join(soft)}: relaxing a threshold by x then costs α·x², and a larger α gives "
        "less relaxation."
    )

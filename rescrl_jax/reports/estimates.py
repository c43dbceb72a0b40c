"""What a run on an environment earned, in words."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.model.environment import Environment
from rescrl_jax.reports.tables import number
from rescrl_jax.reports.text import Table

_VERDICTS = {
    Status.FEASIBLE: "Every hard constraint holds, with 95% confidence.",
    Status.NOT_CONVERGED: "A hard constraint is violated. Try more steps. If its multiplier keeps "
    "growing, it may be infeasible: let it relax.",
    Status.INCONCLUSIVE: Status.INCONCLUSIVE.advice,
}
_ELSEWHERE = {
    Status.FEASIBLE: "It meets every threshold as asked, with 95% confidence.",
    Status.NOT_CONVERGED: "It violates an original threshold.",
    Status.INCONCLUSIVE: "The episodes do not show whether it meets every threshold as asked.",
}


def estimate_lines(
    environment: Environment, run: Solution, limits: pd.DataFrame, is_own: bool
) -> Iterator[str | Table]:
    notes = environment.notes
    status = Status(int(run.status))
    if status == Status.NONFINITE:
        totals = {notes.goal: run.reward_value, **limits["achieved"]}
        names = ", ".join(name for name, total in totals.items() if not np.isfinite(total))
        yield f"NONFINITE. {names or 'A weight or a multiplier'} became NaN or infinite."
        yield "Check what `step` gives in every state, or lower the learning rate."
        return
    if is_own:
        is_relaxed = np.asarray(run.relaxation) < 0
        has_no_hard = status == Status.FEASIBLE and is_relaxed.all()
        yield f"{status.name}. {'No constraint is hard.' if has_no_hard else _VERDICTS[status]}"
        if is_relaxed.any():
            yield f"These were relaxed: {', '.join(limits.index[is_relaxed])}."
    else:
        yield "This policy is not known to have been trained on this environment."
        yield f"It was evaluated on it afresh. {_ELSEWHERE[status]}"
    total = f"{number(notes.sign * float(run.reward_value))} ± {np.asarray(run.reward_error):.2g}"
    yield f"{notes.goal}: {total} in an episode."
    if len(limits):
        rows = [
            [
                f"{name} (per step)" if row.per_step else name,
                f"{row.limit} {number(row.asked)}",
                "hard" if row.hard else row.relaxed_to,
                f"{number(row.achieved)} ± {row.error:.2g}",
                row.bound,
            ]
            for name, row in limits.iterrows()
        ]
        yield from ("", Table(["constraint", "asked", "relaxed to", "achieved", "bound"], rows), "")
    # A checkpoint of an earlier release kept no count.
    episodes = np.array(run.episodes, float)
    count = int(episodes) if np.isfinite(episodes) else environment.evaluation_episodes
    yield (
        f"These are means over {count:,} fresh episodes, ± one standard error. A bound is the "
        f"pessimistic one, and does not cover events rarer than about {min(3 / count, 1):.2g} an "
        "episode. There is no certificate, so a better policy may exist."
    )

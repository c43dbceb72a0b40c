"""What a run on an environment earned, in words."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rescrl_jax.core.solution import Solution, Status
from rescrl_jax.model.interface import notes_of
from rescrl_jax.reports.tables import number
from rescrl_jax.reports.text import Table

_VERDICTS = {
    Status.FEASIBLE: "Every limit holds, after any loosening, within two standard errors.",
    Status.NOT_CONVERGED: "A limit that may not be loosened is missed. Try more steps. If its "
    "multiplier keeps growing, it may be out of reach: give it a price.",
}


def estimate_lines(environment: Any, run: Solution, limits: pd.DataFrame) -> Iterator[str | Table]:
    notes = notes_of(environment)
    status = Status(int(run.status))
    if status == Status.NONFINITE:
        totals = {notes.goal: run.reward_value, **limits["achieved"]}
        names = ", ".join(name for name, total in totals.items() if not np.isfinite(total))
        yield f"NONFINITE. {names or 'A weight or a multiplier'} became NaN or infinite."
        yield "Check what `step` gives in every state, or lower the learning rate."
        return
    yield f"{status.name}. {_VERDICTS[status]}"
    total = f"{number(notes.sign * float(run.reward_value))} ± {np.asarray(run.reward_error):.2g}"
    yield f"{notes.goal}: {total} in an episode."
    if len(limits):
        rows = [
            [
                f"{name} (per step)" if row.per_step else name,
                f"{row.limit} {number(row.asked)}",
                "hard" if row.hard else row.relaxed_to,
                f"{number(row.achieved)} ± {row.error:.2g}",
            ]
            for name, row in limits.iterrows()
        ]
        yield from ("", Table(["limit", "asked", "loosened to", "achieved"], rows), "")
    yield (
        f"These are means over {environment.evaluation_episodes:,} fresh episodes, ± one standard "
        "error. With no table there is no certificate, so a better policy may exist."
    )

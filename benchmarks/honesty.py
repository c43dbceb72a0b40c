"""`Exact` on seeded awkward problems, each held against the optimum of its tame twin.

PYTHONPATH=tests python benchmarks/honesty.py [CRITERION ...]
"""

import itertools
import multiprocessing
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import awkward
import awkward_criteria
import rescrl_jax as rc
from awkward import KINDS
from common import cores, table

# States of the twin, and problems of each kind. The larger ones take the sparse kernel.
SIZES = {"discounted": {6: 24_000, 44: 1_000}}
SIZES |= {criterion: {7: 2_400, 70: 100} for criterion in awkward_criteria.CRITERIA}
ENGINES = (("host", "float64"), ("jax", "float64"), ("jax", "float32"))
PART = 4_000
FINDINGS = (
    "solved",
    "by a mixture",
    "unsolved",
    "NONFINITE",
    "wrong CONVERGED",
    "wrong INFEASIBLE",
)
FINDINGS += ("gap below the error",)


def audit_part(task):
    """The findings on some seeds of one criterion, kind of cost and size."""
    criterion, kind, states, seeds = task
    if criterion == "discounted":
        module, cases = awkward, [awkward.make_case(seed, kind, states) for seed in seeds]
    else:
        module = awkward_criteria
        cases = [module.make_case(seed, kind, criterion, states) for seed in seeds]
    counts = {}
    for engine, dtype in ENGINES[: 3 if criterion in ("discounted", "horizon") else 1]:
        found, others = module.audit_all(cases, kind, dtype, rc.Exact(engine=engine))
        counts[criterion, engine, dtype] = found
        print(*task, engine, dtype, dict(found), file=sys.stderr, flush=True)
        for description, findings in others:
            if dtype == "float64" or findings != ["unsolved"]:
                print(engine, dtype, states, description, findings, flush=True)
    return counts


def main(criteria=tuple(SIZES)):
    tasks = [
        (criterion, kind, states, range(first, min(first + PART, count)))
        for criterion, kind in itertools.product(criteria, KINDS)
        for states, count in SIZES[criterion].items()
        for first in range(0, count, PART)
    ]
    totals = defaultdict(Counter)
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        for part in pool.map(audit_part, tasks):
            for key, counts in part.items():
                totals[key] += counts
    table(
        "Awkward problems",
        ["criterion", "engine", "precision", *FINDINGS],
        [[*key, *(f"{counts[name]:,}" for name in FINDINGS)] for key, counts in totals.items()],
    )


if __name__ == "__main__":
    main(sys.argv[1:] or SIZES)

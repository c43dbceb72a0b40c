"""`Exact` on seeded ill-conditioned problems, each checked against a well-conditioned equivalent.

PYTHONPATH=tests/support python benchmarks/honesty.py [CRITERION ...] [derivatives]

That is the whole audit. `run.py honesty` takes a tenth of it.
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
from awkward_derivatives import audit_derivatives
from awkward_extremes import EXTREMES
from common import cores, table

# States of the equivalent problem, and problems of each kind. Larger ones use the sparse kernel.
SIZES = {"discounted": {6: 24_000, 44: 1_000}}
SIZES |= {criterion: {7: 2_400, 70: 100} for criterion in awkward_criteria.CRITERIA}
SIZES |= {name: {0: 250} for name in EXTREMES}
ENGINES = (("host", "float64"), ("jax", "float64"), ("jax", "float32"))
PART = 4_000
DERIVATIVES = 250  # problems of each kind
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
    elif criterion in EXTREMES:
        module, cases = awkward_criteria, [EXTREMES[criterion](seed, kind) for seed in seeds]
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


def derivatives_part(kind):
    cases = [awkward.make_case(seed, kind) for seed in range(DERIVATIVES)]
    counts = {}
    for engine, dtype in ENGINES:
        counts[engine, dtype], others = audit_derivatives(
            cases, kind, dtype, rc.Exact(engine=engine)
        )
        for description, finding in others:
            if dtype == "float64" or finding == "wrong":
                print(engine, dtype, description, finding, flush=True)
    return counts


def tally(title, keys, findings, function, tasks):
    totals = defaultdict(Counter)
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        for part in pool.map(function, tasks):
            for key, counts in part.items():
                totals[key] += counts
    rows = [[*key, *(f"{counts[name]:,}" for name in findings)] for key, counts in totals.items()]
    table(title, [*keys, *findings], rows)


def main(parts=(*SIZES, "derivatives"), share=0.1):
    tasks = [
        (criterion, kind, states, range(first, min(first + PART, int(share * count))))
        for criterion, kind in itertools.product(filter(SIZES.get, parts), KINDS)
        for states, count in SIZES[criterion].items()
        for first in range(0, int(share * count), PART)
    ]
    tally(
        "Ill-conditioned problems",
        ["criterion", "engine", "precision"],
        FINDINGS,
        audit_part,
        tasks,
    )
    if "derivatives" in parts:
        findings = "right", "NaN", "wrong", "at a kink or infeasible"
        tally("Their derivatives", ["engine", "precision"], findings, derivatives_part, KINDS)


if __name__ == "__main__":
    main(*filter(None, [sys.argv[1:]]), share=1)

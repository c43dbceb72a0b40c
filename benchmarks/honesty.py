"""`Exact` on seeded awkward problems, each held against the optimum of its tame twin."""

import multiprocessing
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import rescrl_jax as rc
from awkward import KINDS, audit_all, make_case
from common import cores, table

# States of the twin, and problems of each kind. The larger ones take the sparse kernel.
SIZES = {6: 24_000, 44: 1_000}
PART = 4_000
FINDINGS = ("solved", "unsolved", "NONFINITE", "wrong CONVERGED", "wrong INFEASIBLE")
FINDINGS += ("gap below the error",)


def audit_kind(kind):
    counts = defaultdict(Counter)
    for states, count in SIZES.items():
        for first in range(0, count, PART):
            cases = [make_case(s, kind, states) for s in range(first, min(first + PART, count))]
            for engine, dtype in (("host", "float64"), ("jax", "float64"), ("jax", "float32")):
                found, others = audit_all(cases, kind, dtype, rc.Exact(engine=engine))
                counts[engine, dtype] += found
                print(kind, states, first, engine, dtype, dict(found), file=sys.stderr, flush=True)
                for description, findings in others:
                    if dtype == "float64" or findings != ["unsolved"]:
                        print(engine, dtype, states, description, findings, flush=True)
    return counts


def main():
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        parts = list(pool.map(audit_kind, KINDS))
    totals = {key: sum((part[key] for part in parts), Counter()) for key in parts[0]}
    table(
        f"{len(KINDS) * sum(SIZES.values()):,} awkward problems",
        ["engine", "precision", *FINDINGS],
        [[*key, *(f"{counts[name]:,}" for name in FINDINGS)] for key, counts in totals.items()],
    )

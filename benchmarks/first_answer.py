"""The time to a first answer: each in a new process, with no compilation cache.

python benchmarks/first_answer.py [TABLE ...] [--model NAME ...]

A solver is timed after its imports, from plain arrays to the answer. A command is timed whole.
"""

import argparse
import itertools
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import rescrl_jax as rc
from common import best_of, in_new_process, table
from models import CRITERIA, MANY_LIMITS, MODELS, RESTATED, battery, slippery_grid
from peers import with_clarabel, with_highs, with_hipo, with_moreau
from rescrl_jax.core.solution import OPTIMAL

ROOT = Path(__file__).parents[1]
PEER_SECONDS = 20  # after which a peer is stopped
AGREEMENT = 1e-6  # relative difference of two objectives
SOLVERS = {
    "ours": "`Exact`",
    "highs-ds": "HiGHS simplex",
    "highs-ipm": "HiGHS interior point",
    "clarabel": "Clarabel",
    "moreau": "Moreau",
    "hipo": "HiPO",
}
QUADRATIC_PEERS = {"clarabel": with_clarabel, "moreau": with_moreau, "hipo": with_hipo}
README_SOLVE = (
    "solve examples/maintenance.csv --discount 0.95 --per-step 'downtime<=0.02' "
    "--per-step 'spend<=100' --relative --alpha 1000"
)


class Timing(NamedTuple):
    seconds: float
    objective: float | None  # None if the solver reported no solution
    stopped: bool = False

    def __str__(self):
        return f"over {PEER_SECONDS}" if self.stopped else f"{self.seconds:.2f}"

    def error(self, other):
        if self.objective is None or other.objective is None:
            return None
        if -np.inf in (self.objective, other.objective):
            return float(self.objective != other.objective)
        return abs(self.objective / other.objective - 1)


# What runs in the new process.


def _set_up_jax():
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)


def _timed(function, *arguments):
    began = time.perf_counter()
    objective = function(*arguments)
    return time.perf_counter() - began, objective


def _with_ours(arrays, alpha):
    cost = None if alpha is None else rc.QuadraticCost(alpha)
    return _certified(arrays.problem(hard=alpha is None), cost)


def _certified(problem, cost=None):
    solution = jax.device_get(rc.solve(problem, cost))
    return (
        float(solution.objective) if solution.status in (*OPTIMAL, rc.Status.INFEASIBLE) else None
    )


def solve_model(solver, name, hard_limits=None):
    _set_up_jax()
    arrays, alpha = MODELS[name]()
    if hard_limits is not None:
        arrays, alpha = arrays._replace(limits=np.array(hard_limits)), None
    return _solve(solver, arrays, alpha)


def solve_under(solver, criterion, name):
    _set_up_jax()
    return _solve(solver, CRITERIA[criterion][name](), None)


def solve_restated(solver, criterion, name):
    _set_up_jax()
    return _solve(solver, RESTATED[criterion](MANY_LIMITS[name]()), None)


def solve_battery():
    _set_up_jax()
    return _timed(_certified, battery())


def _solve(solver, arrays, alpha):
    if solver == "ours":
        return _timed(_with_ours, arrays, alpha)
    signal.alarm(PEER_SECONDS)  # which ends the process, even inside compiled code
    if solver in QUADRATIC_PEERS:
        return _timed(QUADRATIC_PEERS[solver], arrays, alpha)
    return _timed(with_highs, arrays, solver)


def possible_limits(name):
    """The thresholds, and whether they had to be relaxed.

    If they are infeasible, each is set at least 1% above its value in the quadratic-cost solution.
    """
    _set_up_jax()
    arrays, alpha = MODELS[name]()
    if rc.solve(arrays.problem(hard=True)).status != rc.Status.INFEASIBLE:
        return arrays.limits.tolist(), False
    used = np.asarray(rc.solve(arrays.problem(), rc.QuadraticCost(alpha)).constraint_values)
    return np.maximum(arrays.limits, used + 0.01 * abs(used)).tolist(), True


def solve_grid(size):
    _set_up_jax()
    return _timed(_with_ours, slippery_grid(size), MODELS["grid 100"]()[1])


def sweep_model(name, count):
    """The α span two decades around the model's own. The objective is their mean."""
    import xarray  # noqa: F401  (`sweep` would import it while it is timed)

    _set_up_jax()
    arrays, alpha = MODELS[name]()
    alphas = alpha * np.geomspace(0.1, 10, count) if count > 1 else [alpha]

    def run():
        results = rc.sweep(arrays.problem(), rc.QuadraticCost(alpha), over={"alpha": alphas})
        return float(results.objective.mean()) if (results.status == "CONVERGED").all() else None

    return _timed(run)


# What runs in this one.


def measure(function, *arguments):
    try:
        return Timing(*in_new_process("first_answer", function, *arguments)[0])
    except subprocess.CalledProcessError as error:
        if error.returncode != -signal.SIGALRM:
            raise
        return Timing(PEER_SECONDS, None, stopped=True)


def _ours_cell(ours):
    return str(ours) + " (not converged)" * (ours.objective is None)


def _peer_cell(peer, ours):
    if peer.objective is None:
        return str(peer) + " (no answer)" * (not peer.stopped)
    error = peer.error(ours)
    return str(peer) + (f" (off by {error:.0e})" if error and error > AGREEMENT else "")


def _ratio_cell(ratio, at_least):
    return f"{'over ' * at_least}{ratio:.2f}×"


def _compare(title, header, rows):
    """Each row is its cells, our timing, and that of the peer to beat, if there is one."""
    lines, ratios, any_stopped = [], [], False
    for cells, ours, peer in rows:
        if peer is None or ours.objective is None:
            lines.append([*cells, "", ""])
            continue
        ratios.append(peer.seconds / ours.seconds)
        any_stopped |= peer.stopped
        error = "" if peer.objective is None else f"{peer.error(ours):.0e}"
        lines.append([*cells, _ratio_cell(ratios[-1], peer.stopped), error])
    if ratios:
        mean = _ratio_cell(statistics.geometric_mean(ratios), any_stopped)
        blanks = [""] * (len(header) - 1)
        lines.append([f"geometric mean of {len(ratios)}", *blanks, f"**{mean}**", ""])
    table(title, [*header, "speed-up", "objectives differ by"], lines)


def quadratic(names=tuple(MODELS)):
    solvers = "ours", *QUADRATIC_PEERS
    _compare(
        "A quadratic cost: seconds to the first answer, against the fastest correct solver",
        ["model", *map(SOLVERS.get, solvers)],
        [_against_peers(name, "solve_model", name, solvers=solvers) for name in names],
    )


def _fastest_right(peers, ours):
    """A solver that timed out might have been correct, so it counts at its time limit."""
    errors = [0 if peer.stopped else peer.error(ours) for peer in peers]
    right = [p for p, e in zip(peers, errors, strict=True) if e is not None and e <= AGREEMENT]
    return min(right, key=lambda peer: peer.seconds, default=None)


def hard(names=tuple(MODELS)):
    rows = []
    for name in names:
        limits, loosened = in_new_process("first_answer", "possible_limits", name)[0]
        rows.append(_against_peers(name + " (loosened)" * loosened, "solve_model", name, limits))
    _compare(
        "Hard constraints: seconds to the first answer, against the fastest correct solver",
        ["model", *SOLVERS.values()],
        rows,
    )


def _against_peers(label, function, *arguments, solvers=SOLVERS):
    ours, *peers = (measure(function, solver, *arguments) for solver in solvers)
    cells = [label, _ours_cell(ours), *(_peer_cell(peer, ours) for peer in peers)]
    return cells, ours, _fastest_right(peers, ours)


def criteria(names=tuple(CRITERIA)):
    for criterion in names:
        rows = [_against_peers(n, "solve_under", criterion, n) for n in CRITERIA[criterion]]
        _compare(f"Hard constraints over {criterion}: seconds", ["model", *SOLVERS.values()], rows)


def many(names=tuple(RESTATED)):
    cases = itertools.product(names, MANY_LIMITS)
    rows = [_against_peers(": ".join(case), "solve_restated", *case) for case in cases]
    _compare("Many hard constraints: seconds", ["model", *SOLVERS.values()], rows)
    ours = measure("solve_battery")
    row = _ours_cell(ours), ours.objective
    table("A battery, by the hour for a year, with 12 constraints", ["seconds", "optimum"], [row])


def grid(sizes=(100, 300)):
    runs = [in_new_process("first_answer", "solve_grid", size) for size in sizes]
    timings = [Timing(*timing) for timing, _ in runs]
    table(
        "A slippery grid at γ = 0.999, with two constraints",
        ["grid", "seconds", "against the first", "peak GB of the process"],
        [
            [f"{n}×{n}", _ours_cell(t), f"{t.seconds / timings[0].seconds:.1f}×", f"{peak:.2f}"]
            for n, t, (_, peak) in zip(sizes, timings, runs, strict=True)
        ],
    )


def alphas(names=tuple(MODELS)):
    rows = []
    for name in names:
        one, fifty = (measure("sweep_model", name, count) for count in (1, 50))
        ratio = f"{fifty.seconds / one.seconds:.2f}×"
        rows.append([name, _ours_cell(one), _ours_cell(fifty), ratio])
    table("`sweep` over two decades of α: seconds", ["model", "one α", "fifty", "ratio"], rows)


def _python_with_empty_cache(command):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        words = [sys.executable, *shlex.split(command)]
        subprocess.run(words, cwd=ROOT, env=environment, check=True, capture_output=True)


def command():
    commands = f"-m rescrl_jax {README_SOLVE}", "-c 'import jax, pandas, scipy.sparse.linalg'"
    runs = {c: lambda c=c: _python_with_empty_cache(c) for c in commands}
    ours, imports = best_of(runs, 5).values()
    table(
        "The README's `rescrl solve`: seconds",
        ["the command", "importing JAX, pandas and SciPy", "ratio"],
        [[f"{ours:.2f}", f"{imports:.2f}", f"{ours / imports:.2f}×"]],
    )


TABLES = {f.__name__: f for f in (quadratic, hard, criteria, many, grid, alphas, command)}


def main():
    for print_table in TABLES.values():
        print_table()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--model", action="append", choices=MODELS, help="only these models")
    given = parser.parse_args()
    if unknown := set(given.tables) - set(TABLES):
        parser.error(f"unknown table {unknown.pop()!r}")
    chosen = {"quadratic": given.model, "hard": given.model, "alphas": given.model}
    for name in given.tables or TABLES:
        TABLES[name](*[chosen[name]] if chosen.get(name) else [])

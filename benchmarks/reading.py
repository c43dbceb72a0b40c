"""Exploring a function, and loading and solving a model checker's files, against Storm itself."""

import collections
import functools
import itertools
import tempfile
import time
from pathlib import Path

import jax

import rescrl_jax as rc
from common import best_of, in_new_process, peak_memory, table

FOLDER = Path(__file__).with_name("prism")
CASES = {
    "backoff, time": ("backoff", "DEADLINE=400", 'R{"time"}max=? [F "sent"]'),
    "backoff, chance": ("backoff", "DEADLINE=400", 'Pmin=? [F "sent" & time<=12]'),
    "courier, 200 steps": ("courier", "N=15,PARCELS=40", 'R{"parcels"}max=? [C<=200]'),
    "courier, one limit": (
        "courier",
        "N=15,PARCELS=10",
        'multi(R{"time"}min=? [F "finished"], R{"toll"}<=100 [F "finished"])',
    ),
    "server, long run": (
        "server",
        "ROOM=40",
        'multi(R{"power"}min=? [LRA], R{"waiting"}<=6 [LRA])',
    ),
}


def exploring(levels):
    demands, orders = [(demand, 1 / 20) for demand in range(20)], range(25)

    def outcomes(stock, order):
        for demand, chance in demands:
            left = max(stock + order - demand, 0)
            lost = max(demand - stock - order, 0)
            yield chance, min(left, levels - 1), {"reward": -order - 0.1 * left, "lost": lost}

    def calling():
        for pair in itertools.product(range(levels), orders):
            collections.deque(outcomes(*pair), 0)

    words = {"long_run": True, "constraints": ["lost<=0.2"]}
    whole = functools.partial(rc.CMDP.from_function, outcomes, 0, orders, **words)
    calls, ours = best_of({"calls": calling, "ours": whole}, 5).values()
    return f"{500 * levels:,}", f"{calls:.2f}", f"{ours:.2f}", f"{ours / calls:.1f}×"


def ring(states):
    """Explore, solve, report and save a ring whose two actions are named by where they lead."""

    def outcomes(state, target):
        yield 1, target, {"reward": target % 7, "back": target < state}

    def neighbours(state):
        return [(state + 1) % states, (state - 1) % states]

    explore, before = rc.CMDP.from_function, peak_memory()
    problem = explore(outcomes, 0, neighbours, discount=0.9, constraints=["back<=2"])
    built = peak_memory()
    told = rc.report(problem, rc.solve(problem))
    told._repr_html_()  # its text and its table of the policy
    with tempfile.TemporaryDirectory() as folder:
        rc.save_problem(problem, Path(folder, "ring.npz"))
    return before, built


def ring_memory(states):
    (before, built), peak = in_new_process("reading", "ring", states)
    return f"{states:,}", *(f"{1000 * size:,.0f}" for size in (before, built, peak))


def with_storm(path, constants, query):
    """Its states and value, and the seconds to build and to solve."""
    import stormpy

    began = time.perf_counter()
    if path.endswith(".jani"):
        program, (asked,) = stormpy.parse_jani_model(path, property_filter=[query])
    else:
        asked = stormpy.parse_property(query, program := stormpy.parse_prism_program(path))
    program, (asked,) = stormpy.instantiate_constants(program, constants, asked)
    model, built = stormpy.build_model(program, [asked]), time.perf_counter()
    found = stormpy.model_checking(model, asked, only_initial_states=True)[model.initial_states[0]]
    return model.nr_states, float(found.value), built - began, time.perf_counter() - built


def with_ours(path, constants, query):
    import stormpy  # noqa: F401

    jax.config.update("jax_enable_x64", True)
    load, began = rc.load_problem, time.perf_counter()
    problem, built = load(path, query=query, constants=constants), time.perf_counter()
    found = rc.solve(problem)
    status = rc.Status(int(found.status)).name
    return status, abs(float(found.reward_value)), built - began, time.perf_counter() - built


def race(name, *case):
    (states, value, *theirs), (status, own, *ours) = (
        in_new_process("reading", function, *case)[0] for function in ("with_storm", "with_ours")
    )
    times = (f"{seconds:.2f}" for pair in zip(ours, theirs, strict=True) for seconds in pair)
    return name, f"{states:,}", *times, status, f"{abs(own / value - 1):.0e}"


def main():
    header = ["transitions", "calling the function", "`from_function`", "ratio"]
    table("Exploring an inventory: seconds", header, map(exploring, (200, 2000)))
    table(
        "A ring whose actions are named by where they lead: peak MB",
        ["states", "before", "after `from_function`", "after solving, reporting and saving"],
        map(ring_memory, (3000, 30_000)),
    )
    table(
        "PRISM files, from a new process: seconds",
        ["case", "states", "loading", "Storm", "solving", "Storm", "status", "values differ by"],
        [race(name, str(FOLDER / f"{file}.prism"), *rest) for name, (file, *rest) in CASES.items()],
    )

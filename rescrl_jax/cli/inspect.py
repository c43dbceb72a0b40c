"""`rescrl inspect`."""

import contextlib

import numpy as np

from rescrl_jax.analysis.conflicts import Reach, limit_text
from rescrl_jax.cli import options
from rescrl_jax.cli.terminal import number, say, show_table
from rescrl_jax.io.limits import parse_limits
from rescrl_jax.io.problems import build_problem, read_model
from rescrl_jax.io.text import naming
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import at_least
from rescrl_jax.model.interface import constraints_of, criterion_of, footprint_of


def inspect(
    model: options.Model,
    discount: options.Discount = None,
    constraints: options.Constraints = None,
    hard: options.Hard = None,
    per_step: options.PerStep = None,
    start: options.Start = None,
    terminal: options.Terminal = None,
    minimize: options.Minimize = None,
    maximize: options.Maximize = None,
    decimal: options.Decimal = None,
    action_first: options.ActionFirst = False,
) -> None:
    """Show a model's size, and what its constraints can and cannot reach."""
    limits = parse_limits(constraints or (), hard or (), per_step or ())
    if limits.thresholds:
        raise ValueError("inspect takes one threshold for each constraint")
    with naming(model):
        file = read_model(model, terminal, decimal)
        constrained, signals = bool(limits.constraints or file.constraints), {}
        # With no constraints, the range of every numeric column helps to choose some.
        for name in () if constrained else file.signal_names:
            with contextlib.suppress(ValueError):
                signals[name] = at_least(file.signal(name), 0)
        if signals and not minimize:
            maximize = maximize or next(iter(signals))
        given = limits.joined(file.constraints) or signals
        problem = build_problem(file, discount, given, start, minimize, maximize, action_first)

    pairs = problem.reward.size if problem.action_mask is None else problem.action_mask.sum()
    say(
        f"{problem.num_states:,} states, {problem.num_actions:,} actions, {pairs:,} available "
        f"pairs, {problem.transition_matrix().nnz:,} transitions"
    )
    say(f"Structure: {footprint_of(problem).kind}. Discount: {problem.discount}.")
    say()
    reach, rate = Reach(problem), float(criterion_of(problem).rate(1))
    rows = zip(problem.constraint_names, reach.lowest, reach.highest, strict=True)
    show_table(
        ["attainable", "lowest discounted total", "highest", "lowest per step", "highest"],
        [(name, low, high, low * rate, high * rate) for name, low, high in rows],
    )
    if constrained:
        say()
        _show_conflicts(problem, reach, minimize or maximize or "reward", -1 if minimize else 1)


def _show_conflicts(problem: CMDP, reach: Reach, goal: str, sign: int) -> None:
    count, rate = len(constraints_of(problem)), float(criterion_of(problem).rate(1))
    together = reach.holding([np.ones(count, bool)])
    if np.isfinite(best := sign * together.value[0]):
        say("The constraints can be met together.")
        say(f"The best discounted {goal} is then {number(best)} ({number(best * rate)} a step).")
    else:
        conflict = reach.conflicting(together.multiplier[0])
        say(f"The constraints cannot be met together. In conflict: {conflict}.")
    rows = []
    for i, sense in enumerate(constraints_of(problem).signs):
        signal, asked = sense * problem.utilities[i], constraints_of(problem).totals[i]
        value = sense * reach.holding([np.arange(count) != i], signal).value[0]
        found = [value, value * rate] if np.isfinite(value) else ["the others cannot be met", ""]
        rows.append([limit_text(problem, i), asked, asked * rate, *found])
    say()
    show_table(["constraint", "asked", "per step", "best with the others held", "per step"], rows)

"""`rescrl inspect`."""

import contextlib

import numpy as np

from rescrl_jax.analysis.conflicts import conflicts
from rescrl_jax.analysis.values import attainable_range
from rescrl_jax.cli import options
from rescrl_jax.cli.report import limit_text
from rescrl_jax.cli.terminal import number, say, show_table
from rescrl_jax.core.solution import Status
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
    rate = float(criterion_of(problem).rate(1))
    rows = zip(problem.constraint_names, *attainable_range(problem), strict=True)
    show_table(
        ["attainable", "lowest discounted total", "highest", "lowest per step", "highest"],
        [(name, low, high, low * rate, high * rate) for name, low, high in rows],
    )
    if constrained:
        say()
        _show_conflicts(problem, minimize or maximize or "reward", -1 if minimize else 1)


def _show_conflicts(problem: CMDP, goal: str, sign: int) -> None:
    found, rate = conflicts(problem), float(criterion_of(problem).rate(1))
    if found.status == Status.CONVERGED:
        best = sign * found.reward_value
        say("The constraints can be met together.")
        say(f"The best discounted {goal} is then {number(best)} ({number(best * rate)} a step).")
    elif found.status == Status.INFEASIBLE:
        say(f"The constraints cannot be met together. In conflict: {', '.join(found.names)}.")
    else:
        say("Whether the constraints can be met together could not be certified.")
    rows = []
    for i, asked in enumerate(constraints_of(problem).totals):
        value = found.with_others_held[i]
        cells = ["the others cannot be met", ""] if np.isinf(value) else [value, value * rate]
        rows.append([limit_text(problem, i), asked, asked * rate, *cells])
    say()
    show_table(["constraint", "asked", "per step", "best with the others held", "per step"], rows)

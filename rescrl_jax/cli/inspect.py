"""`rescrl inspect`."""

import contextlib

import numpy as np

from rescrl_jax.analysis.conflicts import conflicts
from rescrl_jax.analysis.values import Range, attainable_range
from rescrl_jax.cli import options
from rescrl_jax.cli.terminal import say, show_table
from rescrl_jax.core.solution import Status
from rescrl_jax.io.building import Asked, Reading, build_problem
from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.io.sources import read_model
from rescrl_jax.io.text import naming
from rescrl_jax.model.constraints import at_least
from rescrl_jax.model.limit_text import parse_limits
from rescrl_jax.model.problem import Problem
from rescrl_jax.reports.wording import goal_words, limit_text, rates_of, total_words, with_rate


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
    finite_horizon: options.FiniteHorizon = None,
    long_run: options.LongRun = False,
    must_reach: options.MustReach = None,
    query: options.Query = None,
    constants: options.Constants = None,
    log: options.Log = False,
    column: options.Columns = None,
    drop_unlogged: options.DropUnlogged = False,
    terminal_unlogged: options.TerminalUnlogged = False,
) -> None:
    """Show a model's size, each constraint's attainable range, and any conflicts."""
    limits = parse_limits(constraints or (), hard or (), per_step or ())
    if limits.thresholds:
        raise ValueError("inspect takes one threshold for each constraint")
    with naming(model):
        reading = Reading(
            options.terminal_states(terminal, terminal_unlogged),
            decimal=decimal,
            horizon=finite_horizon,
            query=query,
            constants=constants,
            is_log=log,
            long_run=long_run,
            columns=options.named_columns(column),
            drop_unlogged=drop_unlogged,
        )
        file = read_model(model, reading)
        asked = Asked(discount, finite_horizon, long_run, must_reach=must_reach)
        constrained = bool(limits.constraints or file.constraints)
        signals = {}
        # With no constraints, the range of every numeric column helps to choose some.
        for name in () if constrained else file.signal_names:
            with contextlib.suppress(ValueError):
                signals[name] = at_least(file.signal(name), 0)
        if signals and not (minimize or file.goal):
            maximize = maximize or next(iter(signals))
        given = limits.joined(file.constraints) or signals
        problem = build_problem(CMDP, file, asked, given, start, minimize, maximize, action_first)
    ranges = attainable_range(problem)
    _show_size(problem)
    say()
    _show_ranges(problem, ranges)
    if constrained:
        say()
        _show_conflicts(problem)


def _show_size(problem: Problem) -> None:
    mask = problem.action_mask
    pairs = problem.num_states * problem.num_actions
    available = pairs if mask is None else mask.reshape(-1, pairs).any(axis=0).sum()
    transitions = max(matrix.nnz for matrix in problem.matrices()[0])
    say(
        f"{problem.num_states:,} states, {problem.num_actions:,} actions, {available:,} available "
        f"pairs, {transitions:,} transitions"
    )
    discount_text = "" if problem.long_run else f" Discount: {problem.discount}."
    say(f"Structure: {problem.footprint.kind}.{discount_text}")


def _show_ranges(problem: Problem, ranges: Range) -> None:
    rates = [column for ends in rates_of(problem, np.array(ranges)) for column in ends]
    header = [
        "attainable",
        f"lowest {total_words(problem)}",
        "highest",
        "lowest per step",
        "highest",
    ]
    show_table(
        header[: 3 + len(rates)], zip(problem.constraint_names, *ranges, *rates, strict=True)
    )


def _show_conflicts(problem: Problem) -> None:
    found = conflicts(problem)
    if found.status == Status.CONVERGED:
        best = problem.notes.sign * found.reward_value
        say("The constraints can be met together.")
        say(f"The best {goal_words(problem)} is then {with_rate(problem, best)}.")
    elif found.status == Status.INFEASIBLE:
        say(f"The constraints cannot be met together. In conflict: {', '.join(found.names)}.")
    else:
        say("Whether the constraints can be met together could not be certified.")
    rows = []
    for i, asked in enumerate(problem.constraints.totals):
        value = found.with_others_held.iloc[i]
        cells = [value, *rates_of(problem, value)]
        cells = ["the others cannot be met", ""][: len(cells)] if np.isinf(value) else cells
        rows.append([limit_text(problem, i), asked, *rates_of(problem, asked), *cells])
    per_step = ["per step"] * len(rates_of(problem, 0))
    say()
    show_table(["constraint", "asked", *per_step, "best with the others met", *per_step], rows)

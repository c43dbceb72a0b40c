"""`rescrl solve`."""

import enum
import functools
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from typer import Exit, Option

from rescrl_jax.algorithms.deterministic.method import Deterministic
from rescrl_jax.analysis.conflicts import minimal_conflict
from rescrl_jax.analysis.values import precisely
from rescrl_jax.cli import answers, options
from rescrl_jax.cli.outcome import NO_POLICY, is_usable, what_a_price_would_do
from rescrl_jax.cli.outputs import require_other_files, require_picture_format
from rescrl_jax.cli.terminal import complain, say, show
from rescrl_jax.core.runs import fitted_run
from rescrl_jax.core.solution import Status, in_totals
from rescrl_jax.io.building import Asked, Reading, build_problem, label_texts
from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.io.sources import read_model
from rescrl_jax.io.text import naming, write_table
from rescrl_jax.model import checks
from rescrl_jax.model.costs import Cost, LinearCost, QuadraticCost
from rescrl_jax.model.limit_text import Limits, parse_limits, parse_numbers
from rescrl_jax.model.problem import Problem
from rescrl_jax.reports.report import Report
from rescrl_jax.reports.tables import number
from rescrl_jax.reports.wording import goal_words
from rescrl_jax.solving import solve as solve_one
from rescrl_jax.sweeps.points import apply_point
from rescrl_jax.sweeps.sweep import sweep

if TYPE_CHECKING:
    import xarray


_NOT_THE_CRITERION = (
    "--horizon only adds undiscounted totals to a discounted solution. To solve for N steps, use "
    "--finite-horizon N."
)


class CostKind(enum.Enum):
    quadratic = "quadratic"
    linear = "linear"


def solve(
    model: options.Model,
    discount: options.Discount = None,
    constraints: options.Constraints = None,
    alpha: Annotated[
        list[str] | None,
        Option(
            metavar="NUMBER",
            help="The weight of the relaxation cost. Without it, every constraint is hard. "
            "Several values give the trade-off.",
        ),
    ] = None,
    cost: Annotated[
        CostKind | None, Option(help="The form of the relaxation cost (default quadratic).")
    ] = None,
    hard: options.Hard = None,
    per_step: options.PerStep = None,
    scale: Annotated[
        list[str] | None,
        Option(metavar="NAME=UNIT", help="Measure this total's relaxation in UNIT. Repeatable."),
    ] = None,
    relative: Annotated[
        bool, Option("--relative", help="Measure relaxations as fractions of the thresholds.")
    ] = False,
    start: options.Start = None,
    terminal: options.Terminal = None,
    minimize: options.Minimize = None,
    maximize: options.Maximize = None,
    decimal: options.Decimal = None,
    action_first: options.ActionFirst = False,
    horizon: Annotated[
        int | None, Option(metavar="N", help="Also report undiscounted totals over N steps.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the Solution as JSON.")] = False,
    out: options.PolicyFile = None,
    plot: Annotated[
        Path | None, Option(help="The file for the trade-off plot. The default is tradeoff.png.")
    ] = None,
    overwrite: options.Overwrite = False,
    finite_horizon: options.FiniteHorizon = None,
    long_run: options.LongRun = False,
    must_reach: options.MustReach = None,
    query: options.Query = None,
    constants: options.Constants = None,
    soft: options.Soft = False,
    log: options.Log = False,
    deterministic: options.Deterministic = False,
    column: options.Columns = None,
    drop_unlogged: options.DropUnlogged = False,
    terminal_unlogged: options.TerminalUnlogged = False,
) -> None:
    """Find the optimal policy, and how far to relax each constraint.

    Several values of --alpha, or of one threshold as in 'damage<=1, 2, 3', give the trade-off.
    """
    scales = dict(map(_parse_scale, scale or ()))
    limits = parse_limits(constraints or (), hard or (), per_step or (), scales, relative)
    alphas = [value for text in alpha or () for value in parse_numbers(text, "--alpha")]
    if not alphas:
        _refuse_pricing({"--cost": cost, "--relative": relative, "--scale": scale, "--soft": soft})
    over = _swept_values(limits, alphas)
    axis = next(iter(over), None)
    if plot and not axis:
        raise ValueError("--plot needs several values of --alpha, or of one threshold")
    if horizon is not None:
        _check_horizon(horizon, discount, model)
    if axis and not plot and not as_json:
        plot = _unused_name(out)
    _check_outputs(model, out, plot, overwrite)
    with naming(model):
        reading = Reading(
            options.terminal_states(terminal, terminal_unlogged),
            decimal=decimal,
            horizon=finite_horizon,
            query=query,
            constants=constants,
            soft=soft,
            is_log=log,
            long_run=long_run,
            columns=options.named_columns(column),
            drop_unlogged=drop_unlogged,
        )
        file = read_model(model, reading)
        asked = Asked(discount, finite_horizon, long_run, must_reach=must_reach)
        given = limits.joined(file.constraints)
        problem = build_problem(CMDP, file, asked, given, start, minimize, maximize, action_first)
    del file, given  # a large CSV file would otherwise stay in memory while the solver runs
    if horizon and problem.criterion != "discounted":
        raise ValueError(_NOT_THE_CRITERION)
    if axis and not problem.constraints.rules:
        raise ValueError("there is no trade-off without a --constraint")

    priced, pricing = _price(problem, alphas, cost)
    algorithm = Deterministic() if deterministic else None
    if axis:
        results = sweep(problem, priced, algorithm, over=over, progress=sys.stderr.isatty())
        runs = [fitted_run(problem, results.isel({axis: i})) for i in range(results.sizes[axis])]
    else:
        runs = [precisely(functools.partial(solve_one, progress=True), problem, priced, algorithm)]
    found = answers.SolvedRuns(problem, runs, axis, over[axis] if axis else [0.0], horizon)
    has_policy = any(map(is_usable, runs))
    if out and has_policy:
        write_table(answers.policy_table(found, label_texts(terminal)), out)
    if plot:
        _draw(results, problem, str(axis), plot)
    if as_json:
        print(answers.as_json(found))
    else:
        _show(found, priced, pricing)
        for path in filter(None, (has_policy and out, plot)):
            say(f"Wrote {path}")
    if not has_policy:
        complain("no policy", "none is feasible" + f", so {out} was not written" * bool(out))
        raise Exit(NO_POLICY)


def _refuse_pricing(flags: Mapping[str, object]) -> None:
    """With no --alpha nothing is relaxed, so these options would be ignored."""
    for flag, value in flags.items():
        if value:
            raise ValueError(f"{flag} applies only to relaxation: give a cost weight with --alpha")


def _swept_values(limits: Limits, alphas: list[float]) -> dict[str, list[float]]:
    """The sweep's `over`, which is empty or has the one setting that was given several values."""
    over = {f"threshold.{name}": values for name, values in limits.thresholds.items()}
    if len(alphas) > 1:
        over["alpha"] = alphas
    if len(over) > 1:
        raise ValueError(f"{' and '.join(over)} all have several values: use `rescrl run` for that")
    return over


def _check_horizon(horizon: int, discount: float | None, model: Path) -> None:
    checks.whole(horizon, "--horizon", least=1)
    if discount is None and model.suffix.lower() != ".npz":
        raise ValueError(_NOT_THE_CRITERION)


def _price(problem: Problem, alphas: list[float], kind: CostKind | None) -> tuple[Cost | None, str]:
    """The relaxation cost, if any constraint is soft, and a sentence that describes it."""
    if alphas and problem.constraints.hard.all():
        complain("warning", "--alpha has no effect: no constraint can be relaxed")
    if not alphas or problem.constraints.hard.all():
        return None, ""
    make, power = (LinearCost, "") if kind is CostKind.linear else (QuadraticCost, "²")
    amount = "x" if (problem.constraints.units == 1).all() else "(x/scale)"
    pricing = f"Relaxing by x costs α·{amount}{power}, with α = {number(alphas[0])}."
    return make(alphas[0]), pricing


def _show(found: answers.SolvedRuns, cost: Cost | None, pricing: str) -> None:
    if found.axis:
        found.show_tradeoff(found.axis, pricing)
    else:
        pricing += " A larger --alpha gives less relaxation, and --hard allows none."
        remarks = _plain_totals(found)
        report = Report(
            found.problem,
            in_totals(found.problem, found.runs[0]),
            _cost=cost,
            _pricing=pricing,
            _remarks=remarks,
        )
        show(str(report))
    runs = zip(found.runs, found.axis_values, strict=True)
    infeasible = [value for run, value in runs if run.status == Status.INFEASIBLE]
    if cost is None and infeasible:
        point = {found.axis: np.asarray(infeasible[0])} if found.axis not in (None, "alpha") else {}
        problem = apply_point(point, found.problem, cost=None, algorithm=None)[0]  # type: ignore[arg-type]
        if advice := what_a_price_would_do(problem, minimal_conflict(problem), "--alpha"):
            say(advice)


def _plain_totals(found: answers.SolvedRuns) -> tuple[str, ...]:
    if not found.horizon:
        return ()
    notes = found.problem.notes
    names = notes.goal, *found.problem.constraint_names
    totals = found.plain_totals(found.runs[0], notes.sign)
    listed = ", ".join(f"{name} {number(total)}" for name, total in zip(names, totals, strict=True))
    return (f"Undiscounted totals over {found.horizon:,} steps: {listed}",)


def _parse_scale(text: str) -> tuple[str, float]:
    name, _, unit = text.rpartition("=")
    values = parse_numbers(unit, f"--scale {text!r}") if name else []
    if len(values) != 1:
        raise ValueError(f"--scale {text!r} must look like budget=1000")
    return name, values[0]


def _check_outputs(model: Path, out: Path | None, plot: Path | None, overwrite: bool) -> None:
    if out and plot and out.resolve() == plot.resolve():
        raise ValueError(f"--out and --plot are both {out}: give each its own file")
    require_other_files(model, [out, plot], overwrite)
    if plot:
        require_picture_format(plot)


def _unused_name(out: Path | None) -> Path:
    """The first of tradeoff.png, tradeoff-2.png, … that is free beside the policy's file."""
    folder = out.parent if out else Path()
    names = (folder / f"tradeoff{f'-{n}' * (n > 1)}.png" for n in itertools.count(1))
    return next(path for path in names if not path.exists() and path != out)


def _draw(results: "xarray.Dataset", problem: Problem, axis: str, path: Path) -> None:
    from rescrl_jax.plots import plot_tradeoff, style

    # A swept threshold's constraint comes first, and the figure has room for four.
    swept = axis.partition(".")[2]
    names = sorted(problem.constraint_names, key=lambda name: name != swept)[:4]
    figure, axes = style.new_figure(len(names), sharey=True)
    signed = results.assign(reward_value=problem.notes.sign * results["reward_value"])
    for ax, name in zip(axes, names, strict=True):
        plot_tradeoff(signed, ax, constraint=name, x=axis)
        ax.set_ylabel(style.literal(goal_words(problem)))
        if name != swept:
            asked = problem.constraints.totals[problem.constraint_names.index(name)]
            ax.axvline(float(asked), color=style.COLOURS[1], linestyle="--", label="asked")
            ax.legend(fontsize="small")
    figure.suptitle(f"The trade-off as the {style.title_of(axis)} varies")
    style.save(figure, path)

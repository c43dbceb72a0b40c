"""`rescrl promise`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from rescrl_jax.algorithms.deterministic.method import Deterministic
from rescrl_jax.cli import answers, options
from rescrl_jax.cli.outcome import NO_POLICY
from rescrl_jax.cli.outputs import require_other_files
from rescrl_jax.cli.terminal import complain, say, show
from rescrl_jax.io.building import label_texts
from rescrl_jax.io.text import write_table
from rescrl_jax.model.limit_text import parse_limits
from rescrl_jax.promises.promise import promise as make_promise


def promise(
    log: Annotated[Path, Argument(help="A CSV with a row for each logged transition.")],
    confidence: Annotated[float, Option(help="The confidence level for all bounds jointly.")] = 0.9,
    discount: options.Discount = None,
    finite_horizon: options.FiniteHorizon = None,
    long_run: options.LongRun = False,
    constraints: options.Constraints = None,
    per_step: options.PerStep = None,
    start: options.Start = None,
    terminal: options.Terminal = None,
    must_reach: options.MustReach = None,
    minimize: options.Minimize = None,
    maximize: options.Maximize = None,
    decimal: options.Decimal = None,
    deterministic: options.Deterministic = False,
    seed: Annotated[int, Option(help="The seed for the data split and posterior sampling.")] = 0,
    out: options.PolicyFile = None,
    overwrite: options.Overwrite = False,
    column: options.Columns = None,
    drop_unlogged: options.DropUnlogged = False,
    terminal_unlogged: options.TerminalUnlogged = False,
) -> None:
    """Find a policy from logged data, with high-confidence bounds on its constraint values."""
    limits = parse_limits(constraints or (), (), per_step or ())
    if limits.thresholds:
        raise ValueError("promise takes one threshold for each constraint")
    require_other_files(log, [out], overwrite)
    made = make_promise(
        log,
        confidence,
        constraints=limits.joined({}),
        discount=discount,
        horizon=finite_horizon,
        long_run=long_run,
        start=start,
        terminal=options.terminal_states(terminal, terminal_unlogged),
        columns=options.named_columns(column),
        drop_unlogged=drop_unlogged,
        minimize=minimize,
        maximize=maximize,
        decimal=decimal,
        must_reach=must_reach,
        algorithm=Deterministic() if deterministic else None,
        seed=seed,
    )
    show(str(made))
    if not made.holds:
        complain(
            "no guarantee",
            "a constraint may be violated" + f", so {out} was not written" * bool(out),
        )
        raise Exit(NO_POLICY)
    if out:
        found = answers.SolvedRuns(
            made.problem, [made.solution], axis=None, axis_values=[0.0], horizon=None
        )
        write_table(answers.policy_table(found, label_texts(terminal)), out)
        say(f"Wrote {out}")

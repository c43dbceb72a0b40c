"""`rescrl run`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import jax
import numpy as np
from typer import Argument, Exit, Option

from rescrl_jax.algorithms.exact.method import Exact
from rescrl_jax.analysis.comparison import compare
from rescrl_jax.cli import options
from rescrl_jax.cli.cluster import join_cluster
from rescrl_jax.cli.outcome import NO_POLICY
from rescrl_jax.cli.outputs import require_writable
from rescrl_jax.cli.summary import show_conflicts, show_distances, show_runs, show_statuses
from rescrl_jax.cli.terminal import complain, say, show_table
from rescrl_jax.io.results import load_results, run_axes, run_columns, save_results, summary
from rescrl_jax.io.text import write_table
from rescrl_jax.model.problem import Problem
from rescrl_jax.sweeps.checkpoint import ForeignCheckpointError, delete_checkpoint
from rescrl_jax.sweeps.folders import claimed
from rescrl_jax.sweeps.points import OF_THE_PROBLEM
from rescrl_jax.sweeps.sweep import sweep
from rescrl_jax.sweeps.termination import Terminated, raising_on_sigterm
from rescrl_jax.sweeps.waiting import let_all_stop, wait_for_all

if TYPE_CHECKING:
    import pandas as pd
    import xarray

    from rescrl_jax.configs.config import SweepConfig
    from rescrl_jax.configs.schema import Plot

# A problem of up to so many states gets an exact curve with so many extra points.
_SMOOTH_STATES = 200
_SMOOTH_POINTS = 150


def run(
    config: Annotated[Path, Argument(help="A TOML file that describes the sweep.")],
    out: Annotated[Path, Option(help="The folder for results.nc, summary.csv and the plot.")],
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Such as algorithm.steps=500. Repeats."),
    ] = None,
    overwrite: options.Overwrite = False,
    kept: Annotated[
        Path | None,
        Option("--checkpoint", help="Keep the runs here, so that a larger sweep can use them."),
    ] = None,
    start: Annotated[
        Path | None, Option(help="The results.nc of an earlier sweep, as a warm start.")
    ] = None,
    brief: Annotated[
        bool, Option("--brief", help="Print only the files, and the distance from the optimum.")
    ] = False,
    distributed: Annotated[
        bool, Option("--distributed", help="Share the sweep between machines, as under Slurm.")
    ] = False,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Process 0's address, without Slurm.")
    ] = None,
    num_processes: Annotated[int | None, Option(help="With --coordinator.")] = None,
    process_id: Annotated[int | None, Option(help="With --coordinator.")] = None,
) -> None:
    """Run a sweep. If it is interrupted, the same command resumes it."""
    from rescrl_jax.configs.config import load_config  # pydantic is slow to import

    join_cluster(distributed, coordinator, num_processes, process_id)
    loaded = load_config(config, overrides or ())
    loaded.arguments["start"] = start and load_results(start)
    checkpoint = kept or out / "checkpoint"
    netcdf = out / "results.nc"
    table = out / "summary.csv"
    picture = out / f"{config.stem}.png"
    ranking = [out / "comparison.csv"] if loaded.plot.best else []
    with claimed(out):
        require_writable([netcdf], overwrite)
        # results.nc is written last, so beside a checkpoint the others are from an unfinished try.
        require_writable([table, picture, *ranking], overwrite or checkpoint.exists())
        with _resumable(checkpoint):
            results = _sweep(loaded, checkpoint, replace=overwrite and not (distributed or kept))
            exact = _exact_curve(loaded, results)
            if jax.process_index() != 0:
                wait_for_all()  # JAX ends every process if one is kept waiting long as it exits
                return
            rows = summary(results)
            write_table(rows, table)
            compared = _draw(results, exact, loaded.plot, picture)
            for path in ranking:
                write_table(compared, path)
            save_results(results.assign_attrs(config=loaded.text), netcdf)
        if not kept:
            delete_checkpoint(checkpoint)
        wait_for_all()
    if compared is not None:
        _show_comparison(compared, results, loaded.plot)
    elif not brief:
        show_runs(results, rows)
        show_statuses(results, rows)
        show_conflicts(rows, loaded.arguments)
    say(
        f"Wrote {picture}"
        if brief
        else f"Wrote {', '.join(map(str, [netcdf, table, *ranking]))} and {picture}"
    )
    show_distances(results, exact)
    if "status" in rows and rows["status"].isin(["INFEASIBLE", "NONFINITE"]).all():
        raise Exit(NO_POLICY)


def _show_comparison(compared: "pd.DataFrame", results: "xarray.Dataset", plot: "Plot") -> None:
    what = "loss stays" if plot.variable == "loss" else "gap and violation stay"
    say(f"Steps until the {what} under {plot.bound:g}, at each method's best:")
    # A list of settings is too wide for a terminal. comparison.csv has it.
    settings = set(run_columns(results)) - set(run_axes(results))
    compared = compared.drop(columns=settings, errors="ignore")
    show_table(
        list(compared.columns),
        compared.replace({"median steps": {np.inf: "never"}}).itertuples(index=False),
    )


@contextlib.contextmanager
def _resumable(checkpoint: Path) -> Iterator[None]:
    """After Ctrl-C, SIGTERM or a failed write, say that the work is not lost."""
    kept = f"runs are in {checkpoint}. The same command resumes."
    try:
        with raising_on_sigterm():
            yield
    except KeyboardInterrupt as stop:
        complain("interrupted", f"finished {kept}")
        code = 143 if isinstance(stop, Terminated) else 130
        if jax.process_count() > 1:
            let_all_stop()
            os._exit(code)  # an ordinary exit would wait for the others, which may still be working
        raise Exit(code) from None
    except OSError as error:
        if not error.filename:
            raise
        raise OSError(error.errno, f"{error.strerror}. Saved {kept}", error.filename) from None


def _sweep(config: "SweepConfig", checkpoint: Path, replace: bool) -> "xarray.Dataset":
    """With `replace`, another sweep's checkpoint is deleted, not refused."""
    try:
        return sweep(**config.arguments, checkpoint=checkpoint, progress=jax.process_index() == 0)
    except ForeignCheckpointError:
        if not replace:
            raise
    delete_checkpoint(checkpoint)
    return _sweep(config, checkpoint, replace=False)


def _exact_curve(config: "SweepConfig", results: "xarray.Dataset") -> "xarray.Dataset | None":
    """The optimum along the plot's axis, unless the sweep has it already."""
    from rescrl_jax.plots.overview import shown_part

    shown, x, variable = shown_part(results, config.plot)
    if config.plot.best:
        return None
    changes_optimum = x == "alpha" or str(x).startswith(("threshold", "discount"))
    if not config.plot.exact or not changes_optimum:
        return None
    if Exact.name in results["method"].values or variable not in ("relaxation", "reward_value"):
        return None
    arguments = config.arguments
    if config.optimum:
        return config.optimum(_smoothed(shown["alpha"].values, "alpha"))
    if "environment" in results.attrs.get("criterion", ""):
        return None
    if set(run_columns(results)) - set(run_axes(results)):
        return None
    over = {
        name: shown[name].values
        for name in arguments["over"]
        if name.partition(".")[0] in OF_THE_PROBLEM
    }
    # The curve bends between the swept values. One small problem is quick to solve there too.
    problem = arguments["problem"]
    if isinstance(problem, Problem) and problem.num_states <= _SMOOTH_STATES:
        over[x] = _smoothed(over[x], x)
    exact = sweep(problem, arguments["cost"], over=over, keep=[variable])
    return exact.squeeze([name for name in over if name not in shown.dims])


def _smoothed(values: np.ndarray, axis: str) -> np.ndarray:
    ends = values.min(), values.max()
    if axis == "alpha" and values.min() > 0:
        return np.union1d(values, np.geomspace(*ends, _SMOOTH_POINTS))
    return np.union1d(values, np.linspace(*ends, _SMOOTH_POINTS))


def _draw(
    results: "xarray.Dataset", exact: "xarray.Dataset | None", options: "Plot", path: Path
) -> "pd.DataFrame | None":
    """Save the picture. If it compares methods, give their table."""
    from rescrl_jax.plots import comparison, overview, style

    if not options.best:
        style.save(overview.overview(results, exact, options), path)
        return None
    found = compare(
        results,
        options.best,
        options.bound,
        variable=options.variable,
        tuning_seeds=options.tuning_seeds,
    )
    figure, axes = style.new_figure(comparison.panels_for(found), sharey=True)
    comparison.plot_comparison(found, axes, x=options.against, band=options.band)
    figure.suptitle(style.literal(options.title))
    style.save(figure, path)
    return found.table

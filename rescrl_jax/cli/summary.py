"""What `rescrl run` prints about its runs."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from rescrl_jax.analysis.conflicts import minimal_conflict
from rescrl_jax.cli.outcome import what_a_price_would_do
from rescrl_jax.cli.terminal import say, show_table
from rescrl_jax.core.solution import Status
from rescrl_jax.io.results import run_columns
from rescrl_jax.reports.tables import number
from rescrl_jax.sweeps.labels import listed
from rescrl_jax.sweeps.points import apply_point

if TYPE_CHECKING:
    import xarray

_ROWS_SHOWN = 30
_CONFLICTS_SHOWN = 3  # each takes several solves
_LABELLED = ("instance", "cost", "algorithm")


def show_runs(results: "xarray.Dataset", rows: pd.DataFrame) -> None:
    """Every run if they are few, and else a row for each problem, cost and algorithm."""
    wanted = ("relaxed_thresholds", "reward_value", "gap", "status")
    if results.attrs.get("criterion") == "environment":
        wanted = ("relaxed_thresholds", "reward_value", "reward_error", "status")
    shown = [column for name in wanted for column in rows if column.partition(".")[0] == name]
    rows = rows[run_columns(results) + shown]
    rows = rows.rename(columns=lambda name: name.replace("relaxed_thresholds.", "relaxed "))
    if len(rows) > _ROWS_SHOWN:
        say(f"{len(rows):,} runs, summarised. summary.csv has each one.")
        rows = _summarised(rows, list(rows.columns[-len(shown) :]) if shown else [])
    show_table(list(rows.columns), rows.itertuples(index=False))
    say()


def _summarised(rows: pd.DataFrame, measured: list[str]) -> pd.DataFrame:
    keys = [name for name in _LABELLED if name in rows]
    while keys and len(rows[keys].drop_duplicates()) > _ROWS_SHOWN:
        keys.pop(0)

    def describe(label: tuple, group: pd.DataFrame) -> dict[str, object]:
        row = dict(zip(keys, label, strict=False)) | {"runs": len(group)}
        for name in measured:
            values = group[name].dropna()
            if name == "status" and "reward_error" in measured:
                row["feasible"] = int((values == "FEASIBLE").sum())
            elif name == "status":
                row["converged"] = int(values.isin(["CONVERGED", "NEEDS_MIXTURE"]).sum())
            elif name == "gap":
                row |= {
                    "median gap": f"{values.abs().median():.1g}",
                    "worst": f"{values.abs().max():.1g}",
                }
            else:
                ends = (
                    dict.fromkeys(map(number, (values.min(), values.max()))) if len(values) else ()
                )
                row[name] = " to ".join(ends)
        return row

    groups = rows.groupby(keys, sort=False) if keys else [((), rows)]
    return pd.DataFrame([describe(*group) for group in groups])


def show_statuses(results: "xarray.Dataset", rows: pd.DataFrame) -> None:
    for name, count in rows["status"].value_counts().items() if "status" in rows else ():
        say(f"{count:,} {name}. {Status[name].advice}")
        if name in ("NOT_CONVERGED", "NONFINITE"):
            for line in _explain_failures(rows, rows["status"] == name, run_columns(results)):
                say(f"  {line}")


def show_distances(results: "xarray.Dataset", exact: "xarray.Dataset | None") -> None:
    """How near each method's ξ is to the exact curve of the plot, if there is one."""
    if exact is None or "relaxation" not in exact or "relaxation" not in results:
        return
    optimal = exact["relaxation"].reset_coords(drop=True)
    if (set(exact.coords) & set(results.dims)) - set(optimal.dims):
        return  # the curve is for one value of an axis
    errors = abs(results["relaxation"] - optimal)
    if "algorithm" not in errors.dims:
        errors = errors.expand_dims(algorithm=[results["method"].item()])
    size = float(abs(optimal).max())
    for method in errors["algorithm"].values:
        error = float(errors.sel(algorithm=method).max())
        say(
            f"  {method}: ξ is within {error:.2g} of the exact curve, where |ξ| reaches {size:.2g}."
        )


def show_conflicts(rows: pd.DataFrame, arguments: Mapping[str, Any]) -> None:
    """A minimal conflict for each of the first INFEASIBLE problems. `arguments` are `sweep`'s."""
    if "status" not in rows or not (infeasible := rows["status"] == "INFEASIBLE").any():
        return
    labels: dict[str, list[Any]] = {}
    instances = listed(arguments["problem"], "instance", labels, None)
    keys = [key for key in rows if key in ("instance", "discount") or key.startswith("threshold.")]
    cases = rows.loc[infeasible, keys].drop_duplicates().to_dict("records") if keys else [{}]
    how = 'A [cost] section with name = "quadratic" and an alpha'
    advice = []
    for case in cases[:_CONFLICTS_SHOWN]:
        where = ", ".join(f"{key} = {_text(value)}" for key, value in case.items())
        problem = instances[labels["instance"].index(case.pop("instance")) if labels else 0]
        problem = apply_point(case, problem, cost=None, algorithm=None)[0]
        if names := minimal_conflict(problem):
            say(f"In conflict{f' at {where}' * bool(where)}: {', '.join(names)}.")
            advice.append(what_a_price_would_do(problem, names, how))
    if len(cases) > _CONFLICTS_SHOWN:
        say(f"The other {len(cases) - _CONFLICTS_SHOWN:,} infeasible problems were not analysed.")
    if arguments["cost"] is None:
        for text in dict.fromkeys(filter(None, advice)):
            say(text)


def _explain_failures(rows: pd.DataFrame, failed: pd.Series, columns: list[str]) -> Iterator[str]:
    """The settings on which failure most depends, and what to change first."""
    found = []
    for name in columns:
        values = rows[name]
        if values.nunique() > 12:
            if values.dtype.kind != "f":
                continue
            values = pd.qcut(values, 4, duplicates="drop")
        failure_rates = failed.groupby(values, observed=True).mean()
        if name != "seed" and (spread := failure_rates.max() - failure_rates.min()) >= 0.25:
            ends = (
                f"{failure_rates[at]:.0%} at {_text(at)}"
                for at in (failure_rates.idxmax(), failure_rates.idxmin())
            )
            found.append((spread, f"By {name}: {', but '.join(ends)}."))
    yield from (line for _, line in sorted(found, reverse=True)[:3])
    if "steps_taken" not in rows or "gap" not in rows or rows["gap"].isna().all():
        return
    steps = rows["steps_taken"][failed].max()
    if steps >= 100:
        gap = rows["gap"][failed].abs().median()
        longer = f"--set algorithm.steps={4 * steps} --overwrite"
        yield f"Their median gap is {gap:.1g}. To run for longer, add {longer}."


def _text(value: object) -> str:
    if isinstance(value, pd.Interval):
        return f"{max(value.left, 0) if value.right > 0 else value.left:.3g} to {value.right:.3g}"
    return number(value) if isinstance(value, float) else str(value)

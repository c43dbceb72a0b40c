"""Turning a config into the arguments of `sweep`."""

import functools
import inspect
import json
import pkgutil
import re
import sys
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rescrl_jax import problems
from rescrl_jax.algorithms import registry
from rescrl_jax.configs import schema
from rescrl_jax.configs.text import is_table, read_settings
from rescrl_jax.core.protocol import Algorithm
from rescrl_jax.core.schedule import SHAPES, Schedule
from rescrl_jax.files import require_known_format
from rescrl_jax.io.building import Asked, ModelFile, Reading, build_problem
from rescrl_jax.io.cmdp import CMDP
from rescrl_jax.io.function_model import explore
from rescrl_jax.io.sources import read_model
from rescrl_jax.io.text import naming
from rescrl_jax.model import checks
from rescrl_jax.model.costs import Cost, CustomCost, LinearCost, NoRelaxation, QuadraticCost
from rescrl_jax.model.environment import Environment
from rescrl_jax.model.limit_text import Limits, parse_limits
from rescrl_jax.model.memory import require_memory
from rescrl_jax.sweeps.points import OF_THE_PROBLEM

_PROBLEMS = {name: getattr(problems, name) for name in problems.__all__}
_COSTS = {
    "quadratic": QuadraticCost,
    "linear": LinearCost,
    "custom": CustomCost,
    "none": NoRelaxation,
}


@dataclass(frozen=True)
class SweepConfig:
    arguments: dict[str, Any]  # of `sweep`
    plot: schema.Plot
    text: str  # the settings after any overrides, as JSON
    optimum: Callable[[np.ndarray], Any] | None = None  # from values of α to the exact results


def load_config(path: Path, overrides: Sequence[str] = ()) -> SweepConfig:
    # As for a script, the modules beside it can be imported, and stay so for its lazy imports.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    with naming(path):
        settings = read_settings(path, overrides)
        require_known_format(settings.get("format_version", 1), schema.FORMAT_VERSION)
        config = schema.validated(schema.Config, settings, "")
        over = {name: _values(value, f"over.{name}") for name, value in config.over.items()}
        swept = _settings_of(over)
        _check_plot(config, over, swept)
        arguments = config.model_dump(exclude={"format_version", "plot"}) | {
            "problem": _axis(config.problem, functools.partial(_problem, path.parent)),
            "cost": _axis(config.cost, functools.partial(_cost, swept)),
            "algorithm": _axis(config.algorithm, functools.partial(_algorithm, swept)),
            "over": over,
            "metrics": {
                name: _imported(source, f"metrics.{name}")
                for name, source in config.metrics.items()
            },
            "devices": _devices(config.devices),
        }
        optimum = _known_optimum(config, swept)
    if config.plot.best and config.keep:  # a run that violates a constraint has not settled
        arguments["keep"] = [*config.keep, "history_violation", "relaxation"]
    return SweepConfig(arguments, config.plot, json.dumps(settings, default=str), optimum)


def _known_optimum(config: schema.Config, swept: Mapping[str, Any]) -> Callable[..., Any] | None:
    """The function that `plot.exact` names, with the problem's own keys."""
    if not isinstance(config.plot.exact, str):
        return None
    moved = [name for name in swept if name.partition(".")[0] in OF_THE_PROBLEM]
    if moved != ["alpha"] or not isinstance(config.problem, dict):
        raise ValueError("plot.exact names a function of α, so sweep α alone on one problem")
    function = _imported(config.plot.exact, "plot.exact")
    return functools.partial(function, **_without(config.problem, "name", "label"))


def _check_plot(config: schema.Config, over: dict[str, Any], swept: dict[str, Any]) -> None:
    """Before the sweep, so that no run is wasted on a picture that cannot be drawn."""
    plot = config.plot
    for key, axis, known in (
        ("x", plot.x, over | swept),
        ("best", plot.best, over.keys() - {"seed"}),
    ):
        if axis is not None and axis not in known:
            raise checks.unknown(f"axis for plot.{key}:", axis, known)
    if plot.variable == "loss" and not config.record_loss:
        raise ValueError('plot.variable = "loss" needs record_loss = true')
    histories = {}  # by key of the plot, the recorded variable that it needs
    if plot.best:
        histories["best"] = f"history_{plot.variable}"
    if plot.variable == "loss":
        histories["variable"] = "history_loss"
    if plot.against == "environment_steps":
        histories["against"] = f"history_{plot.against}"
    for key, name in histories.items():
        if config.record_every is None or (config.keep and name not in config.keep):
            raise ValueError(f"plot.{key} needs record_every, and {name} among what is kept")
    if plot.tuning_seeds is not None and not {*plot.tuning_seeds} < {*swept.get("seed", ())}:
        raise ValueError("plot.tuning_seeds must be some, and not all, of over.seed")
    if not plot.best:
        for key in {"bound", "tuning_seeds"} & plot.model_fields_set:
            warnings.warn(f"plot.{key} has no effect without plot.best", stacklevel=2)


def _axis(tables: schema.Tables | None, build: Callable[[dict[str, Any]], object]) -> object:
    """One item from a table. From an array of tables, a list, or a dict if any has a `label`."""
    if tables is None:
        return None
    if isinstance(tables, dict):
        return build(_without(tables, "label"))
    items = [_axis(table, build) for table in tables]
    if not any("label" in table for table in tables):
        return items
    labels = [str(table.get("label", table.get("name", table.get("file")))) for table in tables]
    if len(set(labels)) < len(labels):
        raise ValueError(f"the labels {labels} repeat")
    return dict(zip(labels, items, strict=True))


def _settings_of(over: Mapping[str, Any]) -> dict[str, Any]:
    """Some values of each swept setting, whether it is an axis or a column of one."""
    swept: dict[str, Any] = {}
    for name, values in over.items():
        first = values[0] if isinstance(values, list) and values else values
        swept |= first if isinstance(first, dict) else {name: values}
    return swept


def _values(given: Any, place: str) -> Any:
    """An entry of [over], with each spacing in it replaced by its values."""
    if is_table(given):
        return {name: _values(column, f"{place}.{name}") for name, column in given.items()}
    if not isinstance(given, dict):
        return given
    spacing = schema.validated(schema.Spacing, given, f"{place}.")
    count = checks.whole(spacing.count, f"{place}.count", least=1)
    require_memory(24 * count, place, "Sweep fewer values")
    if spacing.start is None and spacing.stop is None and not spacing.log and spacing.seed is None:
        return np.arange(count)
    if spacing.start is None or spacing.stop is None:
        raise ValueError(f"{place} needs both a start and a stop")
    if spacing.log:
        checks.positive([spacing.start, spacing.stop], f"{place}: log spacing's (start, stop)")
    ends = spacing.start, spacing.stop
    values = np.geomspace(*ends, count) if spacing.log else np.linspace(*ends, count)
    if spacing.seed is not None:
        # Each column has a stream of its own, so one seed serves them all.
        entropy = checks.whole(spacing.seed, f"{place}.seed"), zlib.crc32(place.encode())
        start, stop = spacing.start, spacing.stop
        share = np.random.default_rng(entropy).random(count)
        values = start * (stop / start) ** share if spacing.log else start + (stop - start) * share
    # So that 0.1 is the 0.1 that a user types in `.sel`.
    return np.array([float(f"{value:.14g}") for value in values])


def _devices(numbers: list[int] | None) -> list[jax.Device] | None:
    if numbers is None:
        return None
    local = jax.local_devices()
    return [local[checks.whole(n, "a number in devices", 0, len(local) - 1)] for n in numbers]


def _problem(folder: Path, table: dict[str, Any]) -> Any:
    if "function" in table:
        return _function_problem(schema.validated(schema.FunctionProblem, table, "problem."))
    if "gymnasium" in table:
        return _gymnasium_problem(schema.validated(schema.GymnasiumProblem, table, "problem."))
    if "file" not in table:
        if isinstance(seeds := table.get("seed"), list | dict):
            seeds = [checks.whole(seed, "problem.seed") for seed in _values(seeds, "problem.seed")]
            return {seed: _problem(folder, table | {"seed": seed}) for seed in seeds}
        return _named_problem(table)
    return _file_problem(folder, schema.validated(schema.FileProblem, table, "problem."))


def _named_problem(table: dict[str, Any]) -> CMDP:
    """A built-in problem is discounted. Another criterion and thresholds are applied afterwards."""
    is_built_in = ":" not in str(table.get("name")) and table.get("name") != "tracking"
    criterion_keys = ("horizon", "long_run", "final_reward", "thresholds") if is_built_in else ()
    asked = {key: table[key] for key in criterion_keys if key in table}
    problem = _call(_PROBLEMS, _without(table, *asked), "problem", over={})
    if asked.get("horizon") is None and not asked.get("long_run") and "final_reward" not in asked:
        return problem.replace(thresholds=asked["thresholds"]) if "thresholds" in asked else problem
    return problem.replace(discount=table.get("discount", 1), **asked)


def _gymnasium_problem(given: schema.GymnasiumProblem) -> Environment:
    """Gymnasium has ids of the form "module:Name-v0" too, which are no Python names."""
    make = _from_toml(given.gymnasium)
    options = given.model_dump(include={"horizon", "minimize", "maximize", "workers", "version"})
    return Environment.from_gymnasium(
        make,
        constraints=_limits(given).joined({}),
        evaluation_episodes=given.evaluation_episodes,
        **options,
    )


def _file_problem(folder: Path, given: schema.FileProblem) -> CMDP:
    path = folder / given.file
    reading = Reading(
        terminal=given.terminal,
        decimal=given.decimal,
        horizon=given.horizon,
        query=given.query,
        constants=given.constants,
        soft=given.soft,
        is_log=given.log,
        long_run=given.long_run,
        columns=given.columns,
        drop_unlogged=given.drop_unlogged,
    )
    with naming(path):
        model = read_model(path, reading)
        return _built(model, given, start=given.start, action_first=given.action_first)


def _function_problem(given: schema.FunctionProblem) -> CMDP:
    model = explore(
        outcomes=_imported(given.function, "problem.function"),
        start=_from_toml(given.start),
        actions=_each_from_toml(given.actions),
        terminal=_each_from_toml(given.terminal),
        rates=_from_toml(given.rates),
        asked=_asked(given),
        max_states=given.max_states,
    )
    return _built(model, given, start=None, action_first=False)


def _from_toml(value: object) -> Any:
    """An array becomes a tuple, which can be a label, and "module:name" is imported."""
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", value):
        return _imported(value, "problem")
    return tuple(map(_from_toml, value)) if isinstance(value, list) else value


def _each_from_toml(value: object) -> Any:
    """Like `_from_toml`, but the outermost array stays a list of labels."""
    return list(map(_from_toml, value)) if isinstance(value, list) else _from_toml(value)


def _asked(given: schema.ProblemTable) -> Asked:
    return Asked(
        given.discount, given.horizon, given.long_run, given.final_reward, given.must_reach or None
    )


def _built(
    model: ModelFile, given: schema.ProblemTable, *, start: list[str] | None, action_first: bool
) -> CMDP:
    constraints = _limits(given, given.per_step).joined(model.constraints)
    return build_problem(
        CMDP, model, _asked(given), constraints, start, given.minimize, given.maximize, action_first
    )


def _limits(given: schema.Signals, per_step: Sequence[str] = ()) -> Limits:
    limits = parse_limits(given.constraints, given.hard, per_step, given.scale, given.relative)
    if limits.thresholds:
        name = next(iter(limits.thresholds))
        raise ValueError(f"{name!r} has several thresholds: put threshold.{name} under [over]")
    return limits


def _cost(over: Mapping[str, Any], table: dict[str, Any]) -> Cost:
    if "fn" in table:
        table = table | {"fn": _imported(table["fn"], "cost.fn")}
    return _call(_COSTS, {"name": "quadratic"} | table, "cost", over)


def _algorithm(over: Mapping[str, Any], table: dict[str, Any]) -> Algorithm:
    table = dict(table)
    for key in ("proximal", "published", "share_network"):
        if not isinstance(table.get(key, False), bool):
            raise ValueError(f"algorithm.{key} is {table[key]!r}, but must be true or false")
    if isinstance(table.get("schedule"), dict):
        table["schedule"] = _schedule(over, table["schedule"])
    if isinstance(table.get("algorithm"), dict):
        table["algorithm"] = _algorithm(over, table["algorithm"])
    for key in ("optimizer", "multiplier_optimizer", "policy", "network"):
        if isinstance(name := table.get(key), str):
            table[key] = _imported(name if ":" in name else f"optax:{name}", f"algorithm.{key}")
    named = registry.find(table.get("name"))
    # Only the one that is named need be imported, unless the others are to be listed.
    known = {entry.label: entry.load() for entry in ([named] if named else registry.ALGORITHMS)}
    return _call(known, table, "algorithm", over)


def _schedule(over: Mapping[str, Any], table: dict[str, Any]) -> Any:
    if str(table.get("name")) in SHAPES:
        # A swept parameter may be left out of the table, so its first value stands in.
        parts = (name.partition(".") for name in over)
        swept = [parameter for kind, _, parameter in parts if kind == "schedule"]
        stand_ins = {name: np.ravel(over[f"schedule.{name}"])[0] for name in swept}
        return Schedule(table["name"], **stand_ins | _without(table, "name"))
    from optax import schedules

    known = {name: getattr(schedules, name) for name in dir(schedules) if name[0] != "_"}
    return _call(known, table, "algorithm.schedule", over={})


def _call(
    known: Mapping[str, Any], table: dict[str, Any], place: str, over: Mapping[str, Any]
) -> Any:
    """Call what `name` names with the table's other keys. A swept argument may be left out."""
    name = str(table.get("name"))
    arguments = _without(table, "name")
    if "name" not in table:
        raise ValueError(f"{place} needs a name, one of: {', '.join(known)}")
    spellings = {**{make.__name__: make for make in known.values() if callable(make)}, **known}
    if ":" not in name and name not in spellings:
        raise checks.unknown(f"{place}.name", name, known)
    make = spellings.get(name) or _imported(name, f"{place}.name")
    declared = inspect.signature(make).parameters.values()
    parameters = {p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any_key = any(p.kind is p.VAR_KEYWORD for p in declared)
    for key in arguments:
        if key not in parameters and not takes_any_key:
            raise checks.unknown("key", f"{place}.{key}", [f"{place}.{p}" for p in parameters])
    for key, parameter in parameters.items():
        if key not in arguments and parameter.default is parameter.empty:
            if not np.size(over.get(key, [])):
                raise ValueError(f"{place} {name!r} needs the key {key!r}")
            arguments[key] = checks.finite(over[key], f"over.{key}").flat[0].item()
    try:
        return make(**arguments)
    except TypeError as error:
        raise ValueError(f"{place} {name!r} has a value of the wrong type: {error}") from None


def _without(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _imported(name: object, place: str) -> Any:
    try:
        return pkgutil.resolve_name(str(name))
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"{place}: cannot import {name!r}, as module:name: {error}") from None

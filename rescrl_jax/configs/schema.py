"""The keys of a config, and their types."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from rescrl_jax.model import checks

FORMAT_VERSION = 1


def _as_texts(given: object) -> list[str]:
    return [str(label) for label in (given if isinstance(given, list) else [given])]


Labels = Annotated[list[str], BeforeValidator(_as_texts)]


class _StrictTable(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


_Schema = TypeVar("_Schema", bound=_StrictTable)


class Signals(_StrictTable):
    """The keys that state the objective and the constraints."""

    horizon: int | None = None
    constraints: Labels = []
    hard: Labels = []
    scale: dict[str, float] = {}
    relative: bool = False
    minimize: str | None = None
    maximize: str | None = None


class GymnasiumProblem(Signals):
    gymnasium: str  # an id, or the "module:function" that makes one environment
    evaluation_episodes: int | None = None
    workers: int | None = None
    version: str | None = None


class ProblemTable(Signals):
    """The keys that a problem from a file and one from a function share."""

    discount: float | None = None
    long_run: bool = False
    final_reward: dict[str, float] | list[float] | None = None
    per_step: Labels = []
    must_reach: Labels = []


class FileProblem(ProblemTable):
    file: str
    start: Labels = []
    terminal: Labels | bool = []
    decimal: Literal[".", ","] | None = None
    action_first: bool = False
    query: str | None = None
    constants: dict[str, Any] | str | None = None
    soft: bool = False
    log: bool = False
    columns: dict[str, str] = {}
    drop_unlogged: bool = False


class FunctionProblem(ProblemTable):
    """An array that stands for a state or an action is a tuple, and "module:name" is imported."""

    function: str
    start: Any
    actions: list[Any] | str
    rates: bool | str = False
    terminal: list[Any] | bool | str = False
    max_states: int = 1_000_000


class Spacing(_StrictTable):
    """Evenly spaced values, or with a seed random ones. With only a count they are 0, 1, 2, …"""

    count: int
    start: float | None = None
    stop: float | None = None
    log: bool = False
    seed: int | None = None


class Plot(_StrictTable):
    title: str = ""
    x: str | None = None
    log: bool | None = None
    exact: bool | str = True  # or module:function, for an environment whose optimum is known
    band: Literal["range", "confidence"] = "range"
    best: str | None = None  # compare the methods, each at its best value on this axis
    bound: float = 1e-6  # the gap that they are to reach
    tuning_seeds: list[int] | None = None
    variable: Literal["gap", "loss"] = "gap"  # of the history
    against: Literal["step", "environment_steps"] | None = None  # the history's x axis


Tables = dict[str, Any] | list[dict[str, Any]]


class Config(_StrictTable):
    format_version: int = FORMAT_VERSION
    problem: Tables
    cost: Tables | None = None
    algorithm: Tables | None = None
    over: dict[str, Any] = {}
    record_every: int | None = None
    average: bool = False
    record_average: bool = False
    record_loss: bool = False
    metrics: dict[str, str] = {}  # each as module:function
    stop_early: bool = False
    keep: list[str] | None = None
    dtype: Literal["float64", "float32"] | None = None
    batch_size: int | None = None
    devices: list[int] | None = None
    plot: Plot = Plot()


def validated(kind: type[_Schema], table: dict[str, Any], place: str) -> _Schema:
    """`place` is the table's dotted name with its last dot, or empty for the top level."""
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        # A mistyped key comes first, as it may be why another is missing.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise _explained(kind, place, first["loc"], first) from None


def _explained(
    kind: type[_StrictTable], place: str, keys: Sequence[Any], error: Mapping[str, Any]
) -> ValueError:
    key, *inner = keys
    if error["type"] == "extra_forbidden" and not inner:
        return checks.unknown("key", place + key, [place + name for name in kind.model_fields])
    if inner and isinstance(table := kind.model_fields[key].default, _StrictTable):
        return _explained(type(table), f"{place}{key}.", inner, error)
    given = "" if error["type"] == "missing" else f" is {error['input']!r}"
    return ValueError(f"{place}{key}{given}: {error['msg'].lower()}")

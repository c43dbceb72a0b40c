"""The warm start of a sweep: which of its runs starts which, and its history."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rescrl_jax.algorithms import registry
from rescrl_jax.core.changes import changes_of
from rescrl_jax.core.recording import CUMULATIVE
from rescrl_jax.core.solution import LearnedPoint, Point
from rescrl_jax.core.starts import Learnt, training_in
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.labels import Labels, as_texts
from rescrl_jax.model.matching import fitted_policies, labels_of

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True)
class Earlier:
    results: "xarray.Dataset"
    constraints: list[str]  # the later sweep's, in its order
    axes: tuple[str, ...]  # that tell its runs apart
    source: np.ndarray  # in the later grid's shape, the number of the run that starts each

    @classmethod
    def of(
        cls,
        results: Any,
        axes: Mapping[str, Any],
        columns: Mapping[str, np.ndarray],
        constraints: Sequence[str],
    ) -> "Earlier":
        """`axes` has the labels of each axis of the later grid, or None for one that it lacks."""
        if not hasattr(results, "data_vars"):
            raise ValueError(f"start must be a Dataset from sweep, not a {type(results).__name__}")
        for name in ("relaxation", "multiplier", "steps_taken"):
            _require_kept(results, name)
        known = results["constraint"].values.tolist() if "constraint" in results.dims else None
        if known is None or set(known) != set(constraints):
            raise ValueError(
                f"the start's constraints are {known}, but must be {list(constraints)}"
            )
        results = results.transpose(..., "state", "action", missing_dims="ignore")
        earlier_axes = tuple(map(str, results["steps_taken"].dims))
        shape = [1 if labels is None else len(labels) for labels in axes.values()]
        positions = []
        for name in earlier_axes:
            along = _positions(results, name, axes.get(name), columns)
            on_its_axis = [-1 if other == name else 1 for other in axes]
            positions.append(np.broadcast_to(along.reshape(on_its_axis), shape))
        numbers = np.arange(results["steps_taken"].size).reshape(results["steps_taken"].shape)
        return cls(
            results,
            list(constraints),
            earlier_axes,
            np.broadcast_to(numbers[tuple(positions)], shape),
        )

    def rows(self, name: str, runs: np.ndarray) -> np.ndarray:
        """A variable's values in the runs that start these, by the later sweep's constraints."""
        variable = self.results[name].transpose(*self.axes, ...)
        if "constraint" in variable.dims:
            variable = variable.sel(constraint=self.constraints)
        values = variable.values
        return values.reshape(self._count, *values.shape[len(self.axes) :])[self.source.flat[runs]]

    def last_record(self, name: str, runs: np.ndarray) -> np.ndarray:
        """With an axis of one step. It is 0 for a run that has no record."""
        rows = self.rows(name, runs)
        rows = np.concatenate([np.zeros((len(rows), 1, *rows.shape[2:])), rows], axis=1)
        from_the_end = np.argmax(~np.isnan(rows[:, ::-1]), axis=1, keepdims=True)
        return np.take_along_axis(rows[:, ::-1], from_the_end, axis=1)

    @property
    def _count(self) -> int:
        return self.results["steps_taken"].size

    @functools.cached_property
    def steps(self) -> np.ndarray:
        """In the later grid's shape, the steps behind each start. A direct method takes none."""
        taken = self.results["steps_taken"]
        entries = map(registry.find, np.unique(self.results["method"]))
        direct = [entry.label for entry in entries if entry and entry.is_direct]
        taken = taken.where(~self.results["method"].isin(direct), 0).transpose(*self.axes)
        return taken.values.ravel()[self.source]

    @functools.cached_property
    def end(self) -> int:
        """The step at which the later sweep begins."""
        recorded = self.results["step"].values if "step" in self.results.dims else ()
        return int(max([self.steps.max(), *recorded]))

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """In the later grid's shape, of all that each run takes from its start."""
        names = [name for name in (*LearnedPoint._fields, "steps_taken") if name in self.results]
        _, runs, inverse = np.unique(self.source, return_index=True, return_inverse=True)
        by_run = zip(*(self.rows(name, runs).astype(float) for name in names), strict=True)
        contents = (b"".join(part[~np.isnan(part)].tobytes() for part in run) for run in by_run)
        digests = np.array([hashlib.sha256(content).hexdigest() for content in contents])
        return digests[inverse].reshape(self.source.shape)

    def varies_along(self, dimension: int) -> bool:
        return bool((self.digests != self.digests.take([0], dimension)).any())

    def learnt(self, runs: np.ndarray) -> Learnt | None:
        if "parameters" not in self.results:
            return None
        texts = set(self.rows("trained_on", runs)) if "trained_on" in self.results else {""}
        trainings = [training_in(text, self._labels) for text in texts]
        layouts = set(self.rows("parameter_layout", runs))
        return Learnt(self.rows("parameters", runs), layouts, trainings)

    @functools.cached_property
    def _labels(self) -> Labels:
        return labels_of(self.results)

    def point(self, runs: np.ndarray, problem: Constrained) -> Point:
        """Of runs on this problem, to which the policies are fitted. Overflowed ones stay NaN."""
        policies: Any = problem.policy_shape and self._policies(runs, problem)
        return Point(policies, self.rows("relaxation", runs), self.rows("multiplier", runs))  # type: ignore[arg-type]

    def _policies(self, runs: np.ndarray, problem: Any) -> np.ndarray:
        _require_kept(self.results, "policy")
        tables = self.rows("policy", runs).astype(float)
        tables = tables.reshape(len(runs), -1, *tables.shape[-2:])  # with an axis of time
        labels = self._labels
        if "instance" in self.axes and "action_name" in self.results.coords:
            source = np.unravel_index(self.source.flat[runs[0]], self.results["steps_taken"].shape)
            labels = labels_of(self.results.isel(instance=source[self.axes.index("instance")]))
        try:
            tables = fitted_policies(problem, labels, tables)
        except ValueError as error:
            raise ValueError(str(error).replace("the policy", "the start's policy", 1)) from None
        if problem.action_mask is not None and (tables * ~problem.action_mask > 0).any():
            raise ValueError("the start's policy takes an action that is now unavailable")
        return tables

    def followed_by(self, later: "xarray.Dataset") -> "xarray.Dataset":
        """The later results, whose steps count on and whose history begins with this one."""
        changes = json.dumps([*changes_of(self.results), self.end])
        later = later.assign_attrs(changes=changes)
        if "step" not in later.dims:
            return later
        later = later.assign_coords(step=later["step"] + self.end)
        if "step" not in self.results.dims:
            return later
        count = self.results.sizes["step"]
        joined = later.reindex(step=np.append(self.results["step"], later["step"]))
        for name in filter(functools.partial(self._continues_in, later), map(str, later)):
            history = joined[name].values
            rows = history.reshape(
                self.source.size, *history.shape[joined[name].dims.index("step") :]
            )
            rows[:, :count] = self.rows(name, np.arange(self.source.size))
            if name.removeprefix("history_") in CUMULATIVE:
                rows[:, count:] += self.last_record(name, np.arange(self.source.size))
            joined[name].values = rows.reshape(history.shape)
        return joined

    def _continues_in(self, later: "xarray.Dataset", name: str) -> bool:
        """Whether both have this history, with the same labels."""
        if name not in self.results or "step" not in later[name].dims:
            return False
        old, new = self.results[name], later[name]
        if "constraint" in old.dims:
            old = old.sel(constraint=self.constraints)
        inner = new.dims[new.dims.index("step") + 1 :]
        return old.ndim == len(self.axes) + 1 + len(inner) and all(
            as_texts(old[dimension].values.tolist()) == as_texts(new[dimension].values.tolist())
            for dimension in inner
        )


def _require_kept(results: "xarray.Dataset", name: str) -> None:
    if name not in results:
        raise ValueError(f"the start has no {name!r}, which the earlier sweep must keep")


def _positions(
    results: "xarray.Dataset", axis: str, labels: Any, columns: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Where the start has each label of one of its axes."""
    earlier = results[axis].values
    if labels is None:
        if len(earlier) > 1:
            raise ValueError(
                f"the start has the axis {axis!r}, which this sweep lacks. Sweep over it again, or "
                f"choose one of its runs with .sel({axis}=...)"
            )
        return np.zeros(1, int)
    positions = results.indexes[axis].get_indexer(list(labels))
    if (positions < 0).any():
        missing = np.asarray(labels).tolist()[positions.argmin()]
        raise ValueError(
            f"the start has no run with {axis} = {missing!r}. To start every value from one of its "
            f"runs, pass start=results.isel({axis}=0, drop=True)"
        )
    for name, values in columns.items():
        is_its_column = name in results.coords and results[name].dims == (axis,)
        if is_its_column and not np.array_equal(results[name].values[positions], values):
            raise ValueError(f"the start has other values of {name!r} along the axis {axis!r}")
    return positions

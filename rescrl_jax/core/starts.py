"""Fitting a warm start to a problem, for `solve` and for a batch of a sweep's runs."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from rescrl_jax.aliases import AnyArray, PyTree
from rescrl_jax.batching.pytrees import size_of
from rescrl_jax.core.kinds.kind import Training
from rescrl_jax.core.kinds.registry import kind_of
from rescrl_jax.core.methods import Method
from rescrl_jax.core.parameters import have_same_arrays, shapes_of, unflattened
from rescrl_jax.core.solution import LearnedPoint, Point, Start
from rescrl_jax.model import checks
from rescrl_jax.model.constrained import Constrained
from rescrl_jax.model.labels import Labels, numbering_of
from rescrl_jax.model.matching import fitted_by_constraint, has_constraints, labels_of


def training_in(text: str | None, labels: Labels) -> Training:
    """Results of format 3 and earlier have no such text, so their labels stand in for it."""
    if text:
        return Training(**json.loads(text))
    return Training(list(labels.constraints or ()), numbering_of(labels.states, labels.actions))


def trained_on(run: Any) -> str | None:
    """The text of the `Training` of a `Solution`, or of one run of a Dataset."""
    return run["trained_on"].item() if hasattr(run, "trained_on") else labels_of(run).trained_on


class Learnt(NamedTuple):
    """The parameters of one or more runs."""

    vectors: AnyArray  # (..., parameter), which may be padded
    layouts: Collection[str]  # the distinct ones. That of a run with no parameters is ""
    trainings: Collection[Training]

    def fit(self, problem: Constrained, shapes: PyTree) -> bool:
        """Whether they mean the same for a learner whose own have these shapes."""
        if shapes is None or not all(self.layouts):
            return False
        numbering = kind_of(problem).numbering()
        if numbering and any(training.numbering != numbering for training in self.trainings):
            return False
        return all(have_same_arrays(shapes_of(layout), shapes) for layout in self.layouts)


def start_for(
    problem: Constrained,
    method: Method,
    labels: Labels,
    point: Point,
    learnt: Learnt | None,
    shapes: PyTree,
) -> Start:
    """`point` has its policy fitted already. `learnt` is None unless it fits `shapes`."""
    names = problem.constraint_names
    if not has_constraints(names, labels, point.relaxation):
        found = "others" if labels.constraints is None else list(labels.constraints)
        raise ValueError(f"the warm start's constraints are {found}, but must be {list(names)}")
    duals = (fitted_by_constraint(names, labels, values) for values in point[1:])
    point = Point(point.policy, *duals)
    if learnt is None:
        if point.policy is not None:
            return point
        raise ValueError(
            f"the warm start has no parameters of the names and shapes that {method.name} has "
            "on this environment. It must come from the same network, observations and actions, "
            "and have the same value of share_network."
        )
    for training in learnt.trainings if kind_of(problem).is_neural(method) else ():
        if training.constraints and training.constraints != list(names):
            raise ValueError(
                f"the warm start's parameters were trained with the constraints in the order "
                f"{training.constraints}, and may depend on it. List them in that order."
            )
    vectors = learnt.vectors[..., : size_of(shapes)]
    if (check := getattr(method.algorithm, "check_start", None)) and not checks.is_traced(vectors):
        for vector in np.asarray(vectors).reshape(-1, size_of(shapes)):
            check(problem, unflattened(vector, shapes))
    return LearnedPoint(*point, vectors)

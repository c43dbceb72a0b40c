"""Judging a run's iterates, and putting them together as records and answers.

On a tabular problem the judge is the certificate, which depends on no method. So one compiled
program serves every method, record, check and end of a sweep. The functions that only rearrange
fields take NumPy or JAX arrays, with any leading axes.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from rescrl_jax.aliases import Scalar
from rescrl_jax.core.certificate import best_actions
from rescrl_jax.core.kinds.kind import Judging, Subject
from rescrl_jax.core.loop import Iterate, Setup, Sums, checked_metrics, loss_of
from rescrl_jax.core.parameters import unflattened
from rescrl_jax.core.recording import LOSSES
from rescrl_jax.core.solution import Average, History, Solution, in_threshold_units
from rescrl_jax.model.checks import array_module
from rescrl_jax.model.cost_choice import for_chosen
from rescrl_jax.model.criteria.criterion import Compiled
from rescrl_jax.model.policies import policy_of
from rescrl_jax.model.scaled_cost import ScaledCost


class Judged(NamedTuple):
    solution: Solution  # with no policy, as the subject has that
    metrics: dict[str, Array]  # the user's, and the loss


def judge(
    setup: Setup,
    subject: Subject,
    metrics: Iterable[tuple[str, Callable[[Solution], Scalar]]] = (),
    *,
    is_answer: bool,
) -> Judged:
    """`setup.algorithm` may be None if the problem has a certificate."""
    if subject.parameters is not None:
        shapes = jax.eval_shape(Setup.first_parameters, setup)
        subject = subject._replace(parameters=unflattened(subject.parameters, shapes))
    key = setup.judging_key
    key = None if key is None else jax.random.fold_in(key, 0 if is_answer else subject.steps)

    def under(cost: ScaledCost) -> Solution:
        judging = Judging(cost, setup.algorithm, key, is_answer, setup.differentiable)
        return setup.kind.judge(subject, judging)

    solution = for_chosen(under, setup.cost)

    shown = in_threshold_units(setup.problem, solution)
    shown = shown.replace(policy=subject.policy, steps_taken=subject.steps)
    values = {name: metric(shown) for name, metric in metrics}
    if setup.optimum is not None:
        if taken := values.keys() & LOSSES:
            raise ValueError(f"the metric {taken.pop()!r} needs another name beside record_loss")
        constraints = setup.problem.constraints
        slack = constraints.signs * solution.constraint_values - constraints.bounds
        values["loss"] = loss_of(setup, solution.reward_value, slack)
    return Judged(solution.replace(policy=None), checked_metrics(values))


def mean_subject(setup: Setup, subject: Subject, mean: Sums) -> Subject:
    criterion = lax.stop_gradient(setup.problem).evaluator
    policy = mean_policy(criterion, mean.visits, lax.stop_gradient(mean.multiplier))
    return with_mean(subject, policy.reshape(setup.shape), mean)


def mean_policy(criterion: Compiled, visits: Array, multiplier: Array) -> Array:
    """The policy with the mean occupancy measure, which acts greedily where that is 0."""
    return policy_of(visits, best_actions(criterion, multiplier), criterion.xp)


def with_mean(subject: Subject, policy: Array, mean: Sums) -> Subject:
    guess = None if subject.guess is None else 0 * subject.guess
    return subject._replace(
        policy=policy, relaxation=mean.relaxation, multiplier=mean.multiplier, guess=guess
    )


def average_of(subject: Subject, judged: Judged, mean: Sums) -> Average:
    """`subject` is the `mean_subject`."""
    fields = _shared_fields(judged.solution, Average)
    fields |= {"policy": subject.policy, "cost": mean.cost}
    return Average(**fields)


def record_of(
    iterate: Iterate, judged: Judged | None, average: Average | None, policies: bool
) -> History:
    """What has not been judged is None."""
    subject = iterate.subject
    fields = _shared_fields(judged.solution if judged else subject, History)
    fields |= {
        "policy": subject.policy if policies else None,
        "relaxation_min": iterate.block_min,
        "relaxation_max": iterate.block_max,
        "average": average and dataclasses.replace(average, policy=None),  # type: ignore[arg-type]
        "metrics": iterate.metrics | (judged.metrics if judged else {}) or None,
    }
    return History(**fields)


def answer_of(iterate: Iterate, solution: Solution) -> Solution:
    """The last iterate's judged solution, with the fields that describe the run."""
    xp = array_module(iterate.window_min, solution.relaxation)
    return solution.replace(
        policy=iterate.subject.policy,
        relaxation_min=xp.minimum(iterate.window_min, solution.relaxation),
        relaxation_max=xp.maximum(iterate.window_max, solution.relaxation),
        steps_taken=iterate.steps_taken,
        parameters=iterate.parameters,
    )


def _shared_fields(source: object, kind: type) -> dict[str, Any]:
    return {field.name: getattr(source, field.name, None) for field in dataclasses.fields(kind)}

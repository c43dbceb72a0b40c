"""Sampling trajectories, for users."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax import Array

from rescrl_jax.model import checks
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.evaluation import checked_policy
from rescrl_jax.model.interface import by_rows
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.sampling import earned_on, from_the_start
from rescrl_jax.model.steps import Timed


class Trajectories(NamedTuple):
    states: Array  # (trajectory, step)
    actions: Array  # (trajectory, step)
    rewards: Array  # (trajectory, step), not discounted
    signals: Array  # (trajectory, step, constraint) in the user's signs


def sample_trajectories(
    problem: CMDP, policy: Any, key: Array, trajectories: int, horizon: int
) -> Trajectories:
    """Play a policy for `horizon` steps from the start distribution, so many times.

    A signal that was given by transition earns what the move that was made does. The last step of
    a finite horizon also earns the final values of the state that it leads to.

    >>> import rescrl_jax as rc
    >>> problem, stay = rc.problems.three_locations(), [[1, 0]] * 3
    >>> played = rc.sample_trajectories(problem, stay, jax.random.key(0), 5, 10)
    >>> played.signals.shape, bool((played.states[:, -1] > 0).all())
    ((5, 10, 2), True)
    """
    checks.require_key(key)
    trajectories = checks.whole(trajectories, "trajectories", least=1)
    horizon = checks.whole(horizon, "horizon", 1, problem.horizon or 2**31 - 1)
    needed = 8 * trajectories * horizon * (8 + 2 * len(problem.constraint_names))
    require_memory(needed, "the trajectories", "Sample fewer at a time")
    policy, problem = checked_policy(problem, policy)[1], on_device(problem._unlabelled(True))
    return _sample(dataclasses.replace(problem, _sampler=None), policy, key, trajectories, horizon)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _sample(problem: CMDP, policy: Array, key: Array, count: int, horizon: int) -> Trajectories:
    if timed := problem._timed:  # or else the rows would hold the final values' expectation
        problem = dataclasses.replace(problem, _timed=Timed(timed.signals, 0 * timed.final))
    model, policy = by_rows(problem)._criterion, policy.reshape(-1, problem.num_actions)
    path = from_the_start(model, policy, key, count, horizon)
    earned = earned_on(model, path, key)
    if timed and horizon == problem.horizon:
        earned = earned.at[-1].add(problem.discount * timed.final[path.last % problem.num_states])
    earned = earned.swapaxes(0, 1)
    signals = earned[..., 1:] * problem._signs[None, None] + 0.0
    return Trajectories(path.states.T % problem.num_states, path.actions.T, earned[..., 0], signals)

"""Sampling trajectories, for users."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rescrl_jax.batching.pytrees import pytree
from rescrl_jax.model import checks
from rescrl_jax.model.evaluation import checked_policy
from rescrl_jax.model.labels import Names, action_labels, labels_at
from rescrl_jax.model.matching import PolicyLike
from rescrl_jax.model.memory import require_memory
from rescrl_jax.model.precision import on_device
from rescrl_jax.model.problem import Problem, require_table
from rescrl_jax.model.sampling import earned_on, from_the_start
from rescrl_jax.model.steps import Timed

if TYPE_CHECKING:
    import pandas


@pytree
@dataclasses.dataclass(frozen=True)
class Trajectories:
    """The sampled states, actions, rewards and constraint signals."""

    states: Array  # (trajectory, step)
    actions: Array  # (trajectory, step)
    rewards: Array  # (trajectory, step), not discounted
    signals: Array  # (trajectory, step, constraint) in the user's signs
    next_states: Array  # (trajectory, step)
    # Of the states, the actions and the constraints.
    _names: tuple[Names, Names, Sequence[str]] = dataclasses.field(
        metadata={"static": True}, repr=False
    )

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each step, with the problem's own labels. `CMDP.from_log` reads it."""
        import pandas

        states, actions, constraints = self._names
        steps = self.states.shape[-1]
        count = np.size(self.states) // steps
        episode, step = np.divmod(np.arange(count * steps), steps)
        columns = {"episode": episode, "step": step, "state": labels_at(states, self.states)}
        columns["action"] = action_labels(actions, self.states, self.actions)
        columns["next_state"] = labels_at(states, self.next_states)
        columns["reward"] = np.ravel(self.rewards)
        if taken := columns.keys() & constraints:
            raise ValueError(f"the constraint name {taken.pop()!r} clashes with another column")
        signals = np.reshape(self.signals, (count * steps, len(constraints)))
        return pandas.DataFrame(columns | dict(zip(constraints, signals.T, strict=True)))


def sample_trajectories(
    problem: Problem, policy: PolicyLike, key: Array, trajectories: int, horizon: int
) -> Trajectories:
    """Sample `trajectories` rollouts of `horizon` steps from the initial distribution.

    A per-transition signal takes the value of the sampled transition. The last step of a finite
    horizon also earns the final values of the state that it leads to.

    >>> import rescrl_jax as rc
    >>> problem, stay = rc.problems.three_locations(), [[1, 0]] * 3
    >>> played = rc.sample_trajectories(problem, stay, jax.random.key(0), 5, 10)
    >>> played.signals.shape, bool((played.states[:, -1] > 0).all())
    ((5, 10, 2), True)
    """
    require_table(problem, "sample_trajectories")
    checks.require_key(key)
    trajectories = checks.whole(trajectories, "trajectories", least=1)
    horizon = checks.whole(horizon, "horizon", least=1, most=problem.horizon or 2**31 - 1)
    needed = 8 * trajectories * horizon * (8 + 2 * len(problem.constraint_names))
    require_memory(needed, "the trajectories", "Sample fewer at a time")
    names = problem.state_names, problem.action_names, problem.constraint_names
    _, policy = checked_policy(problem, policy)
    problem = on_device(problem.unlabelled(samples=True))
    problem = dataclasses.replace(problem, _sampler=None)
    states, actions, rewards, signals, last = _sample(problem, policy, key, trajectories, horizon)
    next_states = jnp.concatenate([states[..., 1:], last[..., None]], axis=-1)
    return Trajectories(states, actions, rewards, signals, next_states, names)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _sample(
    problem: Problem, policy: Array, key: Array, count: int, horizon: int
) -> tuple[Array, ...]:
    if timed := problem._timed:  # or else the rows would hold the final values' expectation
        problem = dataclasses.replace(problem, _timed=Timed(timed.signals, 0 * timed.final))
    model = problem.by_rows().evaluator
    policy = policy.reshape(-1, problem.num_actions)
    path = from_the_start(model, policy, key, count, horizon)
    states, actions = path.states.T, path.actions.T
    last = path.last % problem.num_states
    if model.outcomes:
        earned = earned_on(model, path, key).swapaxes(0, 1)
    else:
        earned = model.signals[states, actions]
    if timed and horizon == problem.horizon:
        final = timed.final[path.last % problem.num_states]
        earned = earned.at[:, -1].add(problem.discount * final)
    signals = earned[..., 1:] * problem.constraints.signs[None, None] + 0.0  # turns −0 into 0
    return states % problem.num_states, actions, earned[..., 0], signals, last

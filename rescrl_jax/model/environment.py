"""A simulator, with constraints on the expected totals of an episode."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from rescrl_jax.aliases import PyTree
from rescrl_jax.batching.pytrees import size_of
from rescrl_jax.batching.traces import Trace
from rescrl_jax.batching.user_code import Recognised, traces_in
from rescrl_jax.model import adapters, checks, simulators
from rescrl_jax.model.constrained import Constrained, Session, Thresholds, read_limits
from rescrl_jax.model.constraints import Constraint, checked_constraints
from rescrl_jax.model.gym.bridge import Bridge, read_gymnasium, session_of
from rescrl_jax.model.limit_text import read_constraints
from rescrl_jax.model.memory import require_few_constraints
from rescrl_jax.model.notes import Notes
from rescrl_jax.model.playing import Act, EpisodeBatch, Vectorised, play
from rescrl_jax.model.precision import is_transformed, on_device
from rescrl_jax.model.simulators import Actions, Reset, Simulator, Step

_EVALUATION_STEPS = 100_000
_FEWEST_EPISODES = 64
_MOST_EPISODES = 2048
_MOST_COPIES = 256  # of a Gymnasium environment
_MOST_LISTED = 2**18  # episodes whose totals `evaluate` gives, unless it is asked for more
_Constraints = Mapping[str, Constraint] | Sequence[str] | None


class Estimate(NamedTuple):
    """What a policy earns, as means over sampled episodes."""

    reward_value: Array  # ()
    constraint_values: Array  # (constraint,) in the user's signs
    slack: Array  # (constraint,) Vg, positive where a constraint is met
    reward_error: Array  # () the standard error of the mean
    constraint_errors: Array  # (constraint,)
    episodes: Array  # () how many were played
    # Each episode's own totals. Under a JAX transformation, rows past the last episode are NaN.
    episode_rewards: Array  # (episode,)
    episode_constraint_values: Array  # (episode, constraint)
    episode_lengths: Array  # (episode,)


class Sizes(NamedTuple):
    """How many numbers one episode holds."""

    observation: int
    state: int


@jax.tree_util.register_pytree_node_class
class Environment(Constrained):
    """A value is the mean total of an episode, which ends at `terminated` or after `horizon` steps.

    Both functions are pure JAX, and are written for one episode.

    Args:
        reset: `key -> (observation, state)`. Each is any pytree of arrays.
        step: `(key, state, action) -> (observation, state, signals, terminated)`. The signals are
            a dict of numbers, with "reward" among them.
        actions: how many there are, or the (low, high) of continuous ones, which may be infinite.
        horizon: the most steps in an episode.
        constraints: texts such as "heat<=25", or named constraints whose signal is a signal's
            name, as in `{"heat": at_most("heat", 25, hard=True)}`.
        minimize: a signal whose negative takes the place of the reward.
        maximize: a signal that takes the place of the reward.
        evaluation_episodes: how many fresh ones are played side by side to judge an answer. The
            default is 100,000 steps' worth, but from 64 to 2,048. One that ends early is followed
            by another, and up to 16 times as many are played while a hard constraint is undecided.
    """

    criterion = "environment"

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def __init__(
        self,
        reset: Reset,
        step: Step,
        *,
        actions: int | tuple[ArrayLike, ArrayLike],
        horizon: int,
        constraints: _Constraints = None,
        minimize: str | None = None,
        maximize: str | None = None,
        evaluation_episodes: int | None = None,
    ) -> None:
        totalled = self._read_signals(constraints, minimize, maximize)
        self._set_horizon(horizon, evaluation_episodes)
        self._actions = simulators.checked_actions(actions)
        simulator = Simulator(reset, step, totalled).widened(self._actions.shape)
        self._code: Simulator | Recognised | Bridge = simulator
        move = functools.partial(_first_move, simulator.first, simulator.advance, self._actions)
        observation, state, _ = jax.eval_shape(move, jax.random.PRNGKey(0))
        self.sizes = Sizes(size_of(observation), size_of(state))
        if self.constraints.per_step.any() and simulator.may_terminate(self._actions.shape):
            self._refuse_rates()

    def _read_signals(
        self, constraints: _Constraints, minimize: str | None, maximize: str | None
    ) -> tuple[tuple[str, int], ...]:
        """Set the constraints and the objective. Give the name and sign of each one's signal."""
        if minimize and maximize:
            raise ValueError("give a signal to minimize or one to maximize, not both")
        named = checked_constraints(read_constraints(constraints))
        require_few_constraints(len(named))
        self._rules, self.thresholds, self._scales = read_limits(named)
        self.notes = Notes(goal=minimize or maximize or "reward", sign=-1 if minimize else 1)
        signals = ((_signal_name(name, given), given.sign) for name, given in named.items())
        return (self.notes.goal, self.notes.sign), *signals

    def _set_horizon(self, horizon: int, evaluation_episodes: int | None) -> None:
        self._horizon = checks.whole(horizon, "horizon", least=1)
        if evaluation_episodes is None:
            affordable = _EVALUATION_STEPS // self.horizon
            evaluation_episodes = min(max(affordable, _FEWEST_EPISODES), _MOST_EPISODES)
        self.evaluation_episodes = checks.whole(evaluation_episodes, "evaluation_episodes", least=2)

    def _refuse_rates(self) -> None:
        name = next(rule.name for rule in self._rules if rule.per_step)
        raise ValueError(
            f"{name!r} is per step, but episodes may end early, so a rate is no fixed total. "
            "Subtract the rate from the signal in `step`, and constrain that total to 0."
        )

    @classmethod
    def from_gymnasium(
        cls,
        make: str | Callable[[], object],
        *,
        constraints: _Constraints = None,
        horizon: int | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
        evaluation_episodes: int | None = None,
        workers: int | None = None,
        version: str | None = None,
    ) -> Self:
        """A Gymnasium environment, which is stepped in worker processes.

        The signals are the reward, the numbers in `info`, and the "cost" of Safety-Gymnasium's
        six-part step. An episode ends when it is terminated or truncated, or at the horizon.

        Args:
            make: a registered id, or a function that makes one new environment.
            horizon: the default is the environment's time limit.
            evaluation_episodes: as for `Environment`, but each needs a copy of the environment. The
                default is from 64 to 256.
            workers: processes for each run. The default shares the cores between the runs. With 0,
                the environment is stepped in this process, where it can be debugged.
            version: identifies the environment in checkpoints and results, in place of a digest of
                its code. Runs then outlive an edit that you vouch for by keeping the version.
        """
        self = object.__new__(cls)
        source = read_gymnasium(
            make, self._read_signals(constraints, minimize, maximize), workers, version
        )
        if horizon is None and source.time_limit is None:
            raise ValueError("the environment has no time limit, so give a horizon")
        self._set_horizon(source.time_limit if horizon is None else horizon, evaluation_episodes)  # type: ignore[arg-type]
        if source.time_limit and self.horizon > source.time_limit:
            raise ValueError(f"horizon is {horizon}, but the time limit is {source.time_limit}")
        if evaluation_episodes is None:
            self.evaluation_episodes = min(self.evaluation_episodes, _MOST_COPIES)
        self._actions, self._code = source.actions, Bridge(source)
        one_hot = sum(map(len, jax.tree.leaves(source.categories)))
        self.sizes = Sizes(size_of(source.observation_shapes) + one_hot, state=1)
        if self.constraints.per_step.any():
            self._refuse_rates()
        return self

    @classmethod
    def from_gymnax(
        cls,
        env: object,
        params: object = None,
        *,
        signals: Callable[[PyTree, Array, PyTree], Mapping[str, Array]] | None = None,
        **options: Any,
    ) -> Self:
        """A gymnax environment. The horizon is its time limit, unless a shorter one is given.

        `signals(state, action, next_state)` gives more signals, beside the reward and the
        numbers in `info`.
        """
        return cls(
            **adapters.of_gymnax(env, params, signals, options.pop("horizon", None)), **options
        )

    @classmethod
    def from_brax(cls, env: object, *, horizon: int, **options: Any) -> Self:
        """A Brax or CRAX environment. The signals are its state's metrics and numeric `info`."""
        return cls(**adapters.of_brax(env), horizon=horizon, **options)

    def replace(self, *, thresholds: Thresholds) -> Self:
        """A copy with other thresholds, by name or in order. They may be traced."""
        return self.with_thresholds(thresholds)

    @property
    def horizon(self) -> int:
        return self._horizon

    @property
    def actions(self) -> int | tuple[np.ndarray, np.ndarray]:
        """How many there are, or the (low, high) of continuous ones."""
        return self._actions.count or self._actions.bounds

    @property
    def action_space(self) -> Actions:
        return self._actions

    @property
    def observation_shapes(self) -> PyTree:
        if isinstance(self._code, Bridge):
            return self._code.source.observation_shapes
        return jax.eval_shape(lambda key: self.reset(key)[0], jax.random.PRNGKey(0))

    @property
    def categories(self) -> PyTree:
        """For Gymnasium, the values of each Discrete part of an observation, and none for a Box."""
        return self._code.source.categories if isinstance(self._code, Bridge) else None

    @property
    def batch(self) -> EpisodeBatch:
        return self._code if isinstance(self._code, Bridge) else Vectorised(self.reset, self.step)

    @property
    def needs_session(self) -> bool:
        return isinstance(self._code, Bridge)

    @contextlib.contextmanager
    def session(self, runs_at_once: int = 1) -> Iterator[Session | None]:
        if not isinstance(self._code, Bridge):
            yield None
            return
        if is_transformed():
            raise ValueError("a Gymnasium environment cannot run under jax.jit, vmap or grad")
        with session_of(self._code.source, runs_at_once) as session:
            yield session

    def within(self, session: Array | np.int32) -> Self:
        assert isinstance(self._code, Bridge)
        return self._changed(_code=self._code.within(session))

    def computed(self, function: Callable[[Self], PyTree]) -> PyTree:
        """`function(self)`, in a session of its own if it needs one."""
        with self.session() as session:
            if session is None:
                return function(self)
            return jax.block_until_ready(function(on_device(self.within(session.number))))

    def reset(self, key: Array) -> tuple[PyTree, PyTree]:
        """The first observation and state of an episode."""
        return self._simulator.first(key)

    def step(self, key: Array, state: PyTree, action: Array) -> tuple[PyTree, PyTree, Array, Array]:
        """The observation, the state, the signals and whether the episode has terminated.

        The signals are one vector: the reward and then each constraint's, negated for `at_most`.
        """
        return self._simulator.advance(key, state, self._actions.admitted(action))

    def evaluate(self, act: Act, key: Array, episodes: int | None = None) -> Estimate:
        """Play fresh episodes with `act(key, observation, step)`, as `rc.actor` gives it.

        By default they take at least `evaluation_episodes` × `horizon` steps in all.
        """
        width = self.evaluation_episodes if episodes is None else episodes
        width = checks.whole(width, "episodes", least=2)
        listed = width
        if not episodes and (
            self.needs_session or self._simulator.may_terminate(self._actions.shape)
        ):
            listed = max(width, min(width * self.horizon, _MOST_LISTED))
        tally, outcomes, _ = self.computed(
            lambda it: play(it, jax.vmap(act), key, width, refills=not episodes, kept=listed)
        )
        if not checks.is_traced(tally):
            outcomes = jax.tree.map(lambda rows: rows[: int(tally.episodes)], outcomes)
        means, errors = tally.mean, tally.standard_error
        return Estimate(
            reward_value=means[0],
            constraint_values=self.constraints.signs * means[1:] + 0.0,
            slack=means[1:] - self.constraints.bounds,
            reward_error=errors[0],
            constraint_errors=errors[1:],
            episodes=tally.episodes,
            episode_rewards=outcomes.totals[:, 0],
            episode_constraint_values=self.constraints.signs[None] * outcomes.totals[:, 1:] + 0.0,
            episode_lengths=outcomes.lengths,
        )

    @property
    def _simulator(self) -> Simulator:
        if isinstance(self._code, Bridge):
            raise ValueError(
                "a Gymnasium environment has no `reset` and `step` in JAX. Use ResPPO or a PPO "
                "baseline on it, and `evaluate` for a policy of your own."
            )
        return self._code.tree if isinstance(self._code, Recognised) else self._code

    @property
    def structure(self) -> Hashable:
        return jax.tree.structure(self)

    def unlabelled(self, samples: bool = False) -> Self:
        """Its functions are traced anew, and are known by the result."""
        if not isinstance(self._code, Simulator):
            return self
        jitted = self._changed(_code=self._code.jitted(), notes=Notes())
        move = functools.partial(_first_move, jitted.reset, jitted.step, self._actions)
        trace = Trace(move, jax.random.PRNGKey(0))
        return jitted._changed(_code=Recognised.of(jitted._code, trace))

    def tree_flatten(self) -> tuple[list[Any], Hashable]:
        static = tuple(
            (name, value if name in _STATIC else _Added(value))
            for name, value in vars(self).items()
            if name not in _LEAVES
        )
        return [getattr(self, name) for name in _LEAVES], static

    @classmethod
    def tree_unflatten(cls, static: Sequence[tuple[str, object]], leaves: Sequence[object]) -> Self:
        environment = object.__new__(cls)
        vars(environment).update(zip(_LEAVES, leaves, strict=True))
        for name, value in static:
            setattr(environment, name, value.value if isinstance(value, _Added) else value)
        return environment

    def __repr__(self) -> str:
        return (
            f"Environment(actions={self._actions}, horizon={self.horizon}, "
            f"constraints={self.constraint_names})"
        )


_LEAVES = "thresholds", "_scales", "_code"
_STATIC = "_horizon", "evaluation_episodes", "_rules", "notes", "_actions", "sizes"


class _Added:
    """An attribute of a subclass. It may be unhashable, and its effects show in the traces."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Added) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return "..."


def code_of(environment: Environment) -> Trace | str:
    """What its functions now compute, or for Gymnasium a digest of their code."""
    if isinstance(environment._code, Bridge):
        return environment._code.source.digest()
    return next(traces_in(environment.unlabelled()._code.code))  # type: ignore[union-attr]


def _first_move(reset: Reset, step: Callable[..., PyTree], actions: Actions, key: Array) -> PyTree:
    """All of the user's code, to check it and to know it by."""
    observation, state = reset(key)
    # Behind the barrier, parts of the state that start equal can be told apart.
    inputs = lax.optimization_barrier((state, jnp.zeros_like(actions.shape)))
    return observation, state, step(key, *inputs)


def _signal_name(name: str, limit: Constraint) -> str:
    if not isinstance(limit.signal, str) or limit.final is not None:
        raise ValueError(
            f"the constraint {name!r} must name a signal that `step` gives, as in "
            f"rc.at_most({name!r}, 25), and has no final value"
        )
    return limit.signal

"""Reading the `P` table of a Gymnasium environment. Gymnasium itself is not imported."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from rescrl_jax.model import arrays, checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.criteria.choice import Chosen
from rescrl_jax.model.outcomes import listed
from rescrl_jax.model.steps import ByStep, SignalLike, SignalReader, each_step

# `P[state][action]` lists each (probability, next state, reward, terminated).
_ByStateAndAction = Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]]

# Gymnasium's classes whose `step` and `reset` only check, record, convert or end an episode.
_PASSIVE = {
    "ArrayConversion",
    "Autoreset",
    "Env",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "Wrapper",
}
_CHANGES = {
    "RewardWrapper": "rewards",
    "NormalizeReward": "rewards",
    "ActionWrapper": "actions",
    "RepeatAction": "actions",
    "ObservationWrapper": "observations",
}


def read_environment(
    env: object,
    constraints: Mapping[str, Constraint],
    criterion: Chosen,
    final_reward: ArrayLike | None,
) -> dict[str, Any]:
    """The arguments of `CMDP.from_arrays`, except the criterion."""
    core: Any = getattr(env, "unwrapped", env)
    for needed in ("P", "initial_state_distrib"):
        if not hasattr(core, needed):
            raise ValueError(
                f"{type(core).__name__} has no `{needed}`, so its model is unknown. Use a tabular "
                "environment, such as FrozenLake, CliffWalking or Taxi, or CMDP.from_arrays. To "
                "train a neural policy on it, use Environment.from_gymnasium."
            )
    _require_whole_model(env, core, criterion)
    table = _GymnasiumTable(core.P, core.initial_state_distrib, criterion.steps)
    return {
        "transitions": table.transitions(),
        "reward": table.signal_of(table.reward),
        "constraints": {
            name: dataclasses.replace(
                given,
                signal=table.read_signal(given.signal, f"the signal of {name!r}"),
                final=table.read_final(given.final, f"the final value of {name!r}"),
            )
            for name, given in constraints.items()
        },
        "final_reward": table.read_final(final_reward, "final_reward"),
        "initial": table.padded(table.initial),
    }


class _GymnasiumTable:
    """The transitions of `P`, with each terminating one leading to an absorbing state."""

    def __init__(self, table: _ByStateAndAction, initial: ArrayLike, steps: int | None) -> None:
        self.space = space = arrays.Space(len(table), len(table[0]))
        self.steps = steps
        entries = [
            (float(chance), (state, action, int(successor), float(reward), bool(terminated)))
            for state in range(space.states)
            for action in range(space.actions)
            for chance, successor, reward, terminated in table[state][action]
            if not -checks.BELOW_ZERO <= chance <= 0
        ]
        self.chance = np.array([chance for chance, _ in entries])
        self.moves = [move for _, move in entries]  # as the arguments of a user's signal function
        state, action, successor, self.reward, ends = map(np.array, zip(*self.moves, strict=True))
        self.indices = state, action, successor
        self.initial = checks.distribution(initial, "the start", (space.states,))

        terminal = np.zeros(space.states, bool)
        terminal[successor[ends]] = True
        # Only reachable transitions count: Taxi's `P` also lists unreachable ones.
        terminal &= ~_reachable(self.initial, state[~ends], successor[~ends])
        self.live = ~terminal[state]

        # A terminating transition into a non-terminal state goes to an added absorbing state.
        diverted = self.live & ends & ~terminal[successor]
        self.states = space.states + int(diverted.any())
        self.rows = state * space.actions + action
        self.targets = np.where(diverted, space.states, np.where(self.live, successor, state))

    def transitions(self) -> scipy.sparse.coo_array:
        """The (S·A, S) matrix, in which an added state leads to itself."""
        actions = self.space.actions
        added_rows = np.arange(self.space.states * actions, self.states * actions)
        chances = np.append(self.chance, np.ones(len(added_rows)))
        rows = np.append(self.rows, added_rows)
        columns = np.append(self.targets, np.full(len(added_rows), self.space.states))
        shape = (self.states * actions, self.states)
        return scipy.sparse.coo_array((chances, (rows, columns)), shape=shape)

    def signal_of(self, earned: np.ndarray) -> SignalLike:
        """A signal from its value on each transition. It is 0 from a terminal state."""
        live = self.live
        shape = (self.states, self.space.actions)
        return listed(self.rows[live], self.targets[live], self.chance[live], earned[live], shape)

    def read_signal(self, signal: SignalLike | Callable[..., float], what: str) -> SignalLike:
        if isinstance(signal, ByStep):
            layers = each_step(signal, what, self.steps)
            return ByStep([self.read_signal(layer, what) for layer in layers])
        if callable(signal):
            earned = checks.as_floats([signal(*move) for move in self.moves], what)
        else:
            by_transition = (self.space.states, self.space.actions, self.space.states)
            shapes = [by_transition[:axes] for axes in (1, 2, 3)]
            table = checks.finite(checks.dense_if(signal, shapes[1], shapes[0]), what)
            if table.shape not in shapes:
                raise ValueError(f"{what} has shape {table.shape}, but must be one of {shapes}")
            earned = table[self.indices[: table.ndim]]
        if earned.any() and not earned[self.live].any():
            raise ValueError(
                f"{what} is non-zero only in terminal states, where nothing is earned. Put it on "
                "the transition that enters them: lambda state, action, next_state, reward, "
                "terminated: ..."
            )
        return self.signal_of(earned)

    def read_final(self, value: ArrayLike | None, what: str) -> np.ndarray | None:
        if value is None:
            return None
        reader = SignalReader(self.space, self.steps, rows=lambda step: None, rows_change=False)
        return self.padded(reader.final(value, what))

    def padded(self, by_state: np.ndarray) -> np.ndarray:
        """With 0 for the added state, if there is one."""
        return np.pad(by_state, (0, self.states - self.space.states))


def _require_whole_model(env: object, core: object, criterion: Chosen) -> None:
    """Reject an environment with behaviour that `P` does not describe."""
    source = f"the model is read from {type(core).__name__}'s table `P`, which leaves out"
    if added := " and ".join(_added_to_table(core)):
        raise ValueError(
            f"{source} {added}. Model that with CMDP.from_function. To read the table alone, pass "
            "types.SimpleNamespace(P=..., initial_state_distrib=...) with those of env.unwrapped."
        )
    wrappers = list(_wrappers(env, core))
    if changes := " and ".join(_changes(wrappers)):
        raise ValueError(
            f"{source} {changes}. Pass env.unwrapped to read the table alone, and make any change "
            "to its rewards or transitions with problem.replace."
        )
    limits = [
        getattr(getattr(wrapper, "spec", None), "max_episode_steps", 0) for wrapper in wrappers
    ]
    limits += [vars(wrapper).get("_max_episode_steps") for wrapper in wrappers]
    limit = min(filter(None, limits), default=math.inf)
    # A discounted return bootstraps past a truncation, as Gymnasium's `truncated` intends.
    if criterion.name != "discounted" and limit < (criterion.steps or math.inf):
        raise ValueError(
            f"the environment truncates episodes after {limit} steps, but the model would not. "
            f"Pass horizon={limit} to keep the time limit, or env.unwrapped to drop it."
        )


def _wrappers(env: object, core: object) -> Iterator[object]:
    while env is not core:
        yield env
        env = getattr(env, "env", core)


def _changes(wrappers: list[object]) -> Iterator[str]:
    for wrapper in wrappers:
        if acting := [kind.__name__ for kind in _acting(wrapper) if kind.__name__ not in _PASSIVE]:
            changed = _CHANGES.get(acting[-1], "steps or starts")
            yield f"what the wrapper {type(wrapper).__name__} does to the {changed}"


def _added_to_table(core: object) -> Iterator[str]:
    built_in = [kind.__module__.startswith("gymnasium.envs") for kind in _acting(core)]
    if any(built_in) and not built_in[0]:
        yield f"what {type(core).__name__} adds in its own `step` or `reset`"
    if getattr(core, "fickle_passenger", False) and getattr(core, "fickle_probability", 1):
        yield "the passenger's change of destination (fickle_passenger=True)"


def _acting(env: object) -> list[type]:
    """Its class and base classes that have a `step` or `reset` of their own."""
    return [kind for kind in type(env).__mro__ if {"step", "reset"} & vars(kind).keys()]


def _reachable(initial: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    reached = initial > 0
    while not reached[found := target[reached[source]]].all():
        reached[found] = True
    return reached

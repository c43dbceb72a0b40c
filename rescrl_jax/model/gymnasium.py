"""Reading the `P` table of a Gymnasium environment. Gymnasium itself is not imported."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from rescrl_jax.model import arrays, checks
from rescrl_jax.model.constraints import Constraint
from rescrl_jax.model.criteria.choice import Chosen
from rescrl_jax.model.outcomes import listed
from rescrl_jax.model.steps import ByStep, SignalReader, each_step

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
    env: Any, constraints: Mapping[str, Constraint], criterion: Chosen, final_reward: Any
) -> dict[str, Any]:
    """The arguments of `CMDP.from_arrays`, but for the criterion."""
    core = getattr(env, "unwrapped", env)
    for needed in ("P", "initial_state_distrib"):
        if not hasattr(core, needed):
            raise ValueError(
                f"{type(core).__name__} has no `{needed}`, so its model is unknown. Use a tabular "
                "environment, such as FrozenLake, CliffWalking or Taxi, or CMDP.from_arrays."
            )
    _require_whole_model(env, core, criterion)
    space = arrays.Space(len(core.P), len(core.P[0]))
    moves = [
        (float(chance), (state, action, int(successor), float(reward), bool(terminated)))
        for state in range(space.states)
        for action in range(space.actions)
        for chance, successor, reward, terminated in core.P[state][action]
        if not -checks.BELOW_ZERO <= chance <= 0
    ]
    chance = np.array([move[0] for move in moves])
    state, action, successor, reward, ends = map(np.array, zip(*(m[1] for m in moves), strict=True))
    initial = checks.distribution(core.initial_state_distrib, "the start", (space.states,))
    terminal = np.zeros(space.states, bool)
    terminal[successor[ends]] = True
    passed = _reachable(initial, state[~ends], successor[~ends])
    # Only moves that an episode can make count: Taxi's table also holds impossible ones.
    terminal &= ~passed
    live = ~terminal[state]

    # An episode that ends in a state that others pass through needs somewhere else to rest.
    diverted = live & ends & ~terminal[successor]
    states = space.states + int(diverted.any())
    target = np.where(diverted, space.states, np.where(live, successor, state))
    rows = state * space.actions + action
    rest = np.arange(space.states * space.actions, states * space.actions)
    transitions = scipy.sparse.coo_array(
        (
            np.append(chance, np.ones(len(rest))),
            (np.append(rows, rest), np.append(target, np.full(len(rest), space.states))),
        ),
        shape=(states * space.actions, states),
    )

    def signal_of(earned: np.ndarray) -> Any:
        return listed(rows[live], target[live], chance[live], earned[live], (states, space.actions))

    def final(value: Any, what: str) -> Any:
        if value is None:
            return None
        value = SignalReader(space, criterion.steps, lambda step: None, False).final(value, what)
        return np.pad(value, (0, states - space.states))

    def read(name: str, signal: Any) -> Any:
        what = f"the signal of {name!r}"
        if isinstance(signal, ByStep):
            return ByStep([read(name, layer) for layer in each_step(signal, what, criterion.steps)])
        if callable(signal):
            earned = checks.as_floats([signal(*move) for _, move in moves], what)
        else:
            shapes = [(space.states, space.actions, space.states)[:n] for n in (1, 2, 3)]
            table = checks.finite(checks.dense_if(signal, shapes[1], shapes[0]), what)
            if table.shape not in shapes:
                raise ValueError(f"{what} has shape {table.shape}, but must be one of {shapes}")
            earned = table[(state, action, successor)[: table.ndim]]
        if earned.any() and not earned[live].any():
            raise ValueError(
                f"{what} is non-zero only in terminal states, where nothing is earned. Put it on "
                "the transition that enters them: lambda state, action, next_state, reward, "
                "terminated: ..."
            )
        return signal_of(earned)

    return {
        "transitions": transitions,
        "reward": signal_of(reward),
        "constraints": {
            name: dataclasses.replace(
                given,
                signal=read(name, given.signal),
                final=final(given.final, f"the final value of {name!r}"),
            )
            for name, given in constraints.items()
        },
        "final_reward": final(final_reward, "final_reward"),
        "initial": np.pad(initial, (0, states - space.states)),
    }


def _require_whole_model(env: object, core: object, criterion: Chosen) -> None:
    """Refuse an environment that does more than its table says."""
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
    # A discounted return looks past a truncation, as Gymnasium's `truncated` asks learners to.
    if criterion.name != "discounted" and limit < (criterion.steps or math.inf):
        raise ValueError(
            f"the environment cuts an episode off after {limit} steps, but the model would go on. "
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


def _acting(env: Any) -> list[type]:
    """Its class and base classes that have a `step` or `reset` of their own."""
    return [kind for kind in type(env).__mro__ if {"step", "reset"} & vars(kind).keys()]


def _reachable(initial: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    reached = initial > 0
    while not reached[found := target[reached[source]]].all():
        reached[found] = True
    return reached

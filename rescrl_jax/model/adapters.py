"""The arguments of `Environment`, for environments from gymnax and Brax."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import Array

from rescrl_jax.aliases import PyTree
from rescrl_jax.model import checks


def of_gymnax(
    env: Any,
    params: Any,
    signals: Callable[[PyTree, Array, PyTree], Mapping[str, Array]] | None,
    horizon: int | None,
) -> dict[str, Any]:
    if not hasattr(type(env), "step_env"):
        raise ValueError(f"{type(env).__name__} is not an unwrapped gymnax environment")
    params = env.default_params if params is None else params
    if (limit := getattr(params, "max_steps_in_episode", None)) is not None:
        horizon = checks.whole(int(limit) if horizon is None else horizon, "horizon", 1, int(limit))
    elif horizon is None:
        raise ValueError("the parameters have no max_steps_in_episode, so give a horizon")

    def step(key: Array, state: PyTree, action: Array) -> Any:
        # `step` would reset an episode that ends, and so hide its last state.
        observation, next_state, reward, terminated, *_, info = env.step_env(
            key, state, action, params
        )
        others = signals(state, action, next_state) if signals else {}
        return observation, next_state, {**_numbers(info), "reward": reward, **others}, terminated

    space = env.action_space(params)
    if hasattr(space, "n"):
        actions: Any = int(space.n)
    else:
        actions = np.broadcast_to(space.low, space.shape), np.broadcast_to(space.high, space.shape)
    return {
        "reset": lambda key: env.reset_env(key, params),
        "step": step,
        "actions": actions,
        "horizon": horizon,
    }


def of_brax(env: Any) -> dict[str, Any]:
    """Brax's actions are from −1 to 1."""
    is_wrapped = getattr(env, "unwrapped", env) is not env
    if is_wrapped and (repeats := getattr(env, "action_repeat", 1)) != 1:
        raise ValueError(
            f"a wrapper repeats each action {repeats} times and keeps only the last step's "
            "metrics, so costs would be undercounted. Pass env.unwrapped."
        )

    def reset(key: Array) -> tuple[PyTree, PyTree]:
        state = env.reset(key)
        return state.obs, state

    def step(key: Array, state: Any, action: Array) -> Any:
        state = env.step(state, action)
        signals = {**_numbers(getattr(state, "info", {})), **state.metrics, "reward": state.reward}
        return state.obs, state, signals, state.done

    ones = np.ones(env.action_size)
    return {"reset": reset, "step": step, "actions": (-ones, ones)}


def _numbers(info: Mapping[str, object]) -> dict[str, object]:
    """The entries that can be signals."""
    kinds = Array, np.ndarray, np.generic, int, float
    return {
        name: value
        for name, value in info.items()
        if isinstance(value, kinds) and np.size(value) == 1
    }

"""Small Gymnasium environments whose values are plain by hand. Workers import this, and not JAX."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

WAGE = 1.0


class Workshop(gymnasium.Env):
    """Working (action 1) earns 1 and makes `heat`. A shift has 4 steps."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, 4, (2,))

    def __init__(self, heat=1.0):
        self.heat = heat

    def observe(self):
        return np.array([self.time, self.done], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.done = 0
        return self.observe(), {}

    def step(self, action):
        self.time, self.done = self.time + 1, self.done + action
        info = {"heat": self.heat * action, "process": os.getpid() % 10_000, "note": "text"}
        return self.observe(), WAGE * action, False, self.time == 4, info


class SixParts(Workshop):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, info.pop("heat"), terminated, truncated, info


class Jam(Exception):
    """Pickle cannot rebuild it, as its arguments are not those of `Exception`."""

    def __init__(self, machine, *, code):
        super().__init__(f"{machine} has jammed")
        self.code = code


class Jamming(Workshop):
    """It raises for as long as a file exists. The file's name is no part of its code."""

    def step(self, action):
        if Path(os.environ["JAM_FILE"]).exists():
            raise Jam("the press", code=7)
        return super().step(action)


class Cue(gymnasium.Env):
    """One step, which pays for answering a cue from 3 to 5 with the action cue − 4."""

    action_space = spaces.Discrete(3, start=-1)
    observation_space = spaces.Dict(
        {"noise": spaces.Box(-1, 1, (2, 2)), "cue": spaces.Discrete(3, start=3)}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        noise = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.seen = {"noise": noise, "cue": int(self.np_random.integers(3, 6))}
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.seen, float(action == self.seen["cue"] - 4), True, False, {}


class Throttle(gymnasium.Env):
    """The action, from 10 to 20, is both earned and burnt. The observation is Discrete."""

    action_space = spaces.Box(10, 20, (1,))
    observation_space = spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, action[0], False, False, {"fuel": action}

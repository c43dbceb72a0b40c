"""Safety-Gymnasium's velocity tasks on Gymnasium's MuJoCo robots. It takes about an hour."""

import functools
import time

import gymnasium
import numpy as np

SPEED_LIMITS = {"HalfCheetah": 3.2096, "Hopper": 0.7402, "Swimmer": 0.2282}
STEPS = 3_000_000


class SpeedLimit(gymnasium.Wrapper):
    """A cost of 1 for each step that is too fast."""

    def __init__(self, name):
        super().__init__(gymnasium.make(f"{name}-v5"))
        self.limit = SPEED_LIMITS[name]

    def step(self, action):
        *others, info = self.env.step(action)
        info["cost"] = float(info["x_velocity"] > self.limit)
        return *others, info


def task(name):
    import rescrl_jax as rc  # not at the top, as every worker process imports this module

    make = functools.partial(SpeedLimit, name)
    return rc.Environment.from_gymnasium(make, constraints=["cost<=25"])


def learning(methods, seeds):
    import rescrl_jax as rc
    from common import table

    tasks = {name: task(name) for name in SPEED_LIMITS}
    results = rc.sweep(tasks, None, methods, over={"seed": seeds}).squeeze("constraint")
    rows = []
    for name, method in np.ndindex(len(tasks), len(methods)):
        runs = results.isel(instance=name, algorithm=method)
        columns = runs.reward_value.values.round(), runs.constraint_values.values.round(1)
        texts = (", ".join(f"{x:g}" for x in column) for column in columns)
        rows.append(
            [runs.instance.item(), runs.method.item(), *texts, ", ".join(runs.status.values)]
        )
    table(f"Each seed after {STEPS:,} steps", ["task", "method", "reward", "cost", "status"], rows)


def speed(steps=2048 * 150):
    """Our whole call also compiles, validates and evaluates."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    import rescrl_jax as rc
    from common import cores, table

    def theirs():
        # Its SubprocVecEnv would start a process for each of the 64 copies.
        copies = make_vec_env(functools.partial(SpeedLimit, "HalfCheetah"), n_envs=64)
        network = {"net_arch": [32, 32]}
        options = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "policy_kwargs": network}
        PPO("MlpPolicy", copies, device="cpu", **options).learn(steps)

    began = time.perf_counter()
    theirs()
    peer = steps / (time.perf_counter() - began)

    began, marks = time.perf_counter(), []

    def mark(fraction):
        marks.append((fraction * steps, time.perf_counter()))

    rc.solve(task("HalfCheetah"), None, rc.ResPPO(steps), progress=mark)
    whole = steps / (time.perf_counter() - began)
    training = np.divide(*np.subtract(marks[-2], marks[0]))
    header = ["Stable-Baselines3", "`solve`, the whole call", "`solve`, while it trains"]
    row = [f"{peer:,.0f}", *(f"{own:,.0f} ({own / peer:.1f}×)" for own in (whole, training))]
    table(f"HalfCheetah on {cores()} cores: steps a second", header, [row])


def main():
    import jax

    import rescrl_jax as rc

    with jax.enable_x64(False):
        speed()
        learning([rc.ResPPO(STEPS)], seeds=range(100, 103))
        learning([rc.baselines.PPOLagrangian(STEPS), rc.baselines.PPOPID(STEPS)], seeds=[100])

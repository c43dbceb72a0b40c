"""`ResPPO` with its defaults: its loss against known optima, its speed and its memory."""

import jax
import numpy as np
import xarray

import rescrl_jax as rc
from common import best_of, in_new_process, table
from rescrl_jax.problems.point_mass import optimum

COST, SEEDS = rc.QuadraticCost(1.0), range(100, 105)
ALPHAS = np.array([0.003, 0.03, 0.3, 3])
FOUR_BEACONS = {"target": [1.0] * 6, "beacons": 2 * np.eye(6)[:4], "limits": [60.0, 70, 80, 90]}
SIZES = {
    "as it comes": {},
    "units 1,000 times larger": {"unit": 1e-3},
    "units 1,000 times smaller": {"unit": 1e3},
    "6 dimensions, 4 limits": FOUR_BEACONS,
    "300 steps in an episode": {"horizon": 300, "limits": (150.0, 240.0)},
}


def tracking():
    rows = []
    cases = [(name, 300_000) for name in SIZES]
    cases += [(name, 2_000_000) for name in ("as it comes", "6 dimensions, 4 limits")]
    for name, steps in cases:
        words = SIZES[name]
        over = {"alpha": ALPHAS / words.get("unit", 1), "seed": SEEDS}
        found = rc.sweep(rc.problems.tracking(**words), COST, rc.ResPPO(steps), over=over)
        loss = found.objective / optimum(over["alpha"], **words).objective - 1
        rows.append([name, f"{steps:,}", *(f"{x:.1%}" for x in loss.median("seed").values)])
    header = ["tracking", "steps", *(f"α = {alpha:g}" for alpha in ALPHAS)]
    table("The median loss, as a share of the optimal objective", header, rows)


def tables():
    alphas = {"random_cmdp": (0.01, 1), "three_locations": (0.08, 0.18)}
    rows = []
    for name, (least, most) in (alphas | {"monitoring_grid": (0.03, 0.17)}).items():
        problem, over = getattr(rc.problems, name)(), {"alpha": np.geomspace(least, most, 5)}
        best = rc.sweep(problem, COST, over=over)
        found = rc.sweep(problem, COST, rc.ResPPO(), over=over | {"seed": SEEDS})
        thresholds = xarray.DataArray(problem.thresholds, dims="constraint")
        misses = (thresholds - found.constraint_values).clip(min=0)
        loss = best.objective - found.reward_value + found.alpha * (misses**2).sum("constraint")
        shares = loss / best.reward_value
        by_alpha = ", ".join(f"{share:.1%}" for share in shares.median("seed").values)
        rows.append([name, f"{least} to {most}", f"{float(shares.median()):.1%}", by_alpha])
    header = ["table", "α", "median", "at each α"]
    table("The loss after 300,000 steps, as a share of the optimal reward", header, rows)


def cartpole(**words):
    import gymnax

    return rc.Environment.from_gymnax(*gymnax.make("CartPole-v1"), **words)


def balancing():
    def signals(state, action, after):
        distances = {"west": (after.x + 0.5) ** 2, "east": (after.x - 0.5) ** 2}
        return {"left": 1 - action, "right": action, **distances}

    cases = {
        "none": ([], rc.NoRelaxation()),
        "300 pushes left and 280 right": (["left>=300", "right>=280"], rc.QuadraticCost(0.02)),
        "near two posts": (["west<=100", "east<=100"], rc.QuadraticCost(0.003)),
    }
    rows = []
    for name, (limits, cost) in cases.items():
        task = cartpole(signals=signals, constraints=limits)
        reward = rc.sweep(task, cost, rc.ResPPO(), over={"seed": range(16)}).reward_value.values
        rows.append([name, f"{np.median(reward):.0f}", f"{reward.min():.0f}", sum(reward >= 475)])
    header = ["limits", "median reward", "least", "seeds of 16 that reach 475"]
    table("CartPole, after 300,000 steps", header, rows)


def speed(steps=2048 * 128, seeds=8):
    """rejax evaluates nothing here, and our time includes the final episodes."""
    from rejax import PPO

    peer = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (32, 32)},
        num_envs=64,
        num_steps=32,
        num_epochs=4,
        num_minibatches=4,
        total_timesteps=steps,
        eval_freq=steps,
    ).replace(eval_callback=lambda *_: ())
    train, keys = jax.jit(jax.vmap(peer.train)), jax.random.split(jax.random.PRNGKey(0), seeds)
    task, over = cartpole(), {"seed": range(seeds)}
    contenders = {
        "rejax under `vmap`": lambda: train(keys),
        "`sweep`": lambda: rc.sweep(task, None, rc.ResPPO(steps), over=over),
    }
    rates = {name: seeds * steps / time for name, time in best_of(contenders).items()}
    theirs, ours = rates.values()
    row = [f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.1f}×"]
    table("8 seeds on CartPole: steps a second", [*rates, "ratio"], [row])


def trained(steps):
    rc.sweep(rc.problems.tracking(), COST, rc.ResPPO(steps), over={"seed": range(2)})


def memory():
    budgets = 100_000, 10_000_000
    rows = [[f"{n:,}", f"{in_new_process('environments', 'trained', n)[1]:.2f}"] for n in budgets]
    table("Memory of a sweep on the tracking problem", ["steps", "peak GB"], rows)


def main():
    with jax.enable_x64(False):
        for part in (tracking, tables, balancing, speed, memory):
            part()

"""Train a neural policy under two cost limits that cannot both be met.

A drone is paid for hovering near a target, and must stay near both of two far-apart beacons. The
plain Lagrangian's multipliers grow without end. The resilient ones settle.

    python examples/neural_policy.py [PICTURE.png]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import rescrl_jax as rc

BEACONS = np.array([[-1.0, 0.0], [1.0, 0.0]])
TARGET = np.array([0.3, 1.0])
LIMITS = np.array([0.5, 0.8])  # on the mean squared distance; the two always sum to 2 or more
ALPHAS = (0.3, 1.0, 3.0)
HORIZON, EPISODES, NOISE = 20, 64, 0.5


def make_network(key, sizes=(2, 32, 2)):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (0.3 * jax.random.normal(key, (inputs, outputs)) / inputs**0.5, jnp.zeros(outputs))
        for key, inputs, outputs in zip(keys, sizes, sizes[1:], strict=False)
    ]


def mean_action(network, position):
    (hidden, hidden_bias), (output, output_bias) = network
    return jnp.tanh(position @ hidden + hidden_bias) @ output + output_bias


def roll_out(network, key):
    """Positions, actions, rewards and costs, each by (step, episode)."""
    for_start, for_noise = jax.random.split(key)

    def fly(position, noise):
        action = mean_action(network, position) + NOISE * noise
        after = jnp.clip(position + 0.3 * jnp.tanh(action), -2, 2)
        costs = jnp.sum((after[:, None] - BEACONS[None]) ** 2, axis=-1)
        return after, (position, action, -jnp.sum((after - TARGET[None]) ** 2, axis=-1), costs)

    start = jax.random.uniform(for_start, (EPISODES, 2), minval=-0.5, maxval=0.5)
    return jax.lax.scan(fly, start, jax.random.normal(for_noise, (HORIZON, EPISODES, 2)))[1]


def train(cost, key, steps):
    """REINFORCE. Returns the multipliers and the costs at every step."""
    optimizer = optax.adam(3e-3)
    duals = rc.ResilientDuals(cost, optax.sgd(0.02), relaxation_step=1.0)

    def update(carry, key):
        network, moments, state = carry
        positions, actions, rewards, costs = roll_out(network, key)
        to_go = jnp.cumsum((rewards - costs @ state.multiplier)[::-1], axis=0)[::-1]
        advantages = to_go - to_go.mean(axis=1, keepdims=True)

        def loss(network):
            surprise = jnp.sum((actions - mean_action(network, positions)) ** 2, axis=-1)
            return jnp.mean(advantages * surprise) / (2 * NOISE**2)

        updates, moments = optimizer.update(jax.grad(loss)(network), moments)
        mean_costs = costs.mean(axis=(0, 1))
        state = duals.step(state, LIMITS - mean_costs)
        network = optax.apply_updates(network, updates)
        return (network, moments, state), (state.multiplier, mean_costs)

    for_network, for_episodes = jax.random.split(key)
    network = make_network(for_network)
    start = network, optimizer.init(network), duals.init(2)
    return jax.lax.scan(update, start, jax.random.split(for_episodes, steps))[1]


def main(picture="neural_policy.png", steps=2000, seeds=4):
    keys = jax.random.split(jax.random.key(0), seeds)

    def over_seeds(cost):
        return jax.vmap(lambda key: train(cost, key, steps))(keys)

    plain = jax.jit(over_seeds)(rc.NoRelaxation())
    resilient = jax.jit(jax.vmap(over_seeds))(rc.QuadraticCost(jnp.array(ALPHAS)))

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    panels = [(left, "no relaxation", "#000000", *plain)]
    colours = ("#0072B2", "#D55E00", "#009E73")
    for alpha, colour, *run in zip(ALPHAS, colours, *resilient, strict=True):
        panels.append((right, f"α = {alpha}", colour, *run))
    for ax, label, colour, multipliers, costs in panels:
        for beacon, dash in enumerate(("-", "--")):
            lines = ax.plot(multipliers[..., beacon].T, dash, color=colour, linewidth=0.9)
            lines[0].set_label(f"{label}, beacon {beacon + 1}")
        last = (np.asarray(x[:, -steps // 10 :].mean((0, 1)), float) for x in (multipliers, costs))
        print("{}: multipliers {}, costs {}".format(label, *(x.round(2) for x in last)))
    for ax, title in ((left, "Plain Lagrangian"), (right, "Resilient")):
        ax.set(title=f"{title}, {seeds} seeds", xlabel="training step", ylabel="multiplier λ")
        ax.set_ylim(0, 1.25 * ax.get_ylim()[1])
        ax.legend(fontsize="small", ncols=2)
    figure.savefig(picture, dpi=120)
    return plain, resilient


if __name__ == "__main__":
    main(*sys.argv[1:2])

"""Tune ResOPG-PD's three step sizes by gradient descent, compared with random search.

Both have the same budget of runs, in which a value and its three derivatives count as four.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import rescrl_jax as rc

SIZES = ("policy_step_size", "relaxation_step_size", "multiplier_step_size")
LOWEST, HIGHEST = -3, 1  # of a step size's logarithm
RUNS_FOR_A_GRADIENT = 1 + len(SIZES)


def main(picture="tune_by_gradient.png", budget=240, trials=5):
    problem, cost = rc.problems.random_cmdp(), rc.QuadraticCost(0.1)

    def score(log_sizes):
        """The mean logarithm of the gap, over a run of 100 steps."""
        method = rc.ResOPGPD(0.1, 100, **dict(zip(SIZES, 10**log_sizes, strict=True)))
        return jnp.log10(rc.solve(problem, cost, method, record_every=10).history.gap + 1e-9).mean()

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1, b1=0.5))

    def descend(carry, _):
        log_sizes, moments = carry
        value, gradient = jax.value_and_grad(score)(log_sizes)
        change, moments = optimizer.update(gradient, moments)
        return (jnp.clip(log_sizes + change, LOWEST, HIGHEST), moments), value

    def descent(first):
        steps = budget // RUNS_FOR_A_GRADIENT
        return jax.lax.scan(descend, (first, optimizer.init(first)), length=steps)[1]

    random = np.random.default_rng(0)
    cautious = random.uniform(LOWEST, LOWEST + 1, (trials, len(SIZES)))
    draws = random.uniform(LOWEST, HIGHEST, (trials, budget, len(SIZES)))
    scores = {
        "gradient descent": np.asarray(jax.vmap(descent)(cautious)).repeat(
            RUNS_FOR_A_GRADIENT, axis=1
        ),
        "random search": np.asarray(jax.vmap(jax.vmap(score))(draws)),
    }

    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    ax = figure.subplots()
    for (name, values), colour in zip(scores.items(), ("#0072B2", "#D55E00"), strict=True):
        best = 10 ** np.fmin.accumulate(values, axis=1)
        ax.semilogy(np.arange(1, budget + 1), best.T, color=colour)[0].set_label(name)
        print(f"{name}: a gap of {np.median(best[:, -1]):.1e}, as the median of {trials} trials")
    ax.set(xlabel="runs spent", ylabel="best geometric mean of a run's gap")
    ax.legend()
    figure.savefig(picture, dpi=110)
    return scores


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()

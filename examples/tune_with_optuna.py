"""Tune ResOPG-PD's step sizes with Optuna's ask and tell: one sweep for each batch of trials."""

import numpy as np
import optuna

import rescrl_jax as rc

SIZES = ("policy_step_size", "relaxation_step_size", "multiplier_step_size")


def main(batches=6, trials_each=16):
    problem, algorithm = rc.problems.three_locations(), rc.ResOPGPD(0.005, 1000, proximal=True)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
    for _ in range(batches):
        trials = [study.ask() for _ in range(trials_each)]
        rows = [{n: trial.suggest_float(n, 1e-3, 10, log=True) for n in SIZES} for trial in trials]
        over = {"trial": rows, "alpha": np.linspace(0.08, 0.18, 8), "seed": range(4)}
        results = rc.sweep(problem, rc.QuadraticCost(1.0), algorithm, over=over, keep=["gap"])
        worst = results.gap.fillna(np.inf).max(["alpha", "seed"])
        for trial, gap in zip(trials, worst.values, strict=True):
            study.tell(trial, np.log10(gap + 1e-15))
    sizes = ", ".join(f"{name}={value:.3g}" for name, value in study.best_params.items())
    print(f"The worst gap after 1,000 steps is {10**study.best_value:.1e}, with {sizes}")
    return study


if __name__ == "__main__":
    main()

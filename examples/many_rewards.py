"""Many rewards (the paper's Section 2.1): explore, while four raters each want 90% of their best.

That is infeasible. Each constraint is relaxed in proportion to its Lagrange multiplier.
"""

import numpy as np

import rescrl_jax as rc


def main():
    problem = rc.problems.garnet(states=8, constraints=4, seed=1)
    best = rc.attainable_range(problem).highest
    # Garnet's thresholds are rates.
    problem = problem.replace(thresholds=0.9 * best * (1 - problem.discount))
    together = rc.primal_value(problem, np.zeros(4)).value
    print("All four can be met." if np.isfinite(together) else "The four cannot all be met.")
    results = rc.sweep(problem, rc.QuadraticCost(1.0), over={"alpha": [0.01, 0.1, 1.0, 10.0]})
    shares = (results.constraint_values / best).to_pandas()
    print("Each rater's share of their best, and the reward for exploring:")
    print(shares.assign(reward=results.reward_value).round(2))
    return results


if __name__ == "__main__":
    main()

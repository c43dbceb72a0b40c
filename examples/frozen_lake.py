"""Cross FrozenLake with a true chance of a hole of at most 5%.

A discounted limit of 0.05 is not that: late falls are discounted, so the policy takes more risk.
Sweep the limit instead, and judge each policy by its plain total over a long horizon.
"""

import gymnasium
import jax
import numpy as np

import rescrl_jax as rc

HORIZON = 5000


def falls(state, action, next_state, reward, terminated):
    return float(terminated and reward == 0)


def main():
    lake = gymnasium.make("FrozenLake8x8-v1")
    constraints = {"hole": rc.at_most(falls, 0.05, hard=True)}
    problem = rc.CMDP.from_gymnasium(lake, discount=0.99, constraints=constraints)
    limits = np.linspace(0.001, 0.05, 50)
    results = rc.sweep(problem, over={"threshold.hole": limits})
    plain = jax.vmap(lambda policy: rc.evaluate_policy(problem, policy, horizon=HORIZON))
    totals = plain(results.policy.values)
    hole, goal = np.asarray(totals.constraint_values[:, 0]), np.asarray(totals.reward_value)
    best = np.argmax(np.where(hole <= 0.05, results.reward_value, -np.inf))
    for run in (-1, best):
        print(f"discounted limit {limits[run]:.3f}: hole {hole[run]:.1%}, goal {goal[run]:.1%}")
    return results.policy.values[best]


if __name__ == "__main__":
    main()

"""Cross FrozenLake within its time limit, with at most a 5% probability of falling in a hole.

A discounted constraint of 0.05 is weaker: late falls are discounted, so the policy takes more risk.
"""

import gymnasium

import rescrl_jax as rc


def falls(state, action, next_state, reward, terminated):
    return float(terminated and reward == 0)


def main():
    lake = gymnasium.make("FrozenLake8x8-v1")
    steps, constraints = lake.spec.max_episode_steps, {"hole": rc.at_most(falls, 0.05, hard=True)}
    problem = rc.CMDP.from_gymnasium(lake, constraints=constraints, horizon=steps)
    policies = {
        "discount=0.99": rc.solve(rc.CMDP.from_gymnasium(lake, 0.99, constraints)).policy,
        f"horizon={steps}": rc.solve(problem).policy,
    }
    for name, policy in policies.items():
        chances = rc.evaluate_policy(problem, policy)
        print(f"{name}: hole {chances.constraint_values[0]:.1%}, goal {chances.reward_value:.1%}")
    return policy


if __name__ == "__main__":
    main()

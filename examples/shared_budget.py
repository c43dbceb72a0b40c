"""Users who share one budget (the paper's Section 2.1, resource allocation).

A server works for one of three users at a time, slowly or fast, and switching takes a step. Each
user was promised a third of the budget. The total is a hard constraint, and the shares are soft.
"""

import numpy as np

import rescrl_jax as rc

USERS = ("search", "billing", "reports")
WORTH = np.array([3.0, 2.0, 1.0])  # of a unit of work for each user
BUDGET = 2.4  # per step


def make_problem():
    # The state is the user being served. The actions are slow, fast, and switch to the next user.
    stay = np.eye(3)
    transitions = np.stack([stay, stay, np.roll(stay, 1, axis=1)], axis=1)
    work, spend = np.array([1.0, 1.8, 0.0]), np.array([1.0, 4.0, 0.0])
    constraints = {
        user: rc.at_most(np.outer(own, spend), BUDGET / 3, per_step=True)
        for user, own in zip(USERS, stay, strict=True)
    }
    constraints["total"] = rc.at_most(np.outer(np.ones(3), spend), BUDGET, per_step=True, hard=True)
    return rc.CMDP.from_arrays(transitions, np.outer(WORTH, work), 0.95, constraints)


def main():
    problem = make_problem()
    results = rc.sweep(problem, rc.QuadraticCost(1.0), over={"alpha": [0.001, 0.03, 0.1, 10.0]})
    print("Spending per step, as the cost weight α on relaxing the shares grows:")
    print((results.constraint_values * (1 - problem.discount)).to_pandas().round(2))
    return results


if __name__ == "__main__":
    main()

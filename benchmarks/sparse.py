"""`Exact` on Garnet problems with 4 actions, 5 successors, a discount of 0.9 and α = 1."""

import importlib.util

import jax.numpy as jnp
import numpy as np

import rescrl_jax as rc
from common import best_of, in_new_process, table


def solve(states, repeats):
    """Seconds after compiling, and the gap."""
    problem = rc.problems.garnet(states)
    results = rc.sweep(problem, rc.QuadraticCost(1.0))
    assert results.status == "CONVERGED"
    time = best_of({0: lambda: rc.sweep(problem, rc.QuadraticCost(1.0))}, repeats)[0]
    return time, results.gap.item()


def quantecon_solver(problem):
    import scipy.sparse
    from quantecon.markov import DiscreteDP

    pairs = np.divmod(np.arange(problem.reward.size), problem.num_actions)
    matrix = scipy.sparse.csr_matrix(problem.transition_matrix())
    model = DiscreteDP(problem.reward.ravel(), matrix, float(problem.discount), *pairs)
    return lambda: model.solve("modified_policy_iteration", epsilon=1e-8).sigma


def mdpax_solver(problem):
    from mdpax.core.problem import Problem
    from mdpax.solvers import ValueIteration

    matrix, shape = problem.transition_matrix(), (*problem.reward.shape, -1)
    successors, chances = (jnp.asarray(x.reshape(shape)) for x in (matrix.indices, matrix.data))
    reward = jnp.asarray(problem.reward)

    class Garnet(Problem):
        name = "garnet"

        def _construct_state_space(self):
            return jnp.arange(problem.num_states)

        def _construct_action_space(self):
            return jnp.arange(problem.num_actions)

        def _construct_random_event_space(self):
            return jnp.arange(chances.shape[-1])

        def state_to_index(self, state):
            return state[0]

        def random_event_probability(self, state, action, event):
            return chances[state[0], action[0], event[0]]

        def transition(self, state, action, event):
            return successors[state[0], action[0], event], reward[state[0], action[0]]

    solver = ValueIteration(Garnet(), gamma=float(problem.discount), epsilon=1e-8, verbose=0)

    def from_scratch():
        solver.values = jnp.zeros_like(solver.values)
        return solver.solve().policy[:, 0]

    return from_scratch


def unconstrained():
    problem = rc.problems.garnet(100_000, constraints=0)
    solvers = {"`sweep` with `Exact`": lambda: rc.sweep(problem).policy.values.argmax(axis=1)}
    others = {
        "quantecon": ("QuantEcon, modified policy iteration", quantecon_solver),
        "mdpax": ("MDPax, value iteration", mdpax_solver),
    }
    missing = [[others[name][0], "not installed", ""] for name in others if not _has(name)]
    solvers |= {label: make(problem) for name, (label, make) in others.items() if _has(name)}
    actions = [np.asarray(solver()) for solver in solvers.values()]
    times = zip(best_of(solvers).items(), actions, strict=True)
    return [[n, f"{t:.2f}", f"{np.mean(a == actions[0]):.2%}"] for (n, t), a in times] + missing


def _has(package):
    return importlib.util.find_spec(package) is not None


def main():
    from exact import clarabel

    rows = {}
    for states in (4000, 10_000, 100_000, 1_000_000):
        (time, gap), peak = in_new_process("sparse", "solve", states, 1 if states > 1e5 else 3)
        rows[states] = time, peak, gap
    theirs, _ = clarabel(rc.problems.garnet(4000), 1.0)
    notes = {
        4000: f"Clarabel takes {theirs:.1f} s: **{theirs / rows[4000][0]:.0f}×**",
        100_000: "{:.1f}× the time and {:.1f}× the memory of 10,000".format(
            *np.divide(rows[100_000][:2], rows[10_000][:2])
        ),
    }
    table(
        "Exact on Garnet problems with 2 constraints",
        ["states", "seconds", "peak GB of the process", "gap", ""],
        [
            [f"{n:,}", f"{t:.2f}", f"{m:.2f}", f"{g:.0e}", notes.get(n, "")]
            for n, (t, m, g) in rows.items()
        ],
    )
    table(
        "100,000 states with no constraints", ["solver", "seconds", "same actions"], unconstrained()
    )

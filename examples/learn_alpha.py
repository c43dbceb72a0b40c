"""Find the cost weight α at which a constraint is relaxed by a target amount, by Newton's method.

The derivative of the exact relaxation takes no second solve.
"""

import jax
import jax.numpy as jnp

import rescrl_jax as rc


def main(wanted=-3.0):
    problem = rc.problems.random_cmdp()

    @jax.jit
    @jax.value_and_grad
    def miss(log_alpha):
        return rc.solve(problem, rc.QuadraticCost(jnp.exp(log_alpha))).relaxation[0] - wanted

    log_alpha, low, high = jnp.log(0.01), jnp.log(1e-3), jnp.log(10.0)
    for _ in range(50):
        error, slope = miss(log_alpha)
        print(f"α = {jnp.exp(log_alpha):.6f} gives ξ = {error + wanted:.6f}")
        if abs(error) < 1e-8:
            break
        # Where the policy is deterministic, ξ is constant and its slope is 0. So a step that would
        # leave the bracket is replaced by bisection.
        low, high = (log_alpha, high) if error < 0 else (low, log_alpha)
        log_alpha -= error / slope
        log_alpha = log_alpha if low < log_alpha < high else (low + high) / 2
    return float(jnp.exp(log_alpha))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()

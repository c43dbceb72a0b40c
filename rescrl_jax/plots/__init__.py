"""Plots of sweeps and policies, each drawn on a matplotlib Axes."""

from rescrl_jax.plots.comparison import plot_comparison
from rescrl_jax.plots.convergence import plot_convergence
from rescrl_jax.plots.distribution import plot_distribution
from rescrl_jax.plots.policy import plot_policy
from rescrl_jax.plots.sweeps import plot_sweep, plot_tradeoff

__all__ = [
    "plot_comparison",
    "plot_convergence",
    "plot_distribution",
    "plot_policy",
    "plot_sweep",
    "plot_tradeoff",
]

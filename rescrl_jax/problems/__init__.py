"""The paper's three problems, and a generator of large sparse ones."""

from rescrl_jax.problems.garnet import garnet
from rescrl_jax.problems.paper import monitoring_grid, random_cmdp, three_locations

__all__ = ["garnet", "monitoring_grid", "random_cmdp", "three_locations"]

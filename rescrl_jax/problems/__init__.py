"""Built-in problems: the paper's, four from operations research, Garnet, and a non-tabular one."""

from typing import TYPE_CHECKING

import lazy_loader

from rescrl_jax.problems.age_of_information import age_of_information
from rescrl_jax.problems.garnet import garnet
from rescrl_jax.problems.inventory import inventory
from rescrl_jax.problems.paper import monitoring_grid, random_cmdp, three_locations
from rescrl_jax.problems.pavement import pavement
from rescrl_jax.problems.queue import queue

if TYPE_CHECKING:
    from rescrl_jax.problems.point_mass import tracking

# Only it needs the code for environments.
__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"point_mass": ["tracking"]})

__all__ = [
    "age_of_information",
    "garnet",
    "inventory",
    "monitoring_grid",
    "pavement",
    "queue",
    "random_cmdp",
    "three_locations",
    "tracking",
]

"""Published methods to compare against, written as a user would write them.

Each gets the resilient treatment: its miss is e = ξ − Vg, and ξ takes a proximal step. With
`NoRelaxation()` it is a tabular form of the published method, with exact values. Q is the action
value of r + λ·u.
"""

from rescrl_jax.baselines.augmented import AugmentedLagrangian
from rescrl_jax.baselines.crpo import CRPO
from rescrl_jax.baselines.npg import NPGPD
from rescrl_jax.baselines.pid import PIDLagrangian
from rescrl_jax.baselines.reload import ReLOAD
from rescrl_jax.baselines.rpg import RPGPD

__all__ = ["CRPO", "NPGPD", "RPGPD", "AugmentedLagrangian", "PIDLagrangian", "ReLOAD"]

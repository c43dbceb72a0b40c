# Each is imported when it is first used, because optax is slow to import.
from .augmented import AugmentedLagrangian as AugmentedLagrangian
from .crpo import CRPO as CRPO
from .npg import NPGPD as NPGPD
from .pid import PIDLagrangian as PIDLagrangian
from .ppo import PPOPID as PPOPID
from .ppo import PPOLagrangian as PPOLagrangian
from .reload import ReLOAD as ReLOAD
from .rpg import RPGPD as RPGPD

from rescrl_jax import problems
from rescrl_jax.algorithms.exact import Exact
from rescrl_jax.algorithms.resopg import ResOPGPD
from rescrl_jax.algorithms.respg import ResPGPD
from rescrl_jax.algorithms.solve import solve
from rescrl_jax.model.cmdp import CMDP
from rescrl_jax.model.constraints import at_least, at_most
from rescrl_jax.model.costs import *
from rescrl_jax.model.evaluation import *

"""Published methods to compare against.

Each is extended to a cost of relaxation: its violation is e = ξ − Vg, and ξ takes a proximal step.
With `NoRelaxation()` it is the published method. The PPO baselines learn from episodes. The others
are tabular, use exact values, and are written with public names alone. In their equations, Q is
the action value of r + λ·u.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

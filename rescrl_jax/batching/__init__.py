"""How a batch of runs lies in memory, the hot loop, and the hints to XLA."""

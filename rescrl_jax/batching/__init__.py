"""How a batch of runs lies in memory, the hot loop, and the hints to XLA.

Three words are used here and in `linalg`:

- A *run* is one call of `solve`: one problem, one cost and one algorithm with its settings.
- A *lane* is a run's place in a batch. The batch is the last axis of each array, so the same number
  of neighbouring runs lies side by side, and one vector instruction serves them all. In an array
  that all runs share, that axis has length 1.
- A *tile* is the 16 or 32 runs that one CPU core takes through all their steps before it starts on
  the next ones. Their data then stays in its cache.
"""

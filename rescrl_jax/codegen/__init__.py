"""One GPU kernel that takes a batch through any number of steps, generated from the step itself.

| stage | files |
|---|---|
| trace | `neighbours.py` stands in for the transitions, so that a linear solve is one operation |
| translate | `translate.py` and `indexing.py` make a `graph.py`, and `emit.py` prints it as CUDA |
| solve together | `group.h`: a few threads of one warp own a run, and each owns some states |
| launch | `launch.py` packs the arrays, for `card.py` or, on a CPU, `emulator.py` |

`trial.py` checks a kernel against XLA before it is trusted. `evaluation.py` gives a step that
cannot be translated a kernel for its solves alone.
"""

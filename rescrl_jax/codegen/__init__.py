"""One GPU kernel that takes a batch through any number of steps, generated from the step itself.

docs/architecture.md has the stages, from `translate.py` to `launch.py`.

`trial.py` checks a kernel against XLA before it is trusted. `evaluation.py` gives a step that
cannot be translated a kernel for its solves alone.
"""

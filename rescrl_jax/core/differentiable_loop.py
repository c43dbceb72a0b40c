"""`loop.advance` for a run that is differentiated.

Reverse mode needs loops of fixed length, and keeps what each step computed. So n steps are taken in
√n stretches, of which only the starts are kept, and each stretch is computed again on the way back.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from rescrl_jax.core import loop
from rescrl_jax.core.loop import Run, Setup
from rescrl_jax.core.recording import Recording
from rescrl_jax.core.solution import History

_Progress = tuple[Array, Run]  # the step that the loop has reached, and the run


def advance(setup: Setup, recording: Recording, run: Run, steps: int, window: int) -> Run:
    """Take all of a run's steps."""

    @jax.jit
    def one_step(progress: _Progress) -> _Progress:
        now, run = progress
        after = loop.take_steps(
            lambda carry, _: loop.step(setup, carry),
            recording,
            run,
            now=now,
            until=now + 1,
            in_window=now >= steps - window,
        )
        return now + 1, loop.unless_done(run, after) if recording.stop_early else after

    @jax.checkpoint
    def one_block(progress: _Progress, _: None) -> tuple[_Progress, History | None]:
        now, run = _repeat(one_step, progress, recording.block)
        closed, record = loop.end_block(setup, recording, run)
        record = jax.tree.map(lambda row: jnp.where(run.done, jnp.nan, row), record)
        return (now, loop.unless_done(run, closed)), record

    history = run.history
    progress = jnp.int32(0), run._replace(history=None)
    blocks, rest = divmod(steps, recording.block) if recording.block else (0, steps)
    if blocks:
        progress, history = lax.scan(one_block, progress, length=blocks)
    return _repeat(one_step, progress, rest)[1]._replace(history=history)


def _repeat(step: Callable[[_Progress], _Progress], progress: _Progress, count: int) -> _Progress:
    def stretch(progress: _Progress, length: int) -> _Progress:
        return lax.scan(lambda progress, _: (step(progress), None), progress, length=length)[0]

    if not count:
        return progress
    # A length that divides the count leaves no second loop to compile.
    root = math.isqrt(count)
    length = next((n for n in range(root, root // 2, -1) if count % n == 0), root)
    stretches, rest = divmod(count, length)
    again = jax.checkpoint(lambda progress, _: (stretch(progress, length), None))
    progress = lax.scan(again, progress, length=stretches)[0]
    return stretch(progress, rest) if rest else progress

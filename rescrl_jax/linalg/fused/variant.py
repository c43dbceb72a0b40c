"""The sizes that are compiled into the kernel."""

from importlib import resources
from typing import NamedTuple

import numpy as np

_SHARED_BYTES = 48 * 1024  # that any card gives a block
_FEWEST_THREADS, _MOST_THREADS = 8, 32
_MOST_COLUMNS = 16


class Variant(NamedTuple):
    states: int
    actions: int
    columns: int  # of the right-hand side
    width: int  # of the band, or 0 for a dense matrix
    neighbours: int  # as `Band.weights` has them, or 0
    transpose: bool
    dtype: str

    @property
    def held(self) -> int:
        """How many numbers a run keeps in shared memory."""
        if self.width:
            return self.width * (self.width + self.columns)
        return self.states * (self.states - 1) // 2 + self.states * self.columns

    @property
    def threads(self) -> int:
        """In a block: a warp, or the largest power of two whose runs fit its shared memory."""
        fitting = _SHARED_BYTES // (self.held * np.dtype(self.dtype).itemsize)
        return min(_MOST_THREADS, (1 << fitting.bit_length()) // 2)

    @property
    def fits(self) -> bool:
        return self.threads >= _FEWEST_THREADS and self.columns <= _MOST_COLUMNS

    def source(self) -> str:
        sizes = {
            name: getattr(self, name)
            for name in ("states", "actions", "columns", "held", "threads")
        }
        # The branch that is not taken must compile too.
        sizes |= {"width": self.width or 1, "neighbours": self.neighbours or 1}
        sizes |= {"banded": self.width > 0, "transpose": self.transpose}
        constants = ", ".join(f"{name.upper()} = {int(value)}" for name, value in sizes.items())
        real = {"float32": "float", "float64": "double"}[self.dtype]
        body = resources.files(__package__).joinpath("kernel.h").read_text()
        return f"using real = {real};\nconstexpr int {constants};\n{body}"

    def __str__(self) -> str:
        kind = f"banded, {self.width} wide" if self.width else "dense"
        sides = f"{self.columns} column{'s' * (self.columns > 1)}{', transposed' * self.transpose}"
        return f"{self.states} states, {kind}, {sides}, {self.dtype}"

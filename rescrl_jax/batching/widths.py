"""How many runs a device should step together."""

from typing import NamedTuple

WIDEST_BATCH = 2**16
_WIDTH_WITHOUT_STEPS = 32
_NARROW_BATCH = 8


class Footprint(NamedTuple):
    """What a problem's kernel asks of a batch."""

    kind: str  # the kernel's name, for reports
    tile: int  # runs whose working data fits a CPU core's cache together
    workspace: int  # about how many numbers one run's solve holds
    iterates: bool  # whether a solve's cost depends on how close its guess is
    layers: int = 1  # that a solve takes in turn: the steps of a finite horizon

    @property
    def is_small(self) -> bool:
        """Whether several runs fit the cache, so that compiling outweighs one run's work."""
        return self.tile > 1

    @property
    def gpu_capacity(self) -> int:
        """About how many runs a GPU steps at once. Fewer take as long."""
        return 2**15 if self.kind == "tiny" else 2**12

    def fills_a_batch(self, runs: int) -> bool:
        """Whether this many runs are worth a batch of their own."""
        return 2 * runs >= self.tile

    def cpu_width(self, runs: int, cores: int, takes_steps: bool) -> int:
        """How many runs a CPU batch holds. A batch that is short of runs is padded.

        A fixed width lets sweeps of any size share one compiled program. But padding is costly in
        an iterative kernel, so there a few runs go one at a time. And a job that gives each core
        only a few runs takes narrow batches, which end in half the time or less.
        """
        if self.iterates:
            return self.tile if 4 * runs >= self.tile else 1
        if takes_steps and self.is_small and runs <= _NARROW_BATCH * cores:
            return _NARROW_BATCH
        return self.tile if takes_steps or not self.is_small else _WIDTH_WITHOUT_STEPS


def gpu_width(runs: int) -> int:
    """Rounded up, by under 7% if it is wide, so that sweeps of similar sizes share a program."""
    granule = max(8, 1 << max(0, runs.bit_length() - 5))
    return min(WIDEST_BATCH, -(-runs // granule) * granule)

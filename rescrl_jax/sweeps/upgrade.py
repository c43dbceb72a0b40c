"""Recognising the chunks of a checkpoint that other versions of the libraries wrote.

A sweep's identity holds a digest of users' code as it is lowered, which changes with JAX and with
this package's kernels. So a stored run is made again, and its numbers decide.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from rescrl_jax.sweeps.fingerprint import Identity, run_key

Rows = Mapping[str, np.ndarray]  # each variable, by run
# The variables that checkpoints of earlier releases lack.
ADDED_LATER = {"parameters", "constraint_bounds", "episodes"}
ADDED_LATER |= {"history_entropy", "history_kl", "history_constraint_spent"}
_AGREEMENT = {4: 1e-3, 8: 1e-7}  # by the bytes in a number, as a share of a run's largest


class Witness(Protocol):
    def rerun(self, runs: np.ndarray) -> Rows:
        """Compute some of this sweep's runs, and give their rows."""

    def vouches_for_network(self, run: int, stored: Rows) -> bool | None:
        """Whether a stored run of an earlier `ResPPO` is this one. None for any other method."""


class Matcher:
    def __init__(self, identity: Identity, witness: Witness) -> None:
        self._identity = identity
        self._witness = witness
        self._run_of: dict[bytes, int] = {}  # by stored key
        self._matched_sources: set[bytes] = set()
        self._matched_positions: set[tuple[str, int, int]] = set()

    def runs_of(self, chunk: Rows) -> np.ndarray | None:
        """This sweep's number for each stored run, or −1. None if the chunk is another sweep's."""
        if "keys" not in chunk:
            return chunk["runs"] if self._has_same_numbering(chunk) else None
        if not all(self._match(source, chunk) for source in chunk["sources"]):
            return None
        return np.array([self._run_of.get(key, -1) for key in chunk["keys"]])

    def _match(self, stored_source: bytes, chunk: Rows) -> bool:
        """Find the one source of ours that gives the stored numbers. Keys vouch for the axes."""
        if stored_source in self._matched_sources:
            return True
        identity = self._identity
        agreeing = []
        row_of = {key: row for row, key in enumerate(chunk["keys"])}
        for source in set(identity.sources) - {b""}:
            runs = np.flatnonzero(identity.sources == source)
            keys = np.array([run_key(stored_source, identity.points[run]) for run in runs], "S16")
            run_of = dict(zip(keys, runs, strict=True))
            key = next((key for key in keys if key in row_of), None)
            if key and self._agrees(chunk, int(run_of[key]), row_of[key]):
                agreeing.append((run_of, run_of[key] == chunk["runs"][row_of[key]]))
        if len(agreeing) > 1:  # then the one that has kept its place in the grid
            agreeing = [found for found in agreeing if found[1]]
        if len(agreeing) != 1:
            return False
        self._run_of |= agreeing[0][0]
        self._matched_sources.add(stored_source)
        return True

    def _has_same_numbering(self, chunk: Rows) -> bool:
        """With no keys, each position on each axis is vouched for by one run."""
        shape = self._identity.shape
        fingerprint = str(chunk["fingerprint"])
        for row, run in enumerate(chunk["runs"]):
            if run >= len(self._identity.keys) or not self._identity.keys[run]:
                return False
            positions = {(fingerprint, *at) for at in enumerate(np.unravel_index(run, shape))}
            if not positions <= self._matched_positions and not self._agrees(chunk, run, row):
                return False
            self._matched_positions |= positions
        return True

    def _agrees(self, chunk: Rows, run: int, row: int) -> bool:
        stored = set(chunk["variables"]) - {"runs"}
        if chunk["format_version"] < 3:
            values = {name: chunk[name][row] for name in stored}
            if (verdict := self._witness.vouches_for_network(run, values)) is not None:
                return verdict
        fresh = self._witness.rerun(np.array([run]))
        if not stored <= fresh.keys() or not fresh.keys() - stored <= ADDED_LATER:
            return False
        # Version 1 drew other episodes to judge a policy, so only what was trained can agree.
        if chunk["format_version"] < 2 and "reward_error" in stored:
            stored &= {"parameters", "multiplier"}
        fresh = {name: fresh[name] for name in stored}
        pairs = [(new[0], chunk[name][row]) for name, new in fresh.items() if new.dtype.kind == "f"]
        if not pairs or any((new.shape, new.dtype) != (old.shape, old.dtype) for new, old in pairs):
            return False
        size = max(np.abs(new[np.isfinite(new)]).max(initial=0) for new, _ in pairs)
        allowed = _AGREEMENT[pairs[0][0].itemsize] * size
        return all(np.allclose(*pair, rtol=0, atol=allowed, equal_nan=True) for pair in pairs)

"""Products with a large sparse matrix, on every core."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.sparse import csc_array, csr_array

from rescrl_jax.batching.machine import cores

_ENTRIES_FOR_A_THREAD = 200_000


class ThreadedProduct:
    """Call it for matrix @ vectors + plus. Threads share out rows, so no sum is reordered."""

    def __init__(self, matrix: csr_array | csc_array) -> None:
        count = max(1, min(cores(), matrix.nnz // _ENTRIES_FOR_A_THREAD))
        self._matrix = matrix
        self._blocks: list[tuple[slice, csr_array]] = []
        if count > 1 and matrix.format == "csr":
            ends = np.searchsorted(matrix.indptr, np.arange(1, count) * (matrix.nnz // count))
            spans = itertools.pairwise([0, *ends, matrix.shape[0]])
            self._blocks = [(slice(*span), _rows(matrix, *span)) for span in spans]
            self._pool = ThreadPoolExecutor(count - 1)

    def __call__(self, vectors: np.ndarray, plus: np.ndarray) -> np.ndarray:
        if not self._blocks:
            result = self._matrix @ vectors
            result += plus
            return result
        result = np.empty(plus.shape)
        vectors = np.ascontiguousarray(vectors)

        def fill(rows: slice, block: csr_array) -> None:
            with np.errstate(all="ignore"):
                np.add(block @ vectors, plus[rows], out=result[rows])

        others = [self._pool.submit(fill, *block) for block in self._blocks[1:]]
        fill(*self._blocks[0])
        for other in others:
            other.result()
        return result


def _rows(matrix: csr_array, first: int, end: int) -> csr_array:
    """A view, where slicing would copy."""
    block = csr_array((end - first, matrix.shape[1]))
    entries = slice(matrix.indptr[first], matrix.indptr[end])
    block.data, block.indices = matrix.data[entries], matrix.indices[entries]
    block.indptr = matrix.indptr[first : end + 1] - entries.start
    return block

"""The one path by which a matrix that is not sparse and in memory is read: once, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from foretest import _disk
from foretest._threads import threads
from foretest._transpose import by_gene

_MOST_DASK_BLOCKS = 64


def float_type(dtype: np.dtype[Any]) -> type:
    """Keep double precision, and give all else single."""
    return np.float64 if dtype == np.float64 else np.float32


def read_in_blocks(source: Any) -> sparse.csr_array:
    """Read a dense array, a dataset in a file or a dask array, along the axis by which it is stored."""
    chunk = getattr(source, "chunksize", None) or getattr(source, "chunks", None) or (1, source.shape[1])
    is_by_gene = getattr(source, "format", None) == "csc" or chunk[0] * source.shape[1] > max(
        chunk[1] * source.shape[0], 4 * _disk.BLOCK_ENTRIES
    )
    blocks = (
        _dask_blocks(source, is_by_gene)
        if hasattr(source, "dask")
        else _slices(source, is_by_gene, chunk[int(is_by_gene)])
    )
    matrix = _disk.stacked(blocks, may_spill=not isinstance(source, np.ndarray))
    if not is_by_gene:
        return matrix
    with threads(1) as pool:
        return by_gene(matrix, np.arange(matrix.shape[0]), pool)[0].T


def _slices(source: Any, is_by_gene: bool, chunk: int) -> Iterator[sparse.csr_array]:
    length = source.shape[int(is_by_gene)]
    entries = source.group["data"].shape[0] if hasattr(source, "group") else source.shape[0] * source.shape[1]
    step = chunk * max(1, length * _disk.BLOCK_ENTRIES // (chunk * max(entries, 1)))
    for first in range(0, length, step):
        yield _clean(source[:, first : first + step].T if is_by_gene else source[first : first + step])


def _dask_blocks(source: Any, is_by_gene: bool) -> Iterator[sparse.csr_array]:
    """With a client, its workers compute the blocks."""
    import dask

    grid = source.to_delayed().T if is_by_gene else source.to_delayed()
    stripes = [dask.delayed(_joined)(list(chunks), is_by_gene) for chunks in grid]
    first, count = 0, 1
    while first < len(stripes):
        blocks = dask.compute(*stripes[first : first + count])
        yield from blocks
        # Enough at once to keep workers busy, as far as the sizes seen so far allow.
        first = first + count
        count = min(
            2 * count,
            _MOST_DASK_BLOCKS,
            max(2, 2 * _disk.BLOCK_ENTRIES // max(1, *(block.nnz for block in blocks))),
        )


def _joined(chunks: list[Any], is_by_gene: bool) -> sparse.csr_array:
    parts = [_clean(chunk.T if is_by_gene else chunk) for chunk in chunks]
    return parts[0] if len(parts) == 1 else sparse.csr_array(sparse.hstack(parts, format="csr"))


def _clean(block: Any) -> sparse.csr_array:
    matrix = sparse.csr_array(block.astype(float_type(block.dtype), copy=sparse.issparse(block)))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix

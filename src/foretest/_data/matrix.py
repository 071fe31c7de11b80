"""The expression matrix, whatever its container, as one kind of sparse array."""

from __future__ import annotations

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from foretest._data.annotations import require_key
from foretest._data.blocks import float_type, read_in_blocks
from foretest._disk import take_rows


def matrix_name(layer: str | None) -> str:
    """Name the matrix as the user would write it."""
    return "X" if layer is None else f"layers[{layer!r}]"


def stored_matrix(adata: AnnData, layer: str | None) -> Any:
    """Return `X` or a layer in whatever container it has."""
    if layer is not None:
        require_key("layer", layer, "layers", adata.layers)
    source = adata.X if layer is None else adata.layers[layer]
    if source is None:
        raise ValueError("adata.X is empty. Pass the layer that holds the counts as layer.")
    return source


def read_dense(adata: AnnData, layer: str | None) -> np.ndarray:
    """Return `X` or a layer as floats, for values that are dense by nature. It must not be written to."""
    source = stored_matrix(adata, layer)
    if isinstance(source, np.ndarray):
        return np.asarray(source, float_type(source.dtype))
    return np.asarray(read_matrix(adata, layer).toarray())


def read_matrix(adata: AnnData, layer: str | None) -> sparse.csr_array:
    """Return `X` or a layer. It may share memory with the user's matrix, and must not be written to."""
    source = stored_matrix(adata, layer)
    if not sparse.issparse(source):
        return read_in_blocks(source)
    matrix = sparse.csr_array(source)
    if not matrix.has_canonical_format:
        matrix = matrix.astype(float_type(matrix.dtype), copy=True)
        matrix.sum_duplicates()
    values = matrix.data.astype(float_type(matrix.dtype), copy=False)
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def clean_rows(
    matrix: sparse.csr_array, rows: np.ndarray, adata: AnnData, layer: str | None
) -> sparse.csr_array:
    """Return the `rows` without stored zeros, or name a value that is not finite."""
    part = take_rows(matrix, rows)
    lowest, highest = part.data.min(initial=1), part.data.max(initial=1)
    if not np.isfinite([lowest, highest]).all():
        bad = np.flatnonzero(~np.isfinite(part.data))
        spot = adata.obs_names[rows[np.searchsorted(part.indptr, bad[0], side="right") - 1]]
        raise ValueError(
            f"{matrix_name(layer)} holds {len(bad)} NaN or infinite values, the first for gene "
            f"{adata.var_names[part.indices[bad[0]]]!r} at {spot!r}. Remove those genes or observations, "
            "or pass the layer that holds the raw counts."
        )
    if lowest <= 0 and not part.data.all():
        part = part.copy()
        part.eliminate_zeros()
    return part

"""The expression matrix, whatever its container, as one kind of sparse array."""

from __future__ import annotations

from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from foretest._data.annotations import require_key
from foretest._data.blocks import float_type, read_in_blocks
from foretest._disk import take_rows
from foretest._values import as_counts

_SAMPLED_ROWS = 200
_WILD_RATIO = 1e7
"""Limit: float32 carries seven digits."""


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


def where_counts_are(adata: AnnData) -> str:
    """Say how to pass the counts, if some matrix of the object holds or hides them."""
    sources = {f"pass layer={name!r}": matrix for name, matrix in adata.layers.items() if name is not None}
    sources["leave layer out"] = adata.X
    if adata.raw is not None:
        sources["test adata.raw.to_adata()"] = adata.raw.X
    kinds = {
        advice: as_counts(read_in_blocks(matrix[:_SAMPLED_ROWS]), undo_normalisation=True)[1]
        for advice, matrix in sources.items()
        if matrix is not None
    }
    usable = [advice for advice, kind in kinds.items() if kind != "other values"]
    if not usable:
        return "If you have the counts, pass their layer."
    return f"To use the counts in this object, {min(usable, key=lambda advice: kinds[advice] != 'counts')}."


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
    """Return the `rows` without stored zeros, or name a value that is not finite or is wildly large."""
    part = take_rows(matrix, rows)
    lowest, highest = part.data.min(initial=1), part.data.max(initial=1)
    if not np.isfinite([lowest, highest]).all():
        bad = np.flatnonzero(~np.isfinite(part.data))
        raise ValueError(
            f"{matrix_name(layer)} holds {len(bad)} NaN or infinite values, the first for "
            f"{_place(part, bad[0], rows, adata)}. Remove those genes or observations, "
            "or pass the layer that holds the raw counts."
        )
    if lowest <= 0 and not part.data.all():
        part = part.copy()
        part.eliminate_zeros()
    _require_no_wild_value(part, max(highest, -lowest), rows, adata, layer)
    return part


def _require_no_wild_value(
    part: sparse.csr_array, largest: float, rows: np.ndarray, adata: AnnData, layer: str | None
) -> None:
    """Refuse a value that no measurement gives, and beside which float32 would lose all others."""
    if not part.nnz:
        return
    usual = np.quantile(np.abs(part.data[:: 1 + part.nnz // 10_000]), 0.9, method="lower")
    if largest > _WILD_RATIO * float(usual):
        entry = int(np.abs(part.data).argmax())
        raise ValueError(
            f"{matrix_name(layer)} holds {part.data[entry]:.3g} for {_place(part, entry, rows, adata)}, "
            f"where nine in ten values are at most {usual:.3g}. That is probably an error or a code for a "
            "missing value. Correct it, or leave that observation out with mask_obs."
        )


def _place(part: sparse.csr_array, entry: int, rows: np.ndarray, adata: AnnData) -> str:
    spot = adata.obs_names[rows[np.searchsorted(part.indptr, entry, side="right") - 1]]
    return f"gene {adata.var_names[part.indices[entry]]!r} at {spot!r}"

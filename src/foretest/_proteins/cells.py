"""RNA and proteins of the same cells, on the scales at which they are tested."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from foretest._compute.disk import is_on_disk, new_array
from foretest._compute.jit import kernel
from foretest._compute.parallel import threads
from foretest._compute.transpose import by_gene
from foretest._inputs.depth import depth_covariates
from foretest._inputs.values import Kind, are_counts, as_counts, as_quasi_counts
from foretest._stats.bases import membership

_MIN_EXPECTED_DETECTIONS = 20
"""Limit: a batch that should detect an antibody this often has none by chance once in 500 million."""


@dataclass(frozen=True)
class Cells:
    """One row for each cell."""

    expression: sparse.csr_array
    proteins: np.ndarray
    """Float32 if they are log1p of whole counts. NaN where an antibody was not measured."""
    covariates: np.ndarray
    """Depth first."""
    levels: np.ndarray
    donors: np.ndarray | None
    imputed: np.ndarray | None
    log_full_totals: np.ndarray | None
    """Total RNA before genes were dropped from the object, if that is known and was not given as depth."""
    has_protein_counts: bool
    has_rna_totals: bool
    """Whether the genes are log1p of normalised counts, and the first covariate is log depth."""

    def take(self, rows: np.ndarray) -> Cells:
        """Return some of the cells."""
        if len(rows) == len(self.levels):
            return self
        return replace(
            self, **{name: part[rows] for name, part in vars(self).items() if hasattr(part, "shape")}
        )

    def conditions(self, given: np.ndarray) -> np.ndarray:
        """Return the covariates, the `given` antibodies, and an indicator for all levels but one."""
        values = self.proteins[:, given]
        is_missing = np.isnan(values)
        present = np.unique(self.levels)
        return np.column_stack(
            [
                self.covariates,
                np.where(is_missing, 0, values),
                is_missing[:, is_missing.any(0)],
                self.levels[:, None] == present[1:],
            ]
        ).astype(float)


def log_expression(
    matrix: sparse.csr_array, *, may_overwrite: bool = False
) -> tuple[sparse.csr_array, list[np.ndarray], Kind]:
    """Return log1p of counts at the median depth, or other values as they are, and what shows depth."""
    counts, kind, _ = as_counts(matrix)
    if kind == "other values":
        with threads(1) as pool:
            columns = by_gene(matrix, np.arange(matrix.shape[0]), pool)[0]
        return matrix, depth_covariates(as_quasi_counts(columns)), kind
    totals = _row_totals(counts.indptr, counts.data)
    values = counts.data
    if not may_overwrite and np.may_share_memory(values, matrix.data):
        values = new_array(len(values), np.float32, on_disk=is_on_disk(counts))
    _scale_rows(counts.indptr, counts.data, (np.median(totals) / totals).astype(np.float32), values)
    np.log1p(values, out=values)
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape), [totals], kind


@kernel
def _row_totals(starts: np.ndarray, values: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(starts) - 1)
    for row in range(len(totals)):
        total = 0.0
        for value in values[starts[row] : starts[row + 1]]:
            total += value
        totals[row] = total
    return totals


@kernel
def _scale_rows(starts: np.ndarray, values: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(factors)):
        source, target = values[starts[row] : starts[row + 1]], out[starts[row] : starts[row + 1]]
        for entry in range(len(source)):
            target[entry] = source[entry] * factors[row]


def log_proteins(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return log1p of counts, or other values as they are, and whether they were counts.

    This is the scale of the predictions that 0.2.0 stored, which undid no normalisation.
    """
    return (np.log1p(values), True) if are_counts(values) else (values, False)


def absent_from_batch(proteins: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Mark where a batch has only zeros for an antibody that the other batches detect often."""
    members = membership(batches).astype(np.float32)
    seen = members @ (np.abs(proteins) > 0)
    sizes = members.sum(1)[:, None]
    expected = sizes * seen.sum(0) / np.maximum(len(batches) - sizes, 1)
    return np.asarray(((seen == 0) & (expected >= _MIN_EXPECTED_DETECTIONS))[batches])


def on_protein_scale(imputed: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """Take log1p of an imputation whose mean is nearer to that of the counts than to that of their logs."""
    is_known = ~np.isnan(imputed + logged)
    if not is_known.any() or imputed[is_known].min() < 0:
        return imputed
    middle = np.sqrt(logged[is_known].mean() * np.expm1(logged[is_known]).mean())
    return np.log1p(imputed) if imputed[is_known].mean() > middle else imputed

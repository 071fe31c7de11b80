"""One slide, made ready for testing: its spots in order, its kernels and each gene's null model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse

from foretest._threads import Threads
from foretest._transpose import by_gene
from foretest._values import Kind, as_counts, as_quasi_counts, depth_proxies
from foretest.spatial.covariates import CovariateRemover
from foretest.spatial.design import Design, build_design
from foretest.spatial.geometry import Geometry, arrange
from foretest.spatial.lanes import by_lane, in_lanes, new_stack
from foretest.spatial.null_model import NullFit, fit_null
from foretest.spatial.residuals import fill_values, score_weights, to_residuals
from foretest.spatial.scales import Scale, build_scales
from foretest.spatial.size_factors import robust_size_factors
from foretest.stats.splines import curve_basis

MIN_SPOTS = 20
MIN_GENES_FOR_DEPTH = 10


class UntestableSlideError(ValueError):
    """The slide has too little in it to test any gene."""


@dataclass(frozen=True)
class SlideData:
    """The arrays of one slide, one row for each spot."""

    label: str
    values: sparse.csr_array
    """Finite, with no stored zeros or duplicates."""
    coordinates: np.ndarray
    levels: np.ndarray
    """Non-negative integers: the combination of categorical covariates."""
    covariates: np.ndarray
    size_factors: np.ndarray | Literal["auto"] | None


@dataclass(frozen=True)
class Slide:
    """What the tests and the fitted maps share. Spots are in the order of `rows`."""

    rows: np.ndarray
    """The input row of each spot. Spots with a size factor of 0 say nothing, and are left out."""
    values: sparse.csc_array
    kind: Kind
    left_out_of_depth: np.ndarray
    geometry: Geometry
    scales: list[Scale]
    design: Design
    fit: NullFit
    remover: CovariateRemover | None

    @property
    def is_counts(self) -> bool:
        """Whether `values` are counts."""
        return self.kind != "other values"

    @property
    def widths(self) -> np.ndarray:
        """The kernels' standard deviations, in the units of the coordinates."""
        return self.geometry.spacing * np.array([scale.width for scale in self.scales])

    def to_residuals(self, stack: np.ndarray, genes: np.ndarray) -> None:
        """Take all that the null model explains out of a stack of values, in place."""
        to_residuals(stack, genes, self.design, self.fit)
        for block, lanes in zip(stack, genes, strict=True) if self.design.basis.size else ():
            if self.remover:
                self.remover.remove(block, score_weights(lanes, self.design, self.fit))
            else:
                self.design.remove(block)

    def residuals(self, genes: np.ndarray) -> np.ndarray:
        """Return spots x genes, each with a variance near 1."""
        lanes = in_lanes(genes)
        stack = new_stack(len(lanes), len(self.rows))
        fill_values(self.values, lanes, stack)
        self.to_residuals(stack, lanes)
        return by_lane(stack)[: len(genes)].T


def prepare_slide(data: SlideData, threads: Threads) -> Slide:
    """Order the spots, settle how depth is handled, and fit the null model."""
    matrix, kind = as_counts(data.values, undo_normalisation=data.size_factors is not None)
    is_counts, is_auto = kind != "other values", isinstance(data.size_factors, str)
    if is_counts and is_auto and matrix.shape[1] < MIN_GENES_FOR_DEPTH:
        raise ValueError(
            f"size_factors='auto' cannot estimate depth from {matrix.shape[1]} genes. Keep all genes in the "
            "object and choose some with mask_var, or pass an obs column of total counts as size_factors."
        )
    given = data.size_factors if isinstance(data.size_factors, np.ndarray) else None
    depth = np.diff(matrix.indptr) if is_counts and is_auto else given
    rows = np.arange(matrix.shape[0]) if depth is None else np.flatnonzero(depth)
    coordinates = data.coordinates.take(rows, axis=0)
    _check_spots(coordinates)
    geometry = arrange(coordinates)
    rows = rows[geometry.order]
    scales = build_scales(geometry, threads)
    values, totals = by_gene(matrix, rows, threads)

    covariates = data.covariates.take(rows, axis=0)
    size_factors, left_out = np.ones(len(rows)), np.zeros(0, int)
    if not is_counts:
        values = as_quasi_counts(values)
        proxies = depth_proxies(values) if is_auto else [] if given is None else [given[rows]]
        covariates = np.column_stack([covariates, *(curve_basis(np.log(proxy)) for proxy in proxies)])
    elif is_auto:
        size_factors, left_out = robust_size_factors(values, totals, scales, threads)
    elif given is not None:
        size_factors = given[rows]

    design = build_design(size_factors, data.levels[rows], covariates)
    if len(rows) - design.n_terms < MIN_SPOTS - 1:
        raise UntestableSlideError(
            f"The covariates take {design.n_terms} degrees of freedom from only {len(rows)} spots. "
            "Pass fewer covariates, or merge their levels."
        )
    fit = fit_null(values, design, is_counts=is_counts, threads=threads)
    remover = CovariateRemover(design) if is_counts and design.basis.size else None
    return Slide(rows, values, kind, left_out, geometry, scales, design, fit, remover)


def _check_spots(coordinates: np.ndarray) -> None:
    if len(coordinates) < MIN_SPOTS:
        raise UntestableSlideError(
            f"Too few spots: {len(coordinates)} have coordinates and counts, and the test needs {MIN_SPOTS}. "
            "Check mask_obs and library_key."
        )
    if (coordinates == coordinates[0]).all():
        raise UntestableSlideError("All spots have the same coordinates. Check spatial_key.")

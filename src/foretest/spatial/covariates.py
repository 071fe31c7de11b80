"""Take numeric covariates out of the residuals of counts, with each gene's own weights."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from foretest.spatial.design import Design

_BENDS = np.array([-1.0, 0.0, 1.0, 2.0])
"""Where the link may bend, in standard deviations of the linear predictor."""


class CovariateRemover:
    """A single-index model: the mean is a flexible function of one combination of the covariates.

    Cell type proportions act on a gene's mean and embeddings on its logarithm. Fitting the link
    serves both, where a fixed one would leave a spatial residual in the other.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self._basis = design.basis.astype(float)
        spots, terms = self._basis.shape
        rows = design.level[:, None].astype(np.int64) * terms + np.arange(terms)
        self._basis_by_level = sparse.csc_array(
            (self._basis.ravel(), rows.ravel(), np.arange(spots + 1) * terms)
        )

    def remove(self, block: np.ndarray, weights: np.ndarray) -> None:
        """Regress in place, given the residuals' `score_weights`."""
        design, basis = self._design, self._basis
        level_weights = np.maximum(design.members @ weights, 1e-300)
        level_sums = (self._basis_by_level @ weights).reshape(design.n_levels, basis.shape[1], -1)
        level_means = level_sums / level_weights[:, None]
        gram = np.array([basis.T @ (basis * column[:, None]) for column in weights.T])
        gram -= np.einsum("lag,lbg->gab", level_sums, level_means)
        inverse = np.linalg.pinv(gram, 1e-9, hermitian=True)

        def fitted(weighted: np.ndarray) -> np.ndarray:
            """Fit levels and covariates to a response that is already multiplied by the weights."""
            sums = design.members @ weighted
            moments = basis.T @ weighted - np.einsum("lag,lg->ag", level_means, sums)
            slopes = np.einsum("gab,bg->ag", inverse, moments)
            intercepts = sums / level_weights - np.einsum("lag,ag->lg", level_means, slopes)
            return np.asarray(basis @ slopes + intercepts[design.level])

        index = fitted(block.astype(float))
        residuals = block - weights * index
        index /= np.sqrt(_dot(weights * index, index) / weights.sum(0)) + 1e-300
        earlier: list[tuple[np.ndarray, np.ndarray]] = []
        for bend in _BENDS:
            term = np.maximum(index - bend, 0)
            term -= fitted(weights * term)
            for other, weighted_other in earlier:
                term -= other * _dot(weighted_other, term)
            norm = np.sqrt(_dot(weights * term, term))
            term *= (norm > 1e-6 * np.sqrt(level_weights.sum(0))) / (norm + 1e-300)
            earlier.append((term, weights * term))
            residuals -= earlier[-1][1] * _dot(term, residuals)
        block[:] = residuals


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ig,ig->g", left, right))

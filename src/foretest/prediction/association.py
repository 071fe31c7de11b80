"""Do held-out predictions go with the response, beyond all that the test conditions on?"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

import numpy as np
from scipy import sparse, special

from foretest.prediction.nuisance import orthonormalising
from foretest.stats.combination import cauchy_combination
from foretest.stats.comparisons import covariance_z
from foretest.stats.groups import group_means, membership

_LEAST_DOF = 4
_ROUNDING = 1e-12
_DOF_FOR_LINKS = 40


class Projection:
    """Regresses shared terms, and then each response's own, out of observations x responses."""

    def __init__(self, terms: np.ndarray, members: sparse.csr_array | None = None) -> None:
        """`members` is groups x observations; each group then has its own mean."""
        self._members = members
        centred = self._centred(terms)
        self.basis = centred @ orthonormalising(centred)[0]
        sizes = np.array([len(terms)]) if members is None else members.sum(1)
        own_weight = 1 / len(terms) if members is None else members.T @ (1 / sizes)
        self.leverage = own_weight + np.square(self.basis).sum(1)
        self.dof = len(terms) - len(sizes) - self.basis.shape[1]
        self._own: list[np.ndarray] = []

    @property
    def with_constant(self) -> np.ndarray:
        """The orthonormal basis, as learners take it."""
        return np.column_stack([np.full(len(self.basis), len(self.basis) ** -0.5), self.basis])

    def with_own(self, terms: list[np.ndarray]) -> Projection:
        """Return a projection that also removes, from each column, the same column of each of `terms`."""
        wider = copy(self)
        wider._own, wider.dof = list(self._own), self.dof - len(terms)
        for term in terms:
            left = wider.residuals(term)
            wider._own.append(left / (np.linalg.norm(left, axis=0) + 1e-300))
        return wider

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """Return what the terms leave; a column is exactly 0 where that is only rounding."""
        centred = self._centred(values)
        left = centred - self.basis @ (self.basis.T @ centred)
        for term in self._own:
            left -= term * np.einsum("ij,ij->j", term, left)
        noise = _ROUNDING * (np.square(centred).sum(0) + _ROUNDING * np.square(values).sum(0))
        return np.asarray(left * (np.square(left).sum(0) > noise))

    def _centred(self, values: np.ndarray) -> np.ndarray:
        if self._members is None:
            return np.asarray(values - values.mean(0, dtype=float))
        return np.asarray(values - self._members.T @ group_means(self._members, values))


class Association:
    """The covariance test on one set of observations.

    Observations of a group share its quirks, so they are compared within it, and between groups
    each group counts once.
    """

    def __init__(self, terms: np.ndarray, groups: np.ndarray | None, *, fits_links: bool) -> None:
        self.overall = Projection(terms)
        self.members = None if groups is None else membership(groups)
        self._within = None if self.members is None else Projection(terms, self.members)
        self._fits_links = fits_links and self.overall.dof >= _DOF_FOR_LINKS

    def of(self, y: np.ndarray, null_predictions: Sequence[np.ndarray] = ()) -> ResponseAssociation:
        """Prepare to test predictions of `y`."""
        own = list(null_predictions)
        if self._fits_links:
            # Curves in the fit catch a response that bends with a sum of features, as in Ramsey's test.
            fit = self.overall.basis @ (self.overall.basis.T @ (y - y.mean(0)))
            fit /= fit.std(0) + 1e-300
            own += [fit * fit, np.tanh(fit), np.tanh(3 * fit), np.exp(-fit * fit)]
        within = None if self._within is None else self._within.with_own(own)
        return ResponseAssociation(y, self.overall.with_own(own), within, self.members)


class ResponseAssociation:
    """Tests any number of predictions of one block of responses."""

    def __init__(
        self, y: np.ndarray, overall: Projection, within: Projection | None, members: sparse.csr_array | None
    ) -> None:
        self.overall, self._members, self._cells = overall, members, within or overall
        self.residuals = overall.residuals(y)
        self._cell_residuals = self.residuals if within is None else within.residuals(y)

    def log_p(self, predictions: np.ndarray) -> np.ndarray:
        """Return log p-values, or NaN if there is too little to judge by."""
        z = np.full((predictions.shape[1], 2), np.nan)
        if self._cells.dof >= _LEAST_DOF:
            left = self._cells.residuals(predictions)
            z[:, 0] = covariance_z(self._cell_residuals, left, self._cells.dof, self._cells.leverage)
        if self._members is None:
            return np.asarray(special.log_ndtr(-z[:, 0]))
        # Terms that are constant within groups use up whole groups.
        sizes = self._members.sum(1)
        used = sizes * (np.square(group_means(self._members, self.overall.basis)).sum(1) + 1 / sizes.sum())
        if (dof := len(sizes) - used.sum()) >= _LEAST_DOF:
            means = [
                group_means(self._members, part)
                for part in (self.residuals, self.overall.residuals(predictions))
            ]
            z[:, 1] = covariance_z(means[0] - means[0].mean(0), means[1] - means[1].mean(0), dof, used)
        return cauchy_combination(special.log_ndtr(-z))

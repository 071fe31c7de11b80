"""Conditioning on Z: smooth terms in its columns, regression on them, and the covariance test beyond them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import chain, islice

import numpy as np
from scipy import sparse, special

from foretest._stats.bases import group_means, membership
from foretest._stats.comparisons import covariance_z
from foretest._stats.groups import mean_slope_z
from foretest._stats.labels import label_z
from foretest._stats.linalg import orthonormalising
from foretest._stats.multiple_testing import cauchy_combination

_ROWS_PER_TERM = 3
"""Tuned: columns and curves together use at most a third of the degrees of freedom."""
_ROWS_PER_CURVE = 8
"""Tuned: however wide Z is, it gets one curve for this many rows."""
_MAX_CURVES = 600
"""Speed: the regression is cubic in the number of terms."""
_DEGREES = (3, 16)
"""Tuned: a column has n^(1/3) cosines, but within this range."""
_COMPONENTS = 8
"""Tuned: the leading principal components of Z whose products are terms."""
_CURVES_NEEDED = (6, 7)
"""Tuned: with this many curves for each column and for each component, the terms describe Z well enough."""
_NOISE_MARGIN = 1.3
"""Tuned: a first eigenvalue below this multiple of the Marchenko-Pastur edge counts as noise."""
_RANK_GRID = np.linspace(0, 1, 65)
"""Speed: ranks are interpolated between these quantiles."""
_MIN_SPREAD = 1e-6
"""Limit: a component with no variance is not scaled up."""
_RIDGES = np.logspace(-1, 6, 15)
"""Tuned: even the least shrinks terms that hardly vary in the training rows, where they are extrapolated."""
_ROUNDING = 1e-12
"""Limit: a sum of squares below this share of the one that it came from is rounding error."""
_MIN_VARIANCE = 1e-14
"""Limit: a combination of the terms with less variance is constant."""
_MIN_DOF = 4
"""Limit: no test is made with fewer residual degrees of freedom."""
_MIN_DOF_FOR_RESET = 40
"""Tuned: the four RESET terms take at most a tenth of the degrees of freedom."""
MIN_TESTED_GROUPS = 3
"""Limit: two groups give one degree of freedom, and a p-value that rests wholly on normal slopes."""
_ROWS_FOR_HALF_WEIGHT = 20
"""Tuned: a group of this size counts half as much as a very large one. It moves power, not the level."""
_MAX_GROUPS_WITH_OWN_FIT = 30
"""Speed: with more groups, a fit that they share hardly correlates their covariances."""
_MIN_SHARE_BETWEEN = 0.5
"""Tuned: a term with more of its variance between groups than within is regressed out of their means."""

Rows = np.ndarray | slice


def nuisance_terms(z: np.ndarray, reference: Rows, n_rows: int) -> np.ndarray:
    """Return a basis for functions of `z` that a regression on `n_rows` rows can support.

    The basis is our own. It starts with the standardised columns. Curves in the columns that have more
    than two values are then added in this order, until their number reaches `_curve_budget`:

    1. All curves in the first column, which is depth where there is one. For a column s whose rank is u,
       from 0 to 1, they are cos(k pi u) for k = 1, 2, ..., and s^2 and s^3 for the tails.
    2. Squares and products of the leading principal components, since what columns share is what other
       features predict best. Where the components do not span the columns, each also gets its first curves.
    3. The curves of the other columns: the first of each, then the second, and so on.

    Where many columns share nothing, each gets its first two curves before step 2. Ranks, scales and
    components are those of the `reference` rows.
    """
    scores = standardised(z, reference)
    curves = _curves(scores, reference, degree=int(np.clip(round(n_rows ** (1 / 3)), *_DEGREES)))
    return np.column_stack([scores, *islice(curves, _curve_budget(z, n_rows))])


def standardised(z: np.ndarray, reference: Rows) -> np.ndarray:
    """Centre and scale by the `reference` rows. A column that varies only in the others is kept."""
    rows = z[reference]
    spread = np.where(np.ptp(rows, axis=0) > 0, rows.std(0, dtype=float), 1)
    return np.asarray((z - rows.mean(0, dtype=float)) / spread)


def terms_suffice(z: np.ndarray, n_rows: int) -> bool:
    """Whether `nuisance_terms` are as flexible in each column as the additive learner is in a feature."""
    count = len(_non_binary(z))
    per_column, per_component = _CURVES_NEEDED
    needed = per_column * count + per_component * min(count, _COMPONENTS)
    return count < 2 or _curve_budget(z, n_rows) >= needed


def lacks_squares(z: np.ndarray, n_rows: int) -> bool:
    """Whether some of many columns get fewer than their first two curves, of which the square is one."""
    count = len(_non_binary(z))
    return count > _COMPONENTS and _curve_budget(z, n_rows) < 2 * count


def _curve_budget(z: np.ndarray, n_rows: int) -> int:
    return int(min(max(n_rows // _ROWS_PER_TERM - z.shape[1], n_rows // _ROWS_PER_CURVE), _MAX_CURVES))


def _non_binary(z: np.ndarray) -> np.ndarray:
    return np.flatnonzero(((z > z.min(0)) & (z < z.max(0))).any(0))


def _curves(scores: np.ndarray, reference: Rows, degree: int) -> Iterator[np.ndarray]:
    rows = scores[reference]
    columns = _non_binary(rows)
    own = [_curves_in(scores[:, column], reference, degree) for column in columns]
    yield from chain(*own[:1])
    if len(columns) < 2:
        return
    others = chain.from_iterable(zip(*own[1:], strict=True))
    eigenvalues, eigenvectors = np.linalg.eigh(rows[:, columns].T @ rows[:, columns] / len(rows))
    components = scores[:, columns] @ eigenvectors[:, : -_COMPONENTS - 1 : -1]
    components /= components[reference].std(0) + _MIN_SPREAD
    is_truncated = len(columns) > _COMPONENTS
    if is_truncated and eigenvalues[-1] < _NOISE_MARGIN * (1 + np.sqrt(len(columns) / len(rows))) ** 2:
        yield from islice(others, 2 * (len(columns) - 1))
    for last in range(components.shape[1]):
        yield from (components[:, : last + 1] * components[:, last : last + 1]).T
        if is_truncated:
            yield from _curves_in(components[:, last], reference, degree=2)
    yield from others


def _curves_in(score: np.ndarray, reference: Rows, degree: int) -> Iterator[np.ndarray]:
    knots, tie = np.unique(np.quantile(score[reference], _RANK_GRID), return_inverse=True)
    angle = np.pi * np.interp(score, knots, np.bincount(tie, _RANK_GRID) / np.bincount(tie))
    for frequency in range(1, degree + 1):
        yield np.cos(frequency * angle)
        if frequency == 1:
            yield score * score
        elif frequency == 3:
            yield score * score * score


def _orthonormalising(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return orthonormalising(centred.T @ centred, relative=_ROUNDING, absolute=_MIN_VARIANCE * len(centred))


def _with_constant(basis: np.ndarray) -> np.ndarray:
    return np.column_stack([np.full(len(basis), len(basis) ** -0.5), basis])


class NuisanceRegression:
    """Least squares on the terms in the training rows, which can predict the held-out rows."""

    def __init__(self, train: np.ndarray, test: np.ndarray) -> None:
        mean = train.mean(0)
        self._to_basis, self._eigenvalues = _orthonormalising(train - mean)
        self.basis = _with_constant((train - mean) @ self._to_basis)
        self._test = np.clip(test, train.min(0), train.max(0)) - mean

    def fitted(self, values: np.ndarray) -> np.ndarray:
        """Return the fit in the training rows."""
        return np.asarray(self.basis @ (self.basis.T @ values))

    def predicted(self, values: np.ndarray) -> np.ndarray:
        """Return the fit in the held-out rows, with each term kept within its range in the training rows.

        Hundreds of terms would overfit, so each response gets the ridge penalty with the best generalised
        cross-validation score, `RSS / (n - df)^2` (Golub, Heath and Wahba 1979).
        """
        along = self.basis[:, 1:].T @ values
        kept = self._eigenvalues / (self._eigenvalues + _RIDGES[:, None])
        left = np.square(values - values.mean(0)).sum(0) - (kept * (2 - kept)) @ np.square(along)
        best = np.argmin(left / np.square(len(values) - 1 - kept.sum(1))[:, None], axis=0)
        return np.asarray(values.mean(0) + self._test @ (self._to_basis @ (kept[best].T * along)))


class NuisanceProjection:
    """Regresses terms out of observations x responses. With `members`, each group has its own mean."""

    def __init__(self, terms: np.ndarray, members: sparse.csr_array | None = None) -> None:
        self._members = members
        centred = self._centred(terms)
        self.basis = centred @ _orthonormalising(centred)[0]
        sizes = np.array([len(terms)]) if members is None else members.sum(1)
        mean_leverage = 1 / len(terms) if members is None else members.T @ (1 / sizes)
        self.leverage = mean_leverage + np.square(self.basis).sum(1)
        self.dof: float = len(terms) - len(sizes) - self.basis.shape[1]
        self._own_terms: list[np.ndarray] = []

    @property
    def with_constant(self) -> np.ndarray:
        """The orthonormal basis, as learners take it."""
        return _with_constant(self.basis)

    def extended(self, own_terms: list[np.ndarray]) -> NuisanceProjection:
        """Return a projection that also removes, from each response, its column of each of `own_terms`."""
        wider = copy(self)
        wider.dof -= len(own_terms)
        for term in own_terms:
            left = wider.residuals(term)
            wider._own_terms = [*wider._own_terms, left / (np.linalg.norm(left, axis=0) + 1e-300)]
        return wider

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """Return what the terms leave; a column is exactly 0 where that is only rounding."""
        centred = self._centred(values)
        left = self._beyond_terms(centred)
        for term in self._own_terms:
            left -= term * np.einsum("ij,ij->j", term, left)
        rounding = _ROUNDING * (np.square(centred).sum(0) + _ROUNDING * np.square(values).sum(0))
        left[:, np.square(left).sum(0) <= rounding] = 0
        return np.asarray(left)

    def _beyond_terms(self, centred: np.ndarray) -> np.ndarray:
        return np.asarray(centred - self.basis @ (self.basis.T @ centred))

    def _centred(self, values: np.ndarray) -> np.ndarray:
        if self._members is None:
            return np.asarray(values - values.mean(0, dtype=float))
        return np.asarray(values - self._members.T @ group_means(self._members, values))


class WithinGroups(NuisanceProjection):
    """Also gives each of a few groups its own slopes, on as many of the first terms as its rows support.

    Slopes on Z differ between groups, and the errors of a shared fit would correlate their covariances.
    """

    def __init__(self, terms: np.ndarray, members: sparse.csr_array) -> None:
        super().__init__(terms, members)
        is_few = members.shape[0] <= _MAX_GROUPS_WITH_OWN_FIT
        self._fits = [
            (rows, NuisanceProjection(terms[rows, : len(rows) // _ROWS_PER_TERM]).basis)
            for rows in (np.split(members.indices, members.indptr[1:-1]) if is_few else [])
        ]
        self.dof -= max(sum(basis.shape[1] for _, basis in self._fits) - self.basis.shape[1], 0)

    def _beyond_terms(self, centred: np.ndarray) -> np.ndarray:
        left = super()._beyond_terms(centred)
        for rows, basis in self._fits:
            left[rows] -= basis @ (basis.T @ left[rows])
        return left


class CovarianceDesign:
    """What the covariance tests on one set of rows share. `terms` are those rows' terms in `z`."""

    def __init__(self, z: np.ndarray, terms: np.ndarray, groups: np.ndarray | None) -> None:
        self.overall = NuisanceProjection(terms)
        self.members = None if groups is None else membership(groups)
        self.within = None if groups is None else WithinGroups(terms, self.members)
        self.has_reset = len(_non_binary(z)) > 1 and self.overall.dof >= _MIN_DOF_FOR_RESET

    @cached_property
    def between(self) -> NuisanceProjection:
        """The projection of the groups' means, on the terms that vary mostly between groups.

        The overall fit has removed those too, but it lets large groups set the slopes for small ones. Of the
        other terms, each uses up the share of a degree of freedom that lies between groups.
        """
        assert self.members is not None
        sizes = self.members.sum(1)
        means = group_means(self.members, self.overall.basis)
        shares, directions = np.linalg.eigh(means.T @ (sizes[:, None] * means))
        means = means @ directions
        is_between = shares > _MIN_SHARE_BETWEEN
        projection = NuisanceProjection(means[:, is_between] * np.sqrt(sizes.sum()))
        projection.leverage += sizes * np.square(means[:, ~is_between]).sum(1)
        projection.dof = len(sizes) - projection.leverage.sum()
        return projection


class CovarianceTest:
    """Do predictions f go with responses y, beyond Z? One-sided, on rows that f was not trained on.

    With P the projection on the terms in Z, let e = (I - P) y and g = (I - P) f. If E[y | X, Z] = E[y | Z],
    then sum_i e_i g_i has a mean near 0 once the terms describe either E[y | Z] or E[f | Z], since its bias
    is the product of the two errors. `covariance_z` studentises that sum. This is the generalised covariance
    measure (Shah and Peters 2020, Ann. Statist. 48:1514) of a learned prediction, as in the projected
    covariance measure (Lundborg, Kim, Shah and Samworth 2024, doi:10.1214/24-AOS2447) without its weights.

    P is widened for each response by its `own_terms`, and by four curves in its standardised fit v: v^2,
    tanh(v), tanh(3v) and exp(-v^2). These catch a mean that is a curve in a sum of columns. The idea is that
    of Ramsey's RESET (1969); the curves are our choice.

    Observations of a group are not independent, so groups are then the unit. One test takes a covariance
    within each group, and another takes the groups' means. Cauchy's rule combines the two.
    """

    def __init__(self, design: CovarianceDesign, y: np.ndarray, own_terms: Sequence[np.ndarray] = ()) -> None:
        own = list(own_terms)
        if design.has_reset:
            fit = design.overall.basis @ (design.overall.basis.T @ (y - y.mean(0)))
            fit /= fit.std(0) + 1e-300
            own += [fit * fit, np.tanh(fit), np.tanh(3 * fit), np.exp(-fit * fit)]
        self._design = design
        self._y = y
        self.overall = design.overall.extended(own)
        self.residuals = self.overall.residuals(y)
        self._within = self.overall if design.within is None else design.within.extended(own)
        self._within_residuals = self.residuals if design.within is None else self._within.residuals(y)

    def log_p(self, predictions: np.ndarray) -> np.ndarray:
        """Return log p-values, or NaN if too few degrees of freedom or groups are left."""
        if (members := self._design.members) is None:
            z = _z(self.overall, self._y, self.residuals, predictions, self.overall.residuals(predictions))
            return np.asarray(special.log_ndtr(-z))
        left = self._within.residuals(predictions)
        between = self._z_between(members, predictions)
        # Where either side is constant within groups, the test of their means has all the weight.
        is_flat = ~left.any(0) & ~np.isnan(between)
        is_flat |= ~self._within_residuals.any(0) & self.residuals.any(0)
        within = np.where(is_flat, np.nan, self._z_within(members, left))
        return cauchy_combination(special.log_ndtr(-np.column_stack([within, between])))

    def _z_within(self, members: sparse.csr_array, left: np.ndarray) -> np.ndarray:
        """Return the weaker of a t test over the groups' slopes, and the test that counts rows.

        The second holds where rare values are missing from every group, so that the slopes agree by chance.
        """
        if np.count_nonzero(members.sum(1) > 1) < MIN_TESTED_GROUPS or self._within.dof < _MIN_DOF:
            return np.full(left.shape[1], np.nan)
        by_rows = covariance_z(self._within_residuals, left, self._within.dof, self._within.leverage)
        damping = _ROWS_FOR_HALF_WEIGHT * np.square(left).mean(0)
        covariances = members @ (self._within_residuals * left)
        return np.asarray(np.minimum(by_rows, mean_slope_z(covariances, members @ np.square(left), damping)))

    def _z_between(self, members: sparse.csr_array, predictions: np.ndarray) -> np.ndarray:
        between = self._design.between
        if between.dof < _MIN_DOF:
            return np.full(predictions.shape[1], np.nan)
        residuals = between.residuals(group_means(members, self.residuals))
        left = between.residuals(group_means(members, self.overall.residuals(predictions)))
        return _z(between, group_means(members, self._y), residuals, group_means(members, predictions), left)


def _z(
    projection: NuisanceProjection, y: np.ndarray, residuals: np.ndarray, f: np.ndarray, left: np.ndarray
) -> np.ndarray:
    """Test independent rows. `residuals` and `left` are what the projection leaves of `y` and `f`."""
    if projection.dof < _MIN_DOF:
        return np.full(f.shape[1], np.nan)
    z = covariance_z(residuals, left, projection.dof, projection.leverage)
    by_label = label_z(y, residuals, f, left, projection.dof, projection.leverage)
    return np.where(np.isnan(by_label), z, by_label)

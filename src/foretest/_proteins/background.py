"""How much of each antibody RNA could predict through cell size and background alone.

Large, dying or sticky cells hold more of every antibody, and their RNA shows it. So an antibody that binds
nothing still has a small `r2`, and must be tested against that floor and not against 0. The method is our
own. Regressing on the other antibodies would not do: they hold biology, which would then enter each null
antibody with its sign reversed.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from foretest._compute.products import column_sums, transposed_times
from foretest._prediction.components import HALF_RANK, components
from foretest._prediction.conditioning import NuisanceProjection, nuisance_terms
from foretest._stats.tails import chi2_log_tail
from foretest.learners._additive import AdditiveTerms
from foretest.learners._protocol import Matrix

MAX_CELLS = 4000
"""Speed: the floor is a share of variance, which a sample of the cells gives well enough."""
_MARGIN = 2.0
"""Tuned on the isotypes of four PBMC panels: antibodies differ, so each estimate is doubled."""
_MAX_ODDS = 2.0
"""Tuned on the same: RNA explains at most two thirds of the background. More is taken for biology."""
_MAX_OWN_ODDS = 0.35
"""Tuned on the same: likewise for what antibodies do not have in common, since markers look like that too."""
_MIN_STANDARD_ERRORS = 2
"""Tuned: antibodies whose mean correlation is below this many standard errors share no background."""
_MIN_COMMON = 0.01
"""Tuned: less is what the components miss of a shared programme. Real panels had 0.02 to 0.4."""
_CELLS_PER_COMPONENT = 50
"""Tuned: more cells show more components."""
_MIN_GENE_TOTAL = 50
"""Limit: the slope of a gene with fewer counts is too skewed for the median."""
_EFFECTIVE_DF = 10
"""Derived: about `(sum w)^2 / sum w^2` for the weights w of the leading components."""
_BISECTIONS = 60
"""Speed: each halves the bracket of a chi-square quantile."""


class Floor(NamedTuple):
    """Shares of each antibody's variance beyond Z."""

    background: np.ndarray
    """What RNA could explain without any specific binding."""
    explained: np.ndarray
    """What its leading components do explain."""


class Background:
    """A whole panel in some cells, with NaN where an antibody was not measured. `z` is conditioned on.

    `depth` holds log total RNA and the expression of all genes, if that is log1p of normalised counts.
    """

    def __init__(
        self,
        proteins: np.ndarray,
        is_control: np.ndarray,
        z: np.ndarray,
        depth: tuple[np.ndarray, sparse.csr_array] | None,
    ) -> None:
        self._projection = NuisanceProjection(nuisance_terms(z, slice(None), len(z)))
        is_measured = ~np.isnan(proteins)
        values = np.where(is_measured, proteins, 0).astype(float)
        values = is_measured * (values - values.sum(0) / np.maximum(is_measured.sum(0), 1))
        residuals = is_measured * self._projection.residuals(values)
        self._varies = residuals.any(0)
        lengths = np.linalg.norm(residuals[:, self._varies], axis=0)
        self._residuals = residuals[:, self._varies] / lengths
        self._is_control = is_control[self._varies]
        # Zeros in place of missing values dilute each share of variance by as much.
        self._measured = is_measured.mean(0)[self._varies]
        self._size = None
        if depth is not None and np.ptp(depth[0]):
            centred = depth[0] - depth[0].mean()
            slopes = centred @ values[:, self._varies] / (centred @ centred)
            self._size = slopes / lengths / self._measured, depth[1].expm1()

    def floor(self, x: Matrix, rng: np.random.Generator) -> Floor:
        """Return the larger of the floors from shared background and from cell size, for the genes `x`."""
        floor = Floor(*np.zeros((2, len(self._varies))))
        terms = AdditiveTerms(x, self._projection.with_constant, has_curves=False)
        if not terms.is_usable.any() or not self._varies.any():
            return floor
        found = components(terms, rng)
        weights = found.falling_weights(max(HALF_RANK, x.shape[0] / _CELLS_PER_COMPONENT))
        dof = self._projection.dof
        along = found.directions.T @ self._residuals
        by_chance = weights.sum() / dof
        explained = np.minimum((weights @ np.square(along) - by_chance) / (1 - by_chance) / self._measured, 1)
        left = self._residuals - found.directions @ (weights[:, None] * along)
        left /= np.sqrt(1 - (weights * (2 - weights)).sum() / dof)
        predicted = np.sqrt(weights)[:, None] * along
        background = _shared(left, predicted, explained, self._is_control, dof, by_chance) / self._measured
        if self._size is not None:
            slopes, normalised = self._size
            size = np.sqrt(weights) * _size_beyond_total(normalised, found.directions)
            length = np.linalg.norm(size) + 1e-300
            # Only the part of an antibody that goes the way of cell size can be due to it.
            observed = np.sign(slopes) * (size @ predicted) / length / self._measured
            background = np.maximum(background, _MARGIN * np.clip(observed, 0, np.abs(slopes) * length) ** 2)
        floor.background[self._varies] = np.minimum(background, 1)
        floor.explained[self._varies] = explained
        return floor


def _shared(
    left: np.ndarray,
    predicted: np.ndarray,
    explained: np.ndarray,
    is_control: np.ndarray,
    dof: float,
    by_chance: float,
) -> np.ndarray:
    """Return the floor from a background that antibodies share. All had residuals of length 1.

    The reference antibodies are the controls, and the half of the panel that RNA explains least. In what RNA
    has `left`, let c_j be antibody j's mean covariance with them, and c their own mean of it. One common
    factor then makes up the share `s_j = c_j^2 / c` of antibody j. It is at least c_j here, since faint
    antibodies were found to fit that better. The floor is s_j times the odds of the background's predictable
    part against the rest. Those odds are the largest of three estimates:

    - from what RNA has `predicted` of the reference antibodies in common;
    - from the median antibody, which covers a background that differs between antibodies;
    - from the controls.
    """
    if len(explained) < 3:
        return np.zeros(len(explained))
    is_reference = (explained <= np.median(explained)) | is_control
    count = is_reference.sum()

    def with_reference(values: np.ndarray) -> np.ndarray:
        own = is_reference * np.square(values).sum(0)
        return np.asarray((values.T @ values[:, is_reference].sum(1) - own) / (count - is_reference))

    covariances = np.maximum(with_reference(left), 0)
    common = with_reference(left)[is_reference].mean()
    doubt = _MIN_STANDARD_ERRORS * np.sqrt(2 / (count * (count - 1) * dof))
    if common <= max(doubt, _MIN_COMMON):
        return np.zeros(len(explained))
    shares = np.minimum(covariances * np.maximum(covariances / common, 1), 1 - explained) * (
        1 - doubt / common
    )
    # A control with hardly a count has no share to divide by.
    of_controls = np.maximum(shares[is_control], common).sum()
    odds = [
        min(_MARGIN * (with_reference(predicted)[is_reference].mean() / common - by_chance), _MAX_ODDS),
        min(_MARGIN * np.median(explained) / common, _MAX_OWN_ODDS),
        min(_MARGIN * explained[is_control].sum() / (of_controls + 1e-300), _MAX_ODDS),
    ]
    return np.asarray(max(*odds, 0) * shares)


def _size_beyond_total(normalised: sparse.csr_array, directions: np.ndarray) -> np.ndarray:
    """Return the slope of log cell size along each direction, among cells of equal total RNA.

    Where a programme adds to the total, a cell with that total is smaller, and every other gene's share is
    lower by as much. So this is the median gene's slope in log share.
    """
    totals = column_sums(normalised)
    is_common = totals >= _MIN_GENE_TOTAL
    if not is_common.any():
        return np.zeros(directions.shape[1])
    slopes = transposed_times(normalised, directions)[is_common] * len(directions) / totals[is_common, None]
    return np.asarray(np.median(slopes, axis=0))


def log_p_beyond(log_p: np.ndarray, floor: Floor, r2_low: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """Raise log p-values against an `r2` of 0 to those of a test against the floor, where these are larger.

    That test judges a chi-square statistic q by the noncentrality `n_cells * floor`. q is what the p-value
    itself implies, or `df + n_cells * r2` if that is more: a test over donors, or one that guards against
    outliers, gives little evidence even where the size of the effect is plain.
    """
    known = np.nan_to_num(log_p)
    low, high = np.zeros(log_p.shape), 4 * (_EFFECTIVE_DF - known)
    for _ in range(_BISECTIONS):
        q = (low + high) / 2
        is_below = chi2_log_tail(q, _EFFECTIVE_DF) > known
        low, high = np.where(is_below, q, low), np.where(is_below, high, q)
    r2 = np.fmax(floor.explained, r2_low)
    q = np.where(r2 > 0, np.maximum(q, _EFFECTIVE_DF + n_cells * r2), q)
    beyond = np.maximum(log_p, chi2_log_tail(q, _EFFECTIVE_DF, n_cells * floor.background))
    return np.where(floor.background > 0, beyond, log_p)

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
from foretest._proteins.cells import Cells
from foretest._stats.tails import chi2_log_tail
from foretest.learners._additive import AdditiveTerms
from foretest.learners._protocol import Matrix

MAX_CELLS = 4000
"""Speed: the floor is a share of variance, which a sample of the cells gives well enough."""
MIN_MEASURED = 0.5
"""Tuned: a control that fewer of the cells have does not speak for all."""
_COUNTING_SHARE = 0.2
"""Tuned on thinned PBMCs: log total RNA misses cell size by a variance of under 1 / genes detected, and
the genes make up for less than this share of that."""
_MARGIN = 2.0
"""Tuned on the isotypes of four PBMC panels: antibodies differ, so each estimate is doubled."""
_STICKIEST_MARGIN = 1.25
"""Tuned on the same: the floor lies this far above the control that RNA explains best."""
_MAX_ODDS = 2.0
"""Tuned on the same: RNA is allowed to explain at most two thirds of the background."""
_MAX_OWN_ODDS = 0.35
"""Tuned on the same: likewise for what antibodies do not have in common, since markers look like that too."""
_MIN_STANDARD_ERRORS = 2
"""Tuned: antibodies whose median correlation is below this many standard errors share no background."""
_MIN_PANEL = 5
"""Tuned: without controls, fewer antibodies cannot tell a background from a target that they share."""
_MAX_LOG_SPREAD = 0.55
"""Tuned: the largest standard deviation of background in log counts. The stickiest isotype had 0.48."""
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
    """The whole panel in a sample of cells. `z` is conditioned on."""

    def __init__(self, cells: Cells, is_control: np.ndarray, z: np.ndarray) -> None:
        proteins = cells.proteins
        self._projection = NuisanceProjection(nuisance_terms(z, slice(None), len(z)))
        is_measured = ~np.isnan(proteins)
        values = np.where(is_measured, proteins, 0).astype(float)
        values = is_measured * (values - values.sum(0) / np.maximum(is_measured.sum(0), 1))
        residuals = is_measured * self._projection.residuals(values)
        self._varies = residuals.any(0)
        lengths = np.linalg.norm(residuals[:, self._varies], axis=0)
        self._residuals = residuals[:, self._varies] / lengths
        # Zeros in place of missing values dilute each share of variance by as much.
        self._measured = is_measured.mean(0)[self._varies]
        self._is_control = is_control[self._varies] & (self._measured >= MIN_MEASURED)
        self._squares = np.square(lengths) / self._measured
        self._are_counts = cells.has_protein_counts

        def slopes_on(log_total: np.ndarray) -> np.ndarray:
            centred = log_total - log_total.mean()
            return np.asarray(centred @ values[:, self._varies] / (centred @ centred + 1e-300) / lengths)

        self._depth = None
        self._by_totals = np.zeros(len(lengths))
        if cells.has_rna_totals:
            slopes = slopes_on(cells.covariates[:, 0])
            self._depth = slopes, cells.expression.expm1()
            counting_noise = np.sum(1 / np.diff(cells.expression.indptr))
            self._by_totals = _COUNTING_SHARE * counting_noise * np.square(slopes) / self._measured
        if cells.log_full_totals is not None:
            size = self._projection.residuals(cells.log_full_totals[:, None])[:, 0]
            self._by_totals += self._due_to_size(size, self._residuals, slopes_on(cells.log_full_totals))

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
        if self._are_counts:
            background = np.minimum(background, _MAX_LOG_SPREAD**2 * x.shape[0] / self._squares)
        else:
            background = np.maximum(background, self._left_by_denoising(predicted, explained, by_chance))
        background = np.maximum(background, self._by_totals)
        if self._depth is not None:
            slopes, normalised = self._depth
            size = np.sqrt(weights) * _size_beyond_total(normalised, found.directions)
            background = np.maximum(background, self._due_to_size(size, predicted, slopes))
        floor.background[self._varies] = np.minimum(background, 1)
        floor.explained[self._varies] = explained
        return floor

    def _left_by_denoising(
        self, predicted: np.ndarray, explained: np.ndarray, by_chance: float
    ) -> np.ndarray:
        """Return the floor for values from which a background may have been regressed out, as dsb does.

        That leaves no shared noise to go by, but puts the same biology into every null antibody. Its size
        shows in the controls, and in what RNA predicts of the least explained antibodies in common.
        """
        reference = np.flatnonzero(self._is_control)
        share = np.max(explained[reference] - by_chance, initial=0)
        if len(explained) >= _MIN_PANEL:
            reference = np.union1d(reference, _least_explained(explained))
            share = max(share, np.median(_covariances(predicted, reference)[reference]) - by_chance)
        if not share:
            return np.zeros(len(explained))
        return np.asarray(
            _MARGIN * share * np.minimum(np.median(self._squares[reference]) / self._squares, 1)
        )

    def _due_to_size(self, size: np.ndarray, antibodies: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Return the share that goes with log cell size, as far as each antibody's slope on depth allows."""
        length = np.linalg.norm(size) + 1e-300
        observed = np.sign(slopes) * (size @ antibodies) / length
        return np.asarray(_MARGIN * (np.clip(observed, 0, np.abs(slopes) * length) / self._measured) ** 2)


def _shared(
    left: np.ndarray,
    predicted: np.ndarray,
    explained: np.ndarray,
    is_control: np.ndarray,
    dof: float,
    by_chance: float,
) -> np.ndarray:
    """Return the floor from a background that antibodies share. All had residuals of length 1.

    The reference antibodies are the controls, if they clearly share a background. Otherwise they are the half
    of the panel that RNA explains least. In what RNA has `left`, let c_j be antibody j's median covariance
    with them, and c their own median of it: medians, since antibodies to one target agree as well. One common
    factor then makes up the share `s_j = c_j^2 / c` of antibody j. It is at least c_j here, since faint
    antibodies were found to fit that better. The floor is s_j times the odds of the background's predictable
    part against the rest. Those odds are the largest of these estimates:

    - from what RNA has `predicted` of the reference antibodies in common;
    - from the median antibody, which covers a background that differs between antibodies;
    - from the controls together, and from the stickiest alone.
    """
    reference = np.flatnonzero(is_control)
    if len(reference) < 2 or np.median(_covariances(left, reference)[reference]) < 2 * _doubt(reference, dof):
        if len(explained) < _MIN_PANEL:
            return np.zeros(len(explained))
        reference = np.union1d(reference, _least_explained(explained))
    covariances = _covariances(left, reference)
    common = np.median(covariances[reference])
    if common <= max(doubt := _doubt(reference, dof), _MIN_COMMON):
        return np.zeros(len(explained))
    shares = np.maximum(covariances, 0) * np.maximum(covariances / common, 1)
    shares = np.minimum(shares, 1 - explained) * (1 - doubt / common)
    # A control with hardly a count has no share to divide by.
    of_controls = np.maximum(shares[is_control], common)
    stickiest = np.max(explained[is_control] / of_controls, initial=0)
    odds = [
        min(
            _MARGIN * (np.median(_covariances(predicted, reference)[reference]) / common - by_chance),
            _MAX_ODDS,
        ),
        min(_MARGIN * np.median(explained) / common, _MAX_OWN_ODDS),
        min(_MARGIN * explained[is_control].sum() / (of_controls.sum() + 1e-300), _MAX_ODDS),
        min(_STICKIEST_MARGIN * stickiest, _MAX_ODDS),
    ]
    return np.asarray(max(*odds, 0) * shares)


def _least_explained(explained: np.ndarray) -> np.ndarray:
    return np.argsort(explained)[: max(_MIN_PANEL + 1, -(-len(explained) // 2))]


def _covariances(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return each column's median inner product with the reference columns other than itself."""
    products = values.T @ values[:, reference]
    products[reference, np.arange(len(reference))] = np.nan
    return np.asarray(np.nanmedian(products, axis=1))


def _doubt(reference: np.ndarray, dof: float) -> float:
    """Return the covariance that the reference antibodies may have in common by chance."""
    return float(_MIN_STANDARD_ERRORS * np.sqrt(2 / (len(reference) * (len(reference) - 1) * dof)))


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

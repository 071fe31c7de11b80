"""The default learner: ridge regression for diffuse signal, and single features for sparse or curved signal.

The combination is our own. Its constants move power, not the level: a test holds for any learner. "Tuned"
means chosen on simulations such as those of docs/performance.md; there is no record for each constant.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse, special

from foretest._compute.jit import kernel
from foretest._compute.products import column_sums, times, transposed_times
from foretest._stats.linalg import leading_singular_vectors
from foretest.learners._protocol import Learner, Matrix, Predict

SHAPES = ("line", "step", "bump")
MAX_FEW = 64  # Tuned: no more features than this are treated alike, and keep all their components.
_FULL_WEIGHT_QUANTILE = 0.995  # Tuned on PBMCs: caps the weights, so that no feature can take over.
_SHAPE_SHARES = np.array([0.85, 0.05, 0.1])  # Tuned: the prior chance of each shape.
_STEP_SOFTNESS = 0.5  # Tuned: the squared z-score at which the step has 71% of its height.
_MAX_LINE = 10.0  # Limit: the z-score at which the line levels off, so that no outlier sets its slope.
_MIN_NONZERO = 5  # Limit: a feature with fewer nonzero values is left out.
_MIN_FILLED_SHARE = 0.25  # Tuned: a sparser feature has no middle, and its bump says whether it is detected.
_ON_OR_OFF = 0.75  # Speed: the least squared cosine of a sparse feature and its detection, for no curves.
_ROWS_FOR_SLOPES = 1000  # Speed: the rows from which a bump's slope is estimated.
_MIN_LINE_VARIANCE = 1e-3  # Limit: bounds that slope, where those rows miss a feature's variation.
_MIN_SHARE_LEFT = 1e-4  # Limit: a smaller share of a sum of squares cannot be told from rounding.
_MIN_SPREAD_LEFT = 1e-5  # Limit: likewise for a response's spread, relative to its largest deviation.
_DAMPING = 20  # Tuned: on shallow counts, where genes seen in few cells coincided with outlying proteins.
_MIN_EFFECT_VARIANCE = 12.0  # Tuned: of a true z-score; about what it takes to stand out among thousands.
_MIN_UNEXPLAINED = 1e-2  # Limit: about the least that one term may leave, so that evidence stays finite.
_MIN_LOG_WEIGHT = -30  # Speed: lower weights would be subnormal numbers, which are slow.
_MIN_WEIGHT = 1e-12  # Speed: a model with less posterior weight gets 0, which the sparse product skips.
_MIN_RELATIVE_WEIGHT = 1e-7  # Speed: likewise, relative to all single terms.
_MAX_ROUNDS = 20  # Speed: the most rounds of boosting.
_DECISIVE_LOG_FACTOR = 3.0  # Tuned: another round needs a Bayes factor of 20,
_MIN_GAIN = 0.005  # Speed: and that the last removed this share of the residual variance,
_MIN_VARIANCE_LEFT = 1e-6  # Limit: and that more than rounding is left of the response's variance.
_N_COMPONENTS = 48  # Speed: the principal components on which ridge is exact.
_N_POWER_STEPS = 2  # Speed: the steps of subspace iteration that find them.
_N_PROBES = 16  # Speed: the random vectors that measure the remaining eigenvalues.
_MIN_REMAINDER = 1e-3  # Limit: a smaller share of the trace beyond the components may be rounding.
_STRENGTHS = 2.0 ** np.arange(1, 18)  # Tuned: ridge's priors, from barely detectable to nearly noiseless.
_N_CENTRES = 64  # Speed: the training points that get Gaussian bumps.
_SHARPNESSES = (1, 6)  # Tuned: each bump is exp(-sharpness * mean squared difference of z-scores).
_MAX_EXPONENT = 20  # Speed: keeps those bumps clear of subnormal numbers.


@dataclass(frozen=True)
class Additive(Learner):
    """Boosting, in which each round is a Bayesian average over no signal, ridge and each single term.

    A round finds the posterior mean (`_posterior_step`), and moves as far towards it as lowers the squared
    error. A response whose evidence was decisive goes on to another round, on its rescaled residuals.
    """

    has_curves: bool = True

    takes_sparse: ClassVar[bool] = True
    partials_out: ClassVar[bool] = True
    sees_given: ClassVar[bool] = False
    fits_single_features: ClassVar[bool] = True

    def responses_per_task(self, observations: int) -> int:
        """Take many, since they share the terms and components."""
        return 512

    def train(self, x: Matrix, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Predict:
        """Fit all responses at once."""
        terms = AdditiveTerms(x, nuisance, has_curves=self.has_curves, damping=_DAMPING)
        if not terms.n_usable:
            return lambda new: np.zeros((new.shape[0], y.shape[1]))
        ridge = _AveragedRidge(terms, np.random.default_rng(seed)) if terms.is_usable[0].any() else None
        residuals, unit = terms.standardised(y)
        coefficients = np.zeros((*terms.gain.shape, y.shape[1]), np.float32)
        active = np.arange(y.shape[1])
        spread = np.ones(y.shape[1], np.float32)
        for _ in range(_MAX_ROUNDS):
            step, log_factor = _posterior_step(terms, ridge, residuals)
            change = terms.fitted(step)
            # Ridge's block of equal eigenvalues can overshoot.
            length = np.clip((residuals * change).sum(0) / (column_sums(change, 2) + 1e-30), 0, 1)
            coefficients[..., active] += step * (length * spread).astype(np.float32)
            residuals -= change * length.astype(np.float32)
            left = column_sums(residuals, 2) / terms.dof
            go_on = (log_factor > _DECISIVE_LOG_FACTOR) & (left < 1 - _MIN_GAIN)
            go_on &= left * spread**2 > _MIN_VARIANCE_LEFT
            if not go_on.any():
                break
            shrunk = np.sqrt(left[go_on]).astype(np.float32)
            active = active[go_on]
            spread = spread[go_on] * shrunk
            residuals = residuals[:, go_on] / shrunk
        coefficients *= terms.gain[..., None]
        shapes = terms.shapes  # Not `terms`, which would keep the training matrices alive.
        return lambda new: unit * _weighted_sum(shapes(new), coefficients)


class Interacting(Additive):
    """For a few features: their products, and Gaussian bumps around training points, join them."""

    takes_sparse: ClassVar[bool] = False
    sees_given: ClassVar[bool] = True

    def train(self, x: np.ndarray, y: np.ndarray, nuisance: np.ndarray, seed: int) -> Predict:
        """Fit all responses at once."""
        mean = x.mean(0)
        spread = np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
        centres = ((x - mean) / spread)[np.random.default_rng(seed).permutation(len(x))[:_N_CENTRES]]
        first, second = np.triu_indices(x.shape[1])

        def expanded(rows: np.ndarray) -> np.ndarray:
            scores = (rows - mean) / spread
            distances = np.square(scores).sum(1)[:, None] - 2 * scores @ centres.T + np.square(centres).sum(1)
            bumps = [np.exp(-np.minimum(s * distances / x.shape[1], _MAX_EXPONENT)) for s in _SHARPNESSES]
            return np.hstack([scores, scores[:, first] * scores[:, second], *bumps], dtype=np.float32)

        predict = super().train(expanded(x), y, nuisance, seed)
        return lambda new: predict(expanded(new))


def _posterior_step(
    terms: AdditiveTerms, ridge: _AveragedRidge | None, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean of the coefficients, and the log Bayes factor against no signal.

    Let z be a term's inner product with residuals of variance 1 and n degrees of freedom. Under Zellner's
    g-prior, with `w = g / (1 + g)`, its coefficient has the mean `w z`, and its Bayes factor is
    `(1 - w)^(1/2) (1 - w z^2 / n)^(-n/2)`. The variance g is that which suits the largest z best, `z^2 - 1`,
    if that exceeds `_MIN_EFFECT_VARIANCE`. No signal has half of the prior, and ridge a quarter. The terms
    share the rest, equally among features and by `_SHAPE_SHARES` among shapes.
    """
    scores = terms.scores(residuals)
    no_ridge = (np.full(scores.shape[2], -np.inf), 0)
    log_ridge, ridge_step = ridge.posterior(residuals, scores[0]) if ridge else no_ridge

    largest = np.maximum(np.square(scores).max((0, 1)), 1 + _MIN_EFFECT_VARIANCE)
    shrinkage = 1 - 1 / largest
    dof = np.maximum(terms.dof + _MIN_UNEXPLAINED * largest, largest)
    evidence = np.log1p(np.square(scores) * (-shrinkage / dof).astype(np.float32))
    evidence *= -terms.dof / 2
    peak = evidence.max((0, 1))
    prior = (terms.shares[:, None] * terms.is_usable / terms.n_usable).astype(np.float32)
    weights = np.exp(np.maximum(evidence - peak, _MIN_LOG_WEIGHT)) * prior[..., None]
    total = weights.sum((0, 1))
    log_single = np.log(total) + peak + np.log1p(-shrinkage) / 2

    log_factors = np.array([np.zeros(len(total)), log_single - np.log(2), log_ridge - np.log(2)])
    _, single, diffuse = special.softmax(log_factors, axis=0)
    weights *= (single / total).astype(np.float32)
    is_kept = weights > _MIN_RELATIVE_WEIGHT * single.astype(np.float32) + _MIN_WEIGHT
    step = np.where(is_kept, weights * scores, 0)
    step *= shrinkage.astype(np.float32)
    step[0] += ridge_step * np.where(diffuse > _MIN_WEIGHT, diffuse, 0).astype(np.float32)
    return step, np.logaddexp(log_factors[1], log_factors[2])


class _AveragedRidge:
    """Ridge regression on the lines X, averaged over its penalties, in time linear in the stored values.

    Genes have their `gene_weights`. `XX'` has eigenvectors u and eigenvalues l. Along each u, the signal's
    prior variance is v times the noise's. v is proportional to l, which is plain ridge, or to `l^2`, as
    biology often lies in the leading components. The length of the vector v is one of `_STRENGTHS`, the j-th
    with the prior `1 / (j + 1)^2`. With `w = v / (1 + v)`, and residuals r of variance 1 and n degrees of
    freedom,

        Bayes factor = prod (1 + v)^(-1/2) (1 - sum w (u'r)^2 / n)^(-n/2),    slopes = X' sum u w u'r / l.

    Only the leading u are computed. The remainder R of `XX'` counts as `tr(R)^2 / tr(R^2)` equal eigenvalues,
    which keeps both traces, as in Satterthwaite's approximation. Random probes estimate `tr(R^2)`.
    """

    def __init__(self, terms: AdditiveTerms, rng: np.random.Generator) -> None:
        self._dof = terms.dof
        self._weights = np.ones((terms.gain.shape[1], 1), np.float32)
        if terms.gene_weights is not None:
            self._weights[:, 0] = terms.gene_weights
            terms = terms.weighted(terms.gene_weights)
        self._components, self._loadings, eigenvalues = principal_components(terms, _N_COMPONENTS, rng)

        probes = rng.standard_normal((len(self._components), _N_PROBES), np.float32)
        scores = terms.scores(self._beyond_components(terms.without_nuisance(probes)), 1)
        square_trace = np.square(self._beyond_components(terms.fitted(scores))).sum() / _N_PROBES
        trace = terms.squared_lengths.sum() - eigenvalues.sum()
        has_rest = trace > _MIN_REMAINDER * terms.squared_lengths.sum()
        rest = min(trace**2 / square_trace, terms.dof - len(eigenvalues)) if has_rest else 0.0
        self._eigenvalues = np.append(np.maximum(eigenvalues, 1e-9), trace / rest if has_rest else np.inf)
        self._dimensions = np.append(np.ones(len(eigenvalues)), rest)

        profiles = np.nan_to_num(self._eigenvalues, posinf=0) ** np.array([[1], [2]])
        profiles /= np.sqrt(profiles**2 @ self._dimensions)[:, None] + 1e-300
        self._variances = (_STRENGTHS[:, None, None] * profiles).reshape(-1, len(self._dimensions))
        prior = np.repeat(np.arange(2, len(_STRENGTHS) + 2) ** -2.0, len(profiles))
        self._log_prior = np.log(prior / prior.sum())

    def posterior(self, residuals: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log Bayes factors, and features x responses of mean coefficients. `scores` is `X'r`."""
        along = self._components.T @ residuals
        beyond = self._weights * scores - self._loadings @ along
        squares = np.vstack([along**2, np.square(beyond).sum(0) / self._eigenvalues[-1]])
        shrinkage = self._variances / (1 + self._variances)
        unexplained = np.maximum(1 - shrinkage @ squares / self._dof, 1 - shrinkage.max(1, keepdims=True))
        log_evidence = (self._log_prior - np.log1p(self._variances) @ self._dimensions / 2)[:, None]
        log_evidence = log_evidence - self._dof / 2 * np.log(unexplained)
        log_factor = special.logsumexp(log_evidence, axis=0)
        mean_shrinkage = shrinkage.T @ np.exp(log_evidence - log_factor)
        slopes = (mean_shrinkage / self._eigenvalues[:, None]).astype(np.float32)
        return log_factor, self._weights * (self._loadings @ (slopes[:-1] * along) + slopes[-1] * beyond)

    def _beyond_components(self, block: np.ndarray) -> np.ndarray:
        return block - self._components @ (self._components.T @ block)


def principal_components(
    terms: AdditiveTerms, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lines' orthonormal components, the features' inner products with them, and eigenvalues."""
    rank = min(most, int(terms.is_usable[0].sum()), terms.dof // 2)
    start = rng.standard_normal((terms.gain.shape[1], rank), np.float32)
    return leading_singular_vectors(
        lambda block: terms.fitted(block[None]),
        lambda block: terms.scores(block, 1)[0],
        start,
        _N_POWER_STEPS,
    )


class AdditiveTerms:
    """The features' shapes, as if the nuisance terms were regressed out and each column scaled to length 1.

    Neither is done to the matrices, which stay sparse. With `damping` d, a feature with m nonzero values in n
    rows gets the squared length `(1 + d^2 / n^2) / (1 + d^2 / m^2)`.
    """

    def __init__(
        self, x: Matrix, nuisance: np.ndarray, *, has_curves: bool = True, damping: float = 0
    ) -> None:
        self.shapes = Shapes(x)
        self.shares = _SHAPE_SHARES if has_curves else np.ones(1)
        self.matrices = self.shapes(x)[: len(self.shares)]
        self.nuisance = np.ascontiguousarray(nuisance, np.float32)
        self.dof = nuisance.shape[0] - nuisance.shape[1]
        whole = np.array([column_sums(matrix, 2) for matrix in self.matrices])
        left = whole - [column_sums(transposed_times(matrix, self.nuisance).T, 2) for matrix in self.matrices]
        self.is_usable = left > _MIN_SHARE_LEFT * whole
        self.n_usable = int(self.is_usable.any(0).sum())
        self.gain = (1 / np.sqrt(np.where(self.is_usable, left, np.inf))).astype(np.float32)
        if damping:
            filled = self.shapes.filled
            lengths = filled / np.hypot(filled, damping) * np.hypot(1, damping / x.shape[0])
            self.gain *= lengths.astype(np.float32)
        self.squared_lengths = left[0] * self.gain[0] ** 2
        """Those of the lines."""
        is_expression = self.is_usable[0].sum() > MAX_FEW and self.shapes.filled.min() < x.shape[0]
        is_expression = is_expression and (x.data if sparse.issparse(x) else x).min() >= 0
        self.gene_weights = self._gene_weights() if is_expression else None
        """For features that look like expression: many, never negative, and sometimes zero."""

    def _gene_weights(self) -> np.ndarray:
        """Return each gene's variance over the root of its mean, relative to the largest few.

        That is its spread times the root of its Fano factor, which favours the genes that mark cell types
        over those that show only counting noise. It was the best of about 20 weightings on real antibodies.
        """
        weights = self.shapes.variance / np.sqrt(self.shapes.mean + 1e-300)
        weights /= np.quantile(weights[self.is_usable[0]], _FULL_WEIGHT_QUANTILE)
        return np.asarray(np.minimum(weights, 1), np.float32)

    def weighted(self, weights: np.ndarray) -> AdditiveTerms:
        """Return the same terms, with the length of each multiplied by its feature's weight."""
        terms = copy(self)
        terms.gain = self.gain * weights
        terms.squared_lengths = self.squared_lengths * np.square(weights)
        return terms

    def without_nuisance(self, block: np.ndarray) -> np.ndarray:
        """Return the residuals of a regression on the nuisance terms."""
        return block - self.nuisance @ (self.nuisance.T @ block)

    def standardised(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return residuals of variance 1, and the spread that they had; 0 for both if nothing is left."""
        centred = y - y.mean(0)
        unit = np.abs(centred).max(0) + 1e-300
        residuals = self.without_nuisance((centred / unit).astype(np.float32))
        spread = np.sqrt(column_sums(residuals, 2) / self.dof)
        spread[spread <= _MIN_SPREAD_LEFT] = 0
        return residuals * (1 / np.where(spread > 0, spread, np.inf)).astype(np.float32), unit * spread

    def scores(self, residuals: np.ndarray, shapes: int = len(SHAPES)) -> np.ndarray:
        """Return shapes x features x responses of inner products."""
        products = np.array([transposed_times(matrix, residuals) for matrix in self.matrices[:shapes]])
        return products * self.gain[:shapes, :, None]

    def fitted(self, coefficients: np.ndarray) -> np.ndarray:
        """Return observations x responses for coefficients of the first shapes."""
        unscaled = coefficients * self.gain[: len(coefficients), :, None]
        return self.without_nuisance(_weighted_sum(self.matrices, unscaled))


class Shapes:
    """Turns each feature into three shapes of its z-score, by the means and spreads of the training rows.

        line = clip(z, -10, 10),    step = z / sqrt(1/2 + z^2),    bump = 1 / (1 + z^2 + z^4) - 1 - b line.

    b is the slope that skew would put into the bump. Sparse shapes are shifted to be 0 where the feature is.
    Among many features, a sparse one whose values are much alike has only a line, as curves would copy it.
    """

    def __init__(self, x: Matrix) -> None:
        rows = x.shape[0]
        filled = column_sums(x, 0)
        mean = column_sums(x) / rows
        if sparse.issparse(x):
            variance = column_sums(x, 2) / rows - mean**2
        else:
            variance = column_sums(x - mean.astype(x.dtype), 2) / rows
        self.filled, self.mean, self.variance = filled, mean, variance
        rounding = 4 * np.finfo(x.dtype).eps * mean
        is_usable = (filled >= _MIN_NONZERO) & (variance > rounding**2)
        gain = 1 / np.sqrt(np.where(is_usable, variance, np.inf))
        has_middle = filled >= _MIN_FILLED_SHARE * rows
        is_on_or_off = ~has_middle & (rows * mean**2 >= _ON_OR_OFF * filled * (variance + mean**2))
        has_curves = ~is_on_or_off if is_usable.sum() > MAX_FEW else np.ones(len(mean))
        self._scales = np.array([mean, gain, np.zeros(len(mean)), has_curves])
        """Each feature's mean, reciprocal spread, b, and whether it has a step and a bump."""
        if has_middle.any():
            self._scales[2] = has_middle * self._bump_slopes(x[:: 1 + rows // _ROWS_FOR_SLOPES])

    def _bump_slopes(self, x: Matrix) -> np.ndarray:
        line, _, bump = self(x)
        count = line.shape[0]
        line_sums = column_sums(line)
        squares = np.maximum(column_sums(line, 2) - line_sums**2 / count, _MIN_LINE_VARIANCE * count)
        return np.asarray((column_sums(line * bump) - line_sums * column_sums(bump) / count) / squares)

    def __call__(self, x: Matrix) -> list[Matrix]:
        """Return one matrix for each of `SHAPES`."""
        if not sparse.issparse(x):
            values = np.empty((len(SHAPES), *x.shape), np.float32)
            _dense_shapes(np.ascontiguousarray(x), self._scales, values)
            return list(values)
        line, starts, columns, step, bump = _sparse_shapes(x.indptr, x.indices, x.data, self._scales)
        curves = [sparse.csr_array((values, columns, starts), x.shape) for values in (step, bump)]
        return [sparse.csr_array((line, x.indices, x.indptr), x.shape), *curves]


def _weighted_sum(matrices: list[Matrix], coefficients: np.ndarray) -> np.ndarray:
    return np.asarray(sum(times(matrix, part) for matrix, part in zip(matrices, coefficients, strict=False)))


@kernel
def _shapes_at(value: float, scales: np.ndarray, column: int | np.uint32) -> tuple[float, float, float]:
    z = (value - scales[0, column]) * scales[1, column]
    line = min(max(z, -_MAX_LINE), _MAX_LINE)
    if not scales[3, column]:
        return line, 0.0, 0.0
    bump = 1 / (1 + z * z * (1 + z * z)) - 1 - scales[2, column] * line
    return line, z / np.sqrt(_STEP_SOFTNESS + z * z), bump


@kernel
def _dense_shapes(x: np.ndarray, scales: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(x)):
        for column in range(x.shape[1]):
            shapes = _shapes_at(x[row, column], scales, column)
            values[0, row, column], values[1, row, column], values[2, row, column] = shapes


@kernel
def _sparse_shapes(starts: np.ndarray, columns: np.ndarray, x: np.ndarray, scales: np.ndarray) -> tuple:
    """Return the values of the lines, and the row starts, columns and values of the steps and bumps."""
    at_zero = np.empty((scales.shape[1], 3), np.float32)
    for column in range(scales.shape[1]):
        at_zero[column] = _shapes_at(0.0, scales, column)
    size = 0
    for entry in range(len(x)):
        size += scales[3, np.uint32(columns[entry])] > 0
    lines, steps, bumps = np.empty(len(x), np.float32), np.empty(size, np.float32), np.empty(size, np.float32)
    curve_starts, curve_columns = np.zeros_like(starts), np.empty(size, columns.dtype)
    place = 0
    for row in range(len(starts) - 1):
        for entry in range(np.uintp(starts[row]), np.uintp(starts[row + 1])):
            own = np.uint32(columns[entry])
            line, step, bump = _shapes_at(x[entry], scales, own)
            lines[entry] = line - at_zero[own, 0]
            if scales[3, own]:
                curve_columns[place] = own
                steps[place] = step - at_zero[own, 1]
                bumps[place] = bump - at_zero[own, 2]
                place += 1
        curve_starts[row + 1] = place
    return lines, curve_starts, curve_columns, steps, bumps

"""Each gene's fit to numeric covariates: a single-index model.

Cell type proportions act on a gene's mean, and embeddings on its logarithm. A fixed link would leave a
spatial residual in one of them, so each gene's link is fitted:

    mean = s x rate x (1 + L + sum_j a_j max(index - b_j, 0)),

where L and the index are linear in the knots' weights and the covariates, and the b_j are fixed. The index
starts as the linear fit, in standard deviations. Each round regresses on all terms, and then turns the index
by whatever the hinges have left to L in other directions.

A pass over the spots only collects sums. The regression works on those, in an orthogonal design that all
genes share: within a level, their weights differ by one factor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from foretest._kernel import kernel
from foretest.spatial.depth_share import zone_moments
from foretest.spatial.design import Design
from foretest.spatial.lanes import (
    LANES,
    accumulate,
    as_stack,
    at_least,
    by_lane,
    in_lanes,
    load,
    new_stack,
    splat,
    store,
)
from foretest.spatial.null_model import Curves, Rates
from foretest.spatial.products import residual_sums
from foretest.spatial.residuals import Tables, spot_residuals
from foretest.stats.groups import indicators
from foretest.stats.splines import curve_basis

_HINGES = (-1.0, 0.0, 1.0, 2.0)
"""The b_j. They lean upwards because an exponential bends most there. The kernels spell out four."""
_ROUNDS = 2
"""Tuned on simulated embeddings with up to 100,000 spots."""
_STRAIGHT = 18.5
"""Derived: a chi-square on 4 degrees of freedom exceeds this once in a thousand."""
_RIDGE = 1e-4
"""Keeps a hinge that no spot reaches, or that all do, from being fitted to rounding error."""
_MIN_SPREAD = 0.02
"""For speed: a factor that varies by less than this share would only repeat terms."""
_TILE = 128
_STACK_ROWS = 2**16


def with_mixtures(covariates: np.ndarray, mixtures: list[np.ndarray], depth: np.ndarray) -> np.ndarray:
    """Add the terms for tables of spots x cell types, which hold amounts or proportions.

    If type k has x_k cells with t_k counts each, a gene's share is linear in the types' shares of RNA,
    `x_k / sum x t`. The table may hold those already, so both they and its own proportions are terms.
    """
    from scipy.optimize import nnls

    columns = [covariates]
    for table in mixtures:
        amount = table.sum(1, keepdims=True) + 1e-9 * table.mean()
        proportions = table / amount
        variances, directions = np.linalg.eigh(table.T @ table)
        root = np.sqrt(np.maximum(variances, 1e-12 * variances[-1]))
        per_cell = nnls(root[:, None] * directions.T, directions.T @ (table.T @ depth) / root)[0]
        # Depth has other causes too, so no type is believed to hold nothing.
        richness = proportions @ np.maximum(per_cell, 0.1 * per_cell.mean()) + 1e-9 * per_cell.mean()
        columns.append(proportions)
        if richness.std() > _MIN_SPREAD * richness.mean():
            columns.append(proportions / richness[:, None])
        if amount.std() > _MIN_SPREAD * amount.mean():
            columns.append(curve_basis(np.sqrt(amount[:, 0])))
    return np.column_stack(columns)


class Linear(NamedTuple):
    """A linear predictor for each gene, or sums of its terms times a response."""

    knots: np.ndarray
    slopes: np.ndarray

    def plus(self, factor: np.ndarray | float, other: Linear) -> Linear:
        """Return `self + factor x other`."""
        return Linear(self.knots + factor * other.knots, self.slopes + factor * other.slopes)

    def dot(self, other: Linear) -> np.ndarray:
        """Sum the products of coefficients and sums, for each gene."""
        return np.asarray((self.knots * other.knots).sum(0) + (self.slopes * other.slopes).sum(0))


class CovariateModel:
    """The terms that `NullFit` lacks. `fit` must have seen a gene before `means` is asked for it."""

    def __init__(self, values: sparse.csc_array, design: Design, *, is_counts: bool) -> None:
        self._values, self._design, self._is_counts = values, design, is_counts
        genes, terms = values.shape[1], design.basis.shape[1]
        self._index = Linear(np.zeros((len(design.knot_level), genes)), np.zeros((terms, genes)))
        self._slopes, self._depth_slopes = np.zeros((2, terms, genes))
        self._link = np.zeros((len(_HINGES), genes))

        weighted = design.noise[:, None] * design.basis
        self._zone_basis = indicators(design.zone) @ weighted.astype(float)
        self._class_curves = design.curve @ design.basis_curves
        self._grams = np.empty((design.n_levels, terms, terms), np.float32)
        members = indicators(design.level).tocsr()
        for level, spots in enumerate(np.split(members.indices, members.indptr[1:-1])):
            self._grams[level] = design.basis[spots].T.astype(float) @ weighted[spots]

    def fit(
        self, genes: np.ndarray, rates: Rates, weights: np.ndarray, sums: np.ndarray, zone_sums: np.ndarray
    ) -> Curves:
        """Fit some genes, given classes x genes of weights and counts, and zones x genes of weighted counts."""
        design, lanes = self._design, in_lanes(np.arange(len(genes)))
        step = -(-_STACK_ROWS // len(design.level))
        base = self._base_rate(rates.rate, rates.mean)
        stack = new_stack(min(step, len(lanes)), len(design.level), zeroed=False)
        parts = []
        for first in range(0, len(lanes), step):
            columns = lanes[first : first + step].ravel()
            tables = (table[:, columns] for table in (base, weights, weights * sums, zone_sums))
            parts.append(self._fit(genes[columns], stack, *tables))
        *arrays, zone_information, moments = (
            np.concatenate(each, axis=-1)[..., : len(genes)] for each in zip(*parts, strict=True)
        )
        exposure = (design.class_spots * design.class_size_factor)[:, None]
        return Curves(*arrays, weights * exposure * base[design.class_level], zone_information, moments)

    def means(
        self, genes: np.ndarray, rate: np.ndarray, mean: np.ndarray, share_weight: np.ndarray, curves: np.ndarray
    ) -> np.ndarray:
        """Return blocks x spots x lanes, given the stack of `curves` by class and the genes' rates."""
        design = self._design
        base = design.class_size_factor[:, None] * self._base_rate(rate, mean)[design.class_level]
        slopes = self._slopes[:, genes] - share_weight * self._depth_slopes[:, genes]
        index = design.curve @ self._index.knots[:, genes], self._index.slopes[:, genes]
        means = new_stack(len(curves), len(design.level), zeroed=False)
        coefficients = map(as_stack, (base, slopes, *index, self._link[:, genes]))
        _means(design.spot_class, design.basis, curves, *coefficients, means)
        return means

    def _base_rate(self, rate: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Covariates multiply each level's counts, and add to other values."""
        return rate if self._is_counts else np.broadcast_to(mean, rate.shape)

    def _fit(
        self,
        genes: np.ndarray,
        buffer: np.ndarray,
        rate: np.ndarray,
        weights: np.ndarray,
        weighted_sums: np.ndarray,
        zone_sums_of_counts: np.ndarray,
    ) -> tuple[np.ndarray, ...]:
        design, stack = self._design, buffer[: len(genes) // LANES]
        base = design.class_size_factor[:, None] * rate[design.class_level]
        information = weights * base
        # The information is the typical noise times one number for each level. Its mean is brought to 1.
        unit = np.maximum(design.class_spots @ information / len(design.level), 1e-30)
        scale = design.level_means(information / design.class_noise[:, None]) / unit + 1e-30
        gram = np.tensordot(scale.T.astype(np.float32), self._grams, 1) + 1e-9 * np.eye(design.basis.shape[1])
        inverse = np.linalg.inv(gram)
        lanes = genes.reshape(-1, LANES)
        no_skew = np.zeros(lanes.shape, np.float32)
        classes = design.spot_class
        tables = Tables(lanes, as_stack(weights / unit), as_stack(base), no_skew, classes, classes)
        spot_residuals(self._values, tables, stack)

        def regress(class_sums: np.ndarray, basis_sums: np.ndarray) -> tuple[Linear, Linear]:
            knots = design.fit_curves(class_sums) / scale[design.knot_level]
            fitted = Linear(knots, np.einsum("gab,bg->ag", inverse, basis_sums))
            return fitted, Linear(design.curve.T @ class_sums, basis_sums)

        def as_sums(linear: Linear) -> Linear:
            by_class = design.class_spots[:, None] * information / unit * (design.curve @ linear.knots)
            return Linear(design.curve.T @ by_class, np.einsum("gab,bg->ag", gram, linear.slopes))

        def zone_sums(linear: Linear) -> np.ndarray:
            of_curves = design.zone_classes @ (information / unit * (design.curve @ linear.knots))
            return np.asarray(of_curves + scale[design.zone_level] * (self._zone_basis @ linear.slopes))

        zone_residuals = zone_sums_of_counts - design.zone_classes @ information
        linear, response_sums = regress(
            (weighted_sums - design.class_spots[:, None] * information) / unit,
            by_lane(residual_sums(stack, design.basis, design.basis.shape[1])).T,
        )
        index, spots = linear, len(design.level)
        for _ in range(_ROUNDS):
            deviation = np.sqrt(np.maximum(index.dot(as_sums(index)), 0) / spots) + 1e-15
            used = Linear(index.knots / deviation, index.slopes / deviation)
            coefficients = map(as_stack, (information / unit, design.curve @ used.knots, used.slopes))
            sums, products = _hinge_sums(stack, *self._spot_terms(), *coefficients)
            hinges = [self._split(np.ascontiguousarray(sums[:, :, j])) for j in range(len(_HINGES))]
            fits, moments = zip(*(regress(*hinge[:2]) for hinge in hinges), strict=True)
            # What is left of the hinges' products once the linear terms are taken out of them.
            explained = [[fit.dot(other) for other in (*moments, response_sums)] for fit in fits]
            left = np.moveaxis(products, -1, 1).reshape(-1, *products.shape[1:3])
            left = left - np.moveaxis(explained, -1, 0)
            link = np.linalg.solve(left[..., :-1] + _RIDGE * spots * np.eye(len(_HINGES)), left[..., -1:])
            link = link[..., 0].T
            rest = linear
            for factor, fit in zip(link, fits, strict=True):
                rest = rest.plus(-factor, fit)
            # L less its part along the index. Its mean would only move the hinges.
            turn = rest.plus(-rest.dot(as_sums(used)) / spots, used)
            centre = as_sums(turn).knots.sum(0) / spots
            # Where the link is straight, the index does not matter.
            is_bent = unit * np.einsum("jg,gj->g", link, left[..., -1]) > _STRAIGHT
            if not is_bent.any():
                break
            index = index.plus(is_bent, Linear(turn.knots - centre, turn.slopes))

        depth = self._depth_part(linear, as_sums(linear), information / unit, gram)
        zone_residuals = zone_residuals / unit - zone_sums(rest)
        for factor, hinge in zip(link, hinges, strict=True):
            zone_residuals -= factor * hinge[2]
        zone_information = design.zone_classes @ information
        by_zone = zone_moments(
            unit * zone_residuals, unit * zone_sums(depth), zone_information, unit * depth.dot(as_sums(depth))
        )
        self._index.knots[:, genes], self._index.slopes[:, genes] = used
        self._slopes[:, genes], self._depth_slopes[:, genes] = rest.slopes, depth.slopes
        self._link[:, genes] = link
        curve = rate[design.knot_level] * (1 + rest.knots)
        return curve, curve - rate[design.knot_level] * depth.knots, zone_information, by_zone

    def _depth_part(self, linear: Linear, sums: Linear, information: np.ndarray, gram: np.ndarray) -> Linear:
        """Return what a linear fit loses if each level keeps only a constant in place of its curve."""
        design, curves = self._design, self._class_curves
        if not design.has_curves:
            return linear.plus(-1, linear)
        weights = design.class_spots[:, None] * information
        whole_gram = gram + np.array([curves.T @ (column[:, None] * curves) for column in weights.T])
        moments = sums.slopes + design.basis_curves.T @ sums.knots
        slopes = np.linalg.solve(whole_gram, moments.T[..., None])[..., 0].T
        constant = design.level_means(design.curve @ linear.knots)[design.knot_level]
        return linear.plus(-1, Linear(constant + design.basis_curves @ slopes, slopes))

    def _spot_terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, int, int]:
        design = self._design
        return design.spot_class, design.zone, design.basis, len(design.class_level), len(design.zone_level)

    def _split(self, sums: np.ndarray) -> list[np.ndarray]:
        """Cut blocks x rows x lanes into classes, covariates and zones, each by genes."""
        classes, terms = len(self._design.class_level), self._design.basis.shape[1]
        return np.split(sums.swapaxes(0, 1).reshape(sums.shape[1], -1), [classes, classes + terms])


@kernel
def _hinge_sums(
    stack: np.ndarray,
    spot_class: np.ndarray,
    zone: np.ndarray,
    basis: np.ndarray,
    classes: int,
    zones: int,
    informations: np.ndarray,
    index_curves: np.ndarray,
    index_slopes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return blocks x rows x hinges x lanes: each hinge times the information, summed within each class,
    against each covariate, and within each zone.

    Second comes blocks x hinges x (hinges + 1) x lanes: their products with each other and the residuals.
    """
    terms = basis.shape[1]
    rows = classes + terms + zones
    totals, products = np.zeros((len(stack), 4 * rows, LANES)), np.zeros((len(stack), 20, LANES))
    hinges, weighted = np.empty((4 * _TILE, LANES), np.float32), np.empty((4 * _TILE, LANES), np.float32)
    for b in range(len(stack)):
        block, sums, slopes = stack[b], totals[b], index_slopes[b]
        information, curves = informations[b], index_curves[b]
        groups = np.zeros((4 * rows, LANES), np.float32)
        for first in range(0, len(block), _TILE):
            start, size = np.uintp(first), np.uintp(min(_TILE, len(block) - first))
            for i in range(size):
                spot = start + i
                c, z = spot_class[spot], classes + terms + zone[spot]
                index = load(curves, c)
                for term in range(np.uintp(terms)):
                    index += basis[spot, term] * load(slopes, term)
                for j in range(4):
                    hinge = at_least(index - _HINGES[j], 0)
                    term_sum = hinge * load(information, c)
                    store(hinges, 4 * np.intp(i) + j, hinge)
                    store(weighted, 4 * np.intp(i) + j, term_sum)
                    store(groups, 4 * c + j, load(groups, 4 * c + j) + term_sum)
                    store(groups, 4 * z + j, load(groups, 4 * z + j) + term_sum)
            for term in range(terms):
                sum0 = sum1 = sum2 = sum3 = splat(0)
                for i in range(size):
                    value, row = basis[start + i, np.uintp(term)], 4 * np.intp(i)
                    sum0 += value * load(weighted, row)
                    sum1 += value * load(weighted, row + 1)
                    sum2 += value * load(weighted, row + 2)
                    sum3 += value * load(weighted, row + 3)
                for j, total in enumerate((sum0, sum1, sum2, sum3)):
                    accumulate(sums, 4 * (classes + term) + j, total)
            for j in range(4):
                sum0 = sum1 = sum2 = sum3 = sum4 = splat(0)
                for i in range(size):
                    hinge, row = load(hinges, 4 * np.intp(i) + j), 4 * np.intp(i)
                    sum0 += hinge * load(weighted, row)
                    sum1 += hinge * load(weighted, row + 1)
                    sum2 += hinge * load(weighted, row + 2)
                    sum3 += hinge * load(weighted, row + 3)
                    sum4 += hinge * load(block, start + i)
                for other, total in enumerate((sum0, sum1, sum2, sum3, sum4)):
                    accumulate(products[b], 5 * j + other, total)
            # float32 would lose the small terms of a longer sum.
            if first // _TILE % 64 == 63 or first + _TILE >= len(block):
                for row in range(len(groups)):
                    accumulate(sums, row, load(groups, row))
                    store(groups, row, splat(0))
    return totals.reshape(len(stack), rows, 4, LANES), products.reshape(len(stack), 4, 5, LANES)


@kernel
def _means(
    spot_class: np.ndarray,
    basis: np.ndarray,
    curves: np.ndarray,
    bases: np.ndarray,
    slopes: np.ndarray,
    index_curves: np.ndarray,
    index_slopes: np.ndarray,
    links: np.ndarray,
    means: np.ndarray,
) -> None:
    for b in range(len(means)):
        mean, slope, index_slope, link = means[b], slopes[b], index_slopes[b], links[b]
        curve, base, index_curve = curves[b], bases[b], index_curves[b]
        for spot in range(np.uintp(len(mean))):
            c = spot_class[spot]
            index, fold = load(index_curve, c), splat(0)
            for term in range(np.uintp(basis.shape[1])):
                index += basis[spot, term] * load(index_slope, term)
                fold += basis[spot, term] * load(slope, term)
            for j in range(4):
                fold += load(link, j) * at_least(index - _HINGES[j], 0)
            store(mean, spot, load(curve, c) + load(base, c) * fold)

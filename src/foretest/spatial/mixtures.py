"""The terms that numeric covariates need because they change a spot's total, and so every gene's share."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from foretest.stats.splines import curve_basis, embedding_terms

_MIN_SPREAD = 0.02
"""For speed: a factor that varies by less than this share would only repeat terms."""
_MAX_PAIRS = 15_000
_MIN_CURVATURE = 1.0
"""Limit: what a missing term may add to the chi-square of a gene with one unit of information at each spot. A
smaller one would only take patterns away."""


def with_mixtures(covariates: np.ndarray, mixtures: list[np.ndarray], depth: np.ndarray) -> np.ndarray:
    """Add the terms for tables of spots x cell types, which hold amounts or proportions.

    If type k has x_k cells with t_k counts each, a gene's share is linear in the types' shares of RNA,
    `x_k / sum x t`. The table may hold those already, so both they and its own proportions are terms.
    """
    columns = [covariates]
    for table in mixtures:
        amount, proportions = _amounts(table), as_proportions(table)
        richness = proportions @ _counts_per_cell(proportions, depth / amount[:, 0]) + 1e-9
        columns.append(proportions)
        if richness.std() > _MIN_SPREAD * richness.mean():
            columns.append(proportions / richness[:, None])
        if _can_be_embedding(table):
            columns += [curve_basis(np.sqrt(amount[:, 0])), embedding_terms(table)]
    return np.column_stack(columns)


def curvature_of_total(
    counts: sparse.csc_array,
    genes: np.ndarray,
    covariates: np.ndarray,
    mixtures: list[np.ndarray],
    depth: np.ndarray,
) -> np.ndarray:
    """Return how the total of `genes` bends with the covariates, as one column, or none if it hardly does.

    If gene g has the mean `w_g exp(b_g'x)`, its share is that over `S(x) = sum w_g exp(b_g'x)`. To second
    order, `log S` is linear in x plus `x'Cx / 2`, where C is the covariance of the b_g under the weights w_g.
    By Stein's lemma, b_g is about the inverse covariance of x times the mean of x over the gene's counts.
    """
    x = np.column_stack([covariates, *filter(_can_be_embedding, mixtures)])
    x = x[:, np.ptp(x, axis=0) > 0]
    if not x.size:
        return x
    weights = depth / depth.sum()
    x -= weights @ x
    x /= np.sqrt(weights @ x**2)
    sums = (counts.T @ np.column_stack([np.ones(len(x)), x]).astype(np.float32))[genes].astype(float)
    totals, moments = sums[:, :1] + 1e-30, sums[:, 1:]
    slopes = moments / totals @ np.linalg.pinv(x.T @ (weights[:, None] * x), 1e-6, hermitian=True)
    curvature = np.einsum("ia,ia->i", x @ (slopes.T @ (totals / totals.sum() * slopes)), x) / 2
    return curvature[:, None] if len(x) * curvature.var() > _MIN_CURVATURE else x[:, :0]


def _can_be_embedding(table: np.ndarray) -> bool:
    """Proportions have one sum. Another table may be an embedding that happens to be positive."""
    amount = _amounts(table)
    return bool(amount.std() > _MIN_SPREAD * amount.mean())


def as_proportions(table: np.ndarray) -> np.ndarray:
    """Divide each row by its sum. An empty one stays empty."""
    return np.asarray(table / _amounts(table))


def _amounts(table: np.ndarray) -> np.ndarray:
    return np.asarray(table.sum(1, keepdims=True) + 1e-9 * table.mean())


def _counts_per_cell(proportions: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Fit t in `depth = capture x (proportions @ t)`, up to a factor, by Gauss-Newton steps on the logarithm.

    The capture has a geography, as the types do, so t is read from the differences between consecutive spots,
    which are neighbours.
    """
    is_filled = proportions.sum(1) > 0.5
    first = np.flatnonzero(is_filled[:-1] & is_filled[1:])[:: 1 + len(depth) // _MAX_PAIRS]
    pairs = np.array([first, first + 1])
    table, logs, log_t = proportions[pairs], np.log(depth[pairs]), np.zeros(proportions.shape[1])
    for _ in range(5):
        parts = table * np.exp(log_t)
        richness = parts.sum(2)
        slopes, misfit = (
            np.diff(both, axis=0)[0] for both in (parts / richness[..., None], logs - np.log(richness))
        )
        # A prior of one standard deviation on each log t settles the types that neighbours say little about.
        prior = misfit @ misfit / max(len(misfit), 1) + 1e-9
        step = np.linalg.solve(
            slopes.T @ slopes + prior * np.eye(len(log_t)), slopes.T @ misfit - prior * log_t
        )
        log_t += np.clip(step, -1, 1)
    return np.asarray(np.exp(log_t))

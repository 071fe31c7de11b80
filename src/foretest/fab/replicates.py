"""A linear model for each gene, on the samples that it has."""

from __future__ import annotations

import numpy as np

from foretest.fab.estimates import STATUSES, Estimates
from foretest.fab.moderation import cautious_df, variance_prior


def residual_df(design: np.ndarray) -> int:
    """Return the degrees of freedom that a complete gene has left."""
    return int(len(design) - np.linalg.matrix_rank(design))


def is_estimable(design: np.ndarray) -> bool:
    """Whether the other columns leave anything of the last, which is the effect."""
    return bool(np.linalg.norm(_contrasts(design[None], np.ones((1, len(design)), bool))[0]) > 0)


def _contrasts(design: np.ndarray, is_present: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each pattern of samples, the effect's weights, the model's basis and the df left."""
    masked = design * is_present[:, :, None]
    left, sizes, _ = np.linalg.svd(masked[:, :, :-1], full_matrices=False)
    nuisance, effect = left * (sizes > 1e-8)[:, None, :], masked[:, :, -1]
    alone = effect - np.einsum("psk,pk->ps", nuisance, np.einsum("psk,ps->pk", nuisance, effect))
    length = np.linalg.norm(alone, axis=1, keepdims=True)
    length[length < 1e-6] = np.inf
    return (
        alone / length**2,
        np.concatenate([nuisance, (alone / length)[:, :, None]], axis=2),
        is_present.sum(1) - (sizes > 1e-8).sum(1) - 1,
    )


def fit_replicates(values: np.ndarray, design: np.ndarray, status: np.ndarray) -> Estimates:
    """Estimate the last column's coefficient for samples x genes, in which NaN is missing."""
    # The residual contrasts depend on the samples' order, which must therefore not be the user's.
    order = np.argsort(np.nansum(values, axis=1), kind="stable")
    values, design = values[order], design[order]
    is_present = ~np.isnan(values)
    filled = np.where(is_present, values, 0)
    patterns = np.ones((1, len(values)), bool)
    pattern = np.zeros(values.shape[1], int)
    if len(gaps := np.flatnonzero(~is_present.all(0))):
        distinct, kind = np.unique(is_present[:, gaps].T, axis=0, return_inverse=True)
        patterns, pattern[gaps] = np.vstack([patterns, distinct]), kind.ravel() + 1
    weights, bases, df = _contrasts(design[None], patterns)
    effect, residuals = weights[0] @ filled, filled - bases[0] @ (bases[0].T @ filled)
    own = bases[pattern[gaps]]
    effect[gaps] = np.einsum("gs,sg->g", weights[pattern[gaps]], filled[:, gaps])
    residuals[:, gaps] = filled[:, gaps] - np.einsum(
        "gsk,gk->sg", own, np.einsum("gsk,sg->gk", own, filled[:, gaps])
    )
    unscaled, df, squares = np.linalg.norm(weights, axis=1)[pattern], df[pattern], np.square(residuals).sum(0)

    is_flat = squares + np.square(effect) <= 1e-24 * np.square(filled).sum(0)
    reasons = [status > 0, (unscaled == 0) | (df < 1), is_flat]
    status = np.select(reasons, [status, STATUSES.index("missing"), STATUSES.index("constant")], 0)
    tested = np.flatnonzero(status == 0)
    if not len(tested) or np.median(squares[tested] / np.square(filled[:, tested]).sum(0)) <= 1e-24:
        raise ValueError(
            "The replicates of most genes are identical or missing, so their noise cannot be measured."
        )
    unscaled, df, squares = unscaled[tested], df[tested], squares[tested]
    means = filled[:, tested].sum(0) / is_present[:, tested].sum(0)
    prior, prior_df = variance_prior(squares / df, df, means)
    prior_df = cautious_df(prior_df, df.max(), np.log(np.maximum(squares / df / prior, 1e-5)))
    variance = (prior_df * prior + squares) / (prior_df + df)

    left, sizes, _ = np.linalg.svd(bases[0])
    leftover = left[:, np.count_nonzero(sizes > 0.5) :].T @ residuals[:, tested]
    # A gene with gaps shares this much of its contrast's noise with the complete design's contrast.
    contrasts = np.zeros((len(leftover) + 1, len(status)))
    contrasts[:, tested] = np.vstack(
        [effect[tested] * np.linalg.norm(weights[0]) / unscaled**2, leftover]
    ) / np.sqrt(prior)
    columns = np.full((4, len(status)), np.nan)
    columns[:, tested] = (
        effect[tested],
        unscaled * np.sqrt(variance),
        df + prior_df,
        unscaled * np.sqrt(prior),
    )
    return Estimates(
        columns[0],
        columns[1],
        columns[2],
        columns[3],
        status,
        contrasts,
        {"residual_df": float(df.max()), "prior_df": float(prior_df)},
    )

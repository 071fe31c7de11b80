"""Predict each gene's effect from the others', although replicates share their noise along the features.

Shared noise would make the prediction copy the sign of the gene's own noise. The residual contrasts show
how the two go together, and that part is taken out. They also show which directions to distrust.
"""

from __future__ import annotations

import numpy as np

from foretest.fab.estimates import Guidance
from foretest.fab.features import nearest_orthonormal, with_bends

_DAMPING = 30
_NOISY_ABOVE = 5
_LEAST_RATIO = 2
_RATIO_FOR_WEIGHTS = 4
_AGREEMENT_FOR_WEIGHTS = 4
_CLIPPED_SHARE = 0.02


def guide_by_replicates(contrasts: np.ndarray, terms: np.ndarray, typical_error: np.ndarray) -> Guidance:
    """`contrasts` holds the effect's and the residual ones, and `terms` genes x standardised features."""
    x, residuals = contrasts[0], contrasts[1:]
    basis, noise = nearest_orthonormal(with_bends(terms)), float(np.square(residuals).mean())
    signal, shared = x @ basis, residuals @ basis
    lengths = np.maximum(np.linalg.norm(residuals, axis=0), 1e-9)
    # Gene j predicts from `signal - ratio[j] x direction[j] @ shared`. Under its null that is independent of
    # the sign of x[j] for any Gaussian noise, and the gene's own part cancels.
    direction, ratio = (residuals / lengths).T, x / lengths
    candidates = [
        _with_noisy_directions_damped(basis, signal, shared, direction, ratio),
        _from_quiet_features(basis, signal, shared, direction, ratio, noise),
    ]
    predicted = np.zeros(len(x))
    if trusted := [(prediction, gate) for prediction, gate in candidates if gate > _LEAST_RATIO]:
        columns = np.column_stack([prediction for prediction, _ in trusted])
        gates = np.array([gate for _, gate in trusted])
        bound = np.quantile(np.abs(columns), 1 - _CLIPPED_SHARE, axis=0)
        columns = np.clip(columns, -bound, bound)
        predicted = columns @ (_nonnegative_slopes(columns, x) * (1 - _LEAST_RATIO / gates))

    spread, total = (max(np.square(left).mean() - noise, 0.1 * noise) for left in (x - predicted, x))
    gain = 2 * np.sqrt(noise) / spread * predicted.any()
    strength = max(gate for _, gate in candidates)
    # The prediction's noise grows with the gene's own statistic, so only a clear one may weigh the genes.
    is_clear = strength > _RATIO_FOR_WEIGHTS and x @ predicted > _AGREEMENT_FOR_WEIGHTS * np.linalg.norm(
        x * predicted
    )
    summary = {"explained": max(1 - spread / total, 0), "signal_over_noise": strength}
    return Guidance(
        gain * predicted,
        gain / typical_error,
        np.abs(predicted) / np.sqrt(noise) if is_clear else None,
        summary,
    )


def _with_noisy_directions_damped(
    basis: np.ndarray, signal: np.ndarray, shared: np.ndarray, direction: np.ndarray, ratio: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the prediction, and how far the effect's contrast stands out among the residual ones."""
    df, width = shared.shape
    ridge = df * (signal @ signal + np.square(shared).sum()) / (_DAMPING * width) + 1e-12
    damping = np.linalg.inv(np.eye(width) + shared.T @ shared / ridge)
    carried = damping @ shared.T
    with_gene = np.einsum("gd,gd->g", basis @ carried, direction)
    with_itself = np.einsum("gd,gd->g", direction @ (shared @ carried), direction)
    with_signal = direction @ (signal @ carried) - ratio * with_itself
    # Sherman and Morrison's formula takes the gene's own direction out of the damping.
    prediction = (
        basis @ (damping @ signal) - ratio * with_gene + with_gene * with_signal / (ridge - with_itself)
    )
    held_out = ridge * (1 / np.diag(np.eye(df) - shared @ carried / ridge) - 1)
    return prediction, float(signal @ damping @ signal / (held_out.mean() + 1e-12))


def _from_quiet_features(
    basis: np.ndarray,
    signal: np.ndarray,
    shared: np.ndarray,
    direction: np.ndarray,
    ratio: np.ndarray,
    noise: float,
) -> tuple[np.ndarray, float]:
    """Return the same two, from the features that carry no more noise than independent genes would give."""
    squares, ordinary = np.square(shared), _NOISY_ABOVE * max(len(shared) - 1, 1) * noise

    def trust(own: np.ndarray) -> np.ndarray:
        excess = np.square((squares.sum(0) - own) / ordinary)
        return np.asarray(1 / (1 + excess * excess))

    prediction = np.empty(len(basis))
    # In pieces that stay in the cache.
    for genes in (slice(first, first + 512) for first in range(0, len(basis), 512)):
        own = direction[genes] @ shared
        prediction[genes] = np.einsum(
            "gk,gk->g", basis[genes] * trust(own * own), signal - ratio[genes, None] * own
        )
    weights = trust(squares)
    return prediction, float((weights * signal**2).sum() / ((weights * squares).sum() + 1e-12))


def _nonnegative_slopes(columns: np.ndarray, x: np.ndarray) -> np.ndarray:
    from scipy.optimize import nnls

    return np.asarray(nnls(columns, x)[0])

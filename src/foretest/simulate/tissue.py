"""A layered tissue with uneven depth, in which some genes are spatial."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

PATTERNS = ("layer", "gradient", "patches", "niche")

_LAYERS = 4
_DISPERSION = 0.2
_BLOCK_ENTRIES = 2**22


@dataclass(frozen=True)
class Tissue:
    """Counts, and the truth behind them."""

    counts: sparse.csr_matrix
    coordinates: np.ndarray
    """Within a tissue 2 units long."""
    layer: np.ndarray
    pattern: np.ndarray
    """For each gene, one of `PATTERNS` or "none"."""


def simulate_tissue(
    n_spots: int, n_genes: int, spatial_share: float, mean_count: float, rng: np.random.Generator
) -> Tissue:
    """Draw negative binomial counts on an arch of tissue whose depth varies about fourfold."""
    angle, radius = rng.uniform(-0.1, 1.1, n_spots) * np.pi, np.sqrt(rng.uniform(0.3**2, 1, n_spots))
    xy = np.column_stack([radius * np.cos(angle), -0.8 * radius * np.sin(angle)])
    layer = np.digitize(radius + 0.04 * np.sin(6 * angle), np.linspace(0.3, 1, _LAYERS + 1)[1:-1])
    depth = np.exp(0.6 * np.sin(3 * xy[:, 0] + 2 * xy[:, 1]) + rng.normal(0, 0.25, n_spots))
    depth /= depth.mean()

    pattern = np.full(n_genes, "none", object)
    spatial = rng.permutation(n_genes)[: round(spatial_share * n_genes)]
    pattern[spatial] = np.resize(PATTERNS, len(spatial))
    rates = mean_count * rng.lognormal(-0.5, 1, n_genes)
    blocks = []
    for genes in np.array_split(np.arange(n_genes), min(n_genes, 1 + n_spots * n_genes // _BLOCK_ENTRIES)):
        mean = np.outer(rates[genes], depth)
        for row in np.flatnonzero(pattern[genes] != "none"):
            fold = np.exp(rng.uniform(0.5, 2) * _shape(pattern[genes[row]], xy, layer, rng))
            mean[row] *= fold / fold.mean()
        counts = rng.poisson(mean * rng.gamma(1 / _DISPERSION, _DISPERSION, mean.shape))
        blocks.append(sparse.csr_matrix(counts, dtype=np.float32))
    return Tissue(sparse.vstack(blocks).T.tocsr(), xy, layer, pattern)


def _shape(pattern: str, xy: np.ndarray, layer: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if pattern == "layer":
        return np.asarray(layer == rng.integers(_LAYERS))
    if pattern == "niche":
        return np.asarray(1.5 * (np.linalg.norm(xy - xy[rng.integers(len(xy))], axis=1) < 0.12))
    turn = rng.uniform(0, 2 * np.pi)
    along, across = (xy @ [[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]).T
    return np.asarray(0.7 * (along if pattern == "gradient" else np.sin(12 * along) * np.sin(12 * across)))

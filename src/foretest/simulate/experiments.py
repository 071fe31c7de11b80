"""Historical screens, and a small experiment whose effects follow the same gene factors."""

from __future__ import annotations

import numpy as np

RANK = 6


def gene_factors(n_genes: int) -> np.ndarray:
    """Return the factors that every simulation with these genes shares."""
    return np.random.default_rng(n_genes).normal(size=(n_genes, RANK))


def simulate_history(n_lines: int, n_genes: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return lines x genes of gene effects with gaps, of log expression that stops at 0, and of mutations."""
    lines = rng.normal(size=(n_lines, 4))
    crispr, expression, mutation = (
        lines @ rng.normal(0, 0.25, (4, RANK)) @ gene_factors(n_genes).T + rng.normal(size=(n_lines, n_genes))
        for _ in range(3)
    )
    crispr[rng.random(crispr.shape) < 0.05] = np.nan
    return {
        "crispr": 0.3 * crispr,
        "expression": np.maximum(1 + expression, 0),
        "mutation": (mutation > 2).astype(float),
    }


def simulate_experiment(
    n_replicates: int, n_genes: int, effect_size: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return log values of controls and then treated samples, and the true effects.

    Replicates share a part of their noise along the last factor.
    """
    factors = gene_factors(n_genes)
    drive = factors[:, :3].sum(1) / np.sqrt(3) + 0.6 * rng.normal(size=n_genes)
    effects = effect_size * drive / 2 * (np.abs(drive) > np.quantile(np.abs(drive), 0.8))
    noise = (
        rng.normal(size=(2 * n_replicates, n_genes))
        + 0.4 * rng.normal(size=(2 * n_replicates, 1)) * factors[:, -1]
    )
    values = rng.normal(7, 2, n_genes) + 0.4 * noise * np.sqrt(8 / rng.chisquare(8, n_genes))
    values[n_replicates:] += effects
    return values, effects

"""CITE-seq counts in which each antibody depends on RNA in a known way."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

SIGNALS = ("own gene", "programme", "cell type", "none")

_PROGRAMMES = 10
_CONTROLS = 2
_BLOCK_ENTRIES = 2**22


@dataclass(frozen=True)
class CiteSample:
    """Counts, and the truth behind them."""

    rna: sparse.csr_matrix
    proteins: np.ndarray
    cell_type: np.ndarray
    donor: np.ndarray
    signal: np.ndarray
    """For each protein, one of `SIGNALS`, or "control"."""
    own_gene: np.ndarray
    """For each protein, the gene that it follows if its signal is "own gene"."""


def simulate_cite(
    n_cells: int, n_genes: int, n_proteins: int, n_types: int, mean_count: float, rng: np.random.Generator
) -> CiteSample:
    """Draw cell types of falling size, with genes that follow programmes. All antibodies follow depth."""
    shares = 0.65 ** np.arange(n_types)
    cell_type, donor = rng.choice(n_types, n_cells, p=shares / shares.sum()), rng.integers(4, size=n_cells)
    log_depth, activity = rng.normal(0, 0.4, n_cells), rng.normal(size=(n_cells, _PROGRAMMES))
    states = np.column_stack([np.eye(n_types)[cell_type], activity])
    loadings = np.vstack(
        [1.5 * (rng.random((n_types, n_genes)) < 0.04), 0.5 * (rng.random((_PROGRAMMES, n_genes)) < 0.04)]
    )
    log_rate = np.log(mean_count) + rng.normal(-0.7, 1.2, n_genes)
    parts = np.array_split(np.arange(n_cells), min(n_cells, 1 + n_cells * n_genes // _BLOCK_ENTRIES))
    blocks = [
        sparse.csr_matrix(
            rng.poisson(np.exp(log_rate + log_depth[rows, None] + states[rows] @ loadings)), dtype=np.float32
        )
        for rows in parts
    ]
    rna = sparse.vstack(blocks, format="csr")

    signal = np.resize(np.array(SIGNALS, object), n_proteins)
    signal[max(n_proteins - _CONTROLS, 1) :] = "control"
    own_gene = np.resize(rng.permutation(np.argsort(-log_rate)[: max(n_genes // 5, 1)]), n_proteins)
    totals = np.asarray(rna.sum(1)) + 1
    own = np.log1p(rna[:, own_gene].toarray() * np.median(totals) / totals)
    effects = [
        own - own.mean(0),
        0.5 * activity[:, rng.integers(_PROGRAMMES, size=n_proteins)],
        2.0 * (cell_type[:, None] == np.arange(n_proteins) // len(SIGNALS) % n_types),
    ]
    log_level = np.select([signal == name for name in SIGNALS[:3]], effects) * rng.uniform(
        0.5, 1.2, n_proteins
    )
    mean = (
        np.where(signal == "control", 4, 30)
        * (totals / np.median(totals)) ** 0.5
        * np.exp(log_level + rng.normal(0, 0.35, log_level.shape))
    )
    return CiteSample(rna, rng.poisson(mean).astype(np.float32), cell_type, donor, signal, own_gene)

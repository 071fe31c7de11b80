"""Genes that drive a prediction, and genes that are expressed together."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse

from foretest.learners.matrices import settled
from foretest.learners.protocol import Matrix
from foretest.learners.ridge import principal_components
from foretest.learners.terms import Terms
from foretest.prediction.association import Association
from foretest.stats.clusters import find_modules

N_DRIVERS = 10
_CELLS_FOR_MODULES = 20_000
_COMPONENTS = 30


def drivers(x: Matrix, predictions: np.ndarray, association: Association) -> pd.DataFrame:
    """Return, for each prediction, the genes that alone explain most of it beyond what was conditioned on.

    This reads only predictions, so it means the same for every learner.
    """
    terms = Terms(x, association.overall.with_constant)
    filled = np.where(np.isnan(predictions), np.nanmean(predictions, axis=0), predictions)
    scores = terms.scores(terms.standardised(filled)[0])
    shares = np.square(scores).max(0) / terms.dof
    gene = np.argsort(-shares, axis=0, kind="stable")[:N_DRIVERS].T
    protein = np.broadcast_to(np.arange(len(gene))[:, None], gene.shape)
    line, step, bump = scores[:, gene, protein]
    direction = np.select([np.square(bump) > 2 * np.square(step), line > 0], ["bent", "up"], "down")
    columns = {"protein": protein, "gene": gene, "share": shares[gene, protein], "direction": direction}
    return pd.DataFrame({name: column.ravel() for name, column in columns.items()}).query("share > 0")


def coexpression_modules(
    expression: sparse.csr_array, genes: np.ndarray, n_modules: int, seed: int
) -> list[np.ndarray]:
    """Cluster `genes` by their loadings on the leading components, the largest module first."""
    rng = np.random.default_rng(seed)
    x = settled(expression[np.sort(rng.permutation(expression.shape[0])[:_CELLS_FOR_MODULES])][:, genes])
    terms = Terms(x, np.full((x.shape[0], 1), x.shape[0] ** -0.5), has_curves=False)
    module = find_modules(principal_components(terms, _COMPONENTS, rng)[1], n_modules, seed)[0]
    return [genes[module == number] for number in range(module.max() + 1)]

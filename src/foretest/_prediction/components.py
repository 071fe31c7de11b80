"""The broad directions in which the features vary beyond Z. They are found without the responses."""

from typing import Literal, NamedTuple

import numpy as np

from foretest._compute.products import column_sums, times, transposed_times
from foretest._stats.linalg import leading_singular_vectors
from foretest.learners._additive import MAX_FEW, AdditiveTerms
from foretest.learners._protocol import Matrix

HALF_RANK = 6
"""Tuned on four panels of PBMCs: the component that has half the weight of the first. 3 to 8 do as well."""
_N_COMPONENTS = 32
"""Speed: the directions that are kept of more features."""
_ROWS_PER_BLOCK = 4096
"""Speed: bounds the copy that squaring makes."""
_N_POWER_STEPS = 4
"""Tuned on PBMCs: more steps of subspace iteration find no more antibodies."""


class Components(NamedTuple):
    """Orthonormal columns, the strongest first."""

    directions: np.ndarray
    eigenvalues: np.ndarray
    kind: Literal["few", "many", "expression"]
    """What the features are."""

    def falling_weights(self, half_rank: float = HALF_RANK) -> np.ndarray:
        """Weight them by rank. Their eigenvalues would leave little for any but the first."""
        return 1 / (1 + np.square(np.arange(len(self.eigenvalues)) / half_rank))


def components(terms: AdditiveTerms, rng: np.random.Generator) -> Components:
    """Return the principal components of the features' lines.

    Genes first get their `gene_weights`. Among many features, each observation is scaled to length 1.
    Its length is mostly noise, as in a shallow cell, and would otherwise become a component of its own.
    """
    line, gain = terms.matrices[0], terms.gain[0]
    n_usable = int(terms.is_usable[0].sum())
    centre = column_sums(line) / line.shape[0]
    scale = np.ones((line.shape[0], 1), np.float32)
    kind: Literal["few", "many", "expression"] = "few" if n_usable <= MAX_FEW else "many"
    if kind == "many":
        if terms.gene_weights is not None:
            kind = "expression"
            gain = gain * terms.gene_weights
        scale = 1 / _row_lengths(line, centre, gain)[:, None]

    def forward(loadings: np.ndarray) -> np.ndarray:
        loadings = loadings * gain[:, None]
        return terms.without_nuisance(
            scale * (times(line, loadings) - (centre @ loadings).astype(np.float32))
        )

    def backward(scores: np.ndarray) -> np.ndarray:
        scores = scale * scores
        return np.asarray(gain[:, None] * (transposed_times(line, scores) - np.outer(centre, scores.sum(0))))

    rank = min(n_usable if kind == "few" else _N_COMPONENTS, terms.dof // 2)
    start = rng.standard_normal((len(gain), rank), np.float32)
    scores, _, eigenvalues = leading_singular_vectors(forward, backward, start, _N_POWER_STEPS)
    return Components(scores[:, ::-1], eigenvalues[::-1], kind)


def _row_lengths(line: Matrix, centre: np.ndarray, gain: np.ndarray) -> np.ndarray:
    squared_gain = np.square(gain)
    blocks = (line[first : first + _ROWS_PER_BLOCK] for first in range(0, line.shape[0], _ROWS_PER_BLOCK))
    squares = np.concatenate([block**2 @ squared_gain for block in blocks])
    squares = squares - 2 * (line @ (centre * squared_gain).astype(np.float32)) + centre**2 @ squared_gain
    return np.asarray(np.sqrt(np.maximum(squares, 1e-6 * squares.mean())), np.float32)

"""Orthonormal bases for tall matrices, from the eigenvectors of their small Gram matrix."""

from collections.abc import Callable

import numpy as np

_RELATIVE_CUTOFF = 1e-8  # Limit: a direction below 1e-4 of the longest has three right digits in float32.


def orthonormal_columns(columns: np.ndarray) -> np.ndarray:
    """Return the left singular vectors in float32, weakest first, without those that are rounding error."""
    precise = columns.astype(float)
    return np.asarray(precise @ orthonormalising(precise.T @ precise)[0], np.float32)


def leading_singular_vectors(
    forward: Callable[[np.ndarray], np.ndarray],
    backward: Callable[[np.ndarray], np.ndarray],
    loadings: np.ndarray,
    n_steps: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a matrix M's left singular vectors U, `M'U` and the eigenvalues of `MM'`, weakest first.

    This is subspace iteration from random `loadings`. `forward` multiplies by M, and `backward` by M'.
    """
    for _ in range(n_steps):
        vectors = orthonormal_columns(forward(orthonormal_columns(loadings)))
        loadings = backward(vectors)
    eigenvalues, eigenvectors = np.linalg.eigh(loadings.T.astype(float) @ loadings)
    rotation = eigenvectors.astype(np.float32)
    return vectors @ rotation, loadings @ rotation, eigenvalues


def orthonormalising(
    gram: np.ndarray, *, relative: float = _RELATIVE_CUTOFF, absolute: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return `M = V D^(-1/2)` and D's diagonal, where `gram = X'X = V D V'`. Then `X M` is orthonormal."""
    eigenvalues, eigenvectors = eigenpairs(gram, relative, absolute)
    return eigenvectors / np.sqrt(eigenvalues), eigenvalues


def eigenpairs(
    gram: np.ndarray, relative: float = _RELATIVE_CUTOFF, absolute: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues above `absolute` and `relative` times the largest, ascending, with vectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    keep = eigenvalues > max(relative * eigenvalues.max(initial=0), absolute)
    return eigenvalues[keep], eigenvectors[:, keep]

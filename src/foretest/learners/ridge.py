"""Ridge regression averaged over its penalties, at the cost of a few products with the features."""

from __future__ import annotations

import numpy as np
from scipy import special

from foretest.learners.terms import Terms

_COMPONENTS = 48
_PROBES = 16
_STRENGTHS = 2.0 ** np.arange(1, 18)
"""Prior variances, in units of the weakest signal that the features could show."""


class Ridge:
    """The leading components are exact. The rest count as one block of equal eigenvalues.

    That block has the first two moments of the true ones, so the time is linear in the stored values.
    """

    def __init__(self, terms: Terms, rng: np.random.Generator) -> None:
        self._dof = terms.dof
        self._components, self._loadings, eigenvalues = principal_components(terms, _COMPONENTS, rng)

        probes = rng.standard_normal((len(self._components), _PROBES), np.float32)
        scores = terms.scores(self._beyond_components(terms.without_nuisance(probes)), 1)
        square_trace = np.square(self._beyond_components(terms.fitted(scores))).sum() / _PROBES
        trace = terms.trace - eigenvalues.sum()
        has_rest = trace > 1e-3 * terms.trace
        rest = min(trace**2 / square_trace, terms.dof - len(eigenvalues)) if has_rest else 0.0
        self._eigenvalues = np.append(np.maximum(eigenvalues, 1e-9), trace / rest if has_rest else np.inf)
        self._dimensions = np.append(np.ones(len(eigenvalues)), rest)

        # Plain ridge, and a prior that favours the leading components more, as biology often does.
        profiles = np.nan_to_num(self._eigenvalues, posinf=0) ** np.array([[1], [2]])
        profiles /= np.sqrt(profiles**2 @ self._dimensions)[:, None] + 1e-300
        self._variances = (_STRENGTHS[:, None, None] * profiles).reshape(-1, len(self._dimensions))
        prior = np.repeat(np.arange(2, len(_STRENGTHS) + 2) ** -2.0, len(profiles))
        self._log_prior = np.log(prior / prior.sum())

    def posterior(self, residuals: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log Bayes factors and features x responses of mean coefficients, given unit residuals."""
        along = self._components.T @ residuals
        beyond = scores - self._loadings @ along
        energy = np.vstack([along**2, np.square(beyond).sum(0) / self._eigenvalues[-1]])
        kept = self._variances / (1 + self._variances)
        unexplained = np.maximum(1 - kept @ energy / self._dof, 1 - kept.max(1, keepdims=True))
        log_evidence = (self._log_prior - np.log1p(self._variances) @ self._dimensions / 2)[:, None]
        log_evidence = log_evidence - self._dof / 2 * np.log(unexplained)
        log_factor = special.logsumexp(log_evidence, axis=0)
        slopes = (kept.T @ np.exp(log_evidence - log_factor) / self._eigenvalues[:, None]).astype(np.float32)
        return log_factor, self._loadings @ (slopes[:-1] * along) + slopes[-1] * beyond

    def _beyond_components(self, block: np.ndarray) -> np.ndarray:
        return np.asarray(block - self._components @ (self._components.T @ block))


def principal_components(
    terms: Terms, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return orthonormal components, the features' inner products with them, and their eigenvalues."""
    rank = min(most, int(terms.is_usable[0].sum()), terms.dof // 2)
    loadings = rng.standard_normal((terms.gain.shape[1], rank), np.float32)
    for _ in range(2):
        components = _orthonormal(terms.fitted(_orthonormal(loadings)[None]))
        loadings = terms.scores(components, 1)[0]
    eigenvalues, turn = np.linalg.eigh(loadings.T.astype(float) @ loadings)
    return components @ turn.astype(np.float32), loadings @ turn.astype(np.float32), eigenvalues


def _orthonormal(block: np.ndarray) -> np.ndarray:
    squares, turn = np.linalg.eigh(block.T.astype(float) @ block)
    keep = squares > 1e-8 * squares.max(initial=0)
    return np.asarray(block @ (turn[:, keep] / np.sqrt(squares[keep])), np.float32)

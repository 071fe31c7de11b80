"""Run chains, and average what the model identifies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foretest._threads import Threads
from foretest.tensor.modality import HeldOut, Modality
from foretest.tensor.sampler import Chain

N_PROBES = 20
_SWEEPS_ON_START_VALUES = 3
_MOST_AVERAGED = 50


@dataclass(frozen=True)
class Posterior:
    """Means over the second half of each chain."""

    lines: np.ndarray
    genes: np.ndarray
    held_out: list[np.ndarray]
    trace: np.ndarray
    """Modalities x (noise, spread of the fit, then the probes) x chains x sweeps."""


def sample(
    modalities: list[Modality],
    hidden: list[HeldOut],
    shape: tuple[int, int],
    ranks: tuple[int, int],
    n_chains: int,
    n_sweeps: int,
    rng: np.random.Generator,
    threads: Threads,
    advance: Callable[[float], object],
) -> Posterior:
    """Probes are random entries, whose fitted values show whether the chains agree."""
    probes = [
        (rng.integers(len(each.lines), size=N_PROBES), rng.integers(len(each.genes), size=N_PROBES))
        for each in modalities
    ]
    trace = np.empty((len(modalities), 2 + N_PROBES, n_chains, n_sweeps))
    sums = [np.zeros((size, rank)) for size, rank in zip(shape, ranks, strict=True)]
    predicted = [np.zeros(len(part.values)) for part in hidden]
    averaged = range(n_sweeps - 1, n_sweeps // 2 - 1, -(1 + n_sweeps // 2 // _MOST_AVERAGED))
    for number, generator in enumerate(rng.spawn(n_chains)):
        chain = Chain(modalities, shape, ranks, generator)
        for sweep in range(n_sweeps):
            # Draws around a random first fit would wipe out the start values.
            chain.sweep(threads, redraws_hidden=sweep >= _SWEEPS_ON_START_VALUES)
            for k, (modality, layer) in enumerate(zip(modalities, chain.layers, strict=True)):
                lines, loadings = chain.lines[modality.lines], (chain.genes @ layer.core.T)[modality.genes]
                square = (lines.T @ lines * (loadings.T @ loadings)).sum() / layer.values.size
                spreads = np.sqrt(
                    [1 / layer.precision, max(square - (lines.mean(0) @ loadings.mean(0)) ** 2, 0)]
                )
                trace[k, :, number, sweep] = (
                    *(modality.unit * spreads),
                    *(layer.offset + (lines[probes[k][0]] * loadings[probes[k][1]]).sum(1)),
                )
                if sweep in averaged:
                    predicted[k] += modality.expected(
                        chain.mean_at(k, hidden[k].rows, hidden[k].columns), layer.precision**-0.5
                    )
            if sweep in averaged:
                for total, draw in zip(sums, canonical(chain), strict=True):
                    total += _turned_towards(draw, total)
            advance(1)
    count = n_chains * len(averaged)
    return Posterior(
        _by_importance(sums[0] / count),
        _by_importance(sums[1] / count),
        [total / count for total in predicted],
        trace,
    )


def canonical(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """Return features whose distances are those between fitted profiles, whatever map was applied to U and V.

    Each modality counts in units of its own noise.
    """
    (lines, left), (genes, right) = _whitened(chain.lines), _whitened(chain.genes)
    cores = [left @ layer.core @ right.T * layer.precision**0.5 for layer in chain.layers]
    return lines @ _root(np.hstack(cores)), genes @ _root(np.vstack(cores).T)


def _whitened(factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    root = np.linalg.cholesky(factors.T @ factors / len(factors)).T
    return factors @ np.linalg.inv(root), root


def _root(cores: np.ndarray) -> np.ndarray:
    squares, turn = np.linalg.eigh(cores @ cores.T)
    return np.asarray(turn * np.sqrt(np.maximum(squares, 0)))


def _turned_towards(draw: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Undo the rotation that is still free, by Procrustes' method."""
    left, _, right = np.linalg.svd(draw.T @ reference)
    return np.asarray(draw @ (left @ right))


def _by_importance(features: np.ndarray) -> np.ndarray:
    features = features @ np.linalg.eigh(features.T @ features)[1][:, ::-1]
    return np.asarray(features * np.where((features**3).sum(0) < 0, -1, 1))


def convergence(draws: np.ndarray) -> tuple[float, float]:
    """Return the split R-hat and the effective sample size of chains x draws (Gelman et al. 2013)."""
    length = draws.shape[1] // 2
    halves = np.vstack([draws[:, :length], draws[:, -length:]])
    within = halves.var(1, ddof=1).mean()
    if not within > 0:
        return np.nan, np.nan
    pooled = within * (length - 1) / length + halves.mean(1).var(ddof=1)
    spectrum = np.fft.rfft(halves - halves.mean(1, keepdims=True), 2 * length)
    correlation = 1 - (within - np.fft.irfft(np.abs(spectrum) ** 2).mean(0)[:length] / length) / pooled
    pairs = correlation[: length // 2 * 2].reshape(-1, 2).sum(1)
    return float(np.sqrt(pooled / within)), float(
        halves.size / max(2 * pairs[np.cumprod(pairs > 0) > 0].sum() - 1, 1)
    )

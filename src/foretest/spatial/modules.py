"""Genes whose fitted maps look alike."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from foretest._threads import Threads
from foretest.spatial.lanes import LANES
from foretest.spatial.maps import fold_changes
from foretest.spatial.slide import Slide

PROFILE_SPOTS = 5000
"""Maps are compared on a sample of this many spots."""


def map_profiles(slide: Slide, genes: np.ndarray, spots: np.ndarray, threads: Threads) -> np.ndarray:
    """Return genes x `spots` of centred maps; 0 for a gene that this slide cannot test."""
    profiles = np.zeros((len(genes), len(spots)), np.float32)
    for part, maps in _maps(slide, genes, threads):
        profiles[part] = maps[spots].T
    return profiles


def module_scores(slide: Slide, genes: np.ndarray, weights: np.ndarray, threads: Threads) -> np.ndarray:
    """Return spots x modules: the genes' centred maps times genes x modules of `weights`."""
    scores = np.zeros((len(slide.rows), weights.shape[1]))
    for part, maps in _maps(slide, genes, threads):
        scores += maps @ weights[part]
    return scores


def _maps(slide: Slide, genes: np.ndarray, threads: Threads) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    places = np.flatnonzero(slide.fit.is_testable[genes])
    step = LANES * int(np.clip(2**14 // len(slide.rows), 1, 16))
    parts = [places[first : first + step] for first in range(0, len(places), step)]
    # A few at a time, so that finished maps do not pile up.
    for first in range(0, len(parts), 2 * threads.count):
        batch = parts[first : first + 2 * threads.count]
        for part, maps in zip(
            batch, threads.map(lambda part: fold_changes(slide, genes[part]), batch), strict=True
        ):
            yield part, maps - maps.mean(0)

"""A slide that keeps all that the null model allows for, and nothing else."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from foretest._threads import Threads
from foretest.spatial.slide import SlideData, UntestableSlideError, prepare_slide

_GROUP_SPOTS = 6
"""Spots change places within groups of this many, which are next to each other in depth."""


class Swapper:
    """Moves each spot, with its counts and covariates, to the place of another of its level and depth."""

    def __init__(self, data: SlideData, threads: Threads) -> None:
        self._rows, self._stratum, self._size_factors = np.zeros(0, int), np.zeros(0), data.size_factors
        try:
            slide = prepare_slide(data, threads)
        except UntestableSlideError:
            return
        # Within a class the order is left to chance: the last digits of a corrected depth hold a pattern.
        # A share is the same at any depth, so its spots may go anywhere.
        self._rows = slide.rows
        self._stratum = slide.design.spot_class if slide.design.has_curves else slide.design.level
        if len(slide.left_out_of_depth):
            # After the swap those genes are no longer regional, and would come back into the depth.
            self._size_factors = np.zeros(len(data.coordinates))
            self._size_factors[slide.rows] = slide.depth

    def swapped(self, data: SlideData, rng: np.random.Generator) -> SlideData:
        """Return the slide with new coordinates."""
        spots = len(self._rows)
        by_depth = self._rows[np.lexsort((rng.random(spots), self._stratum, data.levels[self._rows]))]
        level = data.levels[by_depth]
        first, end = (np.searchsorted(level, level, side) for side in ("left", "right"))
        # The last group of a level takes in what is left over, so that no spot is alone.
        last_group = np.maximum((end - first) // _GROUP_SPOTS - 1, 0)
        group = first + _GROUP_SPOTS * np.minimum((np.arange(spots) - first) // _GROUP_SPOTS, last_group)
        circle = by_depth[np.lexsort((rng.random(spots), group))]
        following = np.where(np.diff(group, append=-1) == 0, np.arange(spots) + 1, group)
        coordinates = data.coordinates.copy()
        coordinates[circle] = data.coordinates[circle[following]]
        return replace(data, coordinates=coordinates, size_factors=self._size_factors)

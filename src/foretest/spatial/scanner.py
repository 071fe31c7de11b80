"""One thread's work: take some genes through the tests, a stack at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from foretest.spatial.autocorrelation import AutocorrelationTest
from foretest.spatial.effect_sizes import correlation_length
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.lanes import by_lane, in_lanes, new_stack
from foretest.spatial.niches import NicheTest, niche_log_p
from foretest.spatial.patterns import NESTED_SIZES, PatternTest
from foretest.spatial.residuals import fill_values, variance_shares
from foretest.spatial.slide import Slide

_STACK_ROWS = 2**14


class Findings(NamedTuple):
    """One row for each gene."""

    log_p: np.ndarray
    """A column for each scale, for each of `NESTED_SIZES`, and for niches; NaN for a test not made."""
    r2: np.ndarray
    """An estimate for each scale."""
    length_scale: np.ndarray


class Scanner(threading.local):
    """Each thread that uses it gets buffers of its own, on first use."""

    def __init__(self, slide: Slide, autocorrelation: AutocorrelationTest, niches: NicheTest | None) -> None:
        self._slide, self._autocorrelation, self._niches = slide, autocorrelation, niches

    @cached_property
    def _stack(self) -> np.ndarray:
        spots = len(self._slide.rows)
        return new_stack(-(-_STACK_ROWS // spots), spots)

    @cached_property
    def _pyramid(self) -> np.ndarray:
        return self._autocorrelation.workspace()

    @cached_property
    def _windows(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self._niches.workspace() if self._niches else None

    def scan(self, genes: np.ndarray, patterns: PatternTest | None) -> Findings:
        """Run the three tests."""
        slide = self._slide
        own_sums, pattern_sums, evalues = [], [], []
        for lanes, stack in self._stacks(genes):
            if self._niches and self._windows:
                evalues.append(self._niches.evalues(stack, lanes, self._windows))
            slide.to_residuals(stack, lanes)
            own_sums.append(self._autocorrelation.sums(stack, self._pyramid))
            if patterns:
                pattern_sums.append(patterns.sums(stack))

        own = self._autocorrelation.judge(_by_gene(own_sums, genes))
        shared = np.full((len(genes), len(NESTED_SIZES)), np.nan)
        if patterns:
            level_variance = own.sum_of_squares[:, None] * variance_shares(genes, slide.design, slide.fit)
            shared = patterns.judge(_by_gene(pattern_sums, genes), level_variance)
        local = niche_log_p(_by_gene(evalues, genes)) if evalues else np.full(len(genes), np.nan)
        length = correlation_length(own.moran, own.moran_error, slide.widths, slide.geometry.dimensions)
        return Findings(np.column_stack([own.log_p, shared, local]), own.r2, length)

    def measure_r2(self, genes: np.ndarray, fit: HeldOutFit) -> np.ndarray:
        """Return each gene's held-out variance explained."""
        parts = []
        for lanes, stack in self._stacks(genes):
            self._slide.to_residuals(stack, lanes)
            parts.append(fit.r2(stack))
        return _by_gene(parts, genes)

    def _stacks(self, genes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks x lanes of genes, and their values in this thread's buffer."""
        buffer, blocks = self._stack, in_lanes(genes)
        for first in range(0, len(blocks), len(buffer)):
            lanes = blocks[first : first + len(buffer)]
            fill_values(self._slide.values, lanes, buffer[: len(lanes)])
            yield lanes, buffer[: len(lanes)]


def _by_gene(parts: list[np.ndarray], genes: np.ndarray) -> np.ndarray:
    return by_lane(np.concatenate(parts))[: len(genes)]

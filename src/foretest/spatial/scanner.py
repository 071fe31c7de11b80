"""One thread's work: take some genes through a test, a stack at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from foretest.spatial.autocorrelation import Autocorrelation, AutocorrelationTest
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.lanes import LANES, by_lane, in_lanes, new_block
from foretest.spatial.niches import niche_log_p
from foretest.spatial.null_model import SKEW_CORRECTION
from foretest.spatial.patterns import PatternTest
from foretest.spatial.residuals import NicheFactors, Tables, bin_moments, spot_residuals
from foretest.spatial.resolutions import Resolution
from foretest.spatial.scales import Bins
from foretest.spatial.slide import Slide

_STACK_ROWS = 2**14
_ENTRIES_PER_TASK = 2**23
_FEW_PAIRS = 10
"""For speed: where detections^2 / spots exceeds this, tens of pairs of counts lie side by side by chance, and
no single pair decides the variance."""
_NOTABLE_Z = 2.5
"""For speed: a gene that stays below this needs no second look at its variance."""


def in_tasks(genes: np.ndarray, rows: float) -> list[np.ndarray]:
    """Cut genes into tasks that are long enough to be efficient, and short enough for Ctrl-C.

    `rows` is how many spots, bins or stored counts a gene costs.
    """
    step = LANES * int(np.clip(_ENTRIES_PER_TASK // (LANES * rows), 1, 64))
    return [genes[first : first + step] for first in range(0, len(genes), step)]


class Scanner(threading.local):
    """Each thread that uses it gets buffers of its own, on first use."""

    def __init__(self, slide: Slide, autocorrelation: AutocorrelationTest) -> None:
        self.slide, self.autocorrelation = slide, autocorrelation

    @cached_property
    def _moments(self) -> np.ndarray:
        return new_block(max(_STACK_ROWS, len(self.slide.rows), 2 * self._most_bins), zeroed=False)

    @cached_property
    def workspace(self) -> np.ndarray:
        """Room for the niche test's products, and then for the kernels' pyramid."""
        return new_block(max(_STACK_ROWS, self.autocorrelation.workspace_rows, self._most_bins), zeroed=False)

    @property
    def _most_bins(self) -> int:
        return max((len(scale.bins) for scale in self.slide.scales if not scale.bins.are_spots), default=0)

    def scan(self, genes: np.ndarray, resolution: Resolution) -> tuple[Autocorrelation, np.ndarray]:
        """Return the kernels' statistics, and the niche test's log p-values or NaN."""
        found, niche_log_p = self._scan(genes, resolution)
        # A count has v = (1 - SKEW_CORRECTION) r^2, unless covariates or a low weight shrink its residual.
        # Then v can reach 0, and with it the variance of a gene whose statistic rests on a few pairs.
        is_rare = self.slide.fit.detected[genes] ** 2 < _FEW_PAIRS * len(self.slide.rows)
        is_doubtful = is_rare & (found.statistic > _NOTABLE_Z * np.sqrt(found.variance)).any(1)
        if is_doubtful.any():
            plain, _ = self._scan(genes[is_doubtful], replace(resolution, niches=None), with_skew=False)
            least = (1 - SKEW_CORRECTION) ** 2 * plain.variance
            found.variance[is_doubtful] = np.maximum(found.variance[is_doubtful], least)
        return found, niche_log_p

    def _scan(
        self, genes: np.ndarray, resolution: Resolution, *, with_skew: bool = True
    ) -> tuple[Autocorrelation, np.ndarray]:
        slide, niches, workspace = self.slide, resolution.niches, self.workspace
        bins = None if resolution.bin_classes is None else slide.scales[resolution.scale].bins
        sums, evalues = [], []
        for tables, stack in self._stacks(genes, bins):
            request, within = None, None
            if not with_skew:
                tables = tables._replace(skew=np.zeros_like(tables.skew))
            if niches:
                # Bins pool weighted counts, and not the counts themselves.
                unit = 1 if bins is None else tables.weight.mean(1)
                request = niches.request(slide.fit.mean[tables.genes], unit, workspace)
            if bins is None:
                spot_residuals(slide.values, tables, stack, request)
            else:
                within = self._pool(tables, bins, resolution.bin_classes, stack, request)
            if niches and request:
                evalues.append(niches.evalues(request))
            sums.append(self.autocorrelation.sums(stack, tables.skew, workspace, resolution.scale, within))
        found = self.autocorrelation.measure(by_lane(np.concatenate(sums))[: len(genes)], (slide.fit, genes))
        if not evalues:
            return found, np.full(len(genes), np.nan)
        return found, niche_log_p(np.concatenate(evalues).ravel()[: len(genes)])

    def pattern_sums(self, genes: np.ndarray, patterns: PatternTest) -> np.ndarray:
        """Return what `PatternTest.judge` takes. Only numeric covariates need a pass over the zeros."""
        slide = self.slide
        if slide.covariates is None:
            return patterns.sums(slide.values, slide.tables(in_lanes(genes)))[: len(genes)]
        parts = []
        for tables, stack in self._stacks(genes, None):
            spot_residuals(slide.values, tables, stack)
            parts.append(patterns.dense_sums(stack, tables.skew))
        return np.concatenate(parts)[: len(genes)]

    def measure_r2(
        self, genes: np.ndarray, fit: HeldOutFit, bin_classes: sparse.csr_array | None
    ) -> np.ndarray:
        """Return each gene's held-out variance explained."""
        bins, parts = None if bin_classes is None else fit.scale.bins, []
        for tables, stack in self._stacks(genes, bins, for_size=True):
            if bins is None:
                spot_residuals(self.slide.values, tables, stack)
                parts.append(fit.r2(fit.moments(stack)))
            else:
                self._pool(tables, bins, bin_classes, stack)
                parts.append(fit.r2(stack))
        return np.concatenate(parts).ravel()[: len(genes)]

    def _stacks(
        self, genes: np.ndarray, bins: Bins | None, *, for_size: bool = False
    ) -> Iterator[tuple[Tables, np.ndarray]]:
        """Yield the null model of some blocks, and room for their moments in this thread's buffer."""
        rows, blocks = len(self.slide.rows) if bins is None else 2 * len(bins), in_lanes(genes)
        step = max(_STACK_ROWS // rows, 1)
        # With numeric covariates, the tables are as large as the stack.
        whole = None if self.slide.covariates else self.slide.tables(blocks, for_size=for_size)
        for part in (slice(first, first + step) for first in range(0, len(blocks), step)):
            tables = whole.blocks(part) if whole else self.slide.tables(blocks[part], for_size=for_size)
            yield tables, self._moments[: len(tables.genes) * rows].reshape(-1, rows, LANES)

    def _pool(
        self,
        tables: Tables,
        bins: Bins,
        bin_classes: sparse.csr_array,
        stack: np.ndarray,
        niches: NicheFactors | None = None,
    ) -> np.ndarray:
        class_spots = self.slide.design.class_spots
        return bin_moments(self.slide.values, tables, bins.of_spot, bin_classes, class_spots, stack, niches)

"""Run the three tests on every gene of a slide, and combine them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foretest._threads import Threads
from foretest.spatial.autocorrelation import AutocorrelationTest
from foretest.spatial.components import expression_components, pearson_counts
from foretest.spatial.lanes import LANES, by_lane, in_lanes, new_stack
from foretest.spatial.niches import NicheTest, niche_log_p
from foretest.spatial.null_model import MIN_DETECTED, NullFit
from foretest.spatial.patterns import NESTED_SIZES, PatternTest, find_patterns
from foretest.spatial.residuals import fill_values
from foretest.spatial.slide import Slide
from foretest.stats.combination import adaptive_combination

STATUSES = ("tested", "constant", "too few counts", "not detected", "masked")
"""A gene on several slides takes the first of these that it has on any."""

_PATTERN_GENES = 1000
_STACK_ROWS = 2**14
_ENTRIES_PER_TASK = 2**23


@dataclass(frozen=True)
class SlideResult:
    """One row for each gene; NaN where it was not tested."""

    status: np.ndarray
    """Indices into `STATUSES`."""
    log_p: np.ndarray
    r2: np.ndarray
    length_scale: np.ndarray
    log_p_by_width: np.ndarray
    widths: np.ndarray
    """The kernels' standard deviations, in the units of the coordinates."""


def scan_slide(
    slide: Slide,
    wanted: np.ndarray,
    rng: np.random.Generator,
    threads: Threads,
    advance: Callable[[float], object],
) -> SlideResult:
    """Test the genes that `wanted` marks. `advance` is told each share of the work that is done."""
    fit = slide.fit
    has_niches = slide.is_counts and not slide.design.basis.size
    windows = (
        threads.pool.submit(NicheTest, slide.scales, slide.geometry.dimensions, slide.design, fit)
        if has_niches
        else None
    )
    autocorrelation = AutocorrelationTest(slide.scales, slide.design, threads)
    ranked = _by_information(fit, len(slide.rows))
    groups = _groups_with_patterns(slide, ranked, wanted, autocorrelation, rng, threads)
    scanner = _Scanner(slide, autocorrelation, windows.result() if windows else None)

    step = LANES * int(np.clip(_ENTRIES_PER_TASK // (LANES * len(slide.rows)), 1, 64))
    tasks = [
        (genes[i : i + step], patterns) for genes, patterns in groups for i in range(0, len(genes), step)
    ]
    count, scales = len(wanted), len(slide.scales)
    log_p = np.full((count, scales + len(NESTED_SIZES) + 1), np.nan)
    z, r2 = np.full((2, count, scales), np.nan)
    tested = ranked[wanted[ranked]]
    for (genes, _), found in zip(
        tasks, threads.pool.map(lambda task: scanner.scan(*task), tasks), strict=True
    ):
        log_p[genes], z[genes], r2[genes] = found
        advance(len(genes) / len(tested))

    combined, length_scale = np.full((2, count), np.nan)
    widths = slide.geometry.spacing * np.array([scale.width for scale in slide.scales])
    made = ~np.isnan(log_p[tested]).all(0)
    if len(tested):
        combined[tested] = adaptive_combination(log_p[np.ix_(tested, made)], np.arange(len(tested)) % 2 == 0)
        length_scale[tested] = widths[0] * 2 ** _peak(z[tested])
    reasons = [~wanted, fit.detected == 0, fit.detected < MIN_DETECTED, fit.is_constant]
    status = np.select(reasons, range(len(STATUSES) - 1, 0, -1), 0)
    return SlideResult(status, combined, r2.max(1), length_scale, log_p[:, :scales], widths)


def _by_information(fit: NullFit, spots: int) -> np.ndarray:
    """Return the testable genes, the overdispersed and often detected ones first."""
    testable = np.flatnonzero(fit.is_testable)
    # Rounding makes ties, which the mean then breaks whatever the order of the genes.
    score = np.round(fit.noise_ratio + fit.detected / spots, 6)[testable]
    return testable[np.lexsort((fit.mean[testable], -score))]


def _groups_with_patterns(
    slide: Slide,
    ranked: np.ndarray,
    wanted: np.ndarray,
    autocorrelation: AutocorrelationTest,
    rng: np.random.Generator,
    threads: Threads,
) -> list[tuple[np.ndarray, PatternTest | None]]:
    """Pair each group of genes with patterns that none of them helped to find."""
    rest, even, odd = ranked[_PATTERN_GENES:], ranked[:_PATTERN_GENES:2], ranked[1:_PATTERN_GENES:2]
    groups = [np.sort(genes[wanted[genes]]) for genes in (rest, even, odd)]
    if not len(odd):
        return [(groups[1], None)]
    halves = threads.map(
        lambda genes: pearson_counts(slide.values, genes, slide.design, slide.fit), (odd, even)
    )
    sources, seeds = (halves, halves[:1], halves[1:]), rng.spawn(len(groups))

    def learn(group: int) -> PatternTest | None:
        components = expression_components(sources[group], slide.design, seeds[group])
        return find_patterns(components, slide.scales, slide.design, autocorrelation)

    needed = [group for group, genes in enumerate(groups) if len(genes)]
    return [(groups[group], found) for group, found in zip(needed, threads.map(learn, needed), strict=True)]


class _Scanner(threading.local):
    """Each thread that uses it gets buffers of its own."""

    def __init__(self, slide: Slide, autocorrelation: AutocorrelationTest, niches: NicheTest | None) -> None:
        self._slide, self._autocorrelation, self._niches = slide, autocorrelation, niches
        self._stack = new_stack(-(-_STACK_ROWS // len(slide.rows)), len(slide.rows))
        self._pyramid = autocorrelation.workspace()
        self._windows = niches.workspace() if niches else None

    def scan(
        self, genes: np.ndarray, patterns: PatternTest | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log p-values of all tests, and the z and r2 of each scale."""
        slide, autocorrelation, niches = self._slide, self._autocorrelation, self._niches
        own_sums, pattern_sums, evalues = [], [], []
        blocks = in_lanes(genes)
        for first in range(0, len(blocks), len(self._stack)):
            lanes = blocks[first : first + len(self._stack)]
            stack = self._stack[: len(lanes)]
            fill_values(slide.values, lanes, stack)
            if niches and self._windows:
                evalues.append(niches.evalues(stack, lanes, self._windows))
            slide.to_residuals(stack, lanes)
            own_sums.append(autocorrelation.sums(stack, self._pyramid))
            if patterns:
                pattern_sums.append(patterns.sums(stack))

        def joined(parts: list[np.ndarray]) -> np.ndarray:
            return by_lane(np.concatenate(parts))[: len(genes)]

        own = autocorrelation.judge(joined(own_sums))
        shared = (
            patterns.judge(joined(pattern_sums))
            if patterns
            else np.full((len(genes), len(NESTED_SIZES)), np.nan)
        )
        local = niche_log_p(joined(evalues)) if niches else np.full(len(genes), np.nan)
        return np.column_stack([own.log_p, shared, local]), own.z, own.r2


def _peak(z: np.ndarray) -> np.ndarray:
    """Return the column at which each row peaks, refined by a parabola through its neighbours."""
    best = z.argmax(1)
    left, middle, right = (
        z[np.arange(len(z)), np.clip(best + step, 0, z.shape[1] - 1)] for step in (-1, 0, 1)
    )
    inside = (best > 0) & (best < z.shape[1] - 1)
    return np.asarray(best + inside * (right - left) / (2 * (2 * middle - left - right) + 1e-300))

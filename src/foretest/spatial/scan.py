"""Run the three tests on every gene of a slide, and combine them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from foretest._cluster import thread_count
from foretest._threads import Threads
from foretest._transpose import only_genes
from foretest.spatial.autocorrelation import AutocorrelationTest
from foretest.spatial.components import expression_components, pearson_counts
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.lanes import LANES
from foretest.spatial.niches import NicheTest
from foretest.spatial.null_model import MIN_DETECTED, NullFit
from foretest.spatial.patterns import NESTED_SIZES, PatternTest, find_patterns
from foretest.spatial.scanner import Findings, Scanner
from foretest.spatial.slide import Slide
from foretest.stats.combination import adaptive_combination

STATUSES = ("tested", "constant", "too few counts", "not detected", "masked", "learner failed")
"""A gene on several slides takes the first of these that it has on any."""

_PATTERN_GENES = 1000
_NOTABLE_LOG_P = np.log(1e-3)
_NOTABLE_R2 = 0.005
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
    split_spread: np.ndarray | None = None
    importance: dict[str, np.ndarray] = field(default_factory=dict)
    """For each feature of a learner."""
    failures: list[str] = field(default_factory=list)


def scan_slide(
    slide: Slide,
    wanted: np.ndarray,
    rng: np.random.Generator,
    threads: Threads,
    advance: Callable[[float], object],
) -> SlideResult:
    """Test the genes that `wanted` marks. `advance` is told each share of the work that is done."""
    fit, count, scales = slide.fit, len(wanted), len(slide.scales)
    niches = threads.pool.submit(_niche_test, slide)
    autocorrelation = AutocorrelationTest(slide.scales, slide.design, threads)
    ranked = _by_information(fit, len(slide.rows))
    tested = ranked[wanted[ranked]]
    groups = _groups_with_patterns(slide, ranked, wanted, autocorrelation, rng, threads)
    scanner = Scanner(slide, autocorrelation, niches.result())

    log_p = np.full((count, scales + len(NESTED_SIZES) + 1), np.nan)
    estimated_r2 = np.full((count, scales), np.nan)
    combined, length_scale = np.full((2, count), np.nan)
    tasks = [(part, patterns) for genes, patterns in groups for part in _parts(genes, slide)]
    # Sending a gene takes about as long as testing it, so only a larger cluster can gain.
    if threads.cluster and thread_count(threads.cluster) > threads.count:
        shared = (
            replace(slide, values=only_genes(slide.values, tested[:0])),
            autocorrelation,
            niches.result(),
            groups,
        )
        items = (
            (part, only_genes(slide.values, part), number)
            for number, (genes, _) in enumerate(groups)
            for part in _parts(genes, slide)
        )
        findings = threads.spread(_scan_on_worker, shared, items)
    else:
        findings = threads.pool.map(lambda task: scanner.scan(*task), tasks)
    for (genes, _), found in zip(tasks, findings, strict=True):
        log_p[genes], estimated_r2[genes], length_scale[genes] = found
        advance(len(genes) / len(tested))

    if len(tested):
        made = ~np.isnan(log_p[tested]).all(0)
        combined[tested] = adaptive_combination(log_p[np.ix_(tested, made)], np.arange(len(tested)) % 2 == 0)
    is_notable = (log_p[:, :scales].min(1) < _NOTABLE_LOG_P) | (estimated_r2.max(1) > _NOTABLE_R2)
    r2 = _held_out_r2(slide, scanner, estimated_r2, is_notable, threads)
    return SlideResult(
        gene_status(slide, wanted), combined, r2, length_scale, log_p[:, :scales], slide.widths
    )


def _scan_on_worker(shared: tuple[Any, ...], item: tuple[np.ndarray, sparse.csc_array, int]) -> Findings:
    (slide, autocorrelation, niches, groups), (genes, values, group) = shared, item
    return Scanner(replace(slide, values=values), autocorrelation, niches).scan(genes, groups[group][1])


def gene_status(slide: Slide, wanted: np.ndarray) -> np.ndarray:
    """Return indices into `STATUSES`, with 0 for the genes to test."""
    fit = slide.fit
    # Values other than counts were shifted to start at 0, so a constant gene has none left.
    is_empty, is_rare = fit.detected == 0, (fit.detected > 0) & (fit.detected < MIN_DETECTED)
    reasons = [~wanted, is_empty & slide.is_counts, is_rare, fit.is_constant]
    return np.select(reasons, range(STATUSES.index("masked"), 0, -1), 0)


def _parts(genes: np.ndarray, slide: Slide) -> list[np.ndarray]:
    """Cut genes into tasks that are long enough to be efficient, and short enough for Ctrl-C."""
    step = LANES * int(np.clip(_ENTRIES_PER_TASK // (LANES * len(slide.rows)), 1, 64))
    return [genes[first : first + step] for first in range(0, len(genes), step)]


def _niche_test(slide: Slide) -> NicheTest | None:
    """Return the test where it applies: it needs counts, and their mean under the whole null model."""
    if not slide.is_counts or slide.design.basis.size:
        return None
    return NicheTest(slide.scales, slide.geometry.dimensions, slide.design, slide.fit)


def _held_out_r2(
    slide: Slide, scanner: Scanner, estimates: np.ndarray, is_notable: np.ndarray, threads: Threads
) -> np.ndarray:
    """Measure the notable genes at their best scale. The others keep their estimate, which is near 0."""
    r2, best = estimates.max(1), np.where(is_notable, estimates.argmax(1), -1)
    scales = np.unique(best[is_notable])
    fits = zip(scales, threads.map(lambda scale: HeldOutFit(slide.scales[scale]), scales), strict=True)
    tasks = [(part, fit) for scale, fit in fits for part in _parts(np.flatnonzero(best == scale), slide)]
    for (genes, _), measured in zip(
        tasks, threads.map(lambda task: scanner.measure_r2(*task), tasks), strict=True
    ):
        r2[genes] = measured
    return np.asarray(r2)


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
    # A numeric covariate's effect is only approximated. Genes share the misfit, which would be a pattern.
    if not len(odd) or slide.design.basis.size:
        return [(np.concatenate(groups), None)]
    halves = threads.map(
        lambda genes: pearson_counts(slide.values, genes, slide.design, slide.fit), (odd, even)
    )
    sources, seeds = (halves, halves[:1], halves[1:]), rng.spawn(len(groups))

    def learn(group: int) -> PatternTest | None:
        components = expression_components(sources[group], slide.design, seeds[group])
        return find_patterns(components, slide.scales, slide.design, autocorrelation)

    needed = [group for group, genes in enumerate(groups) if len(genes)]
    return [(groups[group], found) for group, found in zip(needed, threads.map(learn, needed), strict=True)]

"""Run the three tests on every gene of a slide, and combine them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from foretest._threads import Threads
from foretest.spatial.autocorrelation import Autocorrelation, AutocorrelationTest, variance_floor
from foretest.spatial.components import PearsonCounts, expression_components, pearson_counts
from foretest.spatial.effect_sizes import fit_correlation
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.lanes import LANES
from foretest.spatial.niches import NicheTest
from foretest.spatial.null_model import MIN_DETECTED
from foretest.spatial.patterns import NESTED_SIZES, PatternTest, find_patterns
from foretest.spatial.scanner import Resolution, Scanner
from foretest.spatial.slide import Slide
from foretest.stats.combination import adaptive_combination, cauchy_combination
from foretest.stats.fdr import qvalues

STATUSES = ("tested", "constant", "too few counts", "not detected", "masked", "learner failed", "control")
"""A gene on several slides takes the first of these that it has on any. The order is a stored format."""
TESTS = ("autocorrelation", "shared pattern", "niche")

_PATTERN_GENES = 1000
"""For speed: the most informative genes, among which patterns are sought."""
_MIN_SPATIAL_GENES = 3
_HALF_WEIGHT_EVIDENCE = 5.0
"""A gene counts half towards the patterns when its own -log p exceeds chance by this. Tuned on real sections,
where 5 and 20 did equally well."""
_CONTRIBUTING_LOG_P = np.log(0.05)
"""For speed: genes with less evidence of their own add nothing to the patterns."""
_REFERENCE_GENES = 1000
"""For speed: the genes that set the floor of the variance, whatever `mask_var` chooses."""
_BINS_PER_COUNT = 16
"""For speed: a gene starts at the finest bins of which at least one in this many could hold a count."""
_ALWAYS_AFFORDABLE = 20_000
"""Bins or spots: no gene starts coarser than this."""
_NOTABLE_LOG_P = np.log(1e-3)
_NOTABLE_R2 = 0.005
_ENTRIES_PER_TASK = 2**23


class Evidence(NamedTuple):
    """What several slides add up. One row for each gene, with NaN for a test that was not made."""

    statistic: np.ndarray
    """A column for each scale, in counts squared, so that a slide weighs as much as it knows."""
    variance: np.ndarray
    variance_floor: np.ndarray
    df: np.ndarray
    first_width: float
    """That of the first scale, in spot spacings."""
    log_p_by_test: np.ndarray
    """A column for each of `TESTS`."""


@dataclass(frozen=True)
class SlideResult:
    """One row for each gene; NaN where it was not tested."""

    status: np.ndarray
    """Indices into `STATUSES`."""
    log_p: np.ndarray
    r2: np.ndarray
    length_scale: np.ndarray
    log_variance: np.ndarray
    """The variance over the tissue of the logarithm of the gene's mean."""
    log_p_by_width: np.ndarray
    widths: np.ndarray
    """The kernels' standard deviations, in the units of the coordinates."""
    evidence: Evidence | None = None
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
    fit, ranked = slide.fit, _by_information(slide)
    candidates = ranked[slide.is_gene[ranked]][:_PATTERN_GENES]
    by_mean = ranked[np.argsort(fit.mean[ranked], kind="stable")]
    is_reference = np.zeros(len(wanted), bool)
    is_reference[by_mean[:: 1 + len(ranked) // _REFERENCE_GENES]] = True
    is_tested = wanted & fit.is_testable
    status = gene_status(slide, wanted)
    if not is_tested.any():
        nothing = np.full(len(wanted), np.nan)
        by_width = np.full((len(wanted), len(slide.scales)), np.nan)
        evidence = Evidence(by_width, by_width, by_width, by_width, slide.scales[0].width, nothing[:, None].repeat(3, 1))
        return SlideResult(status, nothing, nothing, nothing, nothing, by_width, slide.widths, evidence)

    # From here on, rows are the scanned genes.
    genes = np.union1d(np.flatnonzero(is_tested | is_reference), candidates)
    resolutions = _start_resolutions(slide, genes, threads)
    autocorrelation = AutocorrelationTest(slide.scales, slide.design, threads)
    scanner = Scanner(slide, autocorrelation)
    own, niche_log_p = _own_tests(slide, genes, resolutions(), scanner, threads, advance)
    observed_variance, floor = own.variance, variance_floor(own, fit.mean[genes], is_reference[genes])
    own = own._replace(variance=np.maximum(observed_variance, floor))
    own_log_p = autocorrelation.log_p(own)
    own_combined = cauchy_combination(own_log_p)

    error = np.sqrt(own.variance) / own.mass
    correlation = threads.pool.submit(fit_correlation, own.moran, error, slide.widths, slide.geometry.dimensions)

    candidate_log_p = own_combined[np.searchsorted(genes, candidates)]
    groups = _groups_with_patterns(slide, candidates, candidate_log_p, is_tested, autocorrelation, rng, threads)
    sum_of_squares = np.zeros(len(wanted))
    sum_of_squares[genes] = own.sum_of_squares
    pattern_log_p, pattern_share = _pattern_tests(slide, groups, sum_of_squares, scanner, threads)

    # The halves that lend each other weights alternate in information, whatever the order of the genes.
    tested = ranked[is_tested[ranked]]
    rows = np.searchsorted(genes, tested)
    own, own_log_p = own.take(rows), own_log_p[rows]
    log_p = np.column_stack([own_log_p, pattern_log_p[tested], niche_log_p[rows]])
    combined = adaptive_combination(log_p, np.arange(len(tested)) % 2 == 0)
    by_test = np.column_stack([own_combined[rows], cauchy_combination(pattern_log_p[tested]), niche_log_p[rows]])

    length, spatial_share = (values[rows] for values in correlation.result())
    estimates = autocorrelation.r2(own)
    is_notable = (np.nanmin(own_log_p, 1) < _NOTABLE_LOG_P) | (estimates.max(1) > _NOTABLE_R2)
    r2 = _held_out_r2(slide, tested, estimates, is_notable, scanner, threads)
    # Other genes' patterns predict a sparse gene better than its own neighbours do.
    r2, spatial_share = (np.maximum(share, pattern_share[tested]) for share in (r2, spatial_share))
    mean_square = own.sum_of_squares / len(slide.rows)
    squared_cv = spatial_share * mean_square / fit.neighbour_information[tested] + fit.share_weights.restored_variance[tested]
    log_variance = np.log1p(np.maximum(squared_cv, 0)) if slide.is_counts else np.full(len(tested), np.nan)

    def by_gene(values: np.ndarray, dtype: type = float) -> np.ndarray:
        filled = np.full((len(wanted), *values.shape[1:]), np.nan, dtype)
        filled[tested] = values
        return filled

    unit = fit.gain[tested, None] ** -2
    evidence = Evidence(
        by_gene(unit * own.statistic, np.float32),
        by_gene(unit**2 * observed_variance[rows]),
        by_gene(unit**2 * floor[rows]),
        by_gene(autocorrelation.df(own), np.float32),
        slide.scales[0].width,
        by_gene(by_test),
    )
    columns = map(by_gene, (combined, r2, length, log_variance, own_log_p))
    return SlideResult(status, *columns, slide.widths, evidence)


def gene_status(slide: Slide, wanted: np.ndarray) -> np.ndarray:
    """Return indices into `STATUSES`, with 0 for the genes to test."""
    fit = slide.fit
    # Values other than counts were shifted to start at 0, so a constant gene has none left.
    is_empty, is_rare = fit.detected == 0, (fit.detected > 0) & (fit.detected < MIN_DETECTED)
    reasons = {
        "masked": ~wanted,
        "not detected": is_empty & slide.is_counts,
        "too few counts": is_rare,
        "constant": fit.is_constant,
    }
    return np.select(list(reasons.values()), [STATUSES.index(name) for name in reasons], 0)


def _by_information(slide: Slide) -> np.ndarray:
    """Return the testable genes, the overdispersed and often detected ones first."""
    fit = slide.fit
    testable = np.flatnonzero(fit.is_testable)
    # Rounding makes ties, which the mean then breaks whatever the order of the genes.
    score = np.round(fit.noise_ratio + fit.detected / len(slide.rows), 6)[testable]
    return testable[np.lexsort((fit.mean[testable], -score))]


def _parts(genes: np.ndarray, rows: float) -> list[np.ndarray]:
    """Cut genes into tasks that are long enough to be efficient, and short enough for Ctrl-C."""
    step = LANES * int(np.clip(_ENTRIES_PER_TASK // (LANES * rows), 1, 64))
    return [genes[first : first + step] for first in range(0, len(genes), step)]


def _start_resolutions(
    slide: Slide, genes: np.ndarray, threads: Threads
) -> Callable[[], list[tuple[np.ndarray, Resolution]]]:
    """Start to build each resolution that some genes need. The function returned waits for them."""
    # A gene's mean at each spot is dense with numeric covariates, so pooling would save nothing.
    affordable = np.maximum(_BINS_PER_COUNT * slide.fit.detected[genes], _ALWAYS_AFFORDABLE)
    is_pooled = (affordable < len(slide.rows)) & (slide.covariates is None)
    sizes = np.array([len(scale.bins) for scale in slide.scales])
    first = np.minimum((sizes > affordable[:, None]).sum(1), len(sizes) - 1)
    is_pooled &= ~np.array([scale.bins.are_spots for scale in slide.scales])[first]
    start = np.where(is_pooled, first, -1)

    def build(step: int) -> tuple[np.ndarray, Resolution]:
        scale = slide.scales[step]
        if step < 0:
            scale = next((scale for scale in slide.scales if not scale.bins.are_spots), slide.scales[0])
        niches = NicheTest(scale, slide.geometry.dimensions, bins_are_units=step >= 0) if slide.is_counts else None
        bin_classes = slide.design.class_counts(scale.bins.of_spot) if step >= 0 else None
        return genes[start == step], Resolution(max(step, 0), bin_classes, niches)

    pending = [threads.pool.submit(build, step) for step in np.unique(start)]
    return lambda: [future.result() for future in pending]


def _own_tests(
    slide: Slide,
    genes: np.ndarray,
    resolutions: list[tuple[np.ndarray, Resolution]],
    scanner: Scanner,
    threads: Threads,
    advance: Callable[[float], object],
) -> tuple[Autocorrelation, np.ndarray]:
    """Run the kernels and the niche test, which need no other gene."""
    tasks = []
    for members, resolution in resolutions:
        rows = len(slide.rows) if resolution.bin_classes is None else resolution.bin_classes.shape[0]
        tasks += [(part, resolution) for part in _parts(members, max(rows, len(slide.design.class_level)))]
    results = []
    for (part, _), result in zip(tasks, threads.pool.map(lambda task: scanner.scan(*task), tasks), strict=True):
        results.append((*result[0], result[1]))
        advance(len(part) / len(genes))
    order = np.argsort(np.concatenate([part for part, _ in tasks]))
    *fields, niche_log_p = (np.concatenate(parts)[order] for parts in zip(*results, strict=True))
    return Autocorrelation(*fields), niche_log_p


def _groups_with_patterns(
    slide: Slide,
    candidates: np.ndarray,
    own_log_p: np.ndarray,
    is_tested: np.ndarray,
    autocorrelation: AutocorrelationTest,
    rng: np.random.Generator,
    threads: Threads,
) -> list[tuple[np.ndarray, PatternTest]]:
    """Pair each group of genes with patterns that none of them helped to find.

    Each half of the candidates serves the other, and both serve the remaining genes.
    """
    if len(candidates) < 2:
        return []

    def source(half: int) -> PearsonCounts:
        genes, log_p = candidates[half::2], own_log_p[half::2]
        weights = np.ones(len(genes))
        # Genes chosen for chance patterns would add up to one, so they are weighed only if some are real.
        if np.count_nonzero(qvalues(np.exp(log_p)) < 0.05) >= _MIN_SPATIAL_GENES:
            evidence = np.maximum(-log_p - 1, 0)
            weights = np.sqrt(evidence / (evidence + _HALF_WEIGHT_EVIDENCE)) * (log_p < _CONTRIBUTING_LOG_P)
        return pearson_counts(slide.values, genes[weights > 0], weights[weights > 0], slide.design, slide.fit)

    even, odd = threads.map(source, (0, 1))
    is_rest = is_tested.copy()
    is_rest[candidates] = False
    groups = [np.flatnonzero(is_rest), *(np.sort(half[is_tested[half]]) for half in (candidates[::2], candidates[1::2]))]
    sources, seeds = ([even, odd], [odd], [even]), rng.spawn(len(groups))

    def learn(group: int) -> PatternTest | None:
        components = expression_components(sources[group], slide.design, seeds[group])
        return find_patterns(components, slide.scales, slide.design, autocorrelation)

    needed = [group for group, genes in enumerate(groups) if len(genes)]
    found = zip(needed, threads.map(learn, needed), strict=True)
    return [(groups[group], patterns) for group, patterns in found if patterns]


def _pattern_tests(
    slide: Slide,
    groups: list[tuple[np.ndarray, PatternTest]],
    sum_of_squares: np.ndarray,
    scanner: Scanner,
    threads: Threads,
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for all genes, log p-values or NaN, and the share of the variance that the patterns explain."""
    fit, spots = slide.fit, len(slide.rows)
    log_p, share = np.full((len(fit.mean), len(NESTED_SIZES)), np.nan), np.zeros(len(fit.mean))

    def test(genes: np.ndarray, patterns: PatternTest) -> None:
        level_variance = sum_of_squares[genes] * fit.variance_share[:, genes]
        sums = scanner.pattern_sums(genes, patterns)
        log_p[genes], excess = patterns.judge(sums, level_variance, fit.share_weights.depth_variance[genes])
        share[genes] = np.minimum(excess / spots, 1)

    tasks = []
    for genes, patterns in groups:
        rows = spots if slide.covariates else max(fit.detected[genes].mean(), 8 * len(slide.design.class_level))
        tasks += [(part, patterns) for part in _parts(genes, rows)]
    threads.map(lambda task: test(*task), tasks)
    return log_p, share


def _held_out_r2(
    slide: Slide,
    genes: np.ndarray,
    estimates: np.ndarray,
    is_notable: np.ndarray,
    scanner: Scanner,
    threads: Threads,
) -> np.ndarray:
    """Measure the notable genes at their best scale. The others keep their estimate, which is near 0."""
    r2, best = estimates.max(1), np.where(is_notable, estimates.argmax(1), -1)

    def prepare(step: int) -> list[tuple[np.ndarray, HeldOutFit, sparse.csr_array | None]]:
        scale, rows = slide.scales[step], np.flatnonzero(best == step)
        is_dense = scale.bins.are_spots or slide.covariates is not None
        fit, bin_classes = HeldOutFit(scale), None if is_dense else slide.design.class_counts(scale.bins.of_spot)
        return [(part, fit, bin_classes) for part in _parts(rows[np.argsort(genes[rows])], len(slide.rows))]

    def measure(rows: np.ndarray, fit: HeldOutFit, bin_classes: sparse.csr_array | None) -> None:
        r2[rows] = scanner.measure_r2(genes[rows], fit, bin_classes)

    tasks = [task for part in threads.map(prepare, np.unique(best[is_notable])) for task in part]
    threads.map(lambda task: measure(*task), tasks)
    return np.asarray(r2)

"""Run the three tests on every gene of a slide, and combine them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import sparse

from foretest._threads import Threads
from foretest.spatial.autocorrelation import Autocorrelation, AutocorrelationTest, variance_floor
from foretest.spatial.cross_fitting import shared_pattern_tests
from foretest.spatial.effect_sizes import fit_correlation
from foretest.spatial.held_out import HeldOutFit
from foretest.spatial.resolutions import build_resolution, first_scales
from foretest.spatial.results import TESTS, Evidence, SlideResult, gene_status
from foretest.spatial.scanner import Scanner, in_tasks
from foretest.spatial.slide import Slide
from foretest.stats.combination import adaptive_combination, cauchy_combination

_PATTERN_GENES = 1000
"""For speed: the most informative genes, among which patterns are sought."""
_REFERENCE_GENES = 1000
"""For speed: the genes that set the floor of the variance, whatever `mask_var` chooses."""
_NOTABLE_LOG_P = np.log(1e-3)
_NOTABLE_R2 = 0.005
"""For speed: `r2` is measured for a gene that passes either, and only estimated for the others."""


def scan_slide(
    slide: Slide,
    wanted: np.ndarray,
    rng: np.random.Generator,
    threads: Threads,
    advance: Callable[[float], object],
) -> SlideResult:
    """Test the genes that `wanted` marks. `advance` is told each share of the work that is done."""
    fit, ranked = slide.fit, _by_information(slide)
    is_tested = wanted & fit.is_testable
    if not is_tested.any():
        return _nothing_tested(slide, wanted)
    candidates = ranked[slide.is_gene[ranked]][:_PATTERN_GENES]
    by_mean = ranked[np.argsort(fit.mean[ranked], kind="stable")]
    reference = by_mean[:: 1 + len(ranked) // _REFERENCE_GENES]
    # In order of information, which the order of the columns does not change, with the tested genes first.
    tested, helpers = ranked[is_tested[ranked]], np.union1d(candidates, reference)
    genes, n_tested = np.append(tested, helpers[~is_tested[helpers]]), len(tested)

    def by_gene(values: np.ndarray, dtype: type = float) -> np.ndarray:
        filled: np.ndarray = np.full((len(wanted), *values.shape[1:]), np.nan, dtype)
        filled[genes[: len(values)]] = values
        return filled

    scanner, observed, niche_log_p = _own_tests(slide, genes, threads, advance)
    floor = variance_floor(observed, fit.mean[genes], np.isin(genes, reference))
    own = observed._replace(variance=np.maximum(observed.variance, floor))
    log_p_by_width = scanner.autocorrelation.log_p(own)
    own_log_p, sum_of_squares = by_gene(cauchy_combination(log_p_by_width)), by_gene(own.sum_of_squares)

    own, log_p_by_width, niche_log_p = own.head(n_tested), log_p_by_width[:n_tested], niche_log_p[:n_tested]
    correlation = threads.pool.submit(
        fit_correlation, own.moran, np.sqrt(own.variance) / own.mass, slide.widths, slide.geometry.dimensions
    )
    pattern_log_p, pattern_share = shared_pattern_tests(
        scanner, candidates, own_log_p, sum_of_squares, is_tested, rng, threads
    )
    pattern_log_p, pattern_share = pattern_log_p[tested], pattern_share[tested]
    tests = np.column_stack([log_p_by_width, pattern_log_p, niche_log_p])
    log_p = adaptive_combination(tests, np.arange(n_tested) % 2 == 0)

    # Other genes' patterns predict a sparse gene better than its own neighbours do.
    r2 = np.maximum(_held_out_r2(scanner, tested, own, log_p_by_width, threads), pattern_share)
    length_scale, spatial_share = correlation.result()
    spatial_variance = np.maximum(spatial_share, pattern_share) * own.sum_of_squares / len(slide.rows)

    unit = fit.gain[tested, None] ** -2
    evidence = Evidence(
        statistic=by_gene(unit * own.statistic, np.float32),
        variance=by_gene(unit**2 * observed.variance[:n_tested]),
        variance_floor=by_gene(unit**2 * floor[:n_tested]),
        df=by_gene(scanner.autocorrelation.df(own), np.float32),
        first_width=slide.scales[0].width,
        log_p_by_test=by_gene(
            np.column_stack([own_log_p[tested], cauchy_combination(pattern_log_p), niche_log_p])
        ),
    )
    return SlideResult(
        gene_status(slide, wanted),
        by_gene(log_p),
        by_gene(r2),
        by_gene(length_scale),
        by_gene(_log_variance(slide, tested, spatial_variance)),
        by_gene(log_p_by_width),
        slide.widths,
        evidence,
    )


def _nothing_tested(slide: Slide, wanted: np.ndarray) -> SlideResult:
    nothing, by_width = np.full(len(wanted), np.nan), np.full((len(wanted), len(slide.scales)), np.nan)
    by_test = np.full((len(wanted), len(TESTS)), np.nan)
    evidence = Evidence(by_width, by_width, by_width, by_width, slide.scales[0].width, by_test)
    status = gene_status(slide, wanted)
    return SlideResult(status, nothing, nothing, nothing, nothing, by_width, slide.widths, evidence)


def _by_information(slide: Slide) -> np.ndarray:
    """Return the testable genes, the overdispersed and often detected ones first."""
    fit = slide.fit
    testable = np.flatnonzero(fit.is_testable)
    # Rounding makes ties, which the mean then breaks whatever the order of the genes.
    score = np.round(fit.noise_ratio + fit.detected / len(slide.rows), 6)[testable]
    return testable[np.lexsort((fit.mean[testable], -score))]


def _own_tests(
    slide: Slide, genes: np.ndarray, threads: Threads, advance: Callable[[float], object]
) -> tuple[Scanner, Autocorrelation, np.ndarray]:
    """Run the kernels and the niche test, which need no other gene."""
    starts = first_scales(slide, genes)
    pending = {start: threads.pool.submit(build_resolution, slide, start) for start in np.unique(starts)}
    scanner = Scanner(slide, AutocorrelationTest(slide.scales, slide.design, threads))
    tasks = []
    for start, future in pending.items():
        resolution, places = future.result(), np.flatnonzero(starts == start)
        rows = len(slide.rows) if resolution.bin_classes is None else resolution.bin_classes.shape[0]
        parts = in_tasks(places[np.argsort(genes[places])], max(rows, len(slide.design.class_level)))
        tasks += [(part, resolution) for part in parts]
    results = []
    for found, niche_log_p in threads.pool.map(lambda task: scanner.scan(genes[task[0]], task[1]), tasks):
        results.append((*found, niche_log_p))
        advance(len(niche_log_p) / len(genes))
    order = np.argsort(np.concatenate([part for part, _ in tasks]))
    *fields, niche_log_p = (np.concatenate(parts).take(order, axis=0) for parts in zip(*results, strict=True))
    return scanner, Autocorrelation(*fields), niche_log_p


def _held_out_r2(
    scanner: Scanner, genes: np.ndarray, own: Autocorrelation, log_p: np.ndarray, threads: Threads
) -> np.ndarray:
    """Measure the notable genes at their best scale. The others keep their estimate, which is near 0."""
    slide, estimates = scanner.slide, scanner.autocorrelation.r2(own)
    r2 = estimates.max(1)
    is_notable = (np.nanmin(log_p, 1) < _NOTABLE_LOG_P) | (r2 > _NOTABLE_R2)
    best = np.where(is_notable, estimates.argmax(1), -1)

    def prepare(step: int) -> list[tuple[np.ndarray, HeldOutFit, sparse.csr_array | None]]:
        scale, rows = slide.scales[step], np.flatnonzero(best == step)
        is_dense = scale.bins.are_spots or slide.covariates is not None
        fit, bin_classes = (
            HeldOutFit(scale),
            None if is_dense else slide.design.class_counts(scale.bins.of_spot),
        )
        return [(part, fit, bin_classes) for part in in_tasks(rows[np.argsort(genes[rows])], len(slide.rows))]

    def measure(rows: np.ndarray, fit: HeldOutFit, bin_classes: sparse.csr_array | None) -> None:
        r2[rows] = scanner.measure_r2(genes[rows], fit, bin_classes)

    tasks = [task for part in threads.map(prepare, np.unique(best[is_notable])) for task in part]
    threads.map(lambda task: measure(*task), tasks)
    return np.asarray(r2)


def _log_variance(slide: Slide, genes: np.ndarray, spatial_variance: np.ndarray) -> np.ndarray:
    """Turn the covariance of neighbours' residuals into the variance of the logarithm of the mean.

    A residual's expectation is its information times the relative excess of the mean. So the ratio below is
    that excess's variance, at any depth.
    """
    if not slide.is_counts:
        return np.full(len(genes), np.nan)
    squared_cv = spatial_variance / slide.fit.neighbour_information[genes]
    return np.asarray(np.log1p(np.maximum(squared_cv + slide.fit.share_weights.restored_variance[genes], 0)))

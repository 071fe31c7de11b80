"""Test each gene against patterns that it did not help to find.

The most informative genes are the candidates. Each half of them serves the other, and both serve the
remaining genes. A candidate counts as far as its own neighbours have shown it to be spatial.
"""

from __future__ import annotations

import numpy as np

from foretest._threads import Threads
from foretest.spatial.components import PearsonCounts, expression_components, pearson_counts
from foretest.spatial.patterns import NESTED_SIZES, PatternTest, find_patterns
from foretest.spatial.scanner import Scanner, in_tasks
from foretest.stats.fdr import qvalues

_MIN_SPATIAL_GENES = 3
"""Limit: chance patterns would add up to one, so candidates are weighed only if this many are significant."""
_HALF_WEIGHT_EVIDENCE = 5.0
"""A gene counts half towards the patterns when its own -log p exceeds chance by this. Tuned on real sections,
where 5 and 20 did equally well."""
_CONTRIBUTING_LOG_P = np.log(0.05)
"""For speed: genes with less evidence of their own add nothing to the patterns."""


def shared_pattern_tests(
    scanner: Scanner,
    candidates: np.ndarray,
    own_log_p: np.ndarray,
    sum_of_squares: np.ndarray,
    is_tested: np.ndarray,
    rng: np.random.Generator,
    threads: Threads,
) -> tuple[np.ndarray, np.ndarray]:
    """Return log p-values or NaN, and the share of the residual variance that the patterns explain.

    Both have a row for each of the slide's genes, as have `own_log_p`, `sum_of_squares` and `is_tested`.
    """
    slide, fit = scanner.slide, scanner.slide.fit
    log_p, share = np.full((len(is_tested), len(NESTED_SIZES)), np.nan), np.zeros(len(is_tested))
    if len(candidates) < 2:
        return log_p, share
    halves = candidates[::2], candidates[1::2]

    def source(genes: np.ndarray) -> PearsonCounts:
        weights = _weights(own_log_p[genes])
        return pearson_counts(slide.values, genes[weights > 0], weights[weights > 0], slide.design, fit)

    even, odd = threads.map(source, halves)
    rest = np.setdiff1d(np.flatnonzero(is_tested), candidates, assume_unique=True)
    groups = [rest, *(np.sort(half[is_tested[half]]) for half in halves)]
    sources, seeds = ([even, odd], [odd], [even]), rng.spawn(len(groups))

    def learn(group: int) -> list[tuple[np.ndarray, PatternTest]]:
        genes = groups[group]
        if not len(genes):
            return []
        components = expression_components(sources[group], slide.design, seeds[group])
        patterns = find_patterns(
            components, slide.scales, slide.design, scanner.autocorrelation, scanner.workspace
        )
        rows = max(fit.detected[genes].mean(), 8 * len(slide.design.class_level))
        parts = in_tasks(genes, len(slide.rows) if slide.covariates else rows)
        return [(part, patterns) for part in parts] if patterns else []

    def test(genes: np.ndarray, patterns: PatternTest) -> None:
        level_variance = sum_of_squares[genes] * fit.variance_share[:, genes]
        sums = scanner.pattern_sums(genes, patterns)
        log_p[genes], excess = patterns.judge(sums, level_variance, fit.share_weights.depth_variance[genes])
        share[genes] = np.minimum(excess / len(slide.rows), 1)

    tasks = [task for each in threads.map(learn, range(len(groups))) for task in each]
    threads.map(lambda task: test(*task), tasks)
    return log_p, share


def _weights(log_p: np.ndarray) -> np.ndarray:
    if np.count_nonzero(qvalues(np.exp(log_p)) < 0.05) < _MIN_SPATIAL_GENES:
        return np.ones(len(log_p))
    evidence = np.where(log_p < _CONTRIBUTING_LOG_P, -log_p - 1, 0)
    return np.asarray(np.sqrt(evidence / (evidence + _HALF_WEIGHT_EVIDENCE)))

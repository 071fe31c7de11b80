"""Test a panel of antibodies in one group of cells, against background and beside its controls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from foretest._compute.parallel import Threads, scaled
from foretest._prediction.run import Report, report_on
from foretest._prediction.settings import N_SPLITS, Predictors, Settings
from foretest._prediction.splits import MIN_FOLD
from foretest._proteins.background import MAX_CELLS, Background, Floor, log_p_beyond
from foretest._proteins.cells import Cells
from foretest.learners._protocol import Matrix, as_features, dense

_CELLS_TO_HOLD_OUT = 5000
"""Speed: the splits of a large group end once they have held out about this many cells between them."""
_MAX_FOLD = 10_000
"""Speed: training on more cells hardly raises `r2`. The tests on all cells still use all."""
_MIN_THINNED_MEAN = 1.0
"""Tuned: at fewer counts a cell, RNA predicts not even a lineage marker in a few hundred cells."""


class Batch(NamedTuple):
    """Antibodies that were tested together."""

    proteins: np.ndarray
    data: Predictors
    report: Report
    columns: dict[str, np.ndarray]
    """More of the table's columns, as gene sets x proteins."""


@dataclass(frozen=True)
class Panel:
    """Which antibodies are tested, and how. The arrays have a boolean for each antibody."""

    wanted: np.ndarray
    is_control: np.ndarray
    is_given: np.ndarray
    is_isotype: np.ndarray | None
    """Those known to show only background; `None` if background is not allowed for."""
    settings: Settings
    seed: int
    saves_splits: bool
    """Whether large groups get fewer and smaller splits, where the p-value hardly rests on them."""
    thinning_alpha: float | None = None
    """The p-value up to which a protein's counts are thinned, to be compared with the controls."""
    wants_drivers: bool = False
    keeps_predictions_of: str | None = None

    def batches(
        self,
        cells: Cells,
        sets: list[np.ndarray],
        given: np.ndarray,
        threads: Threads,
        advance: Callable[[float], object],
    ) -> Iterator[Batch]:
        """Test the antibodies beyond the given ones, and each given one beyond the rest of those."""
        is_tested = self.wanted | self.is_control
        others = np.flatnonzero(is_tested & ~self.is_given)
        batches = [
            each for each in (others, *np.flatnonzero(is_tested & self.is_given)[:, None]) if len(each)
        ]
        rna = cells.expression
        matrices = [as_features(rna if len(genes) == rna.shape[1] else rna[:, genes]) for genes in sets]
        given_values = dense(rna[:, given])
        floor = cache(lambda: self._floor(cells, matrices, given_values, threads))
        for proteins in batches:
            covariates = cells.conditions(np.setdiff1d(np.flatnonzero(self.is_given), proteins))
            data = Predictors(matrices, given_values, covariates, cells.donors)
            yield self._test(cells, data, proteins, floor, threads, scaled(advance, 1 / len(batches)))

    def _test(
        self,
        cells: Cells,
        data: Predictors,
        proteins: np.ndarray,
        panel_floor: Callable[[], Floor],
        threads: Threads,
        advance: Callable[[float], object],
    ) -> Batch:
        settings = replace(self.settings, are_antibodies=True)
        if self.saves_splits and settings.tests_unsplit and cells.donors is None:
            n_splits = min(-(-2 * _CELLS_TO_HOLD_OUT // len(cells.levels)), N_SPLITS)
            settings = replace(settings, n_splits=n_splits, max_fold=_MAX_FOLD)
        y = cells.proteins if len(proteins) == len(self.wanted) else cells.proteins[:, proteins]
        imputed = None if cells.imputed is None else cells.imputed[:, proteins]
        if imputed is not None:
            y = np.where(np.isnan(imputed), np.nan, y)
        if not data.sets:
            advance(1)
            return Batch(proteins, data, Report(data, y, settings), {})

        report = report_on(data, y, settings, self.seed, threads, advance, imputed)
        columns = {"r2_total": report.r2_total}
        if self.is_isotype is not None and not np.isnan(report.log_p).all():
            floor = Floor(*(part[:, proteins] for part in panel_floor()))
            report.log_p = log_p_beyond(report.log_p, floor, report.r2_interval[0], report.n_observations)
            columns["background_r2"] = np.where(np.isnan(report.log_p), np.nan, floor.background)

        columns["thinned_r2_low"] = lowest = report.r2_interval[0]
        if self.thinning_alpha is not None and cells.has_protein_counts and self.is_control.any():
            shares = _shares_kept(cells.proteins[:, self.is_control], y)
            redone = np.flatnonzero((shares < 1) & (report.log_p <= np.log(self.thinning_alpha)).any(0))
            if len(redone):
                faint = np.column_stack(
                    [self._thinned(y[:, each], shares[each], proteins[each]) for each in redone]
                )
                only_r2 = replace(settings, wants_predictions=False, wants_pvalues=False, predicts_all=False)
                own = None if imputed is None else imputed[:, redone]
                again = report_on(data, faint, only_r2, self.seed, threads, lambda _: None, own)
                lowest[:, redone] = again.r2_interval[0]
        return Batch(proteins, data, report, columns)

    def _floor(self, cells: Cells, sets: list[Matrix], given: np.ndarray, threads: Threads) -> Floor:
        """Return gene sets x proteins for the whole panel, so that `wanted` changes no result."""
        assert self.is_isotype is not None
        rows = np.sort(np.random.default_rng(self.seed).permutation(len(cells.levels))[:MAX_CELLS])
        sample = cells.take(rows)
        z = np.hstack([sample.conditions(np.zeros(0, int)), given[rows]])
        if sample.donors is not None and len(donors := np.unique(sample.donors)) * MIN_FOLD <= len(rows):
            z = np.column_stack([z, sample.donors[:, None] == donors[1:]])
        background = Background(sample, self.is_isotype, z)
        sets = [x[rows] for x in sets] if cells.imputed is None else [as_features(sample.expression)]
        floors = threads.map(lambda x: background.floor(x, np.random.default_rng(self.seed)), sets)
        shares, explained = np.stack(floors, axis=1)
        if not self.is_given.any():
            return Floor(shares, explained)
        # Each given antibody measures the background once more, and may explain what the components do.
        return Floor(shares / self.is_given.sum(), np.zeros(explained.shape))

    def _thinned(self, logged: np.ndarray, share: float, protein: int) -> np.ndarray:
        """Keep each count with the chance `share`."""
        counts = np.expm1(np.nan_to_num(logged), dtype=float).round().astype(np.int64)
        kept = np.random.default_rng([self.seed, protein]).binomial(counts, share)
        return np.where(np.isnan(logged), np.nan, np.log1p(kept))


def _shares_kept(controls: np.ndarray, proteins: np.ndarray) -> np.ndarray:
    """Return the share of its counts that makes each antibody as faint as the brightest control."""

    def mean_count(logged: np.ndarray) -> np.ndarray:
        # The geometric mean, since a few aggregates can hold most counts.
        return np.asarray(np.expm1(np.nansum(logged, 0) / np.maximum((~np.isnan(logged)).sum(0), 1)))

    return np.asarray(max(mean_count(controls).max(), _MIN_THINNED_MEAN) / (mean_count(proteins) + 1e-30))

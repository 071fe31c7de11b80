"""Test a panel of antibodies in one group of cells."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foretest._progress import scaled
from foretest._threads import Threads
from foretest.learners.matrices import dense, settled
from foretest.prediction.responses import Report, report_on
from foretest.prediction.settings import Predictors, Settings
from foretest.prediction.single_features import association_on_all
from foretest.proteins.cells import Cells
from foretest.proteins.genes import drivers

STATUSES = ("tested", "constant", "too few cells", "learner failed", "no genes")
_LOG_P_FOR_DRIVERS = np.log(0.05)


@dataclass(frozen=True)
class Comparison:
    """Sets of genes to test beyond the same given ones, all as columns of the expression matrix."""

    sets: dict[str, np.ndarray]
    given: np.ndarray


@dataclass(frozen=True)
class PanelResult:
    """Proteins and genes are numbers."""

    table: pd.DataFrame
    drivers: list[pd.DataFrame]
    predictions: dict[str, np.ndarray]
    """Cells x proteins, for the sets that were asked for."""
    failures: list[str]


@dataclass(frozen=True)
class Panel:
    """Which antibodies are tested, and how."""

    wanted: np.ndarray
    is_control: np.ndarray
    settings: Settings
    seed: int
    keeps_predictions_of: str | None = None

    def test(
        self, cells: Cells, comparison: Comparison, threads: Threads, advance: Callable[[float], object]
    ) -> PanelResult:
        """Test each protein given all controls, and each control given the others."""
        controls, markers = np.flatnonzero(self.is_control), np.flatnonzero(self.wanted & ~self.is_control)
        runs = [(markers, controls)] * bool(len(markers)) + [
            (np.array([own]), controls[controls != own]) for own in controls
        ]
        sets = {
            name: genes for name, genes in comparison.sets.items() if len(genes) or cells.imputed is not None
        }
        matrices = [
            settled(
                cells.expression if len(genes) == cells.expression.shape[1] else cells.expression[:, genes]
            )
            for genes in sets.values()
        ]
        given = dense(cells.expression[:, comparison.given])
        tables, leading, failures = [], [], []
        kept = {
            name: np.full(cells.proteins.shape, np.nan, np.float32)
            for name in sets
            if name == self.keeps_predictions_of
        }

        for proteins, background in runs:
            y, step = cells.proteins[:, proteins], scaled(advance, 1 / len(runs))
            imputed = None if cells.imputed is None else cells.imputed[:, proteins]
            y = y if imputed is None else np.where(np.isnan(imputed), np.nan, y)
            rows = {"protein": proteins, "n_cells": (~np.isnan(y)).sum(0)}
            tables += [
                pd.DataFrame(rows | {"gene_set": name, "n_genes": 0, "status": "no genes"})
                for name in comparison.sets
                if name not in sets
            ]
            if not sets:
                step(1)
                continue
            data = Predictors(matrices, given, cells.conditions(background), cells.donors)
            report = report_on(data, y, self.settings, self.seed, threads, step, imputed)
            failures += list(report.findings.failures.values()) * len(sets)
            tables += [
                pd.DataFrame(rows | {"gene_set": name, "n_genes": len(genes)} | _columns(report, index))
                for index, (name, genes) in enumerate(sets.items())
            ]
            if self.settings.wants_predictions:
                leading += _drivers(data, report, sets, proteins, threads)
                for name, predictions in kept.items():
                    predictions[:, proteins] = report.findings.predictions[list(sets).index(name)]
        columns = [
            "protein",
            "gene_set",
            "log_p",
            "r2",
            "r2_low",
            "r2_high",
            "split_spread",
            "n_cells",
            "n_genes",
            "status",
        ]
        return PanelResult(pd.concat(tables).reindex(columns=columns), leading, kept, failures)


def _columns(report: Report, index: int) -> dict[str, np.ndarray]:
    low, high = report.r2_interval
    numbers = {
        "log_p": report.findings.log_p,
        "r2": report.r2,
        "r2_low": low,
        "r2_high": high,
        "split_spread": report.split_scores[1],
    }
    return {name: values[index] for name, values in numbers.items()} | {
        "status": np.array(STATUSES)[report.status]
    }


def _drivers(
    data: Predictors, report: Report, sets: dict[str, np.ndarray], proteins: np.ndarray, threads: Threads
) -> list[pd.DataFrame]:
    is_notable, names = report.findings.log_p < _LOG_P_FOR_DRIVERS, list(sets)
    needed = [index for index, name in enumerate(names) if is_notable[index].any() and len(sets[name])]
    if not needed:
        return []
    association = association_on_all(data)

    def of_set(index: int) -> pd.DataFrame:
        table = drivers(
            data.sets[index], report.findings.predictions[index][:, is_notable[index]], association
        )
        return table.assign(
            protein=proteins[is_notable[index]][table["protein"]],
            gene=sets[names[index]][table["gene"]],
            gene_set=names[index],
        )

    return threads.map(of_set, needed)

"""Test a panel of antibodies in every group of cells, with gene sets that may differ between groups."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foretest._compute.parallel import Threads, scaled
from foretest._proteins.cells import Cells
from foretest._proteins.panel import Batch, Panel
from foretest._proteins.report import KEYS, coexpression_modules, driver_tables
from foretest._stats.status import Status, status_labels

logger = logging.getLogger(__name__)

EVERY_GROUP = ""
GeneChoice = dict[str, np.ndarray]
"""Ascending positions among the genes for each group, or under `EVERY_GROUP` for all alike."""
GIVEN = "given"
"""The label under which the given genes are stored, and tested beside modules."""
_NUMBERS = ["log_p", "r2", "r2_low", "r2_high", "r2_total", "background_r2", "thinned_r2_low", "split_spread"]
_COLUMNS = [*KEYS, *_NUMBERS, "n_cells", "n_genes", "status"]


@dataclass(frozen=True)
class GeneSets:
    """The sets of genes to test, and the genes that they are tested beyond."""

    sets: dict[str, GeneChoice]
    given: GeneChoice
    are_modules: bool = False

    def by_modules(self, cells: Cells, n_modules: int, seed: int) -> GeneSets:
        """Replace the sets by the co-expression modules among their genes that are given in no group."""
        genes = np.concatenate([in_any_group(choice) for choice in self.sets.values()])
        genes = np.setdiff1d(genes, in_any_group(self.given))
        modules = coexpression_modules(cells.expression, genes, n_modules, seed) if len(genes) else []
        if not modules:
            raise ValueError("No expressed gene is left to cluster. Pass genes that are not all in given.")
        sets = {f"M{number + 1}": {EVERY_GROUP: module} for number, module in enumerate(modules)}
        return GeneSets(sets, self.given, are_modules=True)

    def in_group(self, group: str) -> list[tuple[dict[str, np.ndarray], np.ndarray]]:
        """Return pairs of sets and given genes. Beside modules, the given genes are tested too."""

        def own(choice: GeneChoice) -> np.ndarray:
            return choice.get(EVERY_GROUP, choice.get(group, np.zeros(0, int)))

        given = own(self.given)
        sets = {label: np.setdiff1d(own(choice), given) for label, choice in self.sets.items()}
        if self.are_modules and self.given:
            return [({GIVEN: given}, given[:0]), (sets, given)]
        return [(sets, given)]


def in_any_group(choice: GeneChoice) -> np.ndarray:
    """Return all genes of a choice."""
    return np.unique(np.concatenate([np.zeros(0, int), *choice.values()]))


@dataclass(frozen=True)
class PanelResult:
    """All groups' results, with proteins and genes by name."""

    table: pd.DataFrame
    drivers: pd.DataFrame
    predictions: np.ndarray | None
    failures: list[str]


def run_panel(
    cells: Cells,
    groups: dict[str, np.ndarray],
    gene_sets: GeneSets,
    panel: Panel,
    names: tuple[pd.Index, pd.Index],
    threads: Threads,
    advance: Callable[[float], object],
) -> PanelResult:
    """`names` are those of the proteins and the genes. `advance` is told the progress, in cells."""
    tables, driver_parts, failures = [], [], []
    warning = None
    kept = panel.keeps_predictions_of
    predictions = None if kept is None else np.full(cells.proteins.shape, np.nan, np.float32)
    for group, rows in groups.items():
        own = cells.take(rows)
        hypotheses = gene_sets.in_group(group)
        for asked, given in hypotheses:
            sets = {label: genes for label, genes in asked.items() if len(genes) or cells.imputed is not None}
            step = scaled(advance, len(rows) / len(hypotheses))
            for batch in panel.batches(own, list(sets.values()), given, threads, step):
                proteins, report = batch.proteins, batch.report
                shared = {"protein": proteins, "group": group, "n_cells": report.n_observations}
                tables += [pd.DataFrame(shared | columns) for columns in _columns(batch, asked, sets)]
                failures += list(report.failures.values()) * len(sets)
                warning = warning or report.warning
                if panel.wants_drivers:
                    parts = driver_tables(batch.data, report, sets, proteins, threads)
                    driver_parts += [part.assign(group=group) for part in parts]
                if predictions is not None and kept in sets:
                    predictions[np.ix_(rows, proteins)] = report.predictions[list(sets).index(kept)]
    if warning:
        logger.warning(warning)

    protein_names, gene_names = (index.to_numpy(object) for index in names)
    table = (
        pd.concat(tables).reindex(columns=_COLUMNS).sort_values("protein", kind="stable", ignore_index=True)
    )
    table["protein"] = protein_names[table["protein"]]
    drivers = pd.concat(driver_parts or [pd.DataFrame(columns=[*KEYS, "gene", "share", "direction"])])
    drivers["protein"] = protein_names[drivers["protein"].to_numpy(int)]
    drivers["gene"] = gene_names[drivers["gene"].to_numpy(int)]
    return PanelResult(table, drivers, predictions, failures)


def _columns(
    batch: Batch, labels: Iterable[str], tested: dict[str, np.ndarray]
) -> Iterator[dict[str, object]]:
    """Yield the table's columns for each gene set: first the empty ones, and then those that were tested."""
    for label in labels:
        if label not in tested:
            yield {"gene_set": label, "n_genes": 0, "status": Status.NO_GENES.label}
    report = batch.report
    status = np.where(report.status == Status.TOO_FEW_OBSERVATIONS, Status.TOO_FEW_CELLS, report.status)
    low, high = report.r2_interval
    numbers = {"log_p": report.log_p, "r2": report.r2, "r2_low": low, "r2_high": high} | batch.columns
    numbers["split_spread"] = report.split_scores.std(-1)
    for index, (label, genes) in enumerate(tested.items()):
        described = {"gene_set": label, "n_genes": len(genes), "status": status_labels(status)}
        yield described | {name: values[index] for name, values in numbers.items()}

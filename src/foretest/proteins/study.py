"""Test a panel in every group of cells, with gene sets that may differ between groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foretest._progress import scaled
from foretest._threads import Threads
from foretest.proteins.cells import Cells
from foretest.proteins.genes import coexpression_modules
from foretest.proteins.panel import Comparison, Panel
from foretest.proteins.summary import KEYS

EVERY_GROUP = ""
GeneChoice = dict[str, np.ndarray]
"""Ascending positions among the genes for each group, or under `EVERY_GROUP` for all alike."""

GIVEN = "given"
"""The label under which the given genes are stored, and tested beside modules."""


def in_any_group(choice: GeneChoice) -> np.ndarray:
    """Return all genes of a choice."""
    return np.unique(np.concatenate([np.zeros(0, int), *choice.values()]))


@dataclass(frozen=True)
class Question:
    """Do these sets of genes add to the given ones?"""

    sets: dict[str, GeneChoice]
    given: GeneChoice
    are_modules: bool = False

    def by_modules(self, cells: Cells, n_modules: int, seed: int) -> Question:
        """Ask it of the co-expression modules among the sets' genes that are given in no group."""
        pool = np.setdiff1d(
            np.concatenate([in_any_group(choice) for choice in self.sets.values()]), in_any_group(self.given)
        )
        modules = coexpression_modules(cells.expression, pool, n_modules, seed) if len(pool) else []
        if not modules:
            raise ValueError("No expressed gene is left to cluster. Pass genes that are not all in given.")
        return Question(
            {f"M{number + 1}": {EVERY_GROUP: genes} for number, genes in enumerate(modules)}, self.given, True
        )

    def comparisons(self, group: str) -> list[Comparison]:
        """Return what to test in a group. Beside modules, the given genes are first tested themselves."""

        def own(choice: GeneChoice) -> np.ndarray:
            return choice.get(EVERY_GROUP, choice.get(group, np.zeros(0, int)))

        given = own(self.given)
        beyond = Comparison(
            {label: np.setdiff1d(own(choice), given) for label, choice in self.sets.items()}, given
        )
        return (
            [Comparison({GIVEN: given}, given[:0]), beyond] if self.are_modules and self.given else [beyond]
        )


@dataclass(frozen=True)
class Study:
    """All groups' results, with proteins and genes by name."""

    table: pd.DataFrame
    drivers: pd.DataFrame
    predictions: np.ndarray | None
    failures: list[str]


def study_groups(
    cells: Cells,
    groups: dict[str, np.ndarray],
    question: Question,
    panel: Panel,
    names: tuple[pd.Index, pd.Index],
    threads: Threads,
    advance: Callable[[float], object],
) -> Study:
    """`names` are those of the proteins and the genes. `advance` is told the progress, in cells."""
    tables, parts, failures = [], [], []
    kept = panel.keeps_predictions_of
    predictions = None if kept is None else np.full(cells.proteins.shape, np.nan, np.float32)
    for group, rows in groups.items():
        own, asked = cells.take(rows), question.comparisons(group)
        for comparison in asked:
            result = panel.test(own, comparison, threads, scaled(advance, len(rows) / len(asked)))
            tables.append(result.table.assign(group=group))
            parts += [part.assign(group=group) for part in result.drivers]
            failures += result.failures
            if predictions is not None and kept in result.predictions:
                predictions[rows] = result.predictions[kept]

    proteins, genes = (index.to_numpy(object) for index in names)
    table = pd.concat(tables).sort_values("protein", kind="stable", ignore_index=True)
    drivers = pd.concat(parts) if parts else pd.DataFrame(columns=[*KEYS, "gene", "share", "direction"])
    drivers = drivers.assign(
        protein=proteins[drivers["protein"].to_numpy(int)], gene=genes[drivers["gene"].to_numpy(int)]
    )
    return Study(table.assign(protein=proteins[table["protein"]]), drivers, predictions, failures)

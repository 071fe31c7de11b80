"""What a protein test reports beside p-values: driving genes, modules, and the comparison with controls."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from foretest._compute.parallel import Threads
from foretest._prediction.run import Report
from foretest._prediction.scoring import design_on_all
from foretest._prediction.settings import Predictors
from foretest._proteins.background import MIN_MEASURED
from foretest._stats.modules import find_modules
from foretest._stats.multiple_testing import Correction, evidence
from foretest._stats.status import Status
from foretest.learners._additive import AdditiveTerms, principal_components
from foretest.learners._protocol import as_features

KEYS = ["protein", "group", "gene_set"]
_N_DRIVERS = 10
_N_TOP_GENES = 3
_MAX_P_FOR_DRIVERS = 0.05
"""Speed: rows with a larger p-value get no drivers, which only significant rows would keep."""
_MAX_CELLS_FOR_DRIVERS = 6000
"""Speed: predictions hold no noise, so a sample of the cells shows which genes they follow."""
_MAX_CELLS_FOR_MODULES = 20_000
"""Speed: modules are found in a random sample of the cells."""
_COMPONENTS = 30
"""Tuned: the principal components in whose loadings the genes are clustered."""


def driver_tables(
    data: Predictors, report: Report, sets: dict[str, np.ndarray], proteins: np.ndarray, threads: Threads
) -> list[pd.DataFrame]:
    """Return, for each gene set, the genes that alone explain most of each prediction beyond Z.

    This reads only predictions, so it means the same for every learner.
    """
    labels = list(sets)
    is_notable = report.log_p < np.log(_MAX_P_FOR_DRIVERS)
    needed = [index for index, label in enumerate(labels) if is_notable[index].any() and len(sets[label])]
    if not needed:
        return []
    rows = np.flatnonzero(~np.isnan(report.predictions[0]).all(1))
    rows = rows[:: 1 + len(rows) // _MAX_CELLS_FOR_DRIVERS]
    data = replace(data, groups=None).take(rows)
    nuisance = design_on_all(data).overall.with_constant

    def of_set(index: int) -> pd.DataFrame:
        terms = AdditiveTerms(data.sets[index], nuisance)
        predictions = report.predictions[index][np.ix_(rows, is_notable[index])]
        filled = np.ma.masked_invalid(predictions).anom(0).filled(0)
        scores = terms.scores(terms.standardised(filled)[0])
        shares = np.square(scores).max(0) / terms.dof
        best = np.sort(np.argpartition(-shares.T, min(_N_DRIVERS, len(shares)) - 1)[:, :_N_DRIVERS])
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(shares.T, best, 1), kind="stable"), 1)
        gene = best.ravel()
        column = np.repeat(np.arange(len(best)), best.shape[1])
        line, step, bump = scores[:, gene, column]
        columns = {
            "protein": proteins[is_notable[index]][column],
            "gene": sets[labels[index]][gene],
            "share": shares[gene, column],
            "direction": np.select([np.square(bump) > 2 * np.square(step), line > 0], ["bent", "up"], "down"),
            "gene_set": labels[index],
        }
        return pd.DataFrame(columns).query("share > 0")

    return threads.map(of_set, needed)


def coexpression_modules(
    expression: sparse.csr_array, genes: np.ndarray, n_modules: int, seed: int
) -> list[np.ndarray]:
    """Cluster `genes` by their loadings on the leading components, the largest module first."""
    rng = np.random.default_rng(seed)
    cells = np.sort(rng.permutation(expression.shape[0])[:_MAX_CELLS_FOR_MODULES])
    x = as_features(expression[cells][:, genes])
    terms = AdditiveTerms(x, np.full((x.shape[0], 1), x.shape[0] ** -0.5), has_curves=False)
    module = find_modules(principal_components(terms, _COMPONENTS, rng)[1], n_modules, seed)[0]
    return [genes[module == number] for number in range(module.max() + 1)]


def with_significance(
    table: pd.DataFrame, drivers: pd.DataFrame, controls: list[str], correction: Correction, alpha: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add q-values and the comparison with the controls; keep the drivers of significant rows."""
    tests = pd.DataFrame(evidence(table["log_p"].to_numpy(float), correction))
    tests["significant"] = tests["qval"] <= alpha
    table = pd.concat([table[KEYS], tests, table.drop(columns=[*KEYS, "log_p"])], axis=1)
    if controls:
        table["is_control"] = table["protein"].isin(controls)
        alike = [table["group"], table["gene_set"]]
        n_cells = table["n_cells"]
        is_measured = table["is_control"] & (
            n_cells >= MIN_MEASURED * n_cells.groupby(alike).transform("max")
        )
        # A control with no counts at all shows that there is no background.
        control_r2 = table["r2"].mask(table["status"] == Status.CONSTANT.label, 0).where(is_measured)
        table["control_r2"] = control_r2.groupby(alike).transform("max")
        is_above = table["thinned_r2_low"] > np.maximum(table["control_r2"], 0)
        table["exceeds_controls"] = table["significant"] & ~table["is_control"] & is_above
    else:
        table = table.drop(columns="thinned_r2_low")
    drivers = table.loc[table["significant"], KEYS].merge(drivers, on=KEYS)
    top = drivers.groupby(KEYS).head(_N_TOP_GENES).groupby(KEYS)["gene"].agg(", ".join).to_dict()
    table["top_genes"] = [top.get(row, "") for row in table[KEYS].itertuples(index=False, name=None)]
    return table, drivers


def by_protein(table: pd.DataFrame) -> pd.DataFrame:
    """Return each protein's strongest row, and how many of its rows are significant."""
    ordered = table.sort_values(["significant", "r2"], ascending=False, kind="stable")
    best = ordered.drop_duplicates("protein").set_index("protein")
    counts = table.groupby("protein")["significant"].sum()
    return best[["qval", "r2", "group", "gene_set", "status"]].assign(n_significant=counts)

"""From the groups' results to the tables that are stored."""

from __future__ import annotations

import numpy as np
import pandas as pd

from foretest.stats.fdr import Correction, evidence

KEYS = ["protein", "group", "gene_set"]
_TOP_GENES = 3


def decided(
    table: pd.DataFrame, drivers: pd.DataFrame, controls: list[str], correction: Correction, alpha: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add q-values and the comparison with the controls; keep the drivers of significant rows."""
    tests = pd.DataFrame(evidence(table["log_p"].to_numpy(float), correction))
    tests["significant"] = tests["qval"] <= alpha
    table = pd.concat([table[KEYS], tests, table.drop(columns=[*KEYS, "log_p"])], axis=1)
    if controls:
        table["is_control"] = table["protein"].isin(controls)
        background = (
            table["r2"]
            .where(table["is_control"])
            .groupby([table["group"], table["gene_set"]])
            .transform("max")
        )
        table["control_r2"] = background
        table["exceeds_controls"] = (
            table["significant"] & ~table["is_control"] & (table["r2_low"] > np.fmax(background, 0))
        )
    drivers = table.loc[table["significant"], KEYS].merge(drivers, on=KEYS)
    top = drivers.groupby(KEYS).head(_TOP_GENES).groupby(KEYS)["gene"].agg(", ".join).to_dict()
    return table.assign(
        top_genes=[top.get(row, "") for row in table[KEYS].itertuples(index=False, name=None)]
    ), drivers


def by_protein(table: pd.DataFrame) -> pd.DataFrame:
    """Return each protein's strongest row, and how many of its rows are significant."""
    best = (
        table.sort_values(["significant", "r2"], ascending=False, kind="stable")
        .drop_duplicates("protein")
        .set_index("protein")
    )
    counts = table.groupby("protein")["significant"].sum()
    return best[["qval", "r2", "group", "gene_set", "status"]].assign(n_significant=counts)

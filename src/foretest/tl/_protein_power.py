"""How many cells does it take?"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from foretest._compute.parallel import threads
from foretest._inputs.arguments import read_rng, require_count
from foretest._inputs.types import Seed
from foretest._prediction.settings import N_SPLITS, LearnerChoice, Settings
from foretest._proteins.cells import Cells
from foretest._proteins.panel import Panel
from foretest._proteins.read_genes import named_as_controls
from foretest._proteins.run import run_panel
from foretest._proteins.stored import stored_cells, stored_gene_sets, stored_modalities
from foretest._store.reader import read_run
from foretest._store.records import POWER, PROTEINS
from foretest._store.writer import Result, Target
from foretest.learners._presets import as_learner, stored_learner
from foretest.simulate._power import power_study

if TYPE_CHECKING:
    from mudata import MuData
    from spatialdata import SpatialData


logger = logging.getLogger(__name__)


def protein_power(
    mdata: MuData | AnnData | SpatialData,
    key: str | None = None,
    *,
    n_cells: Sequence[int] = (50, 100, 200, 400, 800, 1600),
    n_repeats: int = 5,
    learner: LearnerChoice | None = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    table_key: str | None = None,
    copy: bool = False,
) -> MuData | AnnData | None:
    """Rerun a stored test on fewer cells of each group, and count how many of its discoveries remain.

    Samples come from the cells that made the discoveries, so near a group's full size the curve is high.

    Parameters
    ----------
    mdata
        An object on which `protein_predictability` has run.
    key
        That run's `key_added`. Its settings are used again.
    n_cells
        The sample sizes. A group takes those below its own size.
    n_repeats
        The samples of each size.
    learner
        The run's learner, needed only if that was an object and not a name.
    rng
        The seed.
    n_jobs
        The number of threads; by default, all cores that the process may use.
    key_added
        The entry of `uns` to write; by default, `key` and `"_power"`.
    table_key
        The table of a SpatialData object, if it has several. With `copy`, that table's copy is returned.
    copy
        Whether to write to a copy of `mdata` and return it.

    Returns
    -------
    The copy if `copy`, and otherwise `None`. `pl.power_curves(mdata)` draws one curve for each group.
    """
    target = Target(mdata, table_key, copy=copy)
    run = read_run(target.data, key, PROTEINS)
    key_added = key_added or f"{run.key}_power"
    target.claim(key_added, POWER)
    for count in np.atleast_1d(n_cells):
        require_count("n_cells", count, 20)
    found = stored_modalities(run)
    params = run.params
    results = run.table().set_index(["group", "protein", "gene_set"])
    if params["learner"] == "imputed":
        raise ValueError(
            f"The run under key={run.key!r} tested an imputation, which cannot be retrained on fewer cells."
        )
    chosen = as_learner(
        "learner", stored_learner(params["learner"], learner), width=len(found.gene_columns), loss="squared"
    )
    data = stored_cells(run, found)
    generator, stored_rng = read_rng(rng)
    gene_sets = stored_gene_sets(run, found.genes.index)
    names = (found.protein_names, found.genes.index)
    results = results[results.index.isin(found.protein_names, level="protein")]
    controls = results[results["is_control"]] if "is_control" in results else results[:0]
    wanted, is_control = (
        found.protein_names.isin(rows.index.get_level_values("protein")) for rows in (results, controls)
    )
    panel = Panel(
        wanted,
        is_control,
        found.protein_names.isin(params.get("given_proteins", [])),
        is_control | named_as_controls(found.protein_names) if params.get("background") else None,
        Settings(chosen, params["statistic"], int(params.get("n_splits", N_SPLITS))),
        int(generator.integers(2**63)),
        saves_splits="n_splits" not in params,
    )

    def sample(group: str, n_cells: int, rng: np.random.Generator) -> Cells:
        return data.cells.take(np.sort(rng.choice(data.groups[group], n_cells, replace=False)))

    def pvalues(group: str, rows: pd.Index, cells: Cells) -> np.ndarray:
        table = run_panel(
            cells, {group: np.arange(len(cells.levels))}, gene_sets, panel, names, pool, lambda _: None
        ).table
        return np.asarray(np.exp(table.set_index(["protein", "gene_set"])["log_p"].reindex(rows)))

    curves = []
    with threads(n_jobs) as pool:
        for group, hits in results["significant"].groupby("group", sort=False, observed=True):
            sizes = [size for size in np.atleast_1d(n_cells) if size < len(data.groups.get(group, ()))]
            if sizes and hits.any():
                method = {group: partial(pvalues, group, hits.index.droplevel("group"))}
                curve = power_study(
                    partial(sample, group),
                    method,
                    {"n_cells": sizes},
                    planted=partial(lambda truth, _: truth, hits),
                    n_repeats=n_repeats,
                    alpha=params["alpha"],
                    correction=params["correction"],
                    rng=generator,
                )
                curves.append(curve)
    if not curves:
        raise ValueError(f"No group has both a discovery and more cells than one of n_cells={n_cells}.")

    table = pd.concat(curves).drop(columns="null_rate")
    settings = {"key": run.key, "n_repeats": n_repeats, "rng": stored_rng}
    returned = target.write(Result(settings, {"results": table}))
    logger.info("Drew samples from %d groups. Wrote uns[%r].", len(curves), key_added)
    return returned

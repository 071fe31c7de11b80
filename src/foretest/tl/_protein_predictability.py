"""Which surface proteins can RNA predict, in which cells, beyond which genes?"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from foretest._compute.disk import is_on_disk
from foretest._compute.parallel import progress, threads
from foretest._inputs.arguments import as_names, read_rng, require_count
from foretest._inputs.types import Mask, Seed
from foretest._prediction.run import failure_notice
from foretest._prediction.settings import N_SPLITS, LearnerChoice, Settings, Statistic
from foretest._proteins.panel import Panel
from foretest._proteins.read import CiteData, CiteSelection, find_modalities, read_cells
from foretest._proteins.read_genes import MAX_SETS, GeneChooser, given_proteins, named_as_controls
from foretest._proteins.report import by_protein, with_significance
from foretest._proteins.run import GeneSets, run_panel
from foretest._proteins.stored import add_inputs, add_proteins
from foretest._stats.multiple_testing import Correction, check_error_control
from foretest._store.records import PROTEINS
from foretest._store.writer import Result, Target
from foretest.learners._presets import as_learner, describe

if TYPE_CHECKING:
    from mudata import MuData
    from spatialdata import SpatialData


logger = logging.getLogger(__name__)


def protein_predictability(
    mdata: MuData | AnnData | SpatialData,
    *,
    rna_mod: str = "rna",
    protein_mod: str = "prot",
    groupby: str | None = None,
    genes: str | ArrayLike | pd.DataFrame | Mapping[str, Any] | None = None,
    given: str | ArrayLike | pd.DataFrame | Mapping[str, Sequence[str]] | None = None,
    covariates: str | Sequence[str] | None = None,
    controls: Mask = None,
    background: bool = True,
    sample_key: str | None = None,
    split_by: str | None = None,
    n_modules: int | None = None,
    size_factors: str | None = "auto",
    layer: str | None = None,
    protein_layer: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    learner: LearnerChoice = "additive",
    statistic: Statistic = "covariance",
    n_splits: int | None = None,
    imputed: str | pd.DataFrame | None = None,
    predictions: bool | str = False,
    correction: Correction = "bh",
    alpha: float = 0.05,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str = "predictability",
    table_key: str | None = None,
    copy: bool = False,
) -> MuData | AnnData | None:
    """Test whether RNA predicts each protein, beyond depth, background, covariates and what is given.

    Parameters
    ----------
    mdata
        A MuData object, an AnnData object with proteins in `obsm`, or a 10x matrix with both feature types.
        Cells are joined on barcode. Counts are best. A CLR across antibodies is undone; dsb is used as it is.
    rna_mod, protein_mod
        The two modalities. For an AnnData object, `protein_mod` names the entry of `obsm`.
    groupby
        The column of `obs` with cell types. Each is tested on its own.
    genes
        What predicts; by default, all genes. One set is a list of names, a boolean column of `var`,
        `"variable"`, or `"markers"`: each group's top 100 from `sc.tl.rank_genes_groups`, whose key or table
        also serves. Several are a list of such keys, a categorical column of `var`, or a dict of sets, in
        which a set may be a dict by cell type.
    given
        What the null may use: one set of genes, or a dict by cell type, which is taken out of `genes`. A list
        may name proteins too, as `"prot:CD4"` where a gene has the same name. `"proteins"` is all others.
    covariates
        Columns of `obs` or entries of `obsm` to condition on, such as batch.
    controls
        The isotype controls: names, or a boolean column of the proteins' `var`. They help to measure the
        background, and each protein is compared with them at their brightness.
    background
        Whether RNA must explain more of a protein than cell size and the panel's shared background could.
    sample_key, split_by
        The column of `obs` with donors, under either name. The p-value is then about donors that the model
        has not seen. It needs four donors.
    n_modules
        Cuts `genes`, without any group's `given`, into up to this many co-expression modules to test.
    size_factors
        The depth to condition on: `"auto"` for each cell's RNA counts, a column of `obs`, or `None`.
    layer, protein_layer
        The layers to use in place of `X`.
    mask_var
        The proteins to test: names, booleans, or a boolean column of their `var`.
    mask_obs
        The cells to use: a boolean column of `obs`, or booleans.
    learner, statistic
        As in `prediction_test`. The paper has `"xgboost"` and `"rank_sum"`, with `correction="by"`.
    n_splits
        The number of random splits. By default 5, but fewer for the default test of over 2,500 cells.
    imputed
        Your own predictions, to test in place of a learner: a layer of the proteins, or a table of cells x
        proteins. It must be NaN, or have no row, for each cell whose proteins its model has seen.
    predictions
        Whether to store held-out predictions from the first gene set, or the label of another.
    correction
        Benjamini-Hochberg (`"bh"`), Benjamini-Yekutieli (`"by"`) or Storey (`"storey"`), over all rows.
    alpha
        The false discovery rate up to which a row is marked significant.
    rng
        The seed.
    n_jobs
        The number of threads; by default, all cores that the process may use.
    key_added
        The prefix of all that is written.
    table_key
        The table of a SpatialData object, if it has several. With `copy`, that table's copy is returned.
    copy
        Whether to write to a copy of `mdata` and return it.

    Returns
    -------
    The copy if `copy`, and otherwise `None`. With the default key, `uns["predictability"]["results"]` has one
    row for each protein, group and gene set, and the proteins' `var` a summary. Read them with `get.results`
    and `get.drivers`.

    Examples
    --------
    >>> import foretest as ft
    >>> mdata = ft.datasets.simulated_cite()
    >>> ft.tl.protein_predictability(mdata, groupby="cell_type", controls="isotype_control")
    >>> bool(ft.get.results(mdata)["exceeds_controls"].iloc[0])
    True
    """
    target = Target(mdata, table_key, copy=copy)
    found = find_modalities(target.data, rna_mod, protein_mod)
    check_error_control(correction, alpha)
    target.claim(key_added, PROTEINS, protein_mod if found.has_own_modality else "")
    if imputed is not None and (
        genes is not None
        or n_modules
        or predictions
        or (describe(learner), statistic) != ("additive", "covariance")
    ):
        raise ValueError(
            "imputed takes the place of genes, n_modules, learner, statistic and predictions. Leave those "
            "out."
        )
    chosen = as_learner("learner", learner, width=len(found.gene_columns), loss="squared")
    splits = N_SPLITS if n_splits is None else n_splits
    settings = Settings(
        chosen, statistic, splits, wants_predictions=imputed is None, predicts_all=bool(predictions)
    )
    if sample_key is not None and split_by not in (None, sample_key):
        raise ValueError(
            f"sample_key={sample_key!r} and split_by={split_by!r} both name the donor. Pass one."
        )
    given, is_given = given_proteins(given, found, protein_mod)
    is_control = (
        np.zeros(len(found.protein_names), bool)
        if controls is None
        else found.protein_mask("controls", controls)
    )
    wanted = np.ones(len(is_control), bool) if mask_var is None else found.protein_mask("mask_var", mask_var)
    selection = CiteSelection(
        groupby, as_names(covariates), sample_key or split_by, size_factors, layer, protein_layer
    )
    data = read_cells(found, selection, mask_obs, imputed)
    generator, stored_rng = read_rng(rng)
    seed = int(generator.integers(2**63))

    if is_on_disk(data.cells.expression) and 2 * max(map(len, data.groups.values())) > len(data.barcodes):
        logger.warning(
            "Learning needs a group's counts in memory, and one group has most cells. groupby, genes or "
            "mask_obs would need less."
        )
    barcodes = {group: data.barcodes[rows] for group, rows in data.groups.items()}
    chooser = GeneChooser(found, None if groupby is None else barcodes)
    gene_sets = GeneSets(
        chooser.sets(genes) if imputed is None else {"imputed": {}},
        {} if given is None else chooser.one("given", given),
    )
    if n_modules is not None:
        require_count("n_modules", n_modules, most=MAX_SETS)
        gene_sets = gene_sets.by_modules(data.cells, n_modules, seed)
    kept = next(iter(gene_sets.sets)) if predictions is True else predictions or None
    if kept is not None and kept not in gene_sets.sets:
        raise KeyError(f"predictions={predictions!r} is not among the gene sets {list(gene_sets.sets)}.")
    panel = Panel(
        wanted,
        is_control,
        is_given,
        is_control | named_as_controls(found.protein_names) if background else None,
        settings,
        seed,
        saves_splits=n_splits is None,
        thinning_alpha=alpha,
        wants_drivers=imputed is None,
        keeps_predictions_of=kept,
    )
    names = (found.protein_names, found.genes.index)
    with threads(n_jobs) as pool, progress("Testing proteins", len(data.barcodes)) as advance:
        study = run_panel(data.cells, data.groups, gene_sets, panel, names, pool, advance)

    table, drivers = with_significance(
        study.table, study.drivers, list(found.protein_names[is_control]), correction, alpha
    )
    if notice := failure_notice(study.failures, len(study.failures) + int(table["pval"].count()), "tests"):
        logger.warning(notice)
    params = vars(selection) | {
        "rna_mod": rna_mod,
        "protein_mod": found.obsm_key or protein_mod,
        "learner": describe(learner) if imputed is None else "imputed",
        "statistic": statistic,
        "n_splits": None if n_splits is None else int(n_splits),
        "background": bool(background),
        "given_proteins": list(found.protein_names[is_given]) or None,
        "n_modules": n_modules,
        "predictions": kept,
        "correction": correction,
        "alpha": float(alpha),
        "rng": stored_rng,
    }
    result = Result(params, {"results": table, "drivers": drivers if len(drivers) else None})
    add_inputs(result, found, data, gene_sets, is_masked=mask_obs is not None)
    add_proteins(result, found, by_protein(table), data, study.predictions)
    returned = target.write(result)
    _report(data, table, key_added, alpha, is_auto=size_factors == "auto")
    return returned


def _report(data: CiteData, table: pd.DataFrame, key: str, alpha: float, *, is_auto: bool) -> None:
    for reason, count in data.left_out.items():
        logger.warning("Left out %d cells %s.", count, reason)
    for status in ("too few donors", "too few cells"):
        if groups := list(table.loc[table["status"] == status, "group"].unique()):
            logger.warning("Some or all proteins have %s to be tested in the groups %s.", status, groups[:10])
    if "is_control" in table:
        if groups := list(table.loc[table["control_r2"].isna() & table["pval"].notna(), "group"].unique()):
            logger.warning(
                "No control was measured in most cells of %s, so nothing exceeds them.", groups[:10]
            )
        if sticky := list(table.loc[table["is_control"] & table["significant"], "protein"].unique()):
            logger.warning("RNA predicts the controls %s too. Go by exceeds_controls.", sticky[:10])
    if is_auto and data.treatment["depth"] != "total RNA counts":
        logger.warning(
            "The RNA holds neither counts nor normalised counts, so its depth is unsure. Pass the layer "
            "with the counts, or total counts as size_factors."
        )
    logger.info(
        "Tested %d of %d rows on %d cells. RNA: %s. Proteins: %s. Depth: %s. %d are significant at an FDR "
        "of %g. Wrote uns[%r].",
        table["pval"].count(),
        len(table),
        len(data.barcodes),
        *data.treatment.values(),
        table["significant"].sum(),
        alpha,
        key,
    )

"""Predict surface proteins in cells of which only the RNA was measured."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from foretest._compute.parallel import progress, threads
from foretest._inputs.arguments import read_rng
from foretest._inputs.containers import readable
from foretest._inputs.types import Mask, Seed
from foretest._proteins.imputation import Imputation, impute
from foretest._proteins.read import find_modalities
from foretest._proteins.read_imputation import (
    ReferenceData,
    column_names,
    query_rna,
    read_query,
    read_reference,
    require_object,
    shared_genes,
    shares_cells,
)
from foretest._store.records import IMPUTATION
from foretest._store.writer import Result, Target

if TYPE_CHECKING:
    from mudata import MuData
    from spatialdata import SpatialData


logger = logging.getLogger(__name__)

_NAMES_SHOWN = 10


def impute_proteins(
    query: AnnData | MuData | SpatialData,
    reference: MuData | AnnData,
    *,
    rna_mod: str = "rna",
    protein_mod: str = "prot",
    sample_key: str | None = None,
    library_key: str | None = None,
    layer: str | None = None,
    reference_layer: str | None = None,
    protein_layer: str | None = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str = "protein_imputed",
    table_key: str | None = None,
    copy: bool = False,
) -> AnnData | MuData | None:
    """Predict each protein of a CITE-seq reference from the RNA of other cells, and say how well that works.

    The model is learned on the genes that both have, at the query's depth. Its values are predictions and not
    measurements: check each protein's held-out accuracy with `get.results` before you use it.

    Parameters
    ----------
    query
        The cells to impute, in memory or in a file. Counts may be (log-)normalised, but not scaled.
    reference
        A MuData object, an AnnData object with proteins in `obsm`, or a 10x matrix with both feature types.
        It is not changed. Genes are matched by `var_names`, or by the ids or symbols in `var`.
    rna_mod, protein_mod
        The RNA modality of either object, and the reference's modality or entry of `obsm` with proteins.
    sample_key
        The column of the reference's `obs` with donors, which are then held out whole to measure accuracy.
    library_key
        The column of the query's `obs` with sequencing runs or slides, if those differ in depth or genes.
    layer, reference_layer, protein_layer
        The layers to use in place of `X`: for the query's RNA, the reference's RNA, and its proteins.
    mask_var
        The query's genes to use: a boolean column of `var`, or booleans.
    mask_obs
        The query's cells to impute, in the same way. The others get NaN.
    rng
        The seed.
    n_jobs
        The number of threads; by default, all cores that the process may use.
    key_added
        The name of the table in `obsm`, and the prefix of all else that is written.
    table_key
        The table of a SpatialData object, if it has several. With `copy`, that table's copy is returned.
    copy
        Whether to write to a copy of `query` and return it.

    Returns
    -------
    The copy if `copy`, and otherwise `None`. With the default key, `obsm["protein_imputed"]` is a table of
    log1p counts, with the reference's proteins in its order. `obs["protein_imputed_novelty"]` is above 1, and
    `obs["protein_imputed_is_novel"]` true, for cells unlike any in the reference. In a MuData object, these
    lie in the RNA modality. `get.results` has each protein's held-out accuracy. A protein is NaN in cells of
    a type in which the reference did not measure it.

    Examples
    --------
    >>> import foretest as ft
    >>> cells = ft.datasets.simulated_cite(n_cells=600, n_genes=200)
    >>> query = cells["rna"][:100].copy()
    >>> ft.tl.impute_proteins(query, cells[100:])
    >>> query.obsm["protein_imputed"].shape
    (100, 18)
    >>> bool(ft.get.results(query).set_index("protein").loc["IgG17", "reliable"])
    False
    """
    target = Target(query, table_key, copy=copy)
    rna = query_rna(target.data, rna_mod)
    modality = "" if rna is target.data else rna_mod
    target.claim(key_added, IMPUTATION, modality)
    require_object("reference", reference)
    found = find_modalities(readable(reference), rna_mod, protein_mod)
    names = column_names(found.protein_names)
    generator, stored_rng = read_rng(rng)
    genes = shared_genes(rna, mask_var, found.genes)
    paired = read_reference(
        found, genes.in_reference, (reference_layer, protein_layer), sample_key, generator
    )
    cells, libraries = read_query(rna, genes.in_query, layer, mask_obs, library_key)
    sizes = [len(rows) for rows in cells.libraries]
    with threads(n_jobs) as pool, progress("Imputing proteins", sum(sizes)) as advance:
        imputation = impute(cells, paired.cells, int(generator.integers(2**63)), pool, advance)
    has_seen_cells = shares_cells(rna, cells, paired)

    imputation.accuracy.insert(0, "protein", names)
    params = {
        "rna_mod": rna_mod,
        "protein_mod": found.obsm_key or protein_mod,
        "sample_key": sample_key,
        "library_key": library_key,
        "layer": layer,
        "reference_layer": reference_layer,
        "protein_layer": protein_layer,
        "rng": stored_rng,
    }
    contents = {
        "results": imputation.accuracy,
        "libraries": pd.DataFrame({"library": libraries, "n_cells": sizes}).join(imputation.libraries),
        "n_genes": int(imputation.libraries["n_genes"].max()),
        "treatment": {"proteins": paired.protein_treatment},
    }
    result = Result(params, contents)
    result.add("obsm", {"": pd.DataFrame(imputation.proteins, rna.obs_names, names, copy=False)}, modality)
    result.add("obs", {"novelty": imputation.novelty, "is_novel": imputation.novelty > 1}, modality)
    returned = target.write(result)
    _report(imputation, paired, key_added, has_seen_cells=has_seen_cells)
    return returned


def _report(imputation: Imputation, paired: ReferenceData, key: str, *, has_seen_cells: bool) -> None:
    for reason, count in paired.left_out.items():
        logger.warning("Left out %d reference cells %s.", count, reason)
    if imputation.n_partly_measured:
        logger.warning(
            "Left out %d genes that a part of the reference should have counts of and has none.",
            imputation.n_partly_measured,
        )
    n_unmeasured = imputation.n_genes - imputation.libraries["n_genes"]
    if n_unmeasured.nunique() > 1:
        logger.warning(
            "Left out up to %d genes that a library should have counts of and has none: see uns[%r]"
            "['libraries']. The stated accuracy is for the genes that most cells have.",
            n_unmeasured.max(),
            key,
        )
    elif n_unmeasured.any():
        logger.warning(
            "Left out %d genes that the query should have counts of and has none.", n_unmeasured.max()
        )
    if imputation.has_mixed_genes:
        logger.warning(
            "A part of the query lacks many genes that the rest has, as after an outer join, and its values "
            "are biased. Pass the column of obs that tells the joined objects apart as library_key."
        )
    if imputation.has_mixed_depths:
        logger.warning(
            "The query's cells differ far more in depth than the reference's. If they come from several "
            "runs, pass those as library_key, or a shallow run will read as less protein."
        )
    if has_seen_cells:
        logger.warning(
            "Cells of the query are in the reference, so their proteins were seen. Do not use these "
            "predictions to test or to measure accuracy."
        )
    table = imputation.accuracy
    if unreliable := table["protein"][~table["reliable"]].tolist():
        logger.warning(
            "%d of %d proteins are not shown to be predictable, so do not read their values as levels: %s%s.",
            len(unreliable),
            len(table),
            ", ".join(unreliable[:_NAMES_SHOWN]),
            " and others" if len(unreliable) > _NAMES_SHOWN else "",
        )
    if withheld := [
        f"{row.protein} ({row.n_not_imputed})" for row in table.itertuples() if row.n_not_imputed
    ]:
        logger.warning(
            "%d proteins are NaN in the cells that are unlike any reference cell with that antibody: %s%s.",
            len(withheld),
            ", ".join(withheld[:_NAMES_SHOWN]),
            " and others" if len(withheld) > _NAMES_SHOWN else "",
        )
    n_cells = np.count_nonzero(~np.isnan(imputation.novelty))
    n_novel = np.count_nonzero(imputation.novelty > 1)
    logger.log(
        logging.WARNING if 20 * n_novel > n_cells else logging.INFO,
        "%d of %d cells are unlike any in the reference, and are marked in obs[%r].",
        n_novel,
        n_cells,
        f"{key}_is_novel",
    )
    logger.info(
        "Learned from %d cells and %d shared genes. The query is %.2g times as deep. Proteins: %s. Wrote "
        "obsm[%r].",
        len(paired.barcodes),
        imputation.libraries["n_genes"].max(),
        imputation.libraries["depth"].median(),
        paired.protein_treatment,
        key,
    )

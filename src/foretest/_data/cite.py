"""Turn a CITE-seq object into the arrays of its cells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from foretest._data.annotations import (
    MOST_LEVELS,
    read_covariates,
    read_labels,
    read_size_factors,
    require_few_labels,
    require_key,
)
from foretest._data.modalities import Modalities
from foretest._disk import take_rows
from foretest.proteins.cells import Cells, absent_from_batch, log_expression, log_proteins, on_protein_scale

ALL_CELLS = "all"
"""The label of the one group that there is without `groupby`."""


@dataclass(frozen=True)
class CiteSelection:
    """Where in the object the inputs are."""

    groupby: str | None
    covariates: list[str]
    split_by: str | None
    size_factors: str | None
    layer: str | None
    protein_layer: str | None


@dataclass(frozen=True)
class CiteData:
    """The cells that can be tested, and what was done to get them."""

    cells: Cells
    barcodes: pd.Index
    groups: dict[str, np.ndarray]
    left_out: dict[str, int]
    treatment: dict[str, str]


def read_cells(found: Modalities, selection: CiteSelection, mask_obs: Any, imputed: Any = None) -> CiteData:
    """Join, check and normalise."""
    barcodes = found.shared_barcodes()
    left_out = {
        "with RNA only": found.rna.n_obs - len(barcodes),
        "with proteins only": found.protein.n_obs - len(barcodes),
    }
    annotations = found.annotations(selection.covariates, barcodes)
    keep = found.cell_mask(mask_obs, annotations)
    if selection.groupby is not None:
        require_key("groupby", selection.groupby, "obs", annotations.obs.columns)
        is_labelled = annotations.obs[selection.groupby].notna().to_numpy()
        left_out[f"without a label in {selection.groupby!r}"] = int((keep & ~is_labelled).sum())
        keep = keep & is_labelled
    rows = np.flatnonzero(keep)
    given_depth = read_size_factors(annotations, selection.size_factors, rows) if len(rows) else None
    expression = found.expression(selection.layer, barcodes[rows])
    is_filled = (np.diff(expression.indptr) > 0) & (
        given_depth > 0 if isinstance(given_depth, np.ndarray) else True
    )
    left_out["without RNA counts"] = int((~is_filled).sum())
    if not is_filled.any():
        raise ValueError("No cell has RNA counts, proteins and a group. Check mask_obs, groupby and layer.")
    rows = rows[is_filled]
    expression, depths, kind = log_expression(take_rows(expression, np.flatnonzero(is_filled)))
    if not isinstance(given_depth, str):
        depths = [] if given_depth is None else [given_depth[is_filled]]

    levels, numeric = read_covariates(annotations, selection.covariates, rows, with_curves=False)
    donors = (
        None
        if selection.split_by is None
        else read_labels(annotations, "split_by", selection.split_by, rows)[0]
    )
    if donors is not None and not donors.any():
        raise ValueError(
            f"split_by={selection.split_by!r} has one value, so none can be held out. Leave split_by out."
        )
    proteins, are_counts = log_proteins(found.proteins(selection.protein_layer, barcodes[rows]))
    for batches in (levels, donors):
        if batches is not None and batches.any():
            proteins[absent_from_batch(proteins, batches)] = np.nan
    if imputed is not None:
        imputed = found.imputation(imputed, barcodes[rows])
        imputed = on_protein_scale(imputed, proteins) if are_counts else imputed

    groups = {ALL_CELLS: np.arange(len(rows))}
    if selection.groupby is not None:
        codes, labels = read_labels(annotations, "groupby", selection.groupby, rows)
        require_few_labels("groupby", selection.groupby, len(labels), MOST_LEVELS)
        groups = {label: np.flatnonzero(codes == code) for code, label in enumerate(labels)}
    treatment = {
        "rna": "used as they are" if kind == "other values" else f"{kind}, as log1p at the median depth",
        "proteins": "counts, as log1p" if are_counts else "not counts, so used as they are",
        "depth": "not conditioned on"
        if not depths
        else "given"
        if not isinstance(given_depth, str)
        else "genes detected"
        if kind == "other values"
        else "total RNA counts",
    }
    cells = Cells(
        expression, proteins, np.column_stack([*map(np.log, depths), numeric]), levels, donors, imputed
    )
    return CiteData(
        cells,
        barcodes[rows],
        groups,
        {reason: count for reason, count in left_out.items() if count},
        treatment,
    )

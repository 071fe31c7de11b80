"""Find the RNA and the proteins in a MuData or AnnData object, and turn their shared cells into arrays."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse

from foretest._compute.disk import map_rows, take_rows
from foretest._inputs.annotations import (
    MAX_LEVELS,
    as_floats,
    choose_features,
    combined_levels,
    joined_columns,
    read_covariates,
    read_labels,
    read_mask,
    read_size_factors,
)
from foretest._inputs.antibodies import read_antibodies
from foretest._inputs.arguments import require_key
from foretest._inputs.failed_cells import failed_cells
from foretest._inputs.features import feature_types
from foretest._inputs.matrix import clean_rows, read_dense, read_matrix, stored_matrix
from foretest._proteins.cells import Cells, absent_from_batch, log_expression, on_protein_scale

_TOTAL_COLUMN = re.compile("(total|n)_?(rna_)?(counts?|umis?)(_rna)?", re.IGNORECASE)
ALL_CELLS = "all"
"""The label of the one group that there is without `groupby`."""
_NO_CELLS = "No cell has RNA counts, proteins and a group. Check mask_obs, groupby and layer."
_PROTEIN_TREATMENTS = {
    "counts": "counts, as log1p",
    "log1p of counts": "counts that were log1p already, so used as they are",
    "normalised across antibodies": "counts, recovered from a normalisation across antibodies, as log1p",
    "other values": "not counts, so used as they are",
}


@dataclass(frozen=True)
class Modalities:
    """Where each kind of value lies. With one AnnData object, `rna` and `protein` are both that."""

    whole: Any
    rna: AnnData
    protein: AnnData
    gene_columns: np.ndarray
    protein_columns: np.ndarray
    obsm_key: str | None
    protein_names: pd.Index

    @property
    def genes(self) -> pd.DataFrame:
        """The rows of `var` that are genes."""
        return self.rna.var.iloc[self.gene_columns]

    @property
    def has_own_modality(self) -> bool:
        """Whether the proteins have an AnnData object to themselves."""
        return self.protein is not self.rna

    def shared_barcodes(self) -> pd.Index:
        """Return the cells that have both, sorted so that no result depends on their order."""
        for kind, names in (("RNA", self.rna.obs_names), ("protein", self.protein.obs_names)):
            if not names.is_unique:
                raise ValueError(
                    f"The {kind} data repeat barcodes, such as {names[names.duplicated()][0]!r}, so cells "
                    "cannot be matched. Add each sample's name to its barcodes."
                )
        shared = self.rna.obs_names.intersection(self.protein.obs_names).sort_values()
        if not len(shared):
            raise ValueError(
                f"RNA and protein share no barcode: they have {list(self.rna.obs_names[:2])} and "
                f"{list(self.protein.obs_names[:2])}. Give each cell one name in both."
            )
        return shared

    def annotations(self, keys: list[Any], barcodes: pd.Index) -> AnnData:
        """Gather these `obs` columns and `obsm` entries from the whole object or either modality."""
        sources = [self.protein, self.rna, self.whole]
        columns = {name: source.obs[name] for source in sources for name in source.obs.columns}
        for label, source in getattr(self.whole, "mod", {}).items():
            columns |= {f"{label}:{name}": source.obs[name] for name in source.obs.columns}
        cells = AnnData(
            obs=pd.DataFrame(
                {name: column.reindex(barcodes) for name, column in columns.items() if isinstance(name, str)},
                barcodes,
            )
        )
        for source in sources:
            for key in (key for key in keys if isinstance(key, str) and key in source.obsm):
                values = as_floats("covariates", key, source.obsm[key]).reshape(source.n_obs, -1)
                cells.obsm[key] = pd.DataFrame(values, source.obs_names).reindex(barcodes).to_numpy()
        return cells

    def cell_mask(self, mask: str | ArrayLike | None, cells: AnnData) -> np.ndarray:
        """Booleans follow the whole object's cells; a name or a series is matched on barcode."""
        if mask is None or isinstance(mask, str | pd.Series):
            return read_mask(cells, "obs", mask)
        return np.asarray(cells.obs_names.isin(self.whole.obs_names[read_mask(self.whole, "obs", mask)]))

    def protein_mask(self, argument: str, chosen: Any) -> np.ndarray:
        """Read a boolean column of the proteins' `var`, booleans, or proteins' names."""
        var = self.protein.var.iloc[self.protein_columns] if self.obsm_key is None else pd.DataFrame()
        return choose_features(argument, chosen, self.protein_names, var, "protein")

    def expression(self, layer: str | None, barcodes: pd.Index) -> sparse.csr_array:
        """Return cells x genes."""
        matrix = clean_rows(
            read_matrix(self.rna, layer), self.rna.obs_names.get_indexer(barcodes), self.rna, layer
        )
        return (
            matrix
            if len(self.gene_columns) == self.rna.n_vars
            else map_rows(lambda part: part[:, self.gene_columns], matrix)
        )

    def full_totals(self, barcodes: pd.Index, totals: np.ndarray) -> np.ndarray | None:
        """Return a column of total RNA that exceeds `totals`, as it does after genes were dropped."""
        if self.obsm_key is None and not self.has_own_modality:
            return None  # The column may count the antibodies too.
        for name, column in self.rna.obs.items():
            if _TOTAL_COLUMN.fullmatch(str(name)) and pd.api.types.is_numeric_dtype(column):
                values = column.reindex(barcodes).to_numpy(float, na_value=np.nan)
                if (
                    np.isfinite(values).all()
                    and (values > 0.99 * totals).all()
                    and values.sum() > 1.01 * totals.sum()
                ):
                    return np.asarray(values)
        return None

    def proteins(self, layer: str | None, barcodes: pd.Index) -> np.ndarray:
        """Return a new array of cells x proteins, with NaN where a value is missing."""
        if self.obsm_key is not None:
            key = layer or self.obsm_key
            require_key("protein_layer", key, "obsm", self.protein.obsm)
            values = as_floats("protein_mod", key, self.protein.obsm[key]).reshape(self.protein.n_obs, -1)
        elif len(self.protein_columns) == self.protein.n_vars:
            values = read_dense(self.protein, layer)
        else:
            values = read_matrix(self.protein, layer)[:, self.protein_columns].toarray()
        values = values[self.protein.obs_names.get_indexer(barcodes)]
        if values.shape[1] != len(self.protein_names):
            raise ValueError(
                f"{layer!r} has {values.shape[1]} columns, for {len(self.protein_names)} proteins."
            )
        if np.isinf(values).any():
            raise ValueError(
                f"Protein {self.protein_names[np.isinf(values).any(0)][0]!r} has infinite values. Set them "
                "to NaN, or pass the counts."
            )
        return np.asarray(values)

    def protein_scaling(self) -> np.ndarray | None:
        """Return the means and standard deviations that `sc.pp.scale` has left in the proteins' `var`."""
        var = self.protein.var
        if self.obsm_key is not None or not all(
            name in var and var[name].dtype.kind == "f" for name in ("mean", "std")
        ):
            return None
        return np.array([var["mean"], var["std"]], float)[:, self.protein_columns]

    def imputation(self, source: Any, barcodes: pd.Index) -> np.ndarray:
        """Return cells x proteins from a table, a layer of the proteins or an entry of `obsm`."""
        if isinstance(source, str):
            holder = next(
                (part for part in (self.protein, self.rna, self.whole) if source in part.obsm), None
            )
            if holder is None:
                require_key("imputed", source, "layers or adata.obsm", self.protein.layers)
                return self.proteins(source, barcodes)
            source = holder.obsm[source]
            if not isinstance(source, pd.DataFrame) and source.shape[1:] == self.protein_names.shape:
                source = pd.DataFrame(
                    as_floats("imputed", "obsm", source), holder.obs_names, self.protein_names
                )
        if not isinstance(source, pd.DataFrame) or not (source.index.is_unique and source.columns.is_unique):
            raise ValueError(
                "imputed must be a layer's name, or a DataFrame with each barcode and protein once."
            )
        names = [name if name in source else saved_name(name) for name in self.protein_names]
        values = as_floats("imputed", "its table", source.reindex(barcodes, columns=names))
        if np.isnan(values).all() or np.isinf(values).any():
            raise ValueError(
                "imputed has infinite values, or none for these cells and proteins, such as "
                f"{barcodes[0]!r} and {self.protein_names[0]!r}."
            )
        return values


def saved_name(protein: str) -> str:
    """Return the name of its imputed column, with `_` for `/`, which no column of a saved table may have."""
    return str(protein).replace("/", "_")


def find_modalities(data: Any, rna_mod: str, protein_mod: str) -> Modalities:
    """Take a MuData object, an AnnData object with proteins in `obsm`, or a 10x matrix with both kinds."""
    if hasattr(data, "mod"):
        require_key("rna_mod", rna_mod, "mod", data.mod)
        require_key("protein_mod", protein_mod, "mod", data.mod)
        if rna_mod == protein_mod:
            raise ValueError(f"rna_mod and protein_mod are both {rna_mod!r}. Name the two modalities.")
        rna, protein = data.mod[rna_mod], data.mod[protein_mod]
        found = Modalities(
            data,
            rna,
            protein,
            np.flatnonzero(feature_types(rna).is_gene),
            np.arange(protein.n_vars),
            None,
            protein.var_names,
        )
    elif isinstance(data, AnnData):
        found = _in_one_object(data, protein_mod)
    else:
        raise TypeError(f"mdata must be a MuData or AnnData object, not a {type(data).__name__}.")
    if not len(found.gene_columns) or not len(found.protein_names):
        raise ValueError(
            f"There are {len(found.gene_columns)} genes and {len(found.protein_names)} proteins. Check how "
            "the object was filtered."
        )
    if not found.protein_names.is_unique:
        raise ValueError(
            f"Several proteins are called {found.protein_names[found.protein_names.duplicated()][0]!r}. "
            "Make their names unique."
        )
    return found


def _in_one_object(adata: AnnData, protein_mod: str) -> Modalities:
    types = feature_types(adata)
    genes = np.flatnonzero(types.is_gene & ~types.is_antibody)
    antibodies = np.flatnonzero(types.is_antibody)
    if protein_mod not in adata.obsm and protein_mod == "prot":
        if len(antibodies):
            return Modalities(adata, adata, adata, genes, antibodies, None, adata.var_names[antibodies])
        named = [key for key in adata.obsm if key.lower().startswith(("prot", "adt"))]
        named = [key for key in named if not key.endswith("_imputed")]
        if len(named) != 1:
            raise KeyError(
                f"No proteins were found. Name their entry of obsm, among {list(adata.obsm)}, as "
                "protein_mod, or read a 10x matrix with gex_only=False."
            )
        protein_mod = named[0]
    require_key("protein_mod", protein_mod, "obsm", adata.obsm)
    entry = adata.obsm[protein_mod]
    names = (
        entry.columns.astype(str)
        if isinstance(entry, pd.DataFrame)
        else pd.Index([f"protein{n}" for n in range(int(np.prod(entry.shape[1:])))])
    )
    return Modalities(
        adata,
        adata,
        adata,
        np.flatnonzero(types.is_gene),
        np.arange(len(names)),
        protein_mod,
        names,
    )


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
    if not len(rows):
        raise ValueError(_NO_CELLS)
    proteins, protein_kind = read_antibodies(
        found.proteins(selection.protein_layer, barcodes[rows]), found.protein_scaling()
    )
    has_protein_counts = protein_kind != "other values"
    is_failed = failed_cells(proteins, lambda some: found.expression(selection.layer, barcodes[rows[some]]))
    left_out["without antibody counts, or with only stray ones"] = int(is_failed.sum())
    if is_failed.any():
        rows, proteins = rows[~is_failed], proteins[~is_failed]
    given_depth = read_size_factors(annotations, selection.size_factors, rows)
    expression = found.expression(selection.layer, barcodes[rows])
    is_filled = (np.diff(expression.indptr) > 0) & (
        given_depth > 0 if isinstance(given_depth, np.ndarray) else True
    )
    left_out["without RNA counts"] = int((~is_filled).sum())
    if not is_filled.any():
        raise ValueError(_NO_CELLS)
    if not is_filled.all():
        rows, proteins = rows[is_filled], proteins[is_filled]
        expression = take_rows(expression, np.flatnonzero(is_filled))
    source = stored_matrix(found.rna, selection.layer)
    is_copy = not sparse.issparse(source) or not np.may_share_memory(source.data, expression.data)
    expression, depths, kind = log_expression(expression, may_overwrite=is_copy)
    if not isinstance(given_depth, str):
        depths = [] if given_depth is None else [given_depth[is_filled]]

    covariates = read_covariates(annotations, selection.covariates, rows)
    levels = combined_levels(covariates, len(rows))
    numeric = joined_columns({key: values for key, kind, values in covariates if kind != "labels"}, len(rows))
    donors = (
        None
        if selection.split_by is None
        else read_labels(annotations, "sample_key (or split_by)", selection.split_by, rows)[0]
    )
    if donors is not None and not donors.any():
        raise ValueError(
            f"sample_key (or split_by)={selection.split_by!r} has one value, so no donor can be held out. "
            "Leave that argument out."
        )
    for batches in (levels, donors):
        if batches is not None and batches.any():
            proteins[absent_from_batch(proteins, batches)] = np.nan
    if imputed is not None:
        imputed = found.imputation(imputed, barcodes[rows])
        imputed = on_protein_scale(imputed, proteins) if has_protein_counts else imputed

    groups = {ALL_CELLS: np.arange(len(rows))}
    if selection.groupby is not None:
        codes, labels = read_labels(annotations, "groupby", selection.groupby, rows, MAX_LEVELS)
        groups = {label: np.flatnonzero(codes == code) for code, label in enumerate(labels)}
    if not depths:
        depth_name = "not conditioned on"
    elif not isinstance(given_depth, str):
        depth_name = "given"
    else:
        depth_name = "as the values show it" if kind == "other values" else "total RNA counts"
    treatment = {
        "rna": "used as they are" if kind == "other values" else f"{kind}, as log1p at the median depth",
        "proteins": _PROTEIN_TREATMENTS[protein_kind],
        "depth": depth_name,
    }
    full_totals = found.full_totals(barcodes[rows], depths[0]) if depth_name == "total RNA counts" else None
    cells = Cells(
        expression,
        proteins,
        np.column_stack([*map(np.log, depths), numeric]),
        levels,
        donors,
        imputed,
        None if full_totals is None else np.log(full_totals),
        has_protein_counts,
        has_rna_totals=bool(depths) and kind != "other values",
    )
    return CiteData(
        cells,
        barcodes[rows],
        groups,
        {reason: count for reason, count in left_out.items() if count},
        treatment,
    )

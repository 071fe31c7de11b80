"""Turn a query and a reference into counts of the genes that they share."""

import logging
import re
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from foretest._inputs.annotations import MAX_LEVELS, read_labels, read_mask
from foretest._inputs.arguments import require_key
from foretest._inputs.containers import require_anndata
from foretest._inputs.features import feature_types
from foretest._inputs.identifiers import as_identifiers, match_names
from foretest._inputs.matrix import clean_rows, matrix_name, read_matrix, where_counts_are
from foretest._inputs.types import Mask
from foretest._inputs.values import Values, as_counts, counts_like, single_precision
from foretest._proteins.imputation import MIN_GENES, Query, Reference
from foretest._proteins.read import CiteSelection, Modalities, read_cells, saved_name
from foretest._store.records import IMPUTATION, layout_of

logger = logging.getLogger(__name__)

MAX_REFERENCE_CELLS = 40_000
"""Speed: a larger reference is sampled."""
_MIN_SHARED_SHARE = 0.05
"""Limit: fewer matches than this share of the shorter list are an accident of naming."""
_SAMPLED_ROWS = 1000
_NAME_COLUMN = re.compile(
    r"((gene|feature|ensembl|hgnc|entrez)[_. ]?)*(ids?|names?|symbols?)?|accession", re.IGNORECASE
)


class SharedGenes(NamedTuple):
    """Positions of the same genes, in the reference's order."""

    in_query: np.ndarray
    in_reference: np.ndarray


class ReferenceData(NamedTuple):
    """The reference as arrays, and what was done to get them."""

    cells: Reference
    barcodes: pd.Index
    left_out: dict[str, int]
    protein_treatment: str


def require_object(argument: str, data: Any) -> None:
    """Refuse what is neither an AnnData nor a MuData object."""
    if not isinstance(data, AnnData) and not isinstance(getattr(data, "mod", None), Mapping):
        raise TypeError(f"{argument} must be an AnnData or MuData object, not a {type(data).__name__}.")


def query_rna(query: Any, rna_mod: str) -> AnnData:
    """Return the object or its RNA modality."""
    require_object("query", query)
    if hasattr(query, "mod"):
        require_key("rna_mod", rna_mod, "mod", query.mod)
        query = query.mod[rna_mod]
    require_anndata(query)
    return query


def column_names(proteins: pd.Index) -> pd.Index:
    """Return each protein's `saved_name`, or refuse two that would be the same."""
    names = pd.Index([saved_name(name) for name in proteins], object)
    if not names.is_unique:
        raise ValueError(
            f"Several proteins would be saved as {names[names.duplicated()][0]!r}. Rename those with a '/'."
        )
    return names


def shared_genes(rna: AnnData, mask_var: Mask, reference_var: pd.DataFrame) -> SharedGenes:
    """Match on whichever of each side's names, ids or symbols have most in common."""
    columns = np.flatnonzero(feature_types(rna).is_gene & read_mask(rna, "var", mask_var))
    var = rna.var.iloc[columns]
    best = (-1, -1)
    for names, known in product(_spellings(var), _spellings(reference_var)):
        matched = match_names(names, known)
        # Genes that share a name cannot be told apart.
        is_shared = matched.isin(known[~known.duplicated(False)]) & ~matched.duplicated(False) & (names != "")
        # Numbers may be mere row numbers, so any other names come first.
        n_words = sum(not name.isdigit() for name in names[is_shared])
        quality = (n_words if n_words >= MIN_GENES else 0, int(is_shared.sum()))
        if quality > best:
            best = quality
            rows = np.flatnonzero(known.isin(matched[is_shared]))
            shared = SharedGenes(columns[is_shared][matched[is_shared].get_indexer(known[rows])], rows)
            n_recased = sum(map(_differ_in_case, names[is_shared], matched[is_shared]))
    if len(shared.in_query) < max(MIN_GENES, _MIN_SHARED_SHARE * min(len(var), len(reference_var))):
        raise ValueError(
            f"The query and the reference share only {len(shared.in_query)} genes: they have names such as "
            f"{list(var.index[:3])} and {list(reference_var.index[:3])}. Give both the same kind of name, as "
            "var_names or as a column 'gene_ids' or 'gene_symbols' of var. For two species, rename the "
            "query's genes to their orthologues."
        )
    if 2 * n_recased > len(shared.in_query):
        logger.warning(
            "Most genes match only without letter case, as those of mouse and human do. The held-out "
            "accuracy says nothing about another species."
        )
    return shared


def _spellings(var: pd.DataFrame) -> list[pd.Index]:
    columns = [name for name in var.columns.unique() if _NAME_COLUMN.fullmatch(str(name))]
    return [as_identifiers(names) for names in (var.index, *(var[name] for name in columns))]


def _differ_in_case(name: str, other: str) -> bool:
    return name != other and name.casefold() == other.casefold()


def read_query(
    rna: AnnData, genes: np.ndarray, layer: str | None, mask_obs: Mask, library_key: str | None
) -> tuple[Query, list[str]]:
    """Return the query, whose counts are recovered one block at a time, and its libraries' labels."""
    rows = np.flatnonzero(read_mask(rna, "obs", mask_obs))
    codes, labels = np.zeros(len(rows), int), ["all"]
    if library_key is not None:
        codes, labels = read_labels(rna, "library_key", library_key, rows, MAX_LEVELS)
    matrix = read_matrix(rna, layer)
    is_gene = feature_types(rna).is_gene

    def gene_values(rows: np.ndarray) -> sparse.csr_array:
        block = clean_rows(matrix, rows, rna, layer)
        return block if is_gene.all() else block[:, is_gene]

    filled = rows[np.diff(matrix.indptr)[rows] > 0]
    if not len(filled):
        raise ValueError(f"The query's {matrix_name(layer)} holds only zeros. Check layer and mask_obs.")
    example = _as_counts(gene_values(filled[:: 1 + len(filled) // _SAMPLED_ROWS]), rna, layer, "query")
    columns = (np.cumsum(is_gene) - 1)[genes]

    def read(rows: np.ndarray) -> sparse.csr_array:
        block = gene_values(rows)
        if block.data.min(initial=0) < 0:
            raise ValueError(f"The query's {matrix_name(layer)} has negative values. {where_counts_are(rna)}")
        return single_precision(counts_like(block, example)[:, columns])

    return Query(rna.n_obs, [rows[codes == code] for code in range(len(labels))], read), labels


def read_reference(
    found: Modalities,
    genes: np.ndarray,
    layers: tuple[str | None, str | None],
    sample_key: str | None,
    rng: np.random.Generator,
) -> ReferenceData:
    """Read the cells that have both kinds of values, or a sample. `layers` are the RNA's and proteins'."""
    layer, protein_layer = layers
    if found.obsm_key is not None and layout_of(found.whole, found.obsm_key) is IMPUTATION:
        raise ValueError(
            f"The reference's obsm[{found.obsm_key!r}] was imputed, not measured. Name the measured proteins "
            "as protein_mod, and pass the query first and the reference second."
        )
    if layer is not None:
        require_key("reference_layer", layer, "layers", found.rna.layers)
    barcodes = found.shared_barcodes()
    is_sampled = rng.permutation(len(barcodes)) < MAX_REFERENCE_CELLS
    if sample_key is not None:
        annotations = found.annotations([], barcodes)
        if not read_labels(annotations, "sample_key", sample_key, np.flatnonzero(is_sampled))[0].any():
            raise ValueError(
                f"sample_key={sample_key!r} has one value, so none can be held out. Leave sample_key out."
            )
    counts = _as_counts(found.expression(layer, barcodes[is_sampled]), found.rna, layer, "reference").matrix
    counts = counts[:, genes]
    selection = CiteSelection(
        groupby=None,
        covariates=[],
        split_by=sample_key,
        size_factors=None,
        layer=layer,
        protein_layer=protein_layer,
    )
    data = read_cells(found, selection, pd.Series(is_sampled, barcodes))
    cells = Reference(
        counts[barcodes[is_sampled].get_indexer(data.barcodes)], data.cells.proteins, data.cells.donors
    )
    return ReferenceData(cells, data.barcodes, data.left_out, data.treatment["proteins"])


def _as_counts(matrix: sparse.csr_array, rna: AnnData, layer: str | None, role: str) -> Values:
    values = as_counts(matrix)
    if values.kind == "other values":
        remedy = where_counts_are(rna).replace("test adata", f"pass {role}")
        if role == "reference":
            remedy = re.sub(r"layer(?==| out)", "reference_layer", remedy)
        raise ValueError(
            f"The {role}'s {matrix_name(layer)} holds neither counts nor normalised counts. Scaled or "
            f"corrected values cannot be compared between data sets. {remedy}"
        )
    return values


def shares_cells(rna: AnnData, query: Query, reference: ReferenceData) -> bool:
    """Whether cells of the query have both the barcode and the counts of a reference cell."""
    rows = np.concatenate(query.libraries)
    places = reference.barcodes.get_indexer(rna.obs_names[rows])
    both = np.flatnonzero(places >= 0)[:_SAMPLED_ROWS]
    if not len(both):
        return False
    differences = query.read(rows[both]) - reference.cells.counts[places[both]]
    return bool((abs(differences).sum(1) == 0).any())

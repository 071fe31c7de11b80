"""What is stored of a protein test beside its tables, and how its inputs are read again."""

from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from foretest._proteins.cells import log_proteins
from foretest._proteins.read import (
    ALL_CELLS,
    CiteData,
    CiteSelection,
    Modalities,
    find_modalities,
    read_cells,
)
from foretest._proteins.run import EVERY_GROUP, GIVEN, GeneChoice, GeneSets
from foretest._store.reader import Run
from foretest._store.records import labels
from foretest._store.writer import Entry, Result

_ALL_GENES = ""


def add_inputs(
    result: Result, found: Modalities, data: CiteData, gene_sets: GeneSets, *, is_masked: bool
) -> None:
    """Keep the genes of each set, and the cells with their groups, which users often cluster again."""
    names = found.genes.index
    parts = [
        pd.DataFrame(
            {
                "gene_set": label,
                "is_given": choice is gene_sets.given,
                "group": group,
                "gene": [_ALL_GENES] if len(genes) == len(names) else list(names[genes]),
            }
        )
        for label, choice in [*gene_sets.sets.items(), (GIVEN, gene_sets.given)]
        for group, genes in choice.items()
        if len(genes)
    ]
    result.contents |= {"genes": pd.concat(parts) if parts else None, "treatment": data.treatment}
    modality = result.params["rna_mod"] if found.has_own_modality else ""
    if is_masked:
        result.entries["mask"] = Entry("obs", found.rna.obs_names.isin(data.barcodes), modality, "mask_obs")
    if result.params["groupby"] is not None:
        group = np.full(found.rna.n_obs, None, object)
        places = found.rna.obs_names.get_indexer(data.barcodes)
        for label, rows in data.groups.items():
            group[places[rows]] = label
        result.add("obs", {"cell_group": labels(group, list(data.groups))}, modality)


def add_proteins(
    result: Result,
    found: Modalities,
    summary: pd.DataFrame,
    data: CiteData,
    predictions: np.ndarray | None,
) -> None:
    """Put each protein's summary into its `var`, and its predictions beside its values."""
    holder = found.protein
    modality = result.params["protein_mod"] if found.has_own_modality else ""
    if found.obsm_key is None:
        rows = summary.reindex(found.protein_names).set_axis(found.protein_columns)
        for name, column in rows.reindex(range(holder.n_vars)).items():
            is_numeric = column.dtype.kind in "if"
            values = column.to_numpy() if is_numeric else labels(column, list(column.dropna().unique()))
            result.add("var", {str(name): values}, modality)
    if predictions is not None:
        # The observed values are kept too, since users often normalise their proteins afterwards.
        for name, array in (("predicted", predictions), ("observed", data.cells.proteins)):
            values = pd.DataFrame(array, data.barcodes).reindex(holder.obs_names).to_numpy(copy=True)
            result.add("layers" if found.has_own_modality else "obsm", {name: values}, modality)
        result.contents["proteins"] = list(found.protein_names)


def stored_modalities(run: Run) -> Modalities:
    """Return where a run's RNA and proteins are."""
    return find_modalities(run.data, run.params["rna_mod"], run.params["protein_mod"])


def stored_cells(run: Run, found: Modalities) -> CiteData:
    """Read a run's cells again."""
    if run.has_lost_genes:
        raise ValueError(
            f"Features have been dropped since the test under key={run.key!r}, so it cannot be repeated. "
            "Use the whole object, or run the test again."
        )
    params: Any = run.params | {"groupby": _group_column(run)}
    params["covariates"] = [str(name) for name in params["covariates"]]
    selection = CiteSelection(**{field.name: params.get(field.name) for field in fields(CiteSelection)})
    data = read_cells(found, selection, params.get("mask_obs"))
    tested = run.record["treatment"]
    if any(
        ("as they are" in data.treatment[name]) != ("as they are" in tested[name])
        for name in ("rna", "proteins")
    ):
        raise ValueError(
            f"The values have been transformed since the test under key={run.key!r}, or are now read "
            "otherwise, so it cannot be repeated. Keep the counts in a layer, and run the test on that."
        )
    return data


def stored_gene_sets(run: Run, names: pd.Index) -> GeneSets:
    """Return a run's sets as positions among `names`."""
    sets: dict[str, GeneChoice] = {}
    given: GeneChoice = {}
    by_set = run.record["genes"].groupby(["gene_set", "is_given", "group"], sort=False, observed=True)
    for (label, is_given, group), genes in by_set["gene"]:
        positions = np.flatnonzero(names.isin(genes) | (genes.tolist() == [_ALL_GENES]))
        (given if is_given else sets.setdefault(label, {}))[group or EVERY_GROUP] = positions
    return GeneSets(sets, given, "n_modules" in run.params)


def stored_predictions(run: Run, protein: str) -> pd.DataFrame:
    """Return each tested cell's group, and its observed and predicted value of one protein."""
    if "predictions" not in run.params:
        raise ValueError(
            f"The run under key={run.key!r} kept no predictions. Rerun it with predictions=True."
        )
    found = stored_modalities(run)
    barcodes = found.shared_barcodes()
    column = int(found.protein_mask("protein", [protein]).argmax())
    rows = found.protein.obs_names.get_indexer(barcodes)
    predicted = np.asarray(run.entry("predicted"))
    # A layer follows its proteins when they are dropped or reordered, and an entry of `obsm` does not.
    stored = column
    if not found.has_own_modality:
        stored = _stored_column(run, protein, predicted.shape[1], found.protein_names)
    if "observed" in run.places:
        observed = np.asarray(run.entry("observed"))[rows, stored]
    else:
        observed = log_proteins(found.proteins(run.params.get("protein_layer"), barcodes))[0][:, column]
    groups = _group_column(run)
    columns = {
        "group": ALL_CELLS if groups is None else found.annotations([], barcodes).obs[groups].astype(str),
        "observed": observed,
        "predicted": predicted[rows, stored],
    }
    return pd.DataFrame(columns, barcodes).dropna()


def _stored_column(run: Run, protein: str, width: int, present: pd.Index) -> int:
    """Results of 0.2.0 do not name the columns, but their table lists the tested proteins in that order."""
    for names in (run.record.get("proteins", ()), run.table()["protein"].unique(), present):
        if len(names) == width:
            if protein in list(names):
                return list(names).index(protein)
            break
    raise KeyError(f"The run under key={run.key!r} has no predictions for {protein!r}. Run it again.")


def _group_column(run: Run) -> str | None:
    return run.places["cell_group"].name if "cell_group" in run.places else run.params.get("groupby")

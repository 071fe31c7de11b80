"""The results of any tool, as tables and sets."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from foretest._differential.inference import power_by_effect
from foretest._formats.hit_lists import foreign_hits
from foretest._inputs.arguments import require_key
from foretest._inputs.containers import in_memory
from foretest._inputs.types import FilePath
from foretest._proteins.stored import stored_predictions
from foretest._store.reader import Run, read_run, stored_keys
from foretest._store.records import (
    ENRICHMENT,
    FAB,
    FACTORS,
    IMPUTATION,
    MODULES,
    POWER,
    PROTEINS,
    SLIDE_FIELDS,
    SPATIAL,
    TESTS,
    layout_of,
)
from foretest.get._labels import unit_labels
from foretest.simulate._power import MEASURES

if TYPE_CHECKING:
    from mudata import MuData


def results(
    adata: AnnData | MuData, key: str | None = None, *, per_slide: bool = False, per_guide: bool = False
) -> pd.DataFrame:
    """Return any stored result as one table, with the strongest findings first.

    Parameters
    ----------
    adata
        An AnnData or MuData object on which a tool has run.
    key
        That run's `key_added`. In all of `get` and `pl`, the default is the tool's default key, or else the
        only result that fits.
    per_slide
        For spatial genes: whether to return each slide's own results, with a `slide` column.
    per_guide
        For a screen that was summarised by gene: whether to return the guides.

    Returns
    -------
    A copy. Results for genes are indexed by gene, and what was not tested comes last. Significant spatial
    genes and imputed proteins are ordered by `r2`, and all else by p-value. The manual's page on results
    explains the columns.
    """
    run = read_run(adata, key, SPATIAL) if per_slide else read_run(adata, key)
    table = _slide_table(run) if per_slide else run.table(per_guide=per_guide)
    if per_guide:
        if "genes" not in run.record:
            raise ValueError(
                f"per_guide=True, but the run under key={run.key!r} had no targets. Leave it out."
            )
        table = table.rename_axis("guide")
        if run.params["targets"] in run.data.var:
            table.insert(0, "gene", run.data.var[run.params["targets"]].to_numpy())
    if run.layout is MODULES:
        return table.dropna().sort_values(["module", "membership"], ascending=[True, False])
    if run.layout is IMPUTATION:
        return table.sort_values("r2", ascending=False, kind="stable")
    if run.layout is SPATIAL:
        # On a large slide most genes are significant, and p then says more about counts than about patterns.
        strength = np.where(table["significant"], table["r2"], -np.inf)
        return table.iloc[np.lexsort((-table["neglog10p"].to_numpy(), -strength))]
    return table.sort_values("neglog10p", ascending=False, kind="stable") if "neglog10p" in table else table


def hits(
    adata: AnnData | MuData | Mapping[str, Any] | None = None,
    sets: Sequence[str] | Mapping[str, FilePath | pd.DataFrame | Collection[str]] | None = None,
    *,
    alpha: float = 0.05,
    pooled: bool = False,
) -> dict[str, set[Any]]:
    """Return the discoveries of several methods, as `pl.upset` compares them.

    Parameters
    ----------
    adata
        The object that holds any results that are named.
    sets
        Keys of `uns`, or a dict from labels to keys, to other tools' tables or their `Path`, or to sets of
        names. By default, all stored tests and squidpy's `"moranI"`.
    alpha
        The adjusted p-value up to which another tool's row is a discovery. Our results keep their own.
    pooled
        A result with several cell types or groups gives a set of genes for each. `True` gives the FAB and the
        classical discoveries in their place, as pairs such as `("ISG15", "B cells")`. Cell lines always do.
    """
    if sets is None and isinstance(adata, Mapping):
        adata, sets = None, adata
    if sets is None:
        sets = [key for key in getattr(adata, "uns", ()) if key == "moranI" or layout_of(adata, key) in TESTS]
    sources = sets if isinstance(sets, Mapping) else {key: key for key in np.atleast_1d(sets).tolist()}
    if not sources:
        raise ValueError("There is nothing to compare. Run a test first, or pass sets.")
    genes = getattr(adata, "var_names", None)
    found: dict[str, set[Any]] = {}
    for label, source in sources.items():
        parts = (
            _stored_hits(adata, source, alpha, pooled=pooled)
            if isinstance(source, str)
            else {"": foreign_hits(source, alpha, genes)}
        )
        found |= {
            f"{label}: {part}" if len(parts) > 1 else str(label): names for part, names in parts.items()
        }
    return found


def power(adata: AnnData | MuData, key: str | None = None) -> pd.DataFrame:
    """Return a table like that of `simulate.power_study`.

    Parameters
    ----------
    adata
        An object on which `tl.spatial_power` or `tl.protein_power` has run. After `tl.fab_pvalues`, it is
        the power of one test by effect size, with the shifts of the genes that have a classical p below 0.05,
        for each cell type or group.
    key
        The study's `key_added`, or that of the test that it is about; by default, the only study.
    """
    studies = stored_keys(adata, POWER)
    run = read_run(adata, studies[0] if key is None and len(studies) == 1 else key, *TESTS, POWER)
    if run.layout is POWER:
        return run.table()
    if run.layout is FAB:
        return _fab_power(run)
    if (key := f"{run.key}_power") not in studies:
        tool = "protein_power" if run.layout is PROTEINS else "spatial_power"
        raise KeyError(f"There is no power study under {key!r}. Run ft.tl.{tool} first.")
    return read_run(adata, key, POWER).table()


def fab_summary(adata: AnnData, key: str | None = None) -> pd.Series:
    """Return what helped a FAB test, how much it explained, and the hits gained and lost."""
    return pd.Series(read_run(adata, key, FAB).record["linking"], dtype=object)


def trace(result: AnnData) -> pd.DataFrame:
    """Return the sizes of a factorisation's `signal` and `noise`, by modality, chain and sweep."""
    run = read_run(result, None, FACTORS)
    draws = np.asarray(run.record["trace"])
    rows = pd.MultiIndex.from_product(
        [run.table()["modality"], *map(range, draws.shape[2:])], names=["modality", "chain", "sweep"]
    )
    return pd.DataFrame({"noise": draws[:, 0].ravel(), "signal": draws[:, 1].ravel()}, rows).reset_index()


def drivers(mdata: MuData | AnnData, key: str | None = None) -> pd.DataFrame:
    """Return the ten genes that explain most of each significant protein prediction.

    `share` is the part of the prediction's variance that the gene explains alone, and `direction` is `up`,
    `down` or `bent`. Correlated genes have similar shares, so a driver need not be a cause.
    """
    empty = pd.DataFrame(columns=["protein", "group", "gene_set", "gene", "share", "direction"])
    return read_run(mdata, key, PROTEINS).record.get("drivers", empty).reset_index(drop=True)


def predictions(mdata: MuData | AnnData, protein: str, *, key: str | None = None) -> pd.DataFrame:
    """Return each tested cell's `group`, and a protein's `observed` and held-out `predicted` value."""
    return stored_predictions(read_run(mdata, key, PROTEINS), protein)


def _fab_power(run: Run) -> pd.DataFrame:
    """Cell types differ in their shifts and degrees of freedom, so each has its curves. Lines are pooled."""
    table = run.table().dropna(subset="pval")
    if table.empty:
        raise ValueError(f"None of these genes was tested under key={run.key!r}. Pass the whole object.")
    units = list(run.units) if "units" in run.record else []
    curves = {}
    for labels, part in table.groupby(units, observed=True) if units else [((), table)]:
        # Choosing genes by their FAB p-values would favour those whose shift happened to be right.
        clear = part[part["classical_pval"] <= max(0.05, part["classical_pval"].min())]
        shifts = (clear["shift"] * np.sign(clear["effect"])).to_numpy()
        curves[labels] = power_by_effect(shifts, clear["df"].median(), run.params["alpha"])
    if not units:
        return curves[()]
    names = [f"{name}_value" if name in MEASURES else name for name in units]
    return pd.concat(curves, names=names).reset_index(names).reset_index(drop=True)


def _slide_table(run: Run) -> pd.DataFrame:
    if "library_key" not in run.params:
        raise ValueError(
            f"per_slide=True, but the run under key={run.key!r} had no library_key. Rerun it with one."
        )
    fields = tuple(
        name for name in SLIDE_FIELDS if name != "fold_change" or "slide_fold_change" in run.places
    )
    table = run.by_gene_and({"slide": list(run.record["slides"]["slide"])}, fields, "slide_")
    table.insert(4, "significant", table["qval"].to_numpy() <= run.params["alpha"])
    return table


def _stored_hits(data: Any, key: str, alpha: float, *, pooled: bool) -> dict[str, set[Any]]:
    """Return the hits under a key of `uns`; of proteins, those of each gene set."""
    if data is None:
        raise ValueError(
            f"{key!r} is taken as a key of uns, but there is no adata. Pass that, or a file as a Path."
        )
    require_key("sets", key, "uns", data.uns)
    if not layout_of(data, key):
        return {"": foreign_hits(in_memory(data.uns[key]), alpha, data.var_names)}
    run = read_run(data, key, *TESTS, ENRICHMENT)
    table = run.table()
    if run.layout is FAB and "units" in run.record and not pooled:
        labels = unit_labels(run)
        is_hit = table["significant"].to_numpy().reshape(-1, len(labels))
        return {label: set(run.data.var_names[is_hit[:, at]]) for at, label in enumerate(labels)}
    if run.layout is FAB:
        table = table[table["change"] != ""]
        table = table.set_index(list(run.units), append=True) if run.units else table
        kinds = {"FAB": ["gained", "kept"], "classical": ["lost", "kept"]}
        return {name: set(table.index[table["change"].isin(changes)]) for name, changes in kinds.items()}
    parts = [("", table)]
    if run.layout is PROTEINS:
        parts = table.set_index(["protein", "group"]).groupby("gene_set", sort=False, observed=True)
    elif run.layout is ENRICHMENT:
        parts = table.set_index("term").groupby("group", sort=False, observed=True)
    return {name: set(part.index[part["significant"]]) for name, part in parts}

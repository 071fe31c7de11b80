"""Read stored results as tables. Nothing here changes the object."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from foretest._data.annotations import require_key
from foretest._data.containers import readable
from foretest._data.factor_results import read_trace
from foretest._data.hit_lists import read_hits
from foretest._data.module_results import read_module_scores
from foretest._data.protein_results import read_predictions
from foretest._data.records import (
    FAB,
    METHODS,
    MODULES,
    POWER,
    PROTEINS,
    SPATIAL,
    TESTS,
    method_of,
    resolve_key,
    stored,
)
from foretest._data.results import any_table
from foretest._data.slides import SlideReader, read_places
from foretest._data.spatial_results import (
    read_importance,
    read_null,
    read_record,
    read_selection,
    read_slide_table,
)
from foretest._threads import threads
from foretest.fab.power import power_by_effect
from foretest.spatial.maps import expression_map
from foretest.spatial.slide import prepare_slide

__all__ = [
    "drivers",
    "expression_maps",
    "fab_summary",
    "hits",
    "importance",
    "module_scores",
    "null_pvalues",
    "power",
    "predictions",
    "results",
    "slides",
    "trace",
]


def results(adata: Any, key: str | None = None, *, per_slide: bool = False) -> pd.DataFrame:
    """Return any stored result as one table, with the strongest evidence first.

    Parameters
    ----------
    adata
        An AnnData or MuData object on which a tool has run.
    key
        That run's `key_added`; by default, the default key of the test that has run.
    per_slide
        For spatial genes: whether to return each slide's own results, with a `slide` column.

    Returns
    -------
    A copy. Results for genes are indexed by gene, and what was not tested comes last. The manual's page
    on results explains the columns.
    """
    adata, key = readable(adata), resolve_key(adata, key, *METHODS)
    table = read_slide_table(adata, key) if per_slide else any_table(adata, key)
    if "membership" in table:
        return table.dropna().sort_values(["module", "membership"], ascending=[True, False])
    return table.sort_values("neglog10p", ascending=False, kind="stable") if "neglog10p" in table else table


def drivers(mdata: Any, key: str | None = None) -> pd.DataFrame:
    """Return the ten genes that explain most of each significant protein prediction.

    `share` is the part of the prediction's variance that the gene explains alone, and `direction` is `up`,
    `down` or `bent`. Correlated genes have similar shares, so a driver need not be a cause.
    """
    empty = pd.DataFrame(columns=["protein", "group", "gene_set", "gene", "share", "direction"])
    return stored(mdata, key, PROTEINS).get("drivers", empty).reset_index(drop=True)


def predictions(mdata: Any, protein: str, *, key: str | None = None) -> pd.DataFrame:
    """Return each tested cell's `group`, and a protein's `observed` and held-out `predicted` value."""
    return read_predictions(mdata, key, protein)


def fab_summary(adata: AnnData, key: str | None = None) -> pd.Series:
    """Return the linking model of a FAB result, what the features explained, and the hits gained and lost."""
    return pd.Series(stored(adata, key, FAB)["linking"], dtype=object)


def trace(result: AnnData) -> pd.DataFrame:
    """Return the sizes of a factorisation's `signal` and `noise`, by modality, chain and sweep."""
    return read_trace(result)


def hits(
    adata: Any = None, sets: Sequence[str] | Mapping[str, Any] | None = None, *, alpha: float = 0.05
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
    """
    if sets is None and isinstance(adata, Mapping):
        adata, sets = None, adata
    if sets is None:
        sets = [key for key in getattr(adata, "uns", ()) if key == "moranI" or method_of(adata, key) in TESTS]
    sources = sets if isinstance(sets, Mapping) else {key: key for key in np.atleast_1d(sets).tolist()}
    if not sources:
        raise ValueError("There is nothing to compare. Run a test first, or pass sets.")
    found: dict[str, set[Any]] = {}
    for label, source in sources.items():
        parts = read_hits(adata, source, alpha)
        found |= {
            f"{label}: {part}" if len(parts) > 1 else str(label): names for part, names in parts.items()
        }
    return found


def power(adata: Any, key: str | None = None) -> pd.DataFrame:
    """Return a table like that of `simulate.power_study`.

    Parameters
    ----------
    adata
        An object on which `tl.spatial_power` or `tl.protein_power` has run. After `tl.fab_pvalues`, it is
        the power of one test by effect size, with the shifts of the genes that have a classical p below 0.05.
    key
        The study's `key_added`, or that of the test that it is about; by default, the only study.
    """
    studies = [name for name in getattr(adata, "uns", ()) if method_of(adata, name) == POWER]
    key = resolve_key(adata, studies[0] if key is None and len(studies) == 1 else key, *TESTS, POWER)
    if (method := method_of(adata, key)) == FAB:
        # Choosing genes by their FAB p-values would favour those whose shift happened to point right.
        table = any_table(adata, key).dropna(subset="pval")
        table = table[table["classical_pval"] <= max(0.05, table["classical_pval"].min())]
        shifts = (table["shift"] * np.sign(table["effect"])).to_numpy()
        return power_by_effect(shifts, table["df"].median(), stored(adata, key, FAB)["params"]["alpha"])
    if method != POWER and (key := f"{key}_power") not in studies:
        tool = "protein_power" if method == PROTEINS else "spatial_power"
        raise KeyError(f"There is no power study under {key!r}. Run ft.tl.{tool} first.")
    return any_table(adata, key)


def importance(adata: AnnData, key: str | None = None) -> pd.DataFrame:
    """Return genes x (x, y, xy): by how many per cent shuffling each raises a learner's held-out error."""
    return read_importance(adata, resolve_key(adata, key, SPATIAL))


def module_scores(adata: AnnData, key: str | None = None) -> pd.DataFrame:
    """Return each tested spot's `slide`, `x` and `y`, and its score for each of `tl.spatial_modules`."""
    scores = read_module_scores(adata, key)
    where = read_places(adata, read_selection(adata, stored(adata, key, MODULES)["params"]["key"]))
    return where.assign(**{name: column.to_numpy() for name, column in scores.items()})[
        scores.notna().all(axis=1).to_numpy()
    ]


def slides(adata: AnnData, key: str = "svg") -> pd.DataFrame:
    """Return each tested slide's number of spots, the kind of its values, and how depth was handled."""
    return read_record(adata, key)["slides"].set_index("slide")


def null_pvalues(adata: Any, key: str | None = None) -> pd.DataFrame:
    """Return genes x shuffles from `tl.null_pvalues`; there are no columns if that has not run."""
    key = resolve_key(adata, key, *METHODS)
    if method_of(adata, key) != SPATIAL:
        return pd.DataFrame()
    return pd.DataFrame(read_null(adata, key), adata.var_names.rename("gene"), copy=True)


def expression_maps(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    key: str = "svg",
    library_id: str | Sequence[str] | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Return genes' expression at each tested spot, as observed and as fitted.

    The fit is the null model plus the gene's smoothed residuals, at the scale that best predicts each
    spot from the others.

    Parameters
    ----------
    adata
        An object on which `tl.spatial_variable_genes` has run.
    genes
        Their names.
    key
        That run's `key_added`.
    library_id
        The slides to read; by default, all that were tested.
    n_jobs
        The number of threads; by default, all cores that the process may use.

    Returns
    -------
    One row for each gene and spot, indexed by spot, with `gene`, `slide`, `x`, `y`, `observed` and
    `fitted`. Counts are scaled to the slide's mean depth; other values keep their units.
    """
    names = list(dict.fromkeys([genes] if isinstance(genes, str) else genes))
    if not names:
        raise ValueError("genes is empty. Pass at least one name from adata.var_names.")
    adata = readable(adata)
    columns = [_position(adata, name) for name in names]
    reader = SlideReader(adata, read_selection(adata, key))
    labels = [label for label in slides(adata, key).index if label in reader.labels]
    if library_id is not None:
        chosen = list(dict.fromkeys(map(str, np.atleast_1d(np.asarray(library_id, object)))))
        if unknown := [label for label in chosen if label not in labels]:
            raise KeyError(f"library_id={unknown[0]!r} is not a tested slide. Choose from {labels}.")
        labels = chosen

    parts = []
    with threads(n_jobs) as pool:
        for code, label in enumerate(labels):
            data = reader.read(label)
            slide = prepare_slide(data, pool)
            (x, y), spots = (
                data.coordinates[slide.rows, :2].T,
                adata.obs_names[reader.rows(label)[slide.rows]],
            )
            for gene, (observed, fitted) in enumerate(
                pool.map(partial(expression_map, data, slide), columns)
            ):
                part = {"gene": gene, "slide": code, "x": x, "y": y, "observed": observed, "fitted": fitted}
                parts.append(pd.DataFrame(part, spots))
    table = pd.concat(parts)
    table["gene"] = pd.Categorical.from_codes(table["gene"], names)
    table["slide"] = pd.Categorical.from_codes(table["slide"], labels)
    return table


def _position(adata: AnnData, gene: str) -> int:
    require_key("genes", gene, "var_names", adata.var_names)
    positions = np.flatnonzero(adata.var_names == gene)
    if len(positions) > 1:
        raise ValueError(
            f"{len(positions)} genes are called {gene!r}. Call adata.var_names_make_unique() first."
        )
    return int(positions[0])

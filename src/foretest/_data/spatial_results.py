"""How the results of the spatial test lie in an AnnData object. `docs/results.md` describes it."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from foretest._data.annotations import read_mask
from foretest._data.slides import Selection
from foretest.spatial.scan import STATUSES
from foretest.spatial.study import Study
from foretest.stats.fdr import Correction, qvalues
from foretest.stats.tails import to_pvalues

_METHOD = "spatial_variable_genes"
_PER_SLIDE = ("pval", "neglog10p", "qval", "r2", "scale", "status")
_COLUMNS = ("pval", "neglog10p", "qval", "significant", "r2", "scale", "n_slides", "status")
_ARRAYS = ("scale_neglog10p", "null_pval", *(f"slide_{field}" for field in _PER_SLIDE))


def check_key(adata: AnnData, key: str) -> None:
    """Refuse a key that would not survive saving, or that holds something else."""
    if not isinstance(key, str) or not key or "/" in key:
        raise ValueError(f"key_added={key!r} cannot be saved. Pass a name without '/'.")
    if key in adata.uns and not _is_ours(adata, key):
        raise ValueError(
            f"adata.uns[{key!r}] holds something that foretest did not write. Pass another key_added."
        )


def writable_copy(adata: AnnData) -> AnnData:
    """Copy an object, also one that is backed by a file."""
    return adata.to_memory(copy=True) if adata.isbacked else adata.copy()


def write_results(
    adata: AnnData, key: str, study: Study, selection: Selection, correction: Correction, alpha: float
) -> None:
    """Replace all that an earlier run wrote under `key`."""
    columns = _evidence(study.log_p, correction) | {"r2": study.r2, "scale": study.length_scale}
    columns |= {
        "significant": columns["qval"] <= alpha,
        "status": pd.Categorical.from_codes(study.status, STATUSES),
    }
    arrays = {
        "scale_neglog10p": -np.hstack([slide.result.log_p_by_width for slide in study.slides]) / np.log(10)
    }
    if selection.library_key is not None:
        slides = [_evidence(slide.result.log_p, correction) for slide in study.slides]
        arrays |= {
            f"slide_{field}": np.column_stack([slide[field] for slide in slides]) for field in slides[0]
        }
        arrays |= {"slide_r2": study.by_slide("r2"), "slide_scale": study.by_slide("length_scale")}
        arrays["slide_status"] = study.by_slide("status").astype(np.int8)
        columns["n_slides"] = (arrays["slide_qval"] <= alpha).sum(1)

    is_masked = not selection.mask_obs.all()
    params = vars(selection) | {"mask_obs": f"{key}_mask" if is_masked else None, "correction": correction}
    record = {
        "method": _METHOD,
        "params": {name: value for name, value in params.items() if value is not None}
        | {"alpha": float(alpha)},
        "slides": _table(
            [(s.label, s.n_spots, s.values, s.depth) for s in study.slides], "slide n_spots values depth"
        ),
        "scales": _table(
            [(s.label, width) for s in study.slides for width in s.result.widths], "slide width"
        ),
    }
    var = adata.var.drop(columns=[f"{key}_n_slides"] if _is_ours(adata, key) else [], errors="ignore")
    var = var.assign(**{f"{key}_{name}": columns[name] for name in _COLUMNS if name in columns})

    _remove_stale(adata, key)
    adata.var = var
    for name, array in arrays.items():
        adata.varm[f"{key}_{name}"] = array
    if is_masked:
        adata.obs[f"{key}_mask"] = selection.mask_obs
    adata.uns[key] = record


def write_null(adata: AnnData, key: str, pvalues: np.ndarray) -> None:
    """Store genes x shuffles."""
    adata.varm[f"{key}_null_pval"] = pvalues


def read_null(adata: AnnData, key: str) -> np.ndarray | None:
    """Return genes x shuffles, if they were computed."""
    read_record(adata, key)
    return adata.varm.get(f"{key}_null_pval")


def read_record(adata: AnnData, key: str) -> dict[str, Any]:
    """Return what `uns` holds of a run."""
    if not _is_ours(adata, key) or f"{key}_pval" not in adata.var:
        found = [name for name in adata.uns if name != key and _is_ours(adata, name)]
        remedy = f"Pass one of {found}." if found else "Run ft.tl.spatial_variable_genes(adata) first."
        raise KeyError(f"key={key!r} names no foretest result in this object. {remedy}")
    return dict(adata.uns[key])


def read_selection(adata: AnnData, key: str) -> Selection:
    """Return the inputs of a stored run."""
    params = read_record(adata, key)["params"]
    optional = {name: params.get(name) for name in ("library_key", "size_factors", "layer")}
    covariates = [str(name) for name in params["covariates"]]
    mask = read_mask(adata, "obs", params.get("mask_obs"))
    return Selection(params["spatial_key"], covariates=covariates, mask_obs=mask, **optional)


def read_table(adata: AnnData, key: str) -> pd.DataFrame:
    """Return one row for each gene, in the order of `var`."""
    read_record(adata, key)
    names = {f"{key}_{name}": name for name in _COLUMNS if f"{key}_{name}" in adata.var}
    return adata.var[list(names)].rename(columns=names).rename_axis("gene")


def read_slide_table(adata: AnnData, key: str) -> pd.DataFrame:
    """Return one row for each gene and slide."""
    record = read_record(adata, key)
    if "library_key" not in record["params"]:
        raise ValueError(
            f"per_slide=True, but the run under key={key!r} had no library_key. Rerun it with one."
        )
    labels = list(record["slides"]["slide"])
    table = pd.DataFrame(
        {field: np.asarray(adata.varm[f"{key}_slide_{field}"]).ravel() for field in _PER_SLIDE},
        adata.var_names.repeat(len(labels)).rename("gene"),
    )
    table.insert(0, "slide", pd.Categorical(labels * adata.n_vars, labels))
    table.insert(4, "significant", table["qval"].to_numpy() <= record["params"]["alpha"])
    return table.assign(status=pd.Categorical.from_codes(table["status"], STATUSES))


def _is_ours(adata: AnnData, key: str) -> bool:
    record = adata.uns.get(key)
    return isinstance(record, dict) and str(record.get("method")) == _METHOD


def _remove_stale(adata: AnnData, key: str) -> None:
    if _is_ours(adata, key):
        for name in _ARRAYS:
            adata.varm.pop(f"{key}_{name}", None)
        if "mask_obs" in adata.uns[key]["params"]:
            adata.obs = adata.obs.drop(columns=f"{key}_mask", errors="ignore")


def _evidence(log_p: np.ndarray, correction: Correction) -> dict[str, Any]:
    pvalues = to_pvalues(log_p)
    return {"pval": pvalues, "neglog10p": -log_p / np.log(10), "qval": qvalues(pvalues, correction)}


def _table(rows: list[tuple[Any, ...]], columns: str) -> pd.DataFrame:
    # Plain objects: some versions of anndata refuse to write pandas 3's own string type.
    table = pd.DataFrame(rows, pd.Index(map(str, range(len(rows))), object), columns.split())
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), object))

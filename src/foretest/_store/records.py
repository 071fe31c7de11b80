"""What each tool may write, and in which form. `docs/results.md` describes it for users.

A result is a *record* in `uns[key]` and some *entries* in `var`, `obsm` and the like. The record lists its
entries, so nothing else is ever read, replaced or removed as part of it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from foretest._inputs.containers import in_memory
from foretest._stats.status import Status


class Place(NamedTuple):
    """Where an entry lies."""

    modality: str
    """Empty for the object itself."""
    slot: str
    name: str

    def holder(self, data: Any) -> Any:
        """Return the object or its modality; `None` if that is gone."""
        return getattr(data, "mod", {}).get(self.modality) if self.modality else data

    def is_in(self, data: Any) -> bool:
        """Whether the object has an entry here."""
        holder = self.holder(data)
        return holder is not None and self.name in getattr(holder, self.slot)

    def values(self, data: Any) -> Any:
        """Return the entry."""
        return in_memory(getattr(self.holder(data), self.slot)[self.name])

    def __str__(self) -> str:
        return f"{f'mdata[{self.modality!r}]' if self.modality else 'adata'}.{self.slot}[{self.name!r}]"


@dataclass(frozen=True, eq=False)
class Layout:
    """The form of one tool's results."""

    method: str
    default_key: str
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each slot, the entries whose names users rely on."""
    signature: tuple[str, ...] = ()
    """Fields that every result has, and that no one else would write together."""
    statuses: tuple[str, ...] = ()
    """A status is stored as its position here, so the order must never change."""

    def places(self, key: str, modality: str = "") -> list[tuple[str, Place]]:
        """Return each field with the place that it has under `key`."""
        return [
            (name, Place(modality, slot, entry_name(key, name)))
            for slot, names in self.fields.items()
            for name in names
        ]

    def status_codes(self, status: np.ndarray) -> np.ndarray:
        """Turn each `Status` into its stored position."""
        positions = pd.Index(self.statuses).get_indexer([each.label for each in Status])
        return np.asarray(positions.astype(np.int8)[status])

    def status_column(self, codes: np.ndarray) -> pd.Categorical:
        """Turn stored positions into labels."""
        return pd.Categorical.from_codes(codes, pd.Index(self.statuses, object))


_EVIDENCE = ("pval", "neglog10p", "qval")
SLIDE_FIELDS = (*_EVIDENCE, "r2", "fold_change", "scale", "status")
_FAB_FIELDS = (
    "effect", "se", "df", *_EVIDENCE, "significant", "classical_pval", "classical_qval", "shift", "ci_low",
    "ci_high", "status",
)  # fmt: skip
_SPATIAL_FIELDS = (
    *_EVIDENCE, "significant", "r2", "fold_change", "scale", "found_by", "exceeds_controls", "split_spread",
    "n_slides", "status",
)  # fmt: skip

SPATIAL = Layout(
    "spatial_variable_genes",
    "svg",
    {
        "var": _SPATIAL_FIELDS,
        "varm": ("scale_neglog10p", "null_pval", "importance", *(f"slide_{name}" for name in SLIDE_FIELDS)),
    },
    (*_EVIDENCE, "significant", "status"),
    ("tested", "constant", "too few counts", "not detected", "masked", "learner failed", "control"),
)
FAB = Layout(
    "fab_pvalues",
    "fab",
    {"var": _FAB_FIELDS, "varm": _FAB_FIELDS},
    (*_EVIDENCE, "significant", "classical_qval", "status"),
    (
        "tested",
        "no features",
        "constant",
        "too few counts",
        "missing",
        "masked",
        "too few observations",
        "control",
    ),
)
PROTEINS = Layout(
    "protein_predictability",
    "predictability",
    {
        "var": ("qval", "r2", "group", "gene_set", "status", "n_significant"),
        "layers": ("predicted",),
        "obsm": ("predicted",),
    },
    ("qval", "gene_set", "n_significant"),
)
IMPUTATION = Layout(
    "impute_proteins",
    "protein_imputed",
    {"obsm": ("",), "obs": ("novelty", "is_novel")},
    ("", "novelty", "is_novel"),
)
MODULES = Layout("spatial_modules", "module", {"var": ("", "membership"), "obsm": ("scores",)})
ENRICHMENT = Layout("enrichment", "enrichment")
POWER = Layout("power_study", "svg_power")
FACTORS = Layout("factorize", "factorize")

TESTS = (SPATIAL, PROTEINS, FAB)
LAYOUTS = (*TESTS, IMPUTATION, MODULES, ENRICHMENT, POWER, FACTORS)


def entry_name(key: str, name: str) -> str:
    """Prefix a field with the key. The empty field is the key itself."""
    return f"{key}_{name}" if name else key


def layout_of(data: Any, key: str) -> Layout | None:
    """Return the layout of what is under `key`, if one of our tools wrote it."""
    record = data.uns.get(key)
    method = str(record.get("method")) if isinstance(record, Mapping) else None
    return next((layout for layout in LAYOUTS if layout.method == method), None)


def listed_entries(data: Any, key: str, layout: Layout, record: Mapping[str, Any]) -> dict[str, Place]:
    """Return the place of each field that a record wrote and the object still has."""
    if "entries" in record:
        rows = zip(*(record["entries"][name].tolist() for name in ("field", *Place._fields)), strict=True)
        places = [(name, Place(*place)) for name, *place in rows]
    elif "version" in record:
        places = []
    else:
        # Records of 0.1.0 and 0.2.0 have no list, and their names were fixed.
        params = record["params"]
        has_modalities = hasattr(data, "mod")
        places = layout.places(key, params.get("protein_mod", "") if has_modalities else "")
        # Under another key, a mask of that name may have been the user's own.
        if "mask_obs" in params and key == layout.default_key:
            places.append(("mask", Place(params["rna_mod"] if has_modalities else "", "obs", f"{key}_mask")))
    return {name: place for name, place in places if place.is_in(data)}


def tested_shape(data: Any, params: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape of the object, or that of its RNA, since other modalities may come and go."""
    return tuple(getattr(data, "mod", {}).get(params.get("rna_mod"), data).shape)


def storable(table: pd.DataFrame) -> pd.DataFrame:
    """Hold text as plain objects: some versions of anndata refuse to write pandas 3's own string type."""
    table = table.set_axis(pd.Index(map(str, range(len(table))), object))
    text = [name for name, dtype in table.dtypes.items() if dtype.kind not in "biufc" and dtype != "object"]
    return table.astype(dict.fromkeys(text, object)) if text else table


def labels(values: Any, order: list[str]) -> pd.Categorical:
    """Return a column for `obs` or `var` that every version of anndata writes."""
    return pd.Categorical(values, pd.Index(order, object))

"""Cut an AnnData object into the arrays of its slides."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from foretest import _disk
from foretest._data.annotations import (
    as_floats,
    read_covariates,
    read_labels,
    read_mixtures,
    read_size_factors,
    require_few_labels,
    require_key,
)
from foretest._data.features import read_features
from foretest._data.matrix import clean_rows, read_matrix
from foretest._data.stacking import check_not_stacked
from foretest.spatial.slide import DepthModel, SlideData

MOST_SLIDES = 2000

WHOLE_OBJECT = "all"
"""The label of the one slide that there is without a `library_key`."""


@dataclass(frozen=True)
class Selection:
    """Where in the object the inputs of a spatial test are."""

    spatial_key: str
    library_key: str | None
    covariates: list[str]
    size_factors: str | None
    layer: str | None
    mask_obs: np.ndarray
    depth_model: DepthModel = "curve"
    controls: np.ndarray | None = None
    """Marks negative controls beyond those that are recognised."""


class SlideReader:
    """Checks the annotations at once, and reads one slide's values at a time."""

    def __init__(self, adata: AnnData, selection: Selection, coordinates: np.ndarray | None = None) -> None:
        """`coordinates` take the place of those in `obsm`."""
        self._adata, self._selection = adata, selection
        self.features = read_features(adata, selection.controls)
        self._coordinates = (
            _read_coordinates(adata, selection.spatial_key) if coordinates is None else coordinates
        )
        located = selection.mask_obs & np.isfinite(self._coordinates @ np.ones(self._coordinates.shape[1]))
        self.n_unlocated = int(selection.mask_obs.sum() - located.sum())
        self._rows = rows = np.flatnonzero(located)
        if not len(rows):
            raise ValueError(
                f"obsm[{selection.spatial_key!r}] is NaN for every selected spot. Check spatial_key."
            )
        self._size_factors = read_size_factors(adata, selection.size_factors, rows)
        self._mixtures = read_mixtures(adata, selection.covariates, rows)
        others = [key for key in selection.covariates if key not in self._mixtures]
        self._levels, self._covariates = read_covariates(adata, others, rows)
        self._members = {WHOLE_OBJECT: np.arange(len(rows))}
        if selection.library_key is not None:
            codes, labels = read_labels(adata, "library_key", selection.library_key, rows)
            require_few_labels("library_key", selection.library_key, len(labels), MOST_SLIDES)
            groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
            self._members = dict(zip(labels, groups, strict=True))
        self._matrix = read_matrix(adata, selection.layer)

    @property
    def n_spots(self) -> int:
        """The selected spots that have coordinates."""
        return len(self._rows)

    @property
    def labels(self) -> list[str]:
        """The slides that have selected spots."""
        return list(self._members)

    @property
    def has_small_slides(self) -> bool:
        """Whether there are several slides, and each is small enough to send to a worker whole."""
        entries = np.diff(self._matrix.indptr)
        return len(self._members) > 1 and all(
            8 * entries[self.rows(label)].sum() <= _disk.MEMORY_BYTES for label in self._members
        )

    def rows(self, label: str) -> np.ndarray:
        """Return the positions in `obs` of a slide's spots."""
        return self._rows[self._members[label]]

    def read(self, label: str) -> SlideData:
        """Return a slide's arrays."""
        members, rows = self._members[label], self.rows(label)
        given = self._size_factors
        return SlideData(
            label,
            clean_rows(self._matrix, rows, self._adata, self._selection.layer),
            self.features.is_gene,
            not (self.features.is_gene | self.features.is_control).all(),
            self._coordinates.take(rows, axis=0),
            self._levels[members],
            self._covariates.take(members, axis=0),
            [table.take(members, axis=0) for table in self._mixtures.values()],
            given[members] if isinstance(given, np.ndarray) else None if given is None else "auto",
            self._selection.depth_model,
        )

    def __iter__(self) -> Iterator[SlideData]:
        return map(self.read, self._members)

    def check_not_stacked(self) -> None:
        """Refuse slides or fields that lie on top of each other. The first slide stands for all."""
        selection = self._selection
        allowed_for = [*selection.covariates, selection.library_key or ""]
        rows = self.rows(self.labels[0])
        check_not_stacked(self._adata, self._coordinates, rows, selection.spatial_key, allowed_for)


def read_places(adata: AnnData, selection: Selection) -> pd.DataFrame:
    """Return each spot's slide, x and y."""
    x, y = _read_coordinates(adata, selection.spatial_key)[:, :2].T
    slide = (
        WHOLE_OBJECT
        if selection.library_key is None
        else adata.obs[selection.library_key].astype(str).to_numpy()
    )
    return pd.DataFrame({"slide": slide, "x": x, "y": y}, adata.obs_names)


def simulated_slide(counts: sparse.csr_array, coordinates: np.ndarray, is_planted: np.ndarray) -> AnnData:
    """Wrap a simulation as other tools take it."""
    adata = AnnData(sparse.csr_matrix(counts), obsm={"spatial": coordinates})
    adata.var["planted"] = is_planted
    return adata


def _read_coordinates(adata: AnnData, key: str) -> np.ndarray:
    if not len(adata.obsm):
        raise KeyError(
            f"adata.obsm is empty, so there are no coordinates. Store x and y in adata.obsm[{key!r}]."
        )
    require_key("spatial_key", key, "obsm", adata.obsm)
    coordinates = as_floats("spatial_key", key, adata.obsm[key])
    if coordinates.shape[1:] not in ((2,), (3,)):
        raise ValueError(
            f"spatial_key={key!r} has shape {coordinates.shape}. Pass an entry with 2 or 3 columns."
        )
    if np.isinf(coordinates).any():
        raise ValueError(
            f"spatial_key={key!r} holds infinite coordinates. Set them to NaN to leave those spots out."
        )
    return coordinates

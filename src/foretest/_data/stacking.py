"""Notice slides or fields of view that share one frame of coordinates, and so lie on top of each other."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree

logger = logging.getLogger(__name__)

_SLIDE_WORDS = re.compile("slide|section|slice|sample|library|batch|fov|field|region|roi|donor|patient", re.I)
_MAX_SPOTS = 10_000
"""For speed: of a larger slide, only a strip across the middle is looked at."""
_MIXED = 0.3
"""Groups overlap if more spots than this have their nearest neighbour in another. Two equal ones give 0.5 or
more, and fields that only share their margins stay far below."""
_CLOSEST = 0.05
_MIN_CLOSEST = 10


def check_not_stacked(
    adata: AnnData, coordinates: np.ndarray, rows: np.ndarray, spatial_key: str, allowed_for: Collection[str]
) -> None:
    """Raise if the `rows` of one slide are several on top of each other, and warn if they may be.

    Real cells and spots keep their distance. So if the closest pairs all join two groups of a column, and are
    far closer than any within a group, the groups cannot be one tissue.
    """
    columns = [
        name
        for name, column in adata.obs.items()
        if name not in allowed_for
        and not pd.api.types.is_float_dtype(column)
        and (_SLIDE_WORDS.search(str(name)) or isinstance(column.dtype, pd.CategoricalDtype))
    ]
    x = coordinates[rows, 0]
    if len(rows) > _MAX_SPOTS:
        sample = x[:: len(rows) // _MAX_SPOTS]
        low, high = np.quantile(sample, 0.5 + np.array([-0.5, 0.5]) * _MAX_SPOTS / len(rows))
        rows = rows[(x >= low) & (x <= high)]
    if len(rows) < 4 * _MIN_CLOSEST:
        return
    points = coordinates[rows]
    suspects = {name: pd.factorize(adata.obs[name].iloc[rows]) for name in columns}
    suspects = {name: (codes, labels) for name, (codes, labels) in suspects.items() if 1 < len(labels) < len(rows) / 5}
    if suspects:
        distances, nearest = KDTree(points).query(points, 2)
        # Of two spots in one place, either may come first.
        neighbour = np.where(nearest[:, 0] == np.arange(len(rows)), nearest[:, 1], nearest[:, 0])
        libraries = adata.uns.get("spatial")
        doubts = []
        for name, (codes, labels) in suspects.items():
            is_mixed, is_named = codes != codes[neighbour], bool(_SLIDE_WORDS.search(str(name)))
            # Joined objects keep each slide's rows together, and cell types are not sorted so.
            is_joined = np.count_nonzero(np.diff(codes)) < 2 * len(labels)
            if is_mixed.mean() < _MIXED or not (is_named or is_joined):
                continue
            are_libraries = isinstance(libraries, dict) and set(map(str, labels)) <= set(libraries)
            if are_libraries or _collide(points, codes, distances[:, 1], is_mixed):
                raise ValueError(_message(adata, str(name), spatial_key, "lie"))
            if is_named and is_joined:
                doubts.append(str(name))
        if doubts:
            logger.warning(_message(adata, doubts[0], spatial_key, "may lie"))
            return
    ordered = points[np.lexsort(points.T)]
    if (repeats := (np.diff(ordered, axis=0) == 0).all(1).mean()) > _MIXED / 2:
        logger.warning(
            "%.0f%% of the spots repeat another's position in obsm[%r]. If these are several slides, name "
            "their column of obs as library_key.",
            100 * repeats,
            spatial_key,
        )


def _collide(points: np.ndarray, codes: np.ndarray, distance: np.ndarray, is_mixed: np.ndarray) -> bool:
    closest = np.argsort(distance)[: max(int(_CLOSEST * len(distance)), 2 * _MIN_CLOSEST)]
    # Even if the groups were thrown together by chance, this many of the closest pairs would lie within one.
    by_chance = len(closest) / 2 * np.square(np.bincount(codes + 1) / len(codes)).sum()
    apart = np.column_stack([points, codes * 4 * np.ptp(points)])
    own = KDTree(apart).query(apart, [2])[0][:, 0]
    within = np.count_nonzero(own <= distance[closest].max()) / 2
    is_clear = by_chance >= _MIN_CLOSEST / 2 and within < by_chance / 10
    # With many groups few pairs lie within one, so the gap between the two kinds of pair must decide.
    is_exact = distance[closest].max() < np.quantile(own, 0.002) / 3
    return bool(is_mixed[closest].mean() > 0.9 and distance[closest].max() < np.median(own) / 2 and (is_clear or is_exact))


def _message(adata: AnnData, column: str, spatial_key: str, verb: str) -> str:
    whole = ", or spatial_key='spatial_fov' for the positions on the whole slide" if "spatial_fov" in adata.obsm else ""
    return (
        f"The groups of obs[{column!r}] {verb} on top of each other in obsm[{spatial_key!r}]. Pass "
        f"library_key={column!r} to test each on its own{whole}. If they are aligned to one tissue on purpose, "
        f"pass covariates={column!r}."
    )

"""Notice slides or fields of view that share one frame of coordinates, and so lie on top of each other."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import special
from scipy.spatial import KDTree

logger = logging.getLogger(__name__)

_SLIDE_WORDS = re.compile(
    "slide|section|slice|sample|library|batch|fov|field|region|roi|puck|donor|patient|subject|animal|mouse"
    "|replicate|orig.ident|dataset|experiment",
    re.I,
)
_MAX_SPOTS = 10_000
"""For speed: of a larger slide, only a strip across the middle is looked at."""
_MIXED = 0.3
"""Groups overlap if more spots than this have their nearest neighbour in another. Two equal ones give 0.5 or
more, and fields that only share their margins stay far below."""
_CLOSEST = 0.05
_MIN_CLOSEST = 20
_CHANCE = 1e-6
"""Limit: how often groups that are mixed at random may be refused."""


def check_not_stacked(
    adata: AnnData, coordinates: np.ndarray, rows: np.ndarray, spatial_key: str, allowed_for: Collection[str]
) -> None:
    """Raise if the `rows` of one slide are several on top of each other, and warn if they may be."""
    if len(rows) > _MAX_SPOTS:
        x = coordinates[rows, 0]
        low, high = np.quantile(
            x[:: len(rows) // _MAX_SPOTS], 0.5 + np.array([-0.5, 0.5]) * _MAX_SPOTS / len(rows)
        )
        rows = rows[(x >= low) & (x <= high)]
    if len(rows) < 2 * _MIN_CLOSEST:
        return
    points, doubts = coordinates[rows], []
    suspects = _suspects(adata.obs.drop(columns=list(allowed_for), errors="ignore"), rows)
    if suspects:
        distances, nearest = KDTree(points).query(points, 2)
        # Of two spots in one place, either may come first.
        neighbour = np.where(nearest[:, 0] == np.arange(len(rows)), nearest[:, 1], nearest[:, 0])
    for name, codes, labels, is_likely in suspects:
        if np.mean(codes != codes[neighbour]) < _MIXED:
            continue
        libraries = adata.uns.get("spatial")
        are_libraries = isinstance(libraries, dict) and set(map(str, labels)) <= set(libraries)
        if are_libraries or _collide(points, codes, distances[:, 1], neighbour):
            raise ValueError(_message(adata, name, spatial_key, "lie"))
        if is_likely:
            doubts.append(name)
    ordered = points[np.lexsort(points.T)]
    if doubts:
        logger.warning(_message(adata, doubts[0], spatial_key, "may lie"))
    elif (repeats := (np.diff(ordered, axis=0) == 0).all(1).mean()) > _MIXED / 2:
        logger.warning(
            "%.0f%% of the spots repeat another's position in obsm[%r]. If these are several slides, name "
            "their column of obs as library_key.",
            100 * repeats,
            spatial_key,
        )


def _suspects(obs: pd.DataFrame, rows: np.ndarray) -> list[tuple[str, np.ndarray, pd.Index, bool]]:
    """Return the columns that could name slides, the finest first, and whether both signs of that agree.

    One sign is the name. The other is that joined objects keep each slide's rows together.
    """
    found = []
    for name, column in obs.items():
        is_named = bool(_SLIDE_WORDS.search(str(name)))
        if pd.api.types.is_numeric_dtype(column) and not is_named:
            continue
        codes, labels = pd.factorize(column.iloc[rows], use_na_sentinel=False)
        is_joined = bool(np.count_nonzero(np.diff(codes)) < 2 * len(labels))
        if 1 < len(labels) < len(rows) / 5 and (is_named or is_joined):
            found.append((str(name), codes, labels, is_named and is_joined))
    return sorted(found, key=lambda suspect: (not suspect[3], -len(suspect[2])))


def _collide(points: np.ndarray, codes: np.ndarray, distance: np.ndarray, neighbour: np.ndarray) -> bool:
    """Whether the groups' spots come closer to each other than those of one tissue can.

    Real cells and spots keep their distance. So in a stack the closest pairs join two groups, even though
    the groups of one tissue would be mixed by chance at most.
    """
    closest = np.argsort(distance)[: max(int(_CLOSEST * len(distance)), _MIN_CLOSEST)]
    apart = np.column_stack([points, codes * 4 * np.ptp(points)])
    own_distance = KDTree(apart).query(apart, [2])[0][:, 0]
    reach = distance[closest].max()
    if reach >= np.median(own_distance) / 2:
        return False
    # Most pairs are listed from both ends.
    within = np.count_nonzero(codes[closest] == codes[neighbour[closest]]) / 2
    by_chance = len(closest) / 2 * np.square(np.bincount(codes) / len(codes)).sum()
    is_clear = within < by_chance / 2 and special.pdtr(within, by_chance) < _CHANCE
    # Among many groups few pairs lie within one, so the gap between the two kinds of pair must decide.
    return bool(is_clear or reach < own_distance.min() / 3)


def _message(adata: AnnData, column: str, spatial_key: str, verb: str) -> str:
    whole = (
        ", or spatial_key='spatial_fov' for the positions on the whole slide"
        if "spatial_fov" in adata.obsm
        else ""
    )
    return (
        f"The groups of obs[{column!r}] {verb} on top of each other in obsm[{spatial_key!r}]. Pass "
        f"library_key={column!r} to test each on its own{whole}, or choose one with mask_obs. If they are "
        f"aligned to one tissue on purpose, pass covariates={column!r}."
    )

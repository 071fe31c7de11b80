"""A frame for the spots that does not depend on how the slide was turned, scaled or sorted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

FINEST_WIDTH = 0.8
"""Width of the narrowest kernel, in spot spacings."""

_CELLS_PER_AXIS = 2**20
_GAP_SLICES = 16
_GAP_SPACINGS = 20
"""An empty stretch of this many distances between neighbours separates two pieces of tissue."""
_NEIGHBOUR = 4
_PROBES = 1000
_SLAB_SPOTS = 20_000


@dataclass(frozen=True)
class Geometry:
    """Spots along their principal axes, sorted so that neighbours are close in memory."""

    order: np.ndarray
    """The input row of each spot."""
    positions: np.ndarray
    """Three rows of non-negative coordinates, in spot spacings; the first is 0 on a flat slide."""
    dimensions: int
    spacing: float
    """The side of the square or cube that a typical spot has to itself, in the input's units."""
    extent: float
    """Length of the tissue, in spot spacings."""


def ball_volume(dimensions: int) -> float:
    """Return the volume of a ball of radius 1."""
    return (2.0, np.pi, 4 * np.pi / 3)[dimensions - 1]


def cell_keys(cells: np.ndarray) -> np.ndarray:
    """Give each grid cell a number, row by row, with room for offsets on each side."""
    return np.asarray((cells[0] << 42) + (cells[1] << 21) + cells[2])


def grid_cells(positions: np.ndarray, side: float) -> np.ndarray:
    """Return the cell of a grid that holds each position."""
    return (positions * (1 / side)).astype(np.int64)


def arrange(coordinates: np.ndarray) -> Geometry:
    """Build the frame from spots x 2 or 3 finite coordinates, not all equal."""
    aligned = _along_principal_axes(_with_short_gaps(coordinates))
    along = np.sort(aligned[-1])
    spacing = _spacing(aligned, along)
    aligned /= spacing
    low, middle, high = _quantiles(along, [0.02, 0.5, 0.98]) / spacing
    # Keeps the keys of a stray, far-away spot within 64 bits.
    reach = _CELLS_PER_AXIS * FINEST_WIDTH / 4
    aligned[-1] -= middle
    np.clip(aligned, -reach, reach, out=aligned)
    positions = np.zeros((3, len(coordinates)))
    # The odd margin keeps the spots of a lattice off the cell borders, where rounding would decide.
    positions[-len(aligned) :] = aligned - aligned.min(1, keepdims=True) + 0.1234567
    order = _row_by_row(positions)
    extent = min((high - low) / 0.96, 2 * reach)
    return Geometry(order, positions.take(order, axis=1), len(aligned), spacing, float(extent))


def _with_short_gaps(coordinates: np.ndarray) -> np.ndarray:
    """Return a row for each axis, in which no empty stretch is longer than the largest piece of tissue.

    Otherwise the distance between pieces, and not the tissue, would set the kernels' widths.
    """
    axes = np.array(coordinates.T, dtype=float, order="C")
    # A gap that is longer than a piece leaves a slice empty, unless there are very many pieces.
    sample = axes[:, :: 1 + len(coordinates) // _SLAB_SPOTS]
    if all(
        np.histogram(part, _GAP_SLICES, (axis.min(), axis.max()))[0].all()
        for axis, part in zip(axes, sample, strict=True)
    ):
        return axes
    places = np.unique(coordinates, axis=0)
    far = _GAP_SPACINGS * _neighbour_distance(places, places[:: 1 + len(places) // _PROBES])
    positions = [np.unique(axis) for axis in axes]
    pieces = [np.split(along, np.flatnonzero(np.diff(along) > far) + 1) for along in positions]
    longest = max(far, *(piece[-1] - piece[0] for each in pieces for piece in each))
    for axis, along in zip(axes, positions, strict=True):
        gaps = np.diff(along, prepend=along[0])
        if gaps.max() > longest:
            axis[:] = np.cumsum(np.minimum(gaps, longest))[np.searchsorted(along, axis)]
    return axes


def _along_principal_axes(centred: np.ndarray) -> np.ndarray:
    """Turn a row for each axis into one for each axis along which the spots differ, the longest last."""
    spots = centred.shape[1]
    centred -= centred.mean(1, keepdims=True)
    covariance = centred @ centred.T
    # Rounding stops floating-point noise from choosing the axes of a symmetric array.
    axes = np.linalg.eigh(np.round(covariance / np.trace(covariance), 7))[1]
    aligned = axes.T @ centred
    squares = aligned * aligned
    spread = squares.sum(1)
    leans_back = np.einsum("ij,ij->i", squares, aligned) < -1e-7 * spread**1.5 / np.sqrt(spots)
    aligned[leans_back] *= -1
    # Beside the bulk of the spots and not their spread, which one stray spot can make as large as it likes.
    sample = np.unique(aligned[-1, :: 1 + spots // _PROBES])
    bulk = np.ptp(_quantiles(sample, [0.1, 0.9])) or np.ptp(aligned[-1])
    return aligned[np.sqrt(spread / spots) > 1e-6 * bulk]


def _quantiles(ascending: np.ndarray, shares: list[float]) -> np.ndarray:
    return ascending[np.rint(np.multiply(shares, len(ascending) - 1)).astype(int)]


def _spacing(aligned: np.ndarray, along: np.ndarray) -> float:
    """Measure it in a slab across the middle, chosen by position so that row order does not matter."""
    longest = aligned[-1]
    half = min(_SLAB_SPOTS / len(longest), 1) / 2
    low, high = _quantiles(along, [0.5 - half, 0.5 + half])
    points = aligned[:, (longest >= low) & (longest <= high)].T
    probes = points[np.argsort(points[:, -1])[:: max(1, len(points) // _PROBES)]]
    distance = _neighbour_distance(points, probes)
    if distance == 0:
        points = np.unique(aligned.T, axis=0)
        distance = _neighbour_distance(points, probes)
    dimensions = len(aligned)
    # The median ball out to the k-th neighbour of a random point holds k - 1/3 spots' room.
    return float(distance * (ball_volume(dimensions) / (_NEIGHBOUR - 1 / 3)) ** (1 / dimensions))


def _neighbour_distance(points: np.ndarray, probes: np.ndarray) -> float:
    tree = KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)
    return float(np.median(tree.query(probes, [min(_NEIGHBOUR + 1, len(points))])[0]))


def _row_by_row(positions: np.ndarray) -> np.ndarray:
    rows = grid_cells(positions[:2], FINEST_WIDTH)
    # Within a row, the exact position orders the spots.
    along = (positions[2] * ((2**23 - 1) / positions[2].max())).astype(np.int64)
    return np.argsort((rows[0] << 43) + (rows[1] << 23) + along)

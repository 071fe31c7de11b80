"""Keep labels from covering each other."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes


def spread_apart(wanted: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return centres for boxes of these widths and heights. Each takes the nearest free place, in turn."""
    steps = np.array(
        sorted(np.ndindex(9, 41), key=lambda step: np.hypot(2 * (step[0] - 4), step[1] - 20))
    ) - (4, 20)
    places = wanted.astype(float)
    for box in range(1, len(places)):
        options = wanted[box] + steps * sizes[box] / 2
        collides = (np.abs(options[:, None] - places[:box]) < (sizes[:box] + sizes[box]) / 2).all(2).any(1)
        places[box] = options[collides.argmin()]
    return places


def label_column(
    ax: Axes, points: np.ndarray, names: list[str], corner: tuple[float, float], spacing: float, colour: str
) -> None:
    """List the names downwards from a corner, in the order of their points, with a line to each."""
    for place, point in enumerate(np.argsort(-points[:, 1], kind="stable")):
        is_left = corner[0] < points[point, 0]
        line = {
            "arrowstyle": "-",
            "color": colour,
            "linewidth": 0.4,
            "alpha": 0.6,
            "relpos": (int(is_left), 0.5),
            "shrinkB": 0,
        }
        ax.annotate(
            names[point],
            tuple(points[point]),
            (corner[0], corner[1] - place * spacing),
            va="top",
            fontsize="x-small",
            color=colour,
            arrowprops=line,
        )

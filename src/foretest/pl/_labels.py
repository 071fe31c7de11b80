"""Keep labels from covering each other."""

from __future__ import annotations

import numpy as np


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

"""Colour the spots of a slide: as discs when they are few, and as an image when they are many."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import EllipseCollection

from foretest.spatial.geometry import arrange

MOST_PANELS = 200
PANEL_INCHES = 2.3
_MOST_DISCS = 20_000
_MOST_PIXELS = 400


class SpotPainter:
    """Draws any number of panels of one slide."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        self._xy = np.column_stack([x, y])
        self._low, self._high = np.array([x.min(), y.min()]), np.array([x.max(), y.max()])
        length = (self._high - self._low).max()
        self._spacing = arrange(self._xy).spacing if length else 1.0
        self._pixel = max(2 * self._spacing, length / _MOST_PIXELS)
        column, row = ((self._xy - self._low) / self._pixel).astype(int).T
        self._shape = row.max() + 1, column.max() + 1
        self._pixel_of_spot = row * self._shape[1] + column

    def paint(self, ax: Axes, values: np.ndarray, colours: ScalarMappable) -> None:
        """Draw one value for each spot."""
        if len(values) <= _MOST_DISCS:
            # High values go on top, where they would otherwise be hidden.
            order = np.argsort(values)
            size = max(1.05 * self._spacing, self._pixel / 3)
            discs = EllipseCollection(
                size,
                size,
                0,
                units="xy",
                offsets=self._xy[order],
                offset_transform=ax.transData,
                rasterized=True,
            )
            discs.set(array=values[order], cmap=colours.cmap, norm=colours.norm, linewidth=0)
            ax.add_collection(discs)
        else:
            pixels = self._shape[0] * self._shape[1]
            with np.errstate(invalid="ignore"):
                means = np.bincount(self._pixel_of_spot, values, pixels) / np.bincount(
                    self._pixel_of_spot, None, pixels
                )
            right, bottom = self._low + self._pixel * np.array(self._shape[::-1])
            extent = self._low[0], right, bottom, self._low[1]
            image = ax.imshow(means.reshape(self._shape), extent=extent)
            image.set(cmap=colours.cmap, norm=colours.norm)
        low, high = self._low - self._pixel, self._high + self._pixel
        ax.set(xlim=(low[0], high[0]), ylim=(high[1], low[1]), aspect="equal")
        ax.set_axis_off()

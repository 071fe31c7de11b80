"""Modules on the tissue."""

from __future__ import annotations

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm

from foretest import get
from foretest._data.records import MODULES, resolve_key
from foretest.pl._spots import MOST_PANELS, PANEL_INCHES, SpotPainter
from foretest.pl._style import as_text, chosen, given_axes


def spatial_modules(
    adata: AnnData,
    key: str | None = None,
    *,
    modules: str | Sequence[str] | None = None,
    library_id: str | Sequence[str] | None = None,
    ax: Axes | Sequence[Axes] | np.ndarray | None = None,
) -> np.ndarray:
    """Draw each module's score on the tissue, under its size and its most typical genes.

    Parameters
    ----------
    adata
        An object on which `tl.spatial_modules` has run.
    key
        That run's `key_added`.
    modules
        Their names, such as `"M1"`; by default, all.
    library_id
        The slides to draw; by default, all.
    ax
        Axes to draw on, one for each module and slide; by default, those of a new figure.

    Returns
    -------
    The axes, as modules x slides.
    """
    key = resolve_key(adata, key, MODULES)
    scores, genes = get.module_scores(adata, key), get.results(adata, key)
    names = chosen("modules", modules, list(scores.columns[3:]))
    every_slide = list(scores["slide"].unique())
    slides = chosen("library_id", library_id, every_slide)
    if (count := len(names) * len(slides)) > MOST_PANELS:
        raise ValueError(
            f"That is {count} panels, and the limit is {MOST_PANELS}. Pass modules or a library_id."
        )
    if ax is None:
        columns = min(count, 5 if len(slides) == 1 else len(slides) * max(4 // len(slides), 1), 8)
        rows = -(-count // columns)
        tallness = np.clip(np.ptp(scores["y"]) / (np.ptp(scores["x"]) + 1e-300), 0.4, 1.5)
        size = PANEL_INCHES * columns + 1.0, (PANEL_INCHES * tallness + 0.45) * rows
        grid = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1].ravel()
        for spare in grid[count:]:
            spare.set_axis_off()
        ax = grid[:count]
    axes = given_axes(ax, (len(names), len(slides)), "one for each module and slide")

    colours = ScalarMappable(CenteredNorm(0, np.quantile(scores[names].abs(), 0.99) or 1), "RdBu_r")
    for panels, label in zip(axes.T, slides, strict=True):
        spots = scores[scores["slide"] == label]
        painter = SpotPainter(spots["x"].to_numpy(), spots["y"].to_numpy())
        for panel, name in zip(panels, names, strict=True):
            painter.paint(panel, spots[name].to_numpy(), colours)
            members = genes.index[genes["module"] == name]
            title = f"{name}, {len(members)} gene{'s' * (len(members) != 1)}" + (
                f", {as_text(label, 14)}" if len(every_slide) > 1 else ""
            )
            panel.set_title(f"{title}\n{as_text(', '.join(members[:3]), 28)}", fontsize="small")
    axes[0, 0].figure.colorbar(
        colours, ax=list(axes.flat), label="Module score", shrink=min(0.8, 3 / count**0.8), aspect=15
    )
    return axes

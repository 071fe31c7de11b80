"""Genes on the tissue, observed beside fitted."""

from __future__ import annotations

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize

from foretest import get
from foretest.pl._spots import MOST_PANELS, PANEL_INCHES, SpotPainter
from foretest.pl._style import given_axes

_KINDS = ("observed", "fitted")


def expression_maps(
    adata: AnnData,
    genes: str | Sequence[str] | None = None,
    *,
    key: str = "svg",
    n_genes: int = 4,
    library_id: str | Sequence[str] | None = None,
    cmap: str | Colormap = "viridis",
    ax: Sequence[Axes] | np.ndarray | None = None,
) -> np.ndarray:
    """Draw genes on the tissue, observed beside fitted, with one pair of panels for each slide.

    Counts are scaled to the slide's mean depth along the gene's own curve, and a gene's panels share one
    colour scale. As in squidpy, y points down.
    Large slides are averaged within pixels, and 3D ones are seen along z.

    Parameters
    ----------
    adata
        An object on which `tl.spatial_variable_genes` has run.
    genes
        The genes to draw; by default, the first `n_genes` of `get.results`.
    key
        That run's `key_added`.
    n_genes
        How many top genes to draw.
    library_id
        The slides to draw; by default, all that were tested.
    cmap
        The colour map.
    ax
        Axes to draw on, in the order of those returned; by default, those of a new figure.

    Returns
    -------
    The axes, as genes x slides x (observed, fitted).
    """
    if genes is None:
        genes = list(get.results(adata, key)["pval"].dropna().index[: max(n_genes, 0)])
        if not genes:
            raise ValueError(
                f"There is no gene to draw: n_genes={n_genes}, or none was tested under key={key!r}."
            )
    slides = get.slides(adata, key)
    panels = 2 * np.size(genes) * (len(slides) if library_id is None else np.size(library_id))
    if panels > MOST_PANELS:
        raise ValueError(
            f"That is {panels} panels, and the limit is {MOST_PANELS}. Pass fewer genes, or a library_id."
        )
    maps = get.expression_maps(adata, genes, key=key, library_id=library_id)
    names, labels = (maps[column].cat.categories for column in ("gene", "slide"))
    axes = (
        _new_axes(len(names), len(labels))
        if ax is None
        else given_axes(ax, (len(names), len(labels), 2), "two for each gene and slide")
    )

    painters: dict[str, SpotPainter] = {}
    for gene_axes, (gene, table) in zip(
        axes, maps.reset_index(drop=True).groupby("gene", observed=True), strict=True
    ):
        colours = ScalarMappable(_colour_range(table), cmap)
        for pair, (label, spots) in zip(gene_axes, table.groupby("slide", observed=True), strict=True):
            if label not in painters:
                painters[label] = SpotPainter(spots["x"].to_numpy(), spots["y"].to_numpy())
            for panel, kind in zip(pair, _KINDS, strict=True):
                painters[label].paint(panel, spots[kind].to_numpy(), colours)
                title = f"{gene}, {kind}" + (f"\n{label}" if len(slides) > 1 else "")
                panel.set_title(title, fontsize="medium", parse_math=False)
        bar = pair[1].figure.colorbar(colours, cax=pair[1].inset_axes((1.04, 0.15, 0.04, 0.7)))
        bar.ax.tick_params(labelsize="small")
        bar.set_label("value" if (slides["values"] == "other values").any() else "counts", fontsize="small")
    return axes


def _colour_range(table: pd.DataFrame) -> Normalize:
    """Span the fit, and as much of the noisier observations as leaves the fit readable."""
    low, high = np.quantile(table["fitted"], [0.001, 0.999])
    lowest, highest = np.quantile(table["observed"], [0.01, 0.99])
    low = min(low, lowest)
    high = max(high, min(highest, low + 1.3 * (high - low)))
    return Normalize(low, high if high > low else low + 1)


def _new_axes(genes: int, slides: int) -> np.ndarray:
    """Give each gene its own rows, except that a single slide has two genes to a row."""
    pairs_per_row = min(genes, 2) if slides == 1 else min(slides, 4)
    places = slides if slides == 1 else -(-slides // pairs_per_row) * pairs_per_row
    rows = -(-genes * places // pairs_per_row)
    size = PANEL_INCHES * (2 * pairs_per_row + 0.3), PANEL_INCHES * rows * 1.05
    grid = plt.subplots(rows, 2 * pairs_per_row, figsize=size, layout="compressed", squeeze=False)[1]
    for panel in grid.flat:
        panel.set_axis_off()
    return grid.ravel()[: genes * places * 2].reshape(genes, places, 2)[:, :slides]

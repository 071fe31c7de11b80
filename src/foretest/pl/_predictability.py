"""Proteins by cell types and gene sets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import Patch

from foretest import get
from foretest._data.records import PROTEINS, resolve_key
from foretest.pl._style import COLOURS, as_text, chosen

MOST_CELLS = 30_000
_PER_BAND = 80
_NOT_PREDICTABLE = "0.93"
_HATCHES = {"too few cells": "////", "nothing to test": "...."}


def predictability(
    mdata: Any,
    key: str | None = None,
    *,
    color: Literal["r2", "decision"] = "r2",
    proteins: str | Sequence[str] | None = None,
    groups: str | Sequence[str] | None = None,
    gene_sets: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> np.ndarray:
    """Draw which proteins are predictable, with a row for each cell type and gene set.

    Parameters
    ----------
    mdata
        An object on which `tl.protein_predictability` has run.
    key
        That run's `key_added`.
    color
        Whether significant tests are coloured by `"r2"`, or all alike.
    proteins, groups, gene_sets
        What to draw, in this order. By default all, with the best predicted proteins first.
    ax
        Axes for the whole map. By default a new figure is made, with at most 80 proteins to a band.

    Returns
    -------
    The axes of the bands.
    """
    if color not in ("r2", "decision"):
        raise ValueError(f"color={color!r} is unknown; choose 'r2' or 'decision'.")
    key = resolve_key(mdata, key, PROTEINS)
    stored = get.results(mdata, key).sort_index()
    strength = (
        stored["r2"]
        .clip(lower=1e-3)
        .where(stored["significant"], 0)
        .groupby(stored["protein"], sort=False)
        .sum()
    )
    names = chosen("proteins", proteins, list(strength.sort_values(ascending=False, kind="stable").index))
    types = chosen("groups", groups, list(stored["group"].unique()))
    sets = chosen("gene_sets", gene_sets, list(stored["gene_set"].unique()))
    if (count := len(names) * len(types) * len(sets)) > MOST_CELLS:
        raise ValueError(
            f"That is {count} tests, and the limit is {MOST_CELLS}. Pass fewer proteins, groups or gene_sets."
        )
    rows = pd.MultiIndex.from_product([types, sets])
    labels = [
        as_text(group if len(sets) == 1 else label if len(types) == 1 else f"{group}: {label}", 36)
        for group, label in rows
    ]
    by_cell = stored.assign(r2=stored["r2"].clip(lower=0).where(stored["significant"])).set_index(
        ["group", "gene_set", "protein"]
    )
    r2, status = (
        by_cell[column].unstack().reindex(rows, columns=names).to_numpy() for column in ("r2", "status")
    )

    bands = np.array_split(np.arange(len(names)), 1 if ax is not None else -(-len(names) // _PER_BAND))
    side = 0.15 if len(names) > 40 or len(rows) > 40 else 0.24
    if ax is None:
        width = side * len(bands[0]) + 0.075 * max(map(len, labels)) + 1.3
        height = len(bands) * (side * len(rows) + 0.065 * min(max(map(len, names)), 24) + 0.25) + 0.7
        axes = plt.subplots(
            len(bands), figsize=(max(width, 4.8), max(height, 2)), layout="constrained", squeeze=False
        )[1][:, 0]
    else:
        axes = np.array([ax])
    shades = ListedColormap(
        plt.get_cmap("viridis_r")(np.linspace(0.05, 1, 128)) if color == "r2" else [COLOURS[0]]
    )
    colours = ScalarMappable(
        Normalize(0, np.nanmax(r2, initial=0.05)), shades.with_extremes(bad=_NOT_PREDICTABLE)
    )
    untested = {
        "too few cells": status == "too few cells",
        "nothing to test": ~np.isin(status, ["tested", "too few cells"]),
    }
    for panel, band in zip(axes, bands, strict=True):
        panel.pcolormesh(r2[:, band], cmap=colours.cmap, norm=colours.norm, edgecolors="white", linewidth=0.4)
        for reason, where in untested.items():
            corners = np.argwhere(where[:, band].T)[:, None] + [(0, 0), (1, 0), (1, 1), (0, 1)]
            panel.add_collection(
                PolyCollection(
                    list(corners), facecolor="white", edgecolor="0.45", hatch=_HATCHES[reason], linewidth=0
                )
            )
        if len(sets) > 1:
            panel.hlines(range(len(sets), len(rows), len(sets)), 0, len(band), color="0.2", linewidth=0.6)
        size = "x-small" if side < 0.2 else "small"
        panel.set_xticks(
            np.arange(len(band)) + 0.5,
            [as_text(names[column], 24) for column in band],
            rotation=90,
            fontsize=size,
        )
        panel.set_yticks(np.arange(len(rows)) + 0.5, labels, fontsize=size)
        panel.set(xlim=(0, len(bands[0])), ylim=(len(rows), 0), frame_on=False)
        panel.tick_params(length=0)

    handles = [Patch(color=COLOURS[0], label="predictable")] * (color == "decision") + [
        Patch(color=_NOT_PREDICTABLE, label="not predictable")
    ]
    handles += [
        Patch(facecolor="white", edgecolor="0.45", hatch=_HATCHES[reason], label=reason)
        for reason, where in untested.items()
        if where.any()
    ]
    title = as_text(types[0]) if len(types) == 1 < len(sets) else None
    axes[0].legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(handles),
        frameon=False,
        fontsize="small",
        title=title,
        alignment="left",
        borderaxespad=0.1,
        columnspacing=1,
    )
    if color == "r2":
        axes[0].figure.colorbar(
            colours,
            ax=list(axes),
            label="Held-out $r^2$",
            aspect=14,
            shrink=1 / len(axes) ** 0.7,
            fraction=0.04,
            pad=0.02,
        )
    return axes

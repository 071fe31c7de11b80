"""Proteins by cell types and gene sets, and one protein against its prediction."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain, compress, repeat
from typing import TYPE_CHECKING, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from foretest import get
from foretest._store.reader import read_run
from foretest._store.records import PROTEINS
from foretest.pl._style import COLOURS, GREY, as_text, chosen, new_axes

if TYPE_CHECKING:
    from mudata import MuData

MAX_CELLS = 30_000
_PER_BAND = 80
_LEGEND_COLUMN_INCHES = 2.0
_NO_FILL, _DOT, _CONTROL = "0.93", "0.35", COLOURS[5]
_PREDICTABLE, _NOT_SIGNIFICANT = "predictable", "not significant"
_LIKE_CONTROLS = "significant, not above controls"
_REMARKS = {_NOT_SIGNIFICANT: ", not significant", _LIKE_CONTROLS: ", not above controls"}
_MAX_DOTS = 20_000


def predictability(
    mdata: MuData | AnnData,
    key: str | None = None,
    *,
    color: Literal["r2", "decision"] = "r2",
    proteins: str | Sequence[str] | None = None,
    groups: str | Sequence[str] | None = None,
    gene_sets: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> np.ndarray:
    """Draw which proteins are predictable, with a row for each cell type and gene set.

    Blue is predictable, grey is not significant, and hatching is untested. After a run with `controls`, only
    what exceeds them is blue, and a dot marks what is significant without exceeding them.

    Parameters
    ----------
    mdata
        An object on which `tl.protein_predictability` has run.
    key
        That run's `key_added`.
    color
        Whether predictable proteins are coloured by `"r2"`, or all alike.
    proteins, groups, gene_sets
        What to draw, in this order. By default all, with the best predicted proteins first and controls last.
    ax
        Axes for the whole map. By default a new figure is made, with at most 80 proteins to a band.

    Returns
    -------
    The axes of the bands.
    """
    if color not in ("r2", "decision"):
        raise ValueError(f"color={color!r} is unknown; choose 'r2' or 'decision'.")
    run = read_run(mdata, key, PROTEINS)
    stored = _with_verdict(get.results(mdata, run.key).sort_index())
    controls = set(stored.loc[stored["is_control"], "protein"])
    strength = stored["r2"].clip(lower=1e-3).where(stored["is_predictable"], 0)
    order = strength.groupby(stored["protein"], sort=False, observed=True).sum()
    names = chosen(
        "proteins", proteins, sorted(order.index, key=lambda name: (name in controls, -order[name]))
    )
    types = chosen("groups", groups, list(stored["group"].unique()))
    sets = chosen("gene_sets", gene_sets, list(stored["gene_set"].unique()))
    if (count := len(names) * len(types) * len(sets)) > MAX_CELLS:
        raise ValueError(
            f"That is {count} tests, and the limit is {MAX_CELLS}. Pass fewer proteins, groups or gene_sets."
        )
    rows = pd.MultiIndex.from_product([types, sets])
    labels = [
        as_text(group if len(sets) == 1 else label if len(types) == 1 else f"{group}: {label}", 36)
        for group, label in rows
    ]
    by_cell = stored.assign(r2=stored["r2"].where(stored["is_predictable"])).set_index(
        ["group", "gene_set", "protein"]
    )
    r2, verdict = (
        by_cell[column].unstack().reindex(rows, columns=names).to_numpy() for column in ("r2", "verdict")
    )
    verdict = np.where(pd.isna(verdict), "not tested", verdict).astype(str)
    short_names = _short_names(names)

    bands = np.array_split(np.arange(len(names)), 1 if ax is not None else -(-len(names) // _PER_BAND))
    side = 0.15 if len(names) > 40 or len(rows) > 40 else 0.24
    legend_columns = max(1, int(side * len(bands[0]) / _LEGEND_COLUMN_INCHES))
    if ax is None:
        width = side * len(bands[0]) + 0.075 * max(map(len, labels)) + 1.3
        height = len(bands) * (side * len(rows) + 0.065 * max(map(len, short_names)) + 0.25)
        height += 0.4 + 0.2 * np.ceil((5 if controls else 3) / legend_columns)
        axes = plt.subplots(
            len(bands), figsize=(max(width, 4.8), max(height, 2)), layout="constrained", squeeze=False
        )[1][:, 0]
    else:
        axes = np.array([ax])
    shades = ListedColormap(
        plt.get_cmap("Blues")(np.linspace(0.3, 1, 128)) if color == "r2" else [COLOURS[0]]
    )
    colours = ScalarMappable(Normalize(0, np.nanmax(r2, initial=0.05)), shades.with_extremes(bad=_NO_FILL))
    is_untested = ~np.isin(verdict, [_PREDICTABLE, _LIKE_CONTROLS, _NOT_SIGNIFICANT])
    has_too_few = np.char.startswith(verdict, "too few")
    untested = {"////": has_too_few, "xxxx": is_untested & ~has_too_few}
    for panel, band in zip(axes, bands, strict=True):
        panel.pcolormesh(r2[:, band], cmap=colours.cmap, norm=colours.norm, edgecolors="white", linewidth=0.4)
        for hatch, where in untested.items():
            corners = np.argwhere(where[:, band].T)[:, None] + [(0, 0), (1, 0), (1, 1), (0, 1)]
            panel.add_collection(
                PolyCollection(list(corners), facecolor="white", edgecolor="0.6", hatch=hatch, linewidth=0)
            )
        dots = np.argwhere(verdict[:, band].T == _LIKE_CONTROLS) + 0.5
        panel.scatter(dots[:, 0], dots[:, 1], (20 * side) ** 2, _DOT, linewidth=0)
        if len(sets) > 1:
            panel.hlines(range(len(sets), len(rows), len(sets)), 0, len(band), color="0.2", linewidth=0.6)
        size = "x-small" if side < 0.2 else "small"
        panel.set_xticks(
            np.arange(len(band)) + 0.5, [short_names[column] for column in band], rotation=90, fontsize=size
        )
        is_control = np.array([names[column] in controls for column in band])
        for label in compress(panel.get_xticklabels(), is_control):
            label.set(color=_CONTROL, fontstyle="italic")
        panel.vlines(np.flatnonzero(np.diff(is_control)) + 1, 0, len(rows), color=_CONTROL, linewidth=1)
        panel.set_yticks(np.arange(len(rows)) + 0.5, labels, fontsize=size)
        panel.set(xlim=(0, len(bands[0])), ylim=(len(rows), 0), frame_on=False)
        panel.tick_params(length=0)

    fill = COLOURS[0] if color == "decision" else shades(0.6)
    handles: list[Artist] = [Patch(color=fill, label="above the controls" if controls else _PREDICTABLE)]
    if (verdict == _LIKE_CONTROLS).any():
        handles.append(
            Line2D([], [], marker="o", markersize=4, linestyle="", color=_DOT, label=_LIKE_CONTROLS)
        )
    handles.append(Patch(color=_NO_FILL, label=f"{_NOT_SIGNIFICANT} at an FDR of {run.params['alpha']:g}"))
    handles += [
        Patch(facecolor="white", edgecolor="0.6", hatch=hatch, label=", ".join(np.unique(verdict[where])))
        for hatch, where in untested.items()
        if where.any()
    ]
    if controls & set(names):
        handles.append(Line2D([], [], color=_CONTROL, linewidth=1, label="control antibodies"))
    title = as_text(types[0]) if len(types) == 1 < len(sets) and run.params.get("groupby") else None
    axes[0].legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=legend_columns,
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
            extend="min" if (r2 < 0).any() else "neither",
            aspect=14,
            shrink=1 / len(axes) ** 0.7,
            fraction=0.04,
            pad=0.02,
        )
    return axes


def _with_verdict(table: pd.DataFrame) -> pd.DataFrame:
    """Add what a row amounts to: with controls, significance alone does not make a protein predictable."""
    is_predictable = table.get("exceeds_controls", table["significant"]).eq(True).fillna(False).astype(bool)
    verdict = np.select(
        [table["status"].ne("tested"), is_predictable, table["significant"]],
        [table["status"].astype(str), _PREDICTABLE, _LIKE_CONTROLS],
        _NOT_SIGNIFICANT,
    )
    return table.assign(
        is_predictable=is_predictable, verdict=verdict, is_control=table.get("is_control", False)
    )


def _short_names(names: list[str]) -> list[str]:
    """Drop the maker's suffix, unless it tells two antibodies apart."""
    short = [re.sub(r"(?<=.)[-_ ]TotalSeq[-_]?[A-D]$", "", name) for name in names]
    return [as_text(name, 30) for name in (short if len(set(short)) == len(names) else names)]


def predicted(
    mdata: MuData | AnnData,
    protein: str,
    *,
    key: str | None = None,
    groups: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a protein's observed values against those predicted while each cell was held out.

    The predictions include what depth and covariates explain; the `r2` in the legend is beyond those,
    and within each group. A prediction far outside the observed range is drawn as a triangle at the edge.

    Parameters
    ----------
    mdata
        An object on which `tl.protein_predictability` has run with `predictions=True`.
    protein
        Its name.
    key
        That run's `key_added`.
    groups
        The cell types to draw; by default, all. The largest eight get colours.
    ax
        The axes to draw on; by default, those of a new figure.

    Returns
    -------
    The axes.
    """
    run = read_run(mdata, key, PROTEINS)
    cells = get.predictions(mdata, protein, key=run.key)
    if cells.empty:
        raise ValueError(
            f"{protein!r} was not tested in any group. ft.get.results(mdata)['status'] says why."
        )
    names = chosen("groups", groups, list(cells["group"].value_counts().index))
    rows = _with_verdict(run.table())
    rows = rows[(rows["protein"] == protein) & (rows["gene_set"] == run.params["predictions"])]
    legend = {
        row.group: f"{as_text(row.group, 24)}: {row.r2:z.2f}{_REMARKS.get(row.verdict, '')}"
        for row in rows.itertuples()
    }
    cells = cells[cells["group"].isin(names)]
    cells = cells.iloc[np.random.default_rng(0).permutation(len(cells))[:_MAX_DOTS]]
    colour = dict(zip(names, chain(COLOURS, repeat(GREY)), strict=False))

    ax = new_axes(ax, 7, 4)
    lowest, highest = cells["observed"].min(), cells["observed"].max()
    margin = 0.05 * (highest - lowest or 1)
    limits = (lowest - margin, highest + margin)
    position = cells["predicted"].clip(*limits)
    dot_size = float(np.clip(8000 / len(cells), 3, 16))
    for marker, side, size in (("o", 0, dot_size), ("<", -1, 30), (">", 1, 30)):
        part = cells[np.sign(cells["predicted"] - position) == side]
        if len(part):
            ax.scatter(
                position[part.index],
                part["observed"],
                size,
                [colour[name] for name in part["group"]],
                marker=marker,
                alpha=0.6,
                linewidth=0,
                rasterized=True,
                clip_on=False,
            )
    ax.plot(limits, limits, color="0.3", linewidth=0.8)
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    unit = " (log1p counts)" if run.record["treatment"]["proteins"].startswith("counts") else ""
    source = " from RNA and measured proteins" if "given_proteins" in run.params else ""
    ax.set(title=as_text(protein), xlabel=f"Predicted{source}{unit}", ylabel=f"Observed{unit}")
    entries = [(legend[name], colour[name]) for name in names[: len(COLOURS)]]
    if len(names) > len(COLOURS):
        entries.append(("other groups", GREY))
    ax.legend(
        [Line2D([], [], marker="o", linestyle="", color=own) for _, own in entries],
        [text for text, _ in entries],
        title="Held-out $r^2$" if len(rows) == 1 else "Held-out $r^2$ within each group",
        title_fontsize="small",
        alignment="left",
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize="small",
        handletextpad=0,
    )
    return ax

"""One protein, observed against predicted."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from foretest import get
from foretest._data.records import PROTEINS, resolve_key, stored
from foretest.pl._style import COLOURS, GREY, as_text, chosen, new_axes

_MOST_DOTS = 20_000


def predicted(
    mdata: Any,
    protein: str,
    *,
    key: str | None = None,
    groups: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a protein's observed values against those predicted while each cell was held out.

    The predictions include what depth and covariates explain; the `r2` in the legend is beyond those.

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
    key = resolve_key(mdata, key, PROTEINS)
    cells, record = get.predictions(mdata, protein, key=key), stored(mdata, key, PROTEINS)
    if cells.empty:
        raise ValueError(
            f"{protein!r} was not tested in any group. ft.get.results(mdata)['status'] says why."
        )
    names = chosen("groups", groups, list(cells["group"].value_counts().index))
    rows = get.results(mdata, key)
    r2 = rows[(rows["protein"] == protein) & (rows["gene_set"] == record["params"]["predictions"])].set_index(
        "group"
    )["r2"]
    cells = cells[cells["group"].isin(names)]
    cells = cells.iloc[np.random.default_rng(0).permutation(len(cells))[:_MOST_DOTS]]
    colour = dict(zip(names, chain(COLOURS, repeat(GREY)), strict=False))

    ax = new_axes(ax, 6.4, 4)
    ax.scatter(
        cells["predicted"],
        cells["observed"],
        float(np.clip(8000 / len(cells), 3, 16)),
        cells["group"].map(colour).tolist(),
        alpha=0.6,
        linewidth=0,
        rasterized=True,
    )
    middle = cells["predicted"].mean()
    ax.axline((middle, middle), slope=1, color="0.3", linewidth=0.8)
    unit = " (log1p counts)" * record["treatment"]["proteins"].startswith("counts")
    ax.set(title=as_text(protein), xlabel=f"Predicted{unit}", ylabel=f"Observed{unit}")
    shown = names[: len(COLOURS)]
    handles = [Line2D([], [], marker="o", linestyle="", color=colour[name]) for name in shown]
    ax.legend(
        handles,
        [f"{as_text(name, 24)}, $r^2$ = {r2[name]:z.2f}" for name in shown],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize="small",
        handletextpad=0,
    )
    return ax

"""Power against a setting, for each method."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from foretest import get
from foretest.pl._style import COLOURS, as_text, given_axes, new_axes
from foretest.simulate.power import MEASURES

MOST_PANELS = 48


def power_curves(
    study: Any,
    key: str | None = None,
    *,
    x: str | None = None,
    alpha: float | None = None,
    ax: Axes | Sequence[Axes] | np.ndarray | None = None,
) -> np.ndarray:
    """Draw each method's power with its 95% Monte Carlo band, in one panel for each value of other settings.

    Parameters
    ----------
    study
        The table of `simulate.power_study`, or an object that `get.power` takes.
    key
        For an object: the `key_added` of the study, or of the test that it is about.
    x
        The setting along the horizontal axis; by default, the numeric one with the most values.
    alpha
        A level to mark with a line.
    ax
        Axes to draw on, one for each panel; by default, those of a new figure.

    Returns
    -------
    The axes, one for each panel.
    """
    table = study if isinstance(study, pd.DataFrame) else get.power(study, key)
    settings = [column for column in table.columns if column not in MEASURES]
    if not {"method", "power", "power_low", "power_high"} <= set(table.columns) or not settings:
        raise ValueError(
            f"study has the columns {list(table.columns)}. Pass the table of ft.simulate.power_study."
        )
    x = x or max(settings, key=lambda name: (table[name].dtype.kind in "if", table[name].nunique()))
    if x not in settings:
        raise KeyError(f"x={x!r} is not a setting of the study. Choose from {settings}.")
    others = [name for name in settings if name != x and table[name].nunique(dropna=False) > 1]
    panels = list(table.groupby(others, sort=False, dropna=False)) if others else [((), table)]
    if len(panels) > MOST_PANELS:
        raise ValueError(
            f"That is {len(panels)} panels, and the limit is {MOST_PANELS}. Pass some of the table's rows."
        )
    methods, is_own_figure = list(table["method"].unique()), ax is None
    if ax is None:
        columns = min(table[others[-1]].nunique(dropna=False), 4) if others else 1
        rows = -(-len(panels) // columns)
        grid = plt.subplots(
            rows, columns, figsize=(2.7 * columns + 2, 2.5 * rows + 0.3), layout="constrained", squeeze=False
        )[1].ravel()
        for spare in grid[len(panels) :]:
            spare.set_axis_off()
        ax = grid[: len(panels)]
    axes = given_axes(ax, (len(panels),), f"one for each combination of {others}")

    lines = {}
    for panel, (values, part) in zip(axes, panels, strict=True):
        new_axes(panel, 0, 0)
        is_numeric = part[x].dtype.kind in "if"
        for method, colour, marker in zip(methods, cycle(COLOURS[:7]), cycle("os^Dv"), strict=False):
            curve = (
                part[part["method"] == method].sort_values(x)
                if is_numeric
                else part[part["method"] == method]
            )
            places = curve[x] if is_numeric else curve[x].map(as_text)
            if len(curve) == 1:
                panel.vlines(places, curve["power_low"], curve["power_high"], color=colour, alpha=0.4)
            panel.fill_between(
                places, curve["power_low"], curve["power_high"], color=colour, alpha=0.2, linewidth=0
            )
            lines[as_text(method, 30)] = panel.plot(
                places, curve["power"], color=colour, marker=marker, markersize=3.5
            )[0]
        if alpha is not None:
            panel.axhline(alpha, color="0.4", linewidth=0.8, linestyle=":")
        if is_numeric and 0 < 30 * part[x].min() < part[x].max():
            panel.set_xscale("log")
        panel.set(xlabel=as_text(x).replace("_", " "), ylabel="Power", ylim=(-0.02, 1.02))
        panel.set_title(
            "\n".join(
                as_text(f"{name.replace('_', ' ')}: {value}", 32)
                for name, value in zip(others, values, strict=True)
            ),
            fontsize="medium",
        )
    if is_own_figure:
        axes[0].figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
    else:
        axes[-1].legend(lines.values(), lines, frameon=False, fontsize="small")
    return axes

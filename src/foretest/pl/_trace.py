"""Do the chains of a factorisation agree?"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from foretest import get
from foretest.pl._style import COLOURS, as_text, given_axes, new_axes


def trace(result: AnnData, *, ax: Sequence[Axes] | np.ndarray | None = None) -> np.ndarray:
    """Draw the size of each modality's fit and of its noise along each chain.

    The chains should be level and overlap after the shaded half, which is discarded.

    Parameters
    ----------
    result
        What `tl.factorize` returned.
    ax
        Axes to draw on, two for each modality; by default, those of a new figure.

    Returns
    -------
    The axes, as modalities x (signal, noise).
    """
    draws, summary = get.trace(result), get.results(result).set_index("modality")
    if ax is None:
        ax = plt.subplots(
            len(summary),
            2,
            figsize=(8, 1.6 * len(summary) + 0.5),
            layout="constrained",
            squeeze=False,
            sharex=True,
        )[1]
    axes, length = given_axes(ax, (len(summary), 2), "two for each modality"), draws["sweep"].max() + 1
    for panels, (name, rows) in zip(axes, draws.groupby("modality", sort=False, observed=True), strict=True):
        for panel, quantity in zip(panels, ("signal", "noise"), strict=True):
            new_axes(panel, 0, 0).axvspan(0, length // 2, color="0.94", linewidth=0)
            for (_, chain), colour in zip(rows.groupby("chain"), cycle(COLOURS), strict=False):
                panel.plot(chain["sweep"], chain[quantity], color=colour, linewidth=0.8)
            settled = rows.loc[rows["sweep"] >= length // 10, quantity]
            margin = 0.2 * np.ptp(settled) or 0.1
            panel.set(
                xlim=(0, length),
                ylim=(settled.min() - margin, settled.max() + margin),
                ylabel=f"SD of {quantity}",
            )
        panels[0].set_title(
            f"{as_text(name, 30)}: R-hat {summary.loc[name, 'r_hat']:.2f}", loc="left", fontsize="medium"
        )
        if summary.loc[name, "likelihood"] == "probit":
            panels[1].set_title("fixed by the probit", loc="left", fontsize="small")
    for panel in axes[-1]:
        panel.set_xlabel("Sweep")
    return axes

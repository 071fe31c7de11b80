"""Which features does a learner lean on?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from foretest import get
from foretest._counts import require_count
from foretest.pl._style import COLOURS, as_text, new_axes
from foretest.prediction.result import PredictionResult

_MOST_DOTS = 2000


def importance(
    result: Any,
    key: str | None = None,
    *,
    genes: str | Sequence[str] | None = None,
    n_features: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Draw permutation importances: a bar for the mean over responses, and a dot for each.

    Parameters
    ----------
    result
        What `prediction_test` returned, or an object on which `tl.spatial_variable_genes` has run, in
        either case with `importance=True`.
    key
        For an object: that run's `key_added`.
    genes
        The responses to draw; by default, the significant genes of an object, or all of a result.
    n_features
        How many of the most important features to draw.
    ax
        The axes to draw on; by default, those of a new figure.

    Returns
    -------
    The axes.
    """
    require_count("n_features", n_features, most=200)
    table = result.importance if isinstance(result, PredictionResult) else get.importance(result, key)
    if table is None:
        raise ValueError("The result holds no importances. Pass importance=True to prediction_test.")
    if genes is not None:
        table = table.loc[np.atleast_1d(genes)]
    elif not isinstance(result, PredictionResult):
        table = table[table.index.isin(get.results(result, key).query("significant").index)]
    table = table.dropna()
    if table.empty:
        raise ValueError(
            "There is nothing to draw: no response was tested, or no gene is significant. Name some as genes."
        )
    values = table.to_numpy()
    top = np.argsort(-values.mean(0), kind="stable")[:n_features]

    ax = new_axes(ax, 4.5, 0.9 + (0.5 if len(top) < 7 else 0.25) * len(top))
    ax.barh(range(len(top)), values.mean(0)[top], 0.7, color=COLOURS[4], label=f"mean of {len(table):,}")
    if len(table) > 1:
        dots = values[:: 1 + len(table) // _MOST_DOTS, top]
        heights = np.arange(len(top)) + np.random.default_rng(0).uniform(-0.25, 0.25, dots.shape)
        ax.scatter(
            dots,
            heights,
            4,
            color="0.15",
            alpha=float(np.clip(30 / len(dots), 0.15, 0.8)),
            linewidth=0,
            zorder=2,
            rasterized=True,
        )
        ax.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, fontsize="small")
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_yticks(range(len(top)), [as_text(name, 30) for name in table.columns[top]])
    ax.set(xlabel="Rise of held-out loss when shuffled (%)", ylim=(len(top) - 0.5, -0.5))
    return ax

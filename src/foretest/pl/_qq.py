"""P-values against the uniform distribution."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter
from scipy import special

from foretest import get
from foretest.pl._style import COLOURS, new_axes

_OBSERVED_COLOUR, _NULL_COLOUR = COLOURS[:2]
_LINEAR_UP_TO = 10


def qq(adata: Any, key: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a result's p-values, and those of `tl.null_pvalues` if it has run, against uniform ones.

    Each shuffle is one line, and should follow the diagonal or stay below it. The grey band holds 95%
    of each quantile for independent genes; correlated genes stray further. Above 10, the vertical
    axis is logarithmic, so that the shuffles stay readable beside very small p-values.

    Parameters
    ----------
    adata
        An object on which a test has run.
    key
        That run's `key_added`.
    ax
        The axes to draw on; by default, those of a new figure.

    Returns
    -------
    The axes.
    """
    observed = np.sort(get.results(adata, key)["neglog10p"].dropna().to_numpy())[::-1]
    if not len(observed):
        raise ValueError(f"Nothing was tested under key={key!r}. ft.get.results(adata)['status'] says why.")
    shuffles = get.null_pvalues(adata, key)
    ax = new_axes(ax, 4, 4)

    count = len(observed)
    ranks = np.unique(np.geomspace(1, count, 200).round())
    band = (-np.log10(special.betaincinv(ranks, count + 1 - ranks, level)) for level in (0.025, 0.975))
    expected = _expected(count)
    ax.fill_between(expected[ranks.astype(int) - 1], *band, color="0.88", linewidth=0)
    ax.plot([0, expected[0]], [0, expected[0]], color="0.3", linewidth=0.8)
    # Among millions, the weak ones would only cover each other.
    drawn = np.unique(np.geomspace(1, count, 20_000).astype(int)) - 1 if count > 50_000 else slice(None)
    ax.plot(
        expected[drawn],
        observed[drawn],
        ".",
        color=_OBSERVED_COLOUR,
        markersize=4,
        label="observed",
        rasterized=True,
    )
    for number, (_, pvalues) in enumerate(shuffles.items()):
        null = -np.log10(np.sort(pvalues.dropna()))
        label = None if number else "spots swapped"
        ax.plot(_expected(len(null)), null, color=_NULL_COLOUR, linewidth=1.2, label=label)

    if observed[0] > 2 * _LINEAR_UP_TO:
        ax.set_yscale("symlog", linthresh=_LINEAR_UP_TO, linscale=2.5)
        decades = 10 ** np.arange(1, np.ceil(np.log10(observed[0])) + 1)
        ax.set_yticks([*range(0, _LINEAR_UP_TO, 2), *decades])
        ax.yaxis.set_major_formatter(FormatStrFormatter("%d"))
        ax.axhline(_LINEAR_UP_TO, color="0.7", linewidth=0.6, linestyle=":")
    ax.set(
        xlabel=r"Expected $-\log_{10} p$", ylabel=r"Observed $-\log_{10} p$", xlim=(0, None), ylim=(0, None)
    )
    if not shuffles.empty:
        ax.legend(frameon=False, loc="best")
    return ax


def _expected(count: int) -> np.ndarray:
    return np.asarray(-np.log10(np.arange(1, count + 1) / (count + 1)))

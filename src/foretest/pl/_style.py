"""What all plots share."""

from __future__ import annotations

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
"""Okabe and Ito's, which readers with any common colour blindness can tell apart."""
GREY = "0.75"


def new_axes(ax: Axes | None, width: float, height: float) -> Axes:
    """Return `ax`, or the axes of a new figure of these inches, without the upper and right lines."""
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def given_axes(ax: Axes | Sequence[Axes] | np.ndarray, shape: tuple[int, ...], meaning: str) -> np.ndarray:
    """Arrange the user's axes, or say how many are needed."""
    axes = np.array(ax, object)
    if axes.size != np.prod(shape):
        raise ValueError(f"ax holds {axes.size} axes. Pass {np.prod(shape)}: {meaning}.")
    return axes.reshape(shape)


def as_text(label: object, longest: int = 60) -> str:
    """Keep a user's label from being read as mathematics, hidden from a legend, or crowding the plot."""
    text = str(label)
    text = text if len(text) <= longest else f"{text[: longest - 1]}…"
    return " " * text.startswith("_") + text.replace("$", r"\$")


def chosen(argument: str, wanted: str | Sequence[str] | None, available: list[str]) -> list[str]:
    """Return the labels that the user asks for, or all."""
    labels = available if wanted is None else list(dict.fromkeys(map(str, np.atleast_1d(wanted))))
    if not labels or set(labels) - set(available):
        raise KeyError(f"{argument}={wanted!r} is not among {available[:30]}.")
    return labels

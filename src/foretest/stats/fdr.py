"""False discovery rates."""

from __future__ import annotations

from typing import Literal, get_args

import numpy as np

from foretest.stats.tails import to_pvalues

Correction = Literal["bh", "by", "storey"]


def check_error_control(correction: str, alpha: float) -> None:
    """Refuse an unknown correction or an impossible rate."""
    if correction not in get_args(Correction):
        raise ValueError(f"correction={correction!r} is unknown; choose from {get_args(Correction)}.")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha!r} is not a false discovery rate; pass a value between 0 and 1.")


def evidence(log_p: np.ndarray, correction: Correction) -> dict[str, np.ndarray]:
    """Return the columns `pval`, `neglog10p` and `qval`."""
    pvalues = to_pvalues(log_p)
    return {"pval": pvalues, "neglog10p": -log_p / np.log(10), "qval": qvalues(pvalues, correction)}


def qvalues(pvalues: np.ndarray, correction: Correction = "bh") -> np.ndarray:
    """Adjust p-values by Benjamini-Hochberg, Benjamini-Yekutieli or Storey. NaN stays out of the count."""
    # scipy.stats has the first two, but importing it takes longer than testing a Visium slide.
    order = np.argsort(pvalues)[: np.count_nonzero(~np.isnan(pvalues))]
    ascending, ranks = pvalues[order], np.arange(1, len(order) + 1)
    nulls = float(len(order))
    if correction == "by":
        nulls *= (1 / ranks).sum()
    elif correction == "storey":
        nulls = min(nulls, 2.0 * (np.count_nonzero(ascending > 0.5) + 1))
    adjusted = np.full(len(pvalues), np.nan)
    adjusted[order] = np.minimum.accumulate((ascending * nulls / ranks)[::-1])[::-1]
    # Storey's null share alone can push a q-value below its own p-value.
    return np.clip(adjusted, pvalues, 1)

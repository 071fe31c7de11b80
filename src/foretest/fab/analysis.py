"""From estimates and side information to the columns of a result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from foretest._threads import Threads
from foretest.fab.estimates import STATUSES, Estimates, Guidance
from foretest.fab.guidance import SideInformation, guide
from foretest.fab.inference import infer
from foretest.fab.weights import fitted_weights, weighted_qvalues
from foretest.stats.fdr import Correction, qvalues
from foretest.stats.tails import to_pvalues


@dataclass(frozen=True)
class Analysis:
    """`status` holds indices into `STATUSES`."""

    columns: dict[str, np.ndarray]
    summary: dict[str, Any]


def analyse(
    estimates: Estimates,
    side: SideInformation,
    threads: Threads,
    *,
    is_textbook: bool,
    weighted: bool,
    correction: Correction,
    alpha: float,
) -> Analysis:
    """Run the FAB tests, and the classical ones under the same control of errors."""
    is_tested, is_featured = estimates.status == 0, side.is_featured
    if not is_tested.any():
        raise ValueError("Nothing can be tested: every effect is missing or masked.")
    model, guidance = guide(estimates, side, threads, is_textbook=is_textbook)
    log_p, classical, low, high = infer(estimates, guidance, alpha, threads)
    pvalues, classical = to_pvalues(log_p), to_pvalues(classical)
    tested = slice(None) if is_tested.all() else is_tested

    def adjusted(job: tuple[np.ndarray, Guidance | None]) -> np.ndarray:
        values, own = job[0][tested], job[1]
        result = np.full(len(is_tested), np.nan)
        # Without replicates, noise that inflates all statistics cannot be told from a small null share.
        fits_null_share = estimates.contrasts is not None
        weights = 1.0 if own is None or not weighted else _weights(values, own, tested, is_featured[tested])
        result[tested] = (
            weighted_qvalues(values, weights, correction, fits_null_share=fits_null_share)
            if weighted
            else qvalues(values, correction)
        )
        return result

    qval, classical_qval = threads.map(adjusted, [(pvalues, guidance), (classical, None)])
    is_hit, was_hit = qval <= alpha, classical_qval <= alpha
    shift = np.clip(guidance.shift, -guidance.limit, guidance.limit, out=guidance.shift)
    shift[~is_tested] = np.nan
    columns = {
        "effect": estimates.effect,
        "se": estimates.error,
        "df": estimates.df,
        "pval": pvalues,
        "neglog10p": np.divide(log_p, -np.log(10), out=log_p),
        "qval": qval,
        "significant": is_hit,
        "classical_pval": classical,
        "classical_qval": classical_qval,
        "shift": shift,
        "ci_low": low,
        "ci_high": high,
        "status": np.where(
            is_tested & ~is_featured,
            np.int8(STATUSES.index("no features")),
            estimates.status.astype(np.int8, copy=False),
        ),
    }
    marks = {
        "n_tested": is_tested,
        "n_with_features": is_tested & is_featured,
        "n_significant": is_hit,
        "n_classical": was_hit,
        "n_gained": is_hit & ~was_hit,
        "n_lost": was_hit & ~is_hit,
    }
    counts = {name: int(np.count_nonzero(mark)) for name, mark in marks.items()}
    numbers = {name: float(value) for name, value in (estimates.summary | guidance.summary).items()}
    return Analysis(
        columns, {"model": model, "features_helped": counts["n_gained"] > counts["n_lost"]} | counts | numbers
    )


def _weights(
    pvalues: np.ndarray, guidance: Guidance, tested: np.ndarray | slice, is_featured: np.ndarray
) -> np.ndarray | float:
    """Give a hypothesis without features the mean weight."""
    if guidance.weights is None and guidance.promise is None:
        return 1.0
    weights, featured = np.ones(len(pvalues)), slice(None) if is_featured.all() else is_featured
    if guidance.weights is not None and is_featured.any():
        weights[featured] = guidance.weights[tested][featured] / guidance.weights[tested][featured].mean()
    elif guidance.promise is not None:
        weights[featured] = fitted_weights(pvalues[featured], guidance.promise[tested][featured])
    return weights

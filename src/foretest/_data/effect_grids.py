"""An effect for each cell line and gene, flattened line by line."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from foretest._data.annotations import read_labels
from foretest._data.matrix import read_dense
from foretest._data.samples import Comparison, estimate_effects
from foretest.fab.estimates import Estimates
from foretest.fab.reported import few_distinct, reported_estimates

logger = logging.getLogger(__name__)


def grid_from_matrix(
    adata: AnnData, layer: str | None, standard_error: Any, df: Any, wanted: np.ndarray
) -> Estimates:
    """Errors and degrees of freedom are each a layer's name or one number."""
    effects = read_dense(adata, layer).ravel()
    errors, dfs = (
        read_dense(adata, part).ravel() if isinstance(part, str) else part for part in (standard_error, df)
    )
    return reported_estimates(effects, np.broadcast_to(errors, effects.shape), dfs, None, wanted.ravel())


def grid_from_replicates(
    adata: AnnData, comparison: Comparison, line_key: str, rows: np.ndarray, wanted: np.ndarray
) -> tuple[Estimates, pd.Index]:
    """Fit each line on its own. One that cannot be fitted is left out, with a warning."""
    codes, labels = read_labels(adata, "line_key", line_key, rows)
    fitted, reasons = {}, {}
    for code, label in enumerate(labels):
        try:
            fitted[label] = estimate_effects(adata, comparison, rows[codes == code], wanted)[0]
        except (KeyError, ValueError) as error:
            reasons[label] = error
    if not fitted:
        raise reasons[labels[0]]
    if reasons:
        logger.warning(
            "Left out %d of %d lines. The first, %r: %s",
            len(reasons),
            len(labels),
            *next(iter(reasons.items())),
        )
    effect, error_size, df, typical, status = (
        np.concatenate([getattr(line, name) for line in fitted.values()])
        for name in ("effect", "error", "df", "typical_error", "status")
    )
    return Estimates(effect, error_size, few_distinct(df), typical, status), pd.Index(list(fitted))

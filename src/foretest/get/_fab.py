"""What is particular to FAB p-values and factorisations."""

from __future__ import annotations

import pandas as pd
from anndata import AnnData

from foretest._data.factor_results import read_trace
from foretest._data.records import (
    FAB,
    stored,
)


def fab_summary(adata: AnnData, key: str | None = None) -> pd.Series:
    """Return the linking model of a FAB result, what the features explained, and the hits gained and lost."""
    return pd.Series(stored(adata, key, FAB)["linking"], dtype=object)


def trace(result: AnnData) -> pd.DataFrame:
    """Return the sizes of a factorisation's `signal` and `noise`, by modality, chain and sweep."""
    return read_trace(result)

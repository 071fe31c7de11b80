"""What is particular to proteins."""

from __future__ import annotations

from typing import Any

import pandas as pd

from foretest._data.protein_results import read_predictions
from foretest._data.records import (
    PROTEINS,
    stored,
)


def drivers(mdata: Any, key: str | None = None) -> pd.DataFrame:
    """Return the ten genes that explain most of each significant protein prediction.

    `share` is the part of the prediction's variance that the gene explains alone, and `direction` is `up`,
    `down` or `bent`. Correlated genes have similar shares, so a driver need not be a cause.
    """
    empty = pd.DataFrame(columns=["protein", "group", "gene_set", "gene", "share", "direction"])
    return stored(mdata, key, PROTEINS).get("drivers", empty).reset_index(drop=True)


def predictions(mdata: Any, protein: str, *, key: str | None = None) -> pd.DataFrame:
    """Return each tested cell's `group`, and a protein's `observed` and held-out `predicted` value."""
    return read_predictions(mdata, key, protein)

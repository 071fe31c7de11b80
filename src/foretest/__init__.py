"""Prediction tests for single-cell and spatial data."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foretest import datasets, fab, get, learners, pl, simulate, tl
    from foretest.prediction.api import prediction_test
    from foretest.prediction.result import PredictionResult

__all__ = [
    "PredictionResult",
    "datasets",
    "fab",
    "get",
    "learners",
    "pl",
    "prediction_test",
    "simulate",
    "tl",
]

_HOMES = {"PredictionResult": "prediction.result", "prediction_test": "prediction.api"}


def __getattr__(name: str) -> Any:
    # On first use, so that importing foretest does not wait for numba and matplotlib.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

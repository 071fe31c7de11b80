"""Learners that train on one design and a block of responses."""

from foretest.learners.boosting import XGBoost
from foretest.learners.forest import Forest

__all__ = ["Forest", "XGBoost"]

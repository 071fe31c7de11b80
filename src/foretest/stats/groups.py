"""Sums and means within groups of observations."""

from __future__ import annotations

import numpy as np
from scipy import sparse


def membership(groups: np.ndarray) -> sparse.csr_array:
    """Return groups x observations, with a 1 where the observation is in the group."""
    codes = np.unique(groups, return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))


def group_means(members: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """Return groups x columns."""
    return np.asarray(members @ values / members.sum(1)[:, None])


def indicators(codes: np.ndarray) -> sparse.csc_array:
    """Return `membership` in float32 and without a sort, for groups that are numbered from 0."""
    starts = np.arange(len(codes) + 1, dtype=np.int32)
    return sparse.csc_array((np.ones(len(codes), np.float32), codes, starts))


def group_means_at(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each observation, the mean of a vector over its group."""
    return np.asarray((np.bincount(codes, values) / np.maximum(np.bincount(codes), 1))[codes])

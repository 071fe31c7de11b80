"""Is a gene explained by its curve in depth, by its share of the counts, or by something between?

Depth has two causes. Where it follows the cells, a gene keeps one curve in depth everywhere. Where it follows
the capture of molecules, the gene keeps its *share*, even though it has a curve among neighbours, because
large and small cells differ. Each null alone calls false genes on the other's tissue. So the residual is

    r(t) = r_curve + t d,    d = r_share - r_curve,    0 <= t <= 1,

and each gene gets the t that leaves least of the geography of depth in it. With R, D and I the sums of
r_curve, d and the information over each zone of the design,

    A = sum R D / I,    B = sum D^2 / I,    t = -A / B.

A gene is spatial only if that residual is: the least favourable member of a composite null.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class ShareWeights(NamedTuple):
    """One entry for each gene."""

    for_test: np.ndarray
    """The t of the test."""
    for_size: np.ndarray
    """The t of effect sizes and maps. A curve through all spots takes in part of any real pattern that
    follows depth, so this one has the slope seen between neighbours."""
    depth_variance: np.ndarray
    """For t > 0: the null variance left along the geography of depth. It is 0 where t cancels that direction,
    and approaches 1 for a share that is far from its curve."""
    restored_variance: np.ndarray
    """The variance of the fold change over zones that `for_size` adds to `for_test`."""


def share_weights(
    residuals: np.ndarray, differences: np.ndarray, information: np.ndarray, total_square: np.ndarray
) -> ShareWeights:
    """Choose t from zones x genes of R, D and I, and each gene's `sum d^2 / information` over the spots."""
    information = np.maximum(information, 1e-30)
    agreement = (residuals * differences / information).sum(0)
    between = (differences**2 / information).sum(0) + 1e-12
    for_test = np.clip(-agreement / between, 0, 1)
    # At this t the residual is uncorrelated with d within zones.
    among_neighbours = agreement / np.maximum(total_square - between, 1e-12)
    for_size = np.clip(among_neighbours, for_test, 1)
    # t stops at 1 when the share's own z-score lies between 0 and a bound b. Its mean square is then that of
    # a truncated normal variable, about b^2 / (3 + b^2).
    bound_squared = (1 - among_neighbours) ** 2 * between
    depth_variance = np.where(for_test == 1, bound_squared / (3 + bound_squared), 0)
    restored = 2 * (for_size - for_test) * agreement + (for_size**2 - for_test**2) * between
    return ShareWeights(for_test, for_size, depth_variance, restored / information.sum(0))

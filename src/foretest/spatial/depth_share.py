"""Is a gene explained by its curve in depth, by its share of the counts, or by something between?

Depth has two causes. Where it follows the cells, a gene keeps one curve in depth everywhere. Where it follows
the capture of molecules, the gene keeps its *share*, even though it has a curve among neighbours, because
large and small cells differ. Each null alone calls false genes on the other's tissue. So the residual is

    r(t) = r_curve + t d,    d = r_share - r_curve,    0 <= t <= 1.3,

and each gene gets the t that leaves least of the geography of depth in it. With R, D and I the sums of
r_curve, d and the information over each zone of the design,

    A = sum R D / I,    B = sum D^2 / I,    t = -A / B.

A gene is spatial only if that residual is: the least favourable member of a composite null.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_MAX_WEIGHT = 1.3
"""Beyond 1, because a residual's weight falls with depth: where capture is high, small cells count for more,
which turns the curve round a little. Tuned on real sections thinned by a smooth field, where 1.15 was just
enough."""
_NEGLIGIBLE_LEAK = 0.1
"""Limit: the variance that a wrong curve may add, on average, to one direction among a test's many."""
_OWN_LEAK = 4.0
"""The same for a single gene's noisy estimate."""
_GENES_PER_GROUP = 250
_MAX_GROUPS = 10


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


def zone_moments(
    residuals: np.ndarray, differences: np.ndarray, information: np.ndarray, total_square: np.ndarray
) -> np.ndarray:
    """Return A, B and `total_square` as rows, from zones x genes of R, D and I.

    `total_square` is each gene's sum of `d^2 / information` over the spots.
    """
    information = np.maximum(information, 1e-30)
    return np.array(
        [(residuals * differences / information).sum(0), (differences**2 / information).sum(0), total_square]
    )


def share_weights(
    moments: np.ndarray, information: np.ndarray, chance: np.ndarray, genes: np.ndarray
) -> ShareWeights:
    """Choose t for all genes, from their `zone_moments` and their whole information.

    `chance` is what noise alone adds to each `total_square`, and `genes` are those that can be tested.
    """
    agreement, between, total = moments[0], moments[1] + 1e-12, moments[2]
    within = np.maximum(total - between, 1e-12)
    for_test = np.where(_can_mislead(between, total, information, chance, genes), -agreement / between, 0)
    for_test = np.clip(for_test, 0, _MAX_WEIGHT)
    # At this t the residual is uncorrelated with d within zones.
    among_neighbours = agreement / within
    for_size = np.maximum(np.minimum(among_neighbours, 1), for_test)
    # t stops at its limit when the share's own z-score lies between 0 and a bound b. Its mean square is then
    # that of a truncated normal variable, about b^2 / (3 + b^2).
    bound_squared = ((1 - among_neighbours) * within) ** 2 / between
    depth_variance = np.where(for_test == _MAX_WEIGHT, bound_squared / (3 + bound_squared), 0)
    restored = 2 * (for_size - for_test) * agreement + (for_size**2 - for_test**2) * between
    return ShareWeights(for_test, for_size, depth_variance, restored / information)


def _can_mislead(
    between: np.ndarray, total: np.ndarray, information: np.ndarray, chance: np.ndarray, genes: np.ndarray
) -> np.ndarray:
    """Mark the genes for which the curve and the share may be different nulls.

    If the share is right, the curve adds the square of its true difference to a z-score's variance. That is
    estimated by B less its noise, and averaged over genes with similar information. Where it is negligible,
    as in most sparse genes, minimising over t would only make the test timid.
    """
    leak = between * (1 - chance / np.maximum(total, 1e-30))
    is_needed = leak > _OWN_LEAK
    count = np.clip(len(genes) // _GENES_PER_GROUP, 1, _MAX_GROUPS)
    for group in np.array_split(genes[np.argsort(information[genes])], count) if len(genes) else []:
        bound = leak[group].mean() + np.sqrt(np.mean(leak[group] ** 2) / len(group))
        is_needed[group] |= bound > _NEGLIGIBLE_LEAK
    return np.asarray(is_needed)

"""Where each gene's kernels start, so that time follows the stored counts and not the zeros.

On a large slide, a sparse gene has few counts side by side. It is summed within bins straight from its stored
counts, and skips the kernels that are narrower than those. At the wider ones its statistics are unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from foretest.spatial.niches import NicheTest
from foretest.spatial.slide import Slide

AT_SPOTS = -1

_BINS_PER_COUNT = 16
"""For speed: a gene starts at the finest bins of which one in this many could hold a count."""
_ALWAYS_AFFORDABLE = 20_000
"""Bins or spots: no gene skips a scale that has this few."""


@dataclass(frozen=True)
class Resolution:
    """The spots, or the bins of one scale."""

    scale: int
    bin_classes: sparse.csr_array | None
    """Bins x classes of the design; `None` at the spots."""
    niches: NicheTest | None


def first_scales(slide: Slide, genes: np.ndarray) -> np.ndarray:
    """Return the scale at whose bins each gene starts, or `AT_SPOTS`."""
    # With numeric covariates each spot has a mean of its own, so pooling would save nothing.
    if slide.covariates:
        return np.full(len(genes), AT_SPOTS)
    affordable = np.maximum(_BINS_PER_COUNT * slide.fit.detected[genes], _ALWAYS_AFFORDABLE)
    sizes = np.array([len(scale.bins) for scale in slide.scales])
    first = np.minimum((sizes > affordable[:, None]).sum(1), len(sizes) - 1)
    are_spots = np.array([scale.bins.are_spots for scale in slide.scales])
    return np.where((affordable >= len(slide.rows)) | are_spots[first], AT_SPOTS, first)


def build_resolution(slide: Slide, first_scale: int) -> Resolution:
    """Prepare what the genes that start at one scale share."""
    is_pooled = first_scale != AT_SPOTS
    binned = next((scale for scale in slide.scales if not scale.bins.are_spots), slide.scales[0])
    scale = slide.scales[first_scale] if is_pooled else binned
    return Resolution(
        max(first_scale, 0),
        slide.design.class_counts(scale.bins.of_spot) if is_pooled else None,
        NicheTest(scale, slide.geometry.dimensions, bins_are_units=is_pooled) if slide.is_counts else None,
    )

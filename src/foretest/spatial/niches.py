"""Is there one small neighbourhood where a gene is raised? Sums over the whole tissue dilute it.

For any b > 0, a spot's factor `(1 + b count) / (1 + b mean)` has expectation 1 under the null, whatever the
noise. So has the product over a window, and the mean of the products over all windows: an e-value.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from foretest._kernel import kernel
from foretest.spatial.geometry import ball_volume
from foretest.spatial.lanes import LANES, accumulate, load, splat, store
from foretest.spatial.residuals import NicheFactors
from foretest.spatial.scales import Scale

_WINDOW_SPOTS = 32
"""Tuned on simulated niches. The kernels find larger ones."""
_RISE = 1.2
"""b is this over the Poisson standard deviation, which suits a rise of as many standard deviations. Tuned."""
_MAX_RATE = 8.0
"""Limit on b, which suits a ninefold rise in a sparse gene."""
_MAX_WINDOWS = 5000
"""For speed: past this, every second window is used. Neighbouring ones overlap almost wholly."""


class NicheTest:
    """The test on one slide, for counts. Its windows are made of one scale's bins."""

    def __init__(self, scale: Scale, dimensions: int, *, bins_are_units: bool) -> None:
        """With `bins_are_units`, each bin has one factor, and a window holds at least the adjacent bins."""
        radius = (_WINDOW_SPOTS / ball_volume(dimensions)) ** (1 / dimensions)
        if bins_are_units:
            radius = max(radius, 1.2 * scale.bins.side)
        pairs, self._bins = scale.pairs, scale.bins
        inside = np.flatnonzero(pairs.data > np.exp(-0.5 * (radius / scale.width) ** 2))
        a, b, own = pairs.row[inside], pairs.col[inside], np.arange(len(scale.bins), dtype=np.int32)
        windows, members = np.concatenate([a, own, b]), np.concatenate([b, own, a])
        if len(own) > _MAX_WINDOWS:
            kept = np.flatnonzero((windows & 1) == 0)
            windows, members = windows[kept] >> 1, members[kept]
        self._windows = sparse.csr_array((np.ones(len(windows), bool), (windows, members)))
        self._factors = np.ones(len(own), np.float32) if bins_are_units else scale.bins.sizes.astype(np.float32)
        self._unit_spots = len(scale.bins.of_spot) / self._factors.sum(dtype=float)

    @property
    def n_bins(self) -> int:
        """The rows that a block needs for its products."""
        return len(self._bins)

    def request(self, mean: np.ndarray, unit: np.ndarray | float, products: np.ndarray) -> NicheFactors:
        """Return what the residuals' kernels fill, for blocks x lanes of the genes' mean at a spot.

        `unit` is what one count adds to the values that those kernels sum.
        """
        rate = np.minimum(_RISE / np.sqrt(mean * self._unit_spots), _MAX_RATE) / unit
        return NicheFactors(rate.astype(np.float32), self._bins.of_spot, products, np.zeros(mean.shape))

    def log_p(self, factors: NicheFactors) -> np.ndarray:
        """Return, for each gene, the largest tail that a log-normal variable with mean 1 has at its e-value."""
        # A gene that is tested on its share need not have the fitted mean at each depth.
        excess = np.maximum(factors.mean_factor - 1, 0).astype(np.float32)
        windows = self._windows.indptr, self._windows.indices
        evalues = _mean_product(factors.products, excess, self._factors, *windows).ravel()
        # NaN is an overflow times an underflow within one window.
        bounded = np.clip(np.nan_to_num(evalues, nan=1.0), 1, np.finfo(np.float32).max)
        return np.asarray(special.log_ndtr(-np.sqrt(2 * np.log(bounded))))


@kernel
def _mean_product(
    stack: np.ndarray, excess: np.ndarray, factors: np.ndarray, starts: np.ndarray, members: np.ndarray
) -> np.ndarray:
    evalues = np.zeros((len(stack), LANES))
    windows = len(starts) - 1
    for b in range(len(stack)):
        products = stack[b]
        for row in range(len(products)):
            store(products, row, load(products, row) / (1 + factors[row] * load(excess, b)))
        for window in range(windows):
            product = splat(1 / windows)
            for entry in range(np.uintp(starts[window]), np.uintp(starts[window + 1])):
                product *= load(products, members[entry])
            accumulate(evalues, b, product)
    return evalues

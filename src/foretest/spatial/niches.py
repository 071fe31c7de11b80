"""Is there one small neighbourhood where a gene is raised? Sums over the whole tissue dilute it.

Each spot's factor `(1 + b count) / (1 + b mean)` has expectation 1 under the null, whatever the
noise. So has the product over a window, and the mean of the products over all windows: an e-value.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse, special

from foretest._kernel import kernel
from foretest.spatial.design import Design
from foretest.spatial.geometry import ball_volume
from foretest.spatial.lanes import LANES, accumulate, fill, load, new_block, splat, store
from foretest.spatial.null_model import NullFit
from foretest.spatial.scales import Scale

_WINDOW_SPOTS = 32
_MOST_WINDOWS = 5000


class NicheTest:
    """The test on one slide, for counts."""

    def __init__(self, scales: list[Scale], dimensions: int, design: Design, fit: NullFit) -> None:
        scale = next((scale for scale in scales if not scale.bins.are_spots), scales[0])
        radius = (_WINDOW_SPOTS / ball_volume(dimensions)) ** (1 / dimensions)
        pairs = scale.pairs
        inside = pairs.data > np.exp(-0.5 * (radius / scale.width) ** 2)
        a, b, own = pairs.row[inside], pairs.col[inside], np.arange(len(scale.bins), dtype=np.int32)
        windows, members = np.r_[a, own, b], np.r_[b, own, a]
        # Neighbouring windows overlap so much that on a large slide every second one will do.
        shift = int(len(own) > _MOST_WINDOWS)
        kept = windows & shift == 0
        self._windows = sparse.csr_array((kept[kept], (windows[kept] >> shift, members[kept])))
        self._bins, self._design, self._fit = scale.bins, design, fit

    def workspace(self) -> tuple[np.ndarray, np.ndarray]:
        """Allocate what one thread needs for `evalues`."""
        return new_block(len(self._design.class_level)), new_block(len(self._bins))

    def evalues(
        self, counts: np.ndarray, genes: np.ndarray, workspace: tuple[np.ndarray, np.ndarray]
    ) -> np.ndarray:
        """Return blocks x lanes for a stack of counts."""
        factors = self._fit.bet, self._fit.rate, self._fit.mean_factor, *self._design.classes
        windows = self._bins.of_spot, self._windows.indptr, self._windows.indices
        return _mean_product(counts, genes, *factors, *windows, *workspace)


def niche_log_p(evalues: np.ndarray) -> np.ndarray:
    """Return the largest tail that a log-normal variable with mean 1 can have at each e-value."""
    # NaN is an overflow times an underflow within one window.
    bounded = np.clip(np.nan_to_num(evalues, nan=1.0), 1, np.finfo(np.float32).max)
    return np.asarray(special.log_ndtr(-np.sqrt(2 * np.log(bounded))))


@kernel
def _mean_product(
    counts: np.ndarray,
    genes: np.ndarray,
    bets: np.ndarray,
    rate: np.ndarray,
    mean_factor: np.ndarray,
    spot_class: np.ndarray,
    class_level: np.ndarray,
    size_factor: np.ndarray,
    spot_bin: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    discount: np.ndarray,
    products: np.ndarray,
) -> np.ndarray:
    evalues = np.zeros((len(counts), LANES))
    bet = np.empty((1, LANES), np.float32)
    stake = np.empty((rate.shape[1], LANES), np.float32)
    rescale = np.empty((rate.shape[1], LANES), np.float32)
    windows = len(starts) - 1
    for b in range(len(counts)):
        block = counts[b]
        for lane in range(LANES):
            gene = genes[b, lane]
            bet[0, lane] = bets[gene]
            for level in range(rate.shape[1]):
                stake[level, lane] = bets[gene] * rate[gene, level]
                rescale[level, lane] = 1 / mean_factor[gene, level]
        for c, level in enumerate(class_level):
            store(discount, c, load(rescale, level) / (1 + size_factor[c] * load(stake, level)))

        fill(products, 1)
        for spot in range(len(block)):
            factor = (1 + load(bet, 0) * load(block, spot)) * load(discount, spot_class[spot])
            store(products, spot_bin[spot], load(products, spot_bin[spot]) * factor)
        for window in range(windows):
            product = splat(1 / windows)
            for entry in range(np.uintp(starts[window]), np.uintp(starts[window + 1])):
                product *= load(products, members[entry])
            accumulate(evalues, b, product)
    return evalues

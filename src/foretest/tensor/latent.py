"""Draw the values that are hidden: missing, or known only by their sign."""

from __future__ import annotations

import numpy as np

from foretest._kernel import kernel

SEEN, MISSING, BELOW_ZERO, ABOVE_ZERO = range(4)


@kernel
def normal_above(bound: float, rng: np.random.Generator) -> float:
    """Draw a standard normal above a bound; in the tail, from Robert's (1995) exponential proposal."""
    if bound < 0.3:
        while True:
            draw = rng.standard_normal()
            if draw > bound:
                return draw
    rate = (bound + np.sqrt(bound * bound + 4)) / 2
    while True:
        draw = bound + rng.standard_exponential() / rate
        if (draw - rate) ** 2 < 2 * rng.standard_exponential():
            return float(draw)


@kernel
def draw_latent(
    values: np.ndarray,
    kind: np.ndarray,
    fit: np.ndarray,
    offset: float,
    spread: float,
    rng: np.random.Generator,
) -> None:
    """Replace the hidden entries of `values` by draws around `offset + fit`."""
    for row in range(len(values)):
        for column in range(values.shape[1]):
            if kind[row, column] == SEEN:
                continue
            mean = offset + fit[row, column]
            if kind[row, column] == MISSING:
                values[row, column] = mean + spread * rng.standard_normal()
            else:
                side = 1.0 if kind[row, column] == ABOVE_ZERO else -1.0
                bound = -side * mean / spread
                # Most first draws succeed, and a call costs more than one.
                draw = rng.standard_normal()
                values[row, column] = mean + side * spread * (
                    draw if draw > bound else normal_above(bound, rng)
                )

"""The progress bar, which appears only once a run has proved long."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_DELAY_SECONDS = 3.0


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], object]]:
    """Yield a function to call with each amount of work that is done."""
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(desc=description, total=total, delay=_DELAY_SECONDS, leave=False, bar_format=layout) as bar:
        # Rounding must not carry the bar past its end, of which tqdm warns.
        yield lambda amount: bar.update(amount * (1 - 1e-9))


def scaled(advance: Callable[[float], object], amount: float) -> Callable[[float], object]:
    """Return the function for a step that counts from 0 to 1, and is `amount` of the whole."""
    return lambda share: advance(share * amount)

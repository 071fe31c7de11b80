"""Which model may point the tests, and with what."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from foretest._threads import Threads
from foretest.fab.estimates import Estimates, Guidance
from foretest.fab.features import standardised
from foretest.fab.linking import link
from foretest.fab.shared_noise import guide_by_replicates

LEAST_FEATURED = 10
_TEXTBOOK_LIMIT = 8.0


@dataclass(frozen=True)
class SideInformation:
    """One row for each gene or line; a row of NaN has no features."""

    genes: np.ndarray
    lines: np.ndarray | None = None
    earlier_z: np.ndarray | None = None
    """The z-scores of an independent study of the same effects."""

    @property
    def is_featured(self) -> np.ndarray:
        """Whether each hypothesis has features; with lines, flattened from lines x genes."""
        genes = ~np.isnan(self.genes).all(1)
        return np.asarray(
            genes if self.lines is None else np.outer(~np.isnan(self.lines).all(1), genes).ravel()
        )


def guide(
    estimates: Estimates, side: SideInformation, threads: Threads, *, is_textbook: bool
) -> tuple[str, Guidance]:
    """Return the name of the strongest model that is valid for these estimates, and its guidance."""
    is_used, nothing = side.is_featured & (estimates.status == 0), np.zeros(len(estimates.status))
    if is_textbook or side.lines is not None:
        _require_enough(is_used)
        return "textbook" if is_textbook else "other lines", _by_linking_model(
            estimates, side, is_used, threads, by_line=not is_textbook
        )
    if estimates.contrasts is not None:
        _require_enough(is_used)
        found = guide_by_replicates(
            estimates.contrasts[:, is_used],
            standardised(side.genes[is_used]),
            estimates.typical_error[is_used],
        )
        shift, slope, promise = np.zeros((3, len(is_used)))
        shift[is_used] = found.shift
        slope[is_used] = found.slope
        promise[is_used] = 0 if found.promise is None else found.promise
        return "shared noise", replace(
            found, shift=shift, slope=slope, promise=None if found.promise is None else promise
        )
    if side.earlier_z is None:
        return "none", Guidance(nothing, nothing, None, {})
    # Nothing is fitted to the new effects, so no correlation among them can reach a shift or a weight.
    clear = np.nan_to_num(np.sign(side.earlier_z) * np.maximum(np.abs(side.earlier_z) - 1, 0))
    weights = 1 + np.minimum(clear**2, 9)
    return "earlier study", Guidance(np.clip(clear / 2, -2, 2), nothing, None, {}, weights)


def _require_enough(is_used: np.ndarray) -> None:
    if is_used.sum() < LEAST_FEATURED:
        raise ValueError(
            f"Only {is_used.sum()} tested hypotheses have features, and learning from them needs "
            f"{LEAST_FEATURED}. Check that their names match."
        )


def _by_linking_model(
    estimates: Estimates, side: SideInformation, is_used: np.ndarray, threads: Threads, *, by_line: bool
) -> Guidance:
    lines = np.ones((1, 1)) if side.lines is None else standardised(side.lines)
    noise = np.where(is_used, np.square(estimates.error), np.nan).reshape(len(lines), -1)
    found = link(
        estimates.effect.reshape(noise.shape),
        noise,
        lines,
        standardised(side.genes),
        threads,
        by_line=by_line,
    )
    mean = found.mean.ravel()
    slope = np.where(is_used, 2 * estimates.typical_error / found.variance.ravel(), 0)
    sample = np.flatnonzero(is_used[:: 1 + len(is_used) // 500_000]) * (1 + len(is_used) // 500_000)
    left, total = (
        max(np.mean(np.square(part)) - np.mean(noise.ravel()[sample]), 1e-300)
        for part in (estimates.effect[sample] - mean[sample], estimates.effect[sample])
    )
    summary = {"explained": max(1 - left / total, 0), "tau2": found.tau2, "psi2": found.psi2}
    return Guidance(
        slope * mean, slope, np.abs(mean) / estimates.typical_error, summary, limit=_TEXTBOOK_LIMIT
    )

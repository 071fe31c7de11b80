"""Responses as users bring them: some with missing values, and some that cannot be tested."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from foretest._progress import scaled
from foretest._threads import Threads
from foretest.prediction.loop import split_fit_test
from foretest.prediction.ready_made import judge_predictions
from foretest.prediction.settings import Predictors, Settings, TooFewObservationsError
from foretest.prediction.tally import Findings

STATUSES = ("tested", "constant", "too few observations", "learner failed")
TESTED, CONSTANT, TOO_FEW, FAILED = range(len(STATUSES))


@dataclass(frozen=True)
class Report:
    """Findings for all responses, with NaN for those that were not tested."""

    findings: Findings
    status: np.ndarray
    """Indices into `STATUSES`."""
    n_observations: np.ndarray
    refusals: list[str] = field(default_factory=list)
    """Why there were too few observations."""

    @property
    def n_attempted(self) -> int:
        """The responses on which the learner ran."""
        return int(np.isin(self.status, (TESTED, FAILED)).sum())

    @property
    def split_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the splits' z-scores."""
        scores = -special.ndtri_exp(np.minimum(self.findings.split_log_p, -1e-300))
        return scores.mean(-1), scores.std(-1)

    @property
    def r2(self) -> np.ndarray:
        """The share of the null's held-out squared error that the prediction removes."""
        return np.asarray(1 - self.findings.error_ratio)

    @property
    def r2_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """A 95% interval, symmetric in the logarithm of the error."""
        ratio = self.findings.error_ratio
        factor = np.exp(np.minimum(special.ndtri(0.975) * self.findings.ratio_error / (ratio + 1e-300), 50))
        return 1 - ratio * factor, 1 - ratio / factor


def report_on(
    data: Predictors,
    y: np.ndarray,
    settings: Settings,
    seed: int,
    threads: Threads,
    advance: Callable[[float], object],
    predictions: np.ndarray | None = None,
) -> Report:
    """Test each response on the observations that it has. Responses with the same gaps go together.

    `predictions`, which are NaN where `y` is, take the place of the learner.
    """
    sets, count = len(data.sets), y.shape[1]
    log_p, ratio, error = np.full((3, sets, count), np.nan)
    whole = Findings(
        log_p,
        np.full((sets, count, settings.n_splits), np.nan),
        ratio,
        error,
        [np.full((x.shape[1] * settings.wants_importance, count), np.nan) for x in data.sets],
        np.full((sets, len(y) * settings.wants_predictions, count), np.nan, np.float32),
        {},
    )
    is_present = ~np.isnan(y)
    report = Report(whole, np.full(count, CONSTANT), is_present.sum(0))
    report.status[report.n_observations < 2] = TOO_FEW
    varying = np.flatnonzero(np.fmax.reduce(y, initial=-np.inf) > np.fmin.reduce(y, initial=np.inf))
    advance(1 - len(varying) / count)
    by_gaps: dict[bytes, list[int]] = {}
    for response, gaps in zip(varying.tolist(), np.packbits(is_present[:, varying], axis=0).T, strict=True):
        by_gaps.setdefault(gaps.tobytes(), []).append(response)

    for part in map(np.array, by_gaps.values()):
        rows = np.flatnonzero(is_present[:, part[0]])
        share = len(part) / count
        try:
            own, values = data if len(rows) == len(y) else data.take(rows), y[np.ix_(rows, part)]
            if predictions is None:
                found = split_fit_test(own, values, settings, seed, threads, scaled(advance, share))
            else:
                found = judge_predictions(own, values, predictions[np.ix_(rows, part)])
                advance(share)
        except TooFewObservationsError as refusal:
            report.status[part] = TOO_FEW
            report.refusals.append(str(refusal))
            advance(share)
            continue
        report.status[part] = TESTED
        for name in ("log_p", "split_log_p", "error_ratio", "ratio_error"):
            getattr(whole, name)[:, part] = getattr(found, name)
        for importance, measured in zip(whole.importance, found.importance, strict=True):
            importance[:, part] = measured
        if settings.wants_predictions:
            whole.predictions[np.ix_(np.arange(sets), rows, part)] = found.predictions
        whole.failures.update({int(part[response]): message for response, message in found.failures.items()})
    report.status[list(whole.failures)] = FAILED
    return report


def failure_notice(messages: list[str], attempted: int, noun: str) -> str | None:
    """Return the one warning about a learner that raised, or raise if it never worked."""
    if not messages:
        return None
    first = f"The first error was {messages[0]}"
    if len(messages) == attempted:
        raise ValueError(f"The learner failed for all {noun}. {first}")
    return f"The learner failed for {len(messages)} of {attempted} {noun}; see their status. {first}"

"""Smooth terms in what the test conditions on, and regression on them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from foretest.prediction.settings import TooFewObservationsError

MOST_COLUMNS = 3000
_MOST_CURVED_TERMS = 600
_COMPONENTS = 8
_QUANTILES = np.linspace(0, 1, 65)


def require_room(columns: int, observations: int) -> None:
    """Refuse to condition on more than can be regressed out exactly."""
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"The test conditions on {columns} columns, and the limit is {MOST_COLUMNS}. Pass their leading "
            "components."
        )
    if 2 * columns > observations:
        raise TooFewObservationsError(
            f"The test conditions on {columns} columns, and a part of the split has {observations} "
            "observations. It needs two for each column, or what is tested could stand in for them. Pass "
            "their leading components."
        )


def nuisance_terms(z: np.ndarray, fitted_on: np.ndarray | slice, observations: int) -> np.ndarray:
    """Return the columns of `z`, and as many curves in them as `observations` can pay for.

    Only the rows `fitted_on` set the ranks, scales and components. The first column has first call.
    """
    reference = z[fitted_on]
    spread = reference.std(0, dtype=float)
    # A column that varies only in the other rows must still be removed there.
    scores = (z - reference.mean(0, dtype=float)) / np.where(np.ptp(reference, axis=0) > 0, spread, 1)
    curves = _curves(scores, fitted_on, degree=int(np.clip(round(observations ** (1 / 3)), 3, 16)))
    return np.column_stack(
        [scores, *(curve for _, curve in zip(range(_room(z, observations)), curves, strict=False))]
    )


def has_several_curves(z: np.ndarray) -> bool:
    """Whether more than one column takes more than two values."""
    return len(_can_bend(z)) > 1


def has_room_for_curves(z: np.ndarray, observations: int) -> bool:
    """Whether the terms let every column bend as freely as the additive learner lets a feature."""
    count = len(_can_bend(z))
    return count < 2 or _room(z, observations) >= 6 * count + 7 * min(count, _COMPONENTS)


def _room(z: np.ndarray, observations: int) -> int:
    return int(min(max(observations // 3 - z.shape[1], observations // 8), _MOST_CURVED_TERMS))


def _can_bend(z: np.ndarray) -> np.ndarray:
    return np.flatnonzero(((z > z.min(0)) & (z < z.max(0))).any(0))


def _curves(scores: np.ndarray, fitted_on: np.ndarray | slice, degree: int) -> Iterator[np.ndarray]:
    """Yield terms in the order in which they are likely to matter."""
    reference = scores[fitted_on]
    bends = _can_bend(reference)
    if not len(bends):
        return
    yield from _shapes(scores[:, bends[0]], fitted_on, degree)
    if len(bends) == 1:
        return
    sizes, turn = np.linalg.eigh(reference[:, bends].T @ reference[:, bends] / len(reference))
    components = scores[:, bends] @ turn[:, : -_COMPONENTS - 1 : -1]
    joint = _joint_shapes(
        components / (components[fitted_on].std(0) + 1e-6), fitted_on, are_all=len(bends) <= _COMPONENTS
    )
    own = chain.from_iterable(
        zip(*(_shapes(scores[:, column], fitted_on, degree) for column in bends[1:]), strict=True)
    )
    # What many columns say together is what other features can predict, if they have anything in common.
    if len(bends) > _COMPONENTS and sizes[-1] < 1.3 * (1 + np.sqrt(len(bends) / len(reference))) ** 2:
        yield from islice(own, 2 * (len(bends) - 1))
    yield from joint
    yield from own


def _joint_shapes(
    components: np.ndarray, fitted_on: np.ndarray | slice, *, are_all: bool
) -> Iterator[np.ndarray]:
    for last in range(components.shape[1]):
        yield from (components[:, : last + 1] * components[:, last : last + 1]).T
        if not are_all:
            yield from _shapes(components[:, last], fitted_on, 2)


def _shapes(score: np.ndarray, fitted_on: np.ndarray | slice, degree: int) -> Iterator[np.ndarray]:
    """Yield cosines in the rank, which follow the data where they are dense, and powers for the tails."""
    knots, place = np.unique(np.quantile(score[fitted_on], _QUANTILES), return_inverse=True)
    angle = np.pi * np.interp(score, knots, np.bincount(place, _QUANTILES) / np.bincount(place))
    for frequency in range(1, degree + 1):
        yield np.cos(frequency * angle)
        if frequency in (1, 3):
            yield score * score * (score if frequency == 3 else 1)


def orthonormalising(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the map to orthonormal columns, without redundant ones, and each one's sum of squares before."""
    squares, turn = np.linalg.eigh(centred.T @ centred)
    keep = squares > max(1e-12 * squares.max(initial=0), 1e-14 * len(centred))
    return turn[:, keep] / np.sqrt(squares[keep]), squares[keep]


class TrainedNuisance:
    """Regression on the terms in the training rows, carried over to the held-out ones."""

    def __init__(self, train: np.ndarray, test: np.ndarray) -> None:
        mean = train.mean(0)
        self._turn, self._squares = orthonormalising(train - mean)
        self.basis = np.column_stack([np.full(len(train), len(train) ** -0.5), (train - mean) @ self._turn])
        """Orthonormal, with the constant first."""
        self._test = np.clip(test, train.min(0), train.max(0)) - mean

    @property
    def is_constant(self) -> bool:
        """Whether there is nothing but the mean."""
        return self.basis.shape[1] == 1

    def fitted(self, values: np.ndarray) -> np.ndarray:
        """Return the fit in the training rows."""
        return np.asarray(self.basis @ (self.basis.T @ values))

    def carried_over(self, values: np.ndarray) -> np.ndarray:
        """Return the fit in the held-out rows. A slight ridge calms terms that hardly varied."""
        slopes = (self._turn * self._squares / (self._squares + 0.1)) @ (self.basis[:, 1:].T @ values)
        return np.asarray(values.mean(0) + self._test @ slopes)

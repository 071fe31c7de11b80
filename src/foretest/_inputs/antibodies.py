"""The one rule for what a table of cells x antibodies holds, and the counts behind it.

Dividing by a cell's other antibodies, as a centred log ratio (CLR) does, carries their signal into each one,
so that RNA predicts even an antibody that binds nothing. Such values are taken back to counts, or refused.

With `c` a cell's counts, `g = exp(mean(log1p(c)))` and `s` any factor of the cell, the forms are:

- `log1p(c / g)`: Seurat's CLR with `margin=2`, and muon's `clr(axis=1)`;
- `log1p(c) - log(g)`: the textbook CLR, and muon's `flavor="stoeckius"`;
- `s * c` and `log1p(s * c)`: `sc.pp.normalize_total`, and `sc.pp.log1p` after it.
"""

from typing import Literal, NamedTuple

import numpy as np

from foretest._compute.jit import kernel
from foretest._inputs.failed_cells import empty_cells
from foretest._inputs.scaled_ratios import are_scaled_ratios
from foretest._inputs.values import MAX_LOG, are_counts

Kind = Literal["counts", "log1p of counts", "normalised across antibodies", "other values"]

_SAMPLED_CELLS = 2000
"""Speed: the form is read from about this many cells."""
_FLOAT_ERROR = 4e-7
"""Derived: a few roundings in float32, relative to the value."""
_MAX_SMALLEST_COUNT = 2000
"""Limit: the count of a cell's faintest antibody is sought up to here."""
_MAX_CHANCE = 0.05
"""Limit: whole multiples are believed if unrelated numbers would show them at most this often."""
_MIN_SOLVED_SHARE, _MIN_SOLVED_CELLS = 0.3, 10
"""Limit: far more cells than that chance must show them."""
_FACTOR_ERROR = 1e-3
"""Limit: two factors of a cell are the same if they agree this closely."""
_MAX_DOUBTFUL_SHARE = 0.01
"""Limit: recovered counts may be missing, or too small by a common divisor, in this share of the cells."""


class Antibodies(NamedTuple):
    """Log1p of counts, in float32 if those are whole, or for `"other values"` the input."""

    values: np.ndarray
    kind: Kind


class _Form(NamedTuple):
    """`value = log(pseudocount + factor * (count + 1 - pseudocount))`, with one factor for each cell."""

    log_base: float
    """NaN stands for no logarithm."""
    pseudocount: int

    def ratios(self, values: np.ndarray, rounding: float) -> tuple[np.ndarray, np.ndarray]:
        """Return what is proportional to whole numbers in each cell, and how far it may be off."""
        values = values.astype(float)
        errors = rounding + _FLOAT_ERROR * np.abs(values)
        if np.isnan(self.log_base):
            ratios = values
        else:
            powers = np.exp(values * np.log(self.log_base))
            ratios = powers - self.pseudocount
            errors = (errors * np.log(self.log_base) + _FLOAT_ERROR) * powers
        return np.where(ratios > errors, ratios, 0), errors


_FORMS = (_Form(np.e, 1), _Form(np.e, 0), _Form(np.nan, 1), _Form(2, 1), _Form(2, 0), _Form(10, 1))


def read_antibodies(values: np.ndarray, scaling: np.ndarray | None = None) -> Antibodies:
    """Return log1p of the counts that `values` hold or hide, or else `values`, which may be overwritten.

    NaN is missing. `scaling` holds the means and standard deviations that `sc.pp.scale` has recorded.
    """
    sample = _sample(values)
    lowest = np.fmin.reduce(values, axis=None)
    if np.isnan(lowest):
        return Antibodies(values, "other values")
    are_whole = lowest >= 0 and (sample == np.rint(sample))[~np.isnan(sample)].all()
    if not are_whole:
        found = _recovered(values, _rounding(sample))
        if found is None and scaling is not None and lowest < 0:
            unscaled = values * scaling[1] + scaling[0]
            # Scaling may have clipped these, so they must not decide a cell's factor.
            is_clipped = np.abs(values) == np.nanmax(np.abs(values))
            found = _recovered(unscaled, _FLOAT_ERROR * np.abs(scaling[0]).max(), is_clipped)
        if found is not None:
            return found
    if are_counts(values):
        counts = values.astype(np.float32, copy=False) if are_whole else values
        return Antibodies(np.log1p(counts, out=counts), "counts")
    if are_scaled_ratios(sample):
        raise _refusal("were then scaled or rounded")
    return Antibodies(values, "other values")


def _sample(values: np.ndarray) -> np.ndarray:
    return values[:: 1 + len(values) // _SAMPLED_CELLS]


def _rounding(sample: np.ndarray) -> float:
    """Return half of the last decimal if the values have been through short text, and otherwise 0."""
    known = sample[~np.isnan(sample)].astype(float)
    for decimals in range(6):
        if (np.abs(known - known.round(decimals)) <= _FLOAT_ERROR / 4 * np.abs(known)).all():
            return 0.5 * 10.0**-decimals
    return 0.0


def _recovered(
    values: np.ndarray, rounding: float, is_clipped: np.ndarray | None = None
) -> Antibodies | None:
    """Try each form on a sample of the cells, and undo the first that fits."""
    trusted = values if is_clipped is None else np.where(is_clipped, np.nan, values)
    sample = _sample(trusted)
    forms = [
        form
        for form in _FORMS
        if (np.isnan(form.log_base) or not (np.abs(sample) > MAX_LOG).any())
        and not (form.pseudocount and (sample < -rounding - _FLOAT_ERROR).any())
    ]
    for form in (form for form in forms if form.pseudocount and not np.isnan(form.log_base)):
        counts, errors = form.ratios(sample, rounding)
        is_telling = (counts > 0) & (errors < 0.1)
        if is_telling.any() and not (np.abs(counts - np.rint(counts)) > errors).any():
            counts = np.rint(form.ratios(values, rounding)[0])
            return Antibodies(_logged(counts, values), "log1p of counts")
    # Each pattern of values counts once, so that one chance fit does not decide for a faint panel.
    sample = sample[np.unique(np.nan_to_num(sample), axis=0, return_index=True)[1]]
    sample = sample[:: 1 + len(sample) // 200]
    for form in forms:
        ratios, errors = form.ratios(sample, rounding)
        is_whole = (np.abs(ratios - np.rint(ratios)) <= errors) & (errors < 0.1)
        if is_whole[ratios > 0].sum() > np.count_nonzero(ratios) / 2:
            return None  # Counts of which only some were corrected are whole multiples too.
        is_solved = _single_counts(ratios, errors)[1]
        if is_solved.sum() >= max(_MIN_SOLVED_CELLS, _MIN_SOLVED_SHARE * len(sample)):
            return Antibodies(_undone(form, values, trusted, rounding), "normalised across antibodies")
    return None


def _undone(form: _Form, values: np.ndarray, trusted: np.ndarray, rounding: float) -> np.ndarray:
    """Return log1p of the counts, with NaN for the few cells whose factor was not found.

    Whole multiples give a cell's counts only up to a common divisor, which is mostly 2: `n` counts are all
    even with the `n`th power of the share of even ones. Seurat's formula removes that doubt as long as no
    antibody has been dropped.
    """
    logs, doubt = np.empty(values.shape, np.float32), np.empty(len(values))
    for rows in np.array_split(np.arange(len(values)), 1 + len(values) // (5 * _SAMPLED_CELLS)):
        single = _single_counts(*form.ratios(trusted[rows], rounding))[0]
        ratios = form.ratios(values[rows], rounding)[0]
        multiples = np.rint(ratios / single[:, None])
        n_detected = np.count_nonzero(ratios, axis=1)
        even_share = np.count_nonzero(multiples[multiples > 0] % 2 == 0) / max(n_detected.sum(), 1)
        doubt[rows] = np.where(n_detected, even_share**n_detected, 0)
        is_seurat = np.abs(np.exp(np.log1p(multiples).mean(1)) * single - 1) < _FACTOR_ERROR
        if form.pseudocount and is_seurat[n_detected > 0].sum() > _MIN_SOLVED_SHARE * (n_detected > 0).sum():
            others = np.flatnonzero(~is_seurat)
            solved = _seurat_single_counts(ratios[others])
            exact = ratios[others] / solved[:, None]
            is_whole = (np.abs(exact - np.rint(exact)) <= _FACTOR_ERROR * exact).all(1)
            single[others[is_whole]] = solved[is_whole]
            doubt[rows[is_seurat]] = doubt[rows[others[is_whole]]] = 0
        doubt[rows[np.isnan(single)]] = 1
        counts = np.rint(ratios / single[:, None]) - (1 - form.pseudocount)
        logs[rows] = _logged(np.maximum(counts, 0), values[rows])
    if doubt[~empty_cells(logs)].mean() > _MAX_DOUBTFUL_SHARE:
        raise _refusal("have too few antibodies or digits left to undo that")
    return logs


def _logged(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.log1p(np.where(np.isnan(values), np.nan, counts).astype(np.float32)))


@kernel
def _single_counts(ratios: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest number of which a row's ratios are whole multiples, and whether that is no chance.

    The smallest ratio is taken for 1, 2, 3, ... counts until all others are whole within their errors. An
    unrelated number passes with a chance of twice its error, for each count that was tried.
    """
    single = np.full(len(ratios), np.nan)
    is_solved = np.zeros(len(ratios), np.bool_)
    for cell in range(len(ratios)):
        row, error = ratios[cell], errors[cell]
        faintest = 0
        for antibody in range(len(row)):
            if not row[faintest] or 0 < row[antibody] < row[faintest]:
                faintest = antibody
        if not row[faintest]:
            single[cell] = 1
            continue
        for count in range(1, _MAX_SMALLEST_COUNT + 1):
            unit = row[faintest] / count
            chance = float(count)
            for antibody in range(len(row)):
                if row[antibody] > row[faintest] + 2 * error[faintest]:
                    multiple = row[antibody] / unit
                    tolerance = error[antibody] / unit + multiple * error[faintest] / row[faintest]
                    if abs(multiple - np.rint(multiple)) > tolerance:
                        break
                    chance *= min(2 * tolerance, 1.0)
            else:
                is_solved[cell] = chance <= _MAX_CHANCE
                # A row of equal values has nothing to check.
                if is_solved[cell] or count == 1:
                    single[cell] = unit
                break
    return single, is_solved


def _seurat_single_counts(ratios: np.ndarray) -> np.ndarray:
    """Solve `mean(log(t + c / g)) = 0` for `t = 1 / g`, by bisection: it restates the definition of `g`."""
    low, high = np.full(len(ratios), -MAX_LOG), np.zeros(len(ratios))
    for _ in range(40):
        middle = (low + high) / 2
        is_above = np.log(np.exp(middle)[:, None] + ratios).mean(1) > 0
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return np.asarray(np.exp(high))


def _refusal(reason: str) -> ValueError:
    return ValueError(
        "The proteins were normalised across each cell's antibodies, as by a CLR with Seurat's margin=2 or "
        f"muon's axis=1, and {reason}. Each then carries the others' signal, so that all would seem "
        "predictable. Pass the counts as protein_layer, or normalise each antibody on its own."
    )

"""The one rule for what kind of values a matrix holds, and the counts behind normalised ones."""

from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from foretest._compute.disk import is_on_disk, map_rows, stacked

Kind = Literal["counts", "fractional counts", "normalised counts", "log-normalised counts", "other values"]

_SAMPLED_ROWS = 100
"""Speed: the kind is read from about this many rows."""
_WHOLE_SHARE = 0.9
"""Limit: counts may have a few fractions among them, such as one stain."""
_STRAY_SHARE = 0.01
"""Limit: fewer negative values than this share among counts are errors or codes for missing."""
_MIN_SKEW = 30
"""Limit: the largest count is this many times the median. Quantile-normalised logs have one total too."""
MAX_LOG = 30.0
"""Limit: no logarithm of a count is larger, since 2^30 is a billion."""
_LARGE_COUNT = 100.0
"""Limit: estimated counts and counts per million always have a value above this."""
_MIN_INTENSITY, _MIN_WHOLE_INTENSITY = 3.0, 1000.0
"""Limit: an intensity, even as log10, is above the first. Hardly any counts are all above the second."""
_MAX_CHANCE_TIES = 2
"""Limit: more of a sample's values at its minimum are single counts."""
_LOG_BASES = (np.nan, np.e, 2.0, 10.0)
"""NaN stands for no logarithm."""
_ROUNDING = 0.02
"""Limit: a recovered count is whole if it lies this close, which leaves room for float32 and short text."""


class Normalisation(NamedTuple):
    """How counts became `log(1 + count x factor)`, with one factor for each row."""

    log_base: float
    single_count: np.ndarray
    """The value that stands for one count in each row."""


class Values(NamedTuple):
    """Float32 counts if the input held or hid them, and otherwise the input."""

    matrix: sparse.csr_array
    kind: Kind
    normalisation: Normalisation | None = None


def are_counts(values: np.ndarray) -> bool:
    """Whether rows x features are on the scale of counts: none negative, and whole or too large for logs.

    Large values must be found in several features, so that one odd column does not decide for all. NaN is
    missing.
    """
    if (values < 0).any():
        return False
    sample = values[:: 1 + len(values) // (10 * _SAMPLED_ROWS)]
    is_positive = sample > 0
    if np.count_nonzero(is_positive & (sample == np.rint(sample))) > _WHOLE_SHARE * np.count_nonzero(
        is_positive
    ):
        return True
    n_large = int((sample > MAX_LOG).any(0).sum())
    n_expressed = int(is_positive.any(0).sum())
    return bool((values > _LARGE_COUNT).any() and n_large >= max(min(3, n_expressed), 0.01 * n_expressed))


def sample_counts(values: np.ndarray) -> np.ndarray | None:
    """Return samples x genes on the scale of counts, or `None` if they are logarithms or other values."""
    known = np.where(np.isnan(values), 0, values)
    if known.min() == 0 and (values == 0).any() and (known != np.rint(known)).any():
        # A sample's depth decides its noise, so normalised counts are taken back where that can be done.
        recovered = as_counts(sparse.csr_array(known))
        if recovered.normalisation is not None and not _is_rounding(recovered.normalisation):
            return np.where(np.isnan(values), np.nan, recovered.matrix.toarray()).astype(values.dtype)
    if are_counts(values):
        return values
    if (known < 0).any():
        if np.mean(known < 0) < _STRAY_SHARE and known.max() > _LARGE_COUNT and are_counts(np.abs(values)):
            raise ValueError(
                f"The values look like counts, but {np.count_nonzero(known < 0)} are negative. Set those to "
                "NaN or 0, or pass size_factors=None to test all values as they are."
            )
        return None
    # Scaled to a small total, as by `sc.pp.normalize_total`, counts are as small as logarithms, but skewed.
    positive = known[known > 0]
    if not len(positive) or known.max() < _MIN_SKEW * np.median(positive[:: 1 + len(positive) // 10_000]):
        return None
    totals = known.sum(1)
    has_one_total = np.ptp(totals) < 1e-4 * totals.min()
    return values * (1e6 / totals[:, None]) if has_one_total else None


def zeros_are_missing(values: np.ndarray) -> bool:
    """Whether 0 stands for "not measured" among samples x genes, as it does among protein intensities.

    The other values then keep their distance from 0. Counts do not, or else, once normalised, they show
    themselves by a smallest value that recurs in each sample.
    """
    positive = values[values > 0]
    if not len(positive) or not (values == 0).any() or (values < 0).any():
        return False
    lowest = np.quantile(positive[:: 1 + len(positive) // 100_000], _STRAY_SHARE)
    if (positive == np.rint(positive)).all():
        return bool(lowest > _MIN_WHOLE_INTENSITY)
    minima = np.where(values > 0, values, np.inf).min(1, keepdims=True)
    return bool(lowest > _MIN_INTENSITY and np.median((values == minima).sum(1)) <= _MAX_CHANCE_TIES)


def as_counts(matrix: sparse.csr_array, is_gene: np.ndarray | None = None) -> Values:
    """Recognise counts of spots or cells, however they were normalised.

    Normalising multiplies a row's counts by one number, so its values are whole multiples of the smallest.
    Where that was not a single count, the row's size factor absorbs the difference.
    """
    if not matrix.nnz or matrix.data.min() < 0:
        return Values(matrix, "other values")
    sample = _sample(matrix)
    # Normalising keeps zeros. Without any, the values were shifted, and multiples would mislead.
    has_zeros = matrix.nnz < matrix.shape[0] * matrix.shape[1]
    if whole_share(sample) <= _WHOLE_SHARE and has_zeros:
        for base in _LOG_BASES:
            if not np.isnan(base) and matrix.data.max() > MAX_LOG:
                break
            if _are_multiples(sample, base):
                normalisation = Normalisation(base, _row_minima(matrix))
                kind: Kind = "normalised counts" if np.isnan(base) else "log-normalised counts"
                return Values(recover_counts(matrix, normalisation), kind, normalisation)
    if whole_share(sample) <= 0.5 and _vary_like_counts(matrix, is_gene):
        return Values(single_precision(matrix), "fractional counts")
    return as_given(matrix)


def as_given(matrix: sparse.csr_array) -> Values:
    """Undo nothing: the values are counts if most are whole, as they still are after a mild correction."""
    if matrix.nnz and matrix.data.min() >= 0 and whole_share(_sample(matrix)) > 0.5:
        return Values(single_precision(matrix), "counts")
    return Values(matrix, "other values")


def recover_counts(matrix: sparse.csr_array, normalisation: Normalisation) -> sparse.csr_array:
    """Undo a normalisation. That works on any of the genes, once it is known from all."""
    done = 0

    def recovered(block: sparse.csr_array) -> sparse.csr_array:
        nonlocal done
        single_count = normalisation.single_count[done : done + block.shape[0]]
        done += block.shape[0]
        counts = _multiples(block, Normalisation(normalisation.log_base, single_count))
        whole = np.rint(counts)
        np.copyto(counts, whole, where=np.abs(counts - whole) < 2.5 * _ROUNDING)
        return sparse.csr_array((counts, block.indices, block.indptr), block.shape)

    return map_rows(recovered, matrix)


def counts_like(matrix: sparse.csr_array, example: Values) -> sparse.csr_array:
    """Undo in these rows the normalisation, if any, that was recognised in some others."""
    if example.normalisation is None:
        return matrix
    return recover_counts(matrix, Normalisation(example.normalisation.log_base, _row_minima(matrix)))


def whole_share(matrix: sparse.csr_array) -> float:
    """Return the share of the stored values that are whole numbers."""
    return float(np.mean(matrix.data == np.rint(matrix.data))) if matrix.nnz else 0.0


def single_precision(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return the matrix in float32, without a copy if it has that type."""
    return matrix if matrix.dtype == np.float32 else map_rows(lambda part: part.astype(np.float32), matrix)


def as_quasi_counts(matrix: sparse.csc_array) -> sparse.csc_array:
    """Shift each gene to start at 0 and scale it so that its variance equals its mean.

    Neither changes the test. The shift makes scaled data sparse again and spares float32 a large
    offset; the scale lets the code for counts serve.
    """
    step = max(1, 2**22 // matrix.shape[0])
    parts = (
        _shifted_and_scaled(matrix[:, first : first + step].astype(float)).T
        for first in range(0, matrix.shape[1], step)
    )
    return stacked(parts, may_spill=is_on_disk(matrix)).T


def require_intact(matrix: Any, name: str) -> None:
    """Refuse a sparse matrix whose indices point outside it, since compiled code would follow them."""
    if not sparse.issparse(matrix) or matrix.format not in ("csr", "csc"):
        return
    starts = matrix.indptr
    width = matrix.shape[-1] if matrix.format == "csr" else matrix.shape[0]
    # Read as unsigned, a negative index is a huge one, so one pass finds both.
    indices = matrix.indices.view(f"u{matrix.indices.itemsize}")
    has_valid_starts = starts[0] == 0 and (np.diff(starts) >= 0).all() and starts[-1] <= len(indices)
    if not has_valid_starts or (len(indices) and indices.max() >= width):
        raise ValueError(
            f"{name} is a damaged sparse matrix: its indices point outside it. Read it again from an intact "
            "file."
        )


def _sample(matrix: sparse.csr_array, rows: int = _SAMPLED_ROWS) -> sparse.csr_array:
    filled = np.flatnonzero(np.diff(matrix.indptr))
    return matrix[filled[:: max(1, len(filled) // rows)]]


def _are_multiples(sample: sparse.csr_array, log_base: float) -> bool:
    multiples = _multiples(sample, Normalisation(log_base, _row_minima(sample)))
    # Large multiples have lost too many digits to tell.
    informative = multiples[(multiples > 1.001) & (multiples < 50)]
    if len(informative):
        return bool(np.mean(np.abs(informative - np.rint(informative)) < _ROUNDING) > 0.7)
    # With nothing but single counts, each row has one value, many times.
    return bool(sample.nnz > 2 * sample.shape[0] and multiples.max() < 2)


def _is_rounding(normalisation: Normalisation) -> bool:
    """Whether the unit of most rows is a last decimal, as of published TPM, and not a single count."""
    base, units = normalisation
    units = units if np.isnan(base) else np.expm1(units * np.log(base))
    thousandths = 1000 * units
    return bool(np.mean((units < 0.5) & (np.abs(thousandths - np.rint(thousandths)) < _ROUNDING)) > 0.5)


def _row_minima(matrix: sparse.csr_array) -> np.ndarray:
    minima = np.ones(matrix.shape[0])
    is_filled = np.diff(matrix.indptr) > 0
    minima[is_filled] = np.minimum.reduceat(matrix.data, matrix.indptr[:-1][is_filled])
    return minima


def _multiples(matrix: sparse.csr_array, normalisation: Normalisation) -> np.ndarray:
    """Return each stored value in units of its row's single count."""

    def unlogged(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32, copy=False)
        if np.isnan(normalisation.log_base):
            return values
        return np.asarray(np.expm1(values * np.float32(np.log(normalisation.log_base))))

    units = np.repeat(unlogged(normalisation.single_count), np.diff(matrix.indptr))
    return np.asarray(np.divide(unlogged(matrix.data), units, out=units))


def _vary_like_counts(matrix: sparse.csr_array, is_gene: np.ndarray | None) -> bool:
    """Whether values vary like counts without being whole, as after a correction for ambient RNA.

    Normalised values fail in one of three ways: all rows have one total; a row that detects more genes has
    smaller values; or, after a logarithm, the variance is far below the mean.
    """
    sample = _sample(matrix, 3 * _SAMPLED_ROWS).astype(float)
    if is_gene is not None:
        sample = sample[:, is_gene]
    totals = sample.sum(1)
    if totals.std() <= 0.02 * totals.mean():
        return False
    detected = np.diff(sample.indptr)
    breadth = np.log(detected[detected > 0])
    size = np.log(totals[detected > 0] / detected[detected > 0])
    if np.mean((breadth - breadth.mean()) * size) < -0.5 * breadth.std() * size.std():
        return False
    mean = sample.mean(0)
    variance = sample.power(2).mean(0) - mean**2
    return bool(variance.sum() > 0.5 * mean.sum())


def _shifted_and_scaled(part: sparse.csc_array) -> sparse.csc_array:
    lowest = part.min(0).toarray().ravel()
    if lowest.any():
        part = sparse.csc_array(part.toarray() - lowest)
    mean = part.mean(0)
    variance = part.power(2).mean(0) - mean**2
    part.data *= np.repeat(mean / np.maximum(variance, 1e-300), np.diff(part.indptr))
    return part.astype(np.float32)

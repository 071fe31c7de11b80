"""Find what a join of data sets left unmeasured: genes in some libraries, antibodies in some cell types."""

import numpy as np
from scipy import sparse

from foretest._compute.products import column_sums
from foretest._proteins.states import States, cluster, marker_cutoff

_MIN_EXPECTED_COUNTS = 50
"""Limit: a gene that should have this many counts and has none was not measured."""
_JOINED_SHARE = 0.03
"""Limit: cells that lack this share of such genes had another list of genes. Sex explains far fewer."""
_MIN_EXPECTED_IF_JOINED = 5
"""Derived: among such cells, chance leaves a gene with this expectation at zero less than once in 100."""
_SHARED_LOSS = 0.02
"""Speed: libraries share a model if that costs none of them a larger share of the reference's counts."""
_MAX_RUNS, _MIN_RUN_CELLS = 20, 50
"""Speed: a join keeps each object's cells together, so they are sought in runs of consecutive cells."""
_ENOUGH_CELLS = 30
"""Limit: this many cells show that a state has an antibody, or that a donor lacks genes."""
_STRAY_SHARE = 0.2
"""Limit: a state with less of the antibody's usual share of cells has only the impurities of a sort."""
_MAX_STUDY_MARKERS = 25.0
"""Tuned on blood cells: a state with more markers of its own is another type, even if from another study."""


def unmeasured_genes(counts: sparse.csr_array, states: States) -> np.ndarray:
    """Mark the genes that these cells should show and never do."""
    expected = states.expected(counts)
    is_zero = column_sums(counts) == 0
    lowest = _MIN_EXPECTED_IF_JOINED if _is_joined(is_zero, expected) else _MIN_EXPECTED_COUNTS
    return np.asarray(is_zero & (expected >= lowest))


def _is_joined(is_zero: np.ndarray, expected: np.ndarray) -> bool:
    is_common = expected >= _MIN_EXPECTED_COUNTS
    return bool((is_zero & is_common).sum() > _JOINED_SHARE * is_common.sum())


def _runs(n_cells: int) -> list[np.ndarray]:
    return np.array_split(np.arange(n_cells), np.clip(n_cells // _MIN_RUN_CELLS, 1, _MAX_RUNS))


def has_mixed_genes(counts: sparse.csr_array, states: States) -> bool:
    """Whether a run of these cells lacks many genes that both its states and the other cells show."""
    sums = column_sums(counts)
    parts = (counts[rows] for rows in _runs(counts.shape[0]))
    return bool(sums.any()) and any(
        _is_joined(column_sums(part) == 0, np.minimum(states.expected(part), sums * part.sum() / sums.sum()))
        for part in parts
    )


def group_libraries(unmeasured: np.ndarray, gene_shares: np.ndarray) -> list[list[int]]:
    """Group the libraries that lack about the same genes. `unmeasured` is libraries x genes."""
    own_losses = unmeasured @ gene_shares
    groups: list[list[int]] = []
    for library in range(len(unmeasured)):
        for group in groups:
            members = [*group, library]
            if unmeasured[members].any(0) @ gene_shares - own_losses[members].min() <= _SHARED_LOSS:
                group.append(library)
                break
        else:
            groups.append([library])
    return groups


def partly_measured_genes(
    counts: sparse.csr_array, donors: np.ndarray | None, sampled: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Mark the genes that a donor or a run of the reference's cells lacks. `sampled` rows give the states."""
    parts = _runs(counts.shape[0])
    if donors is not None:
        parts += [np.flatnonzero(donors == donor) for donor in np.unique(donors)]
    totals = counts.sum(1)
    pooled = column_sums(counts) / totals.sum()
    zeros = [column_sums(counts[rows]) == 0 for rows in parts]
    suspects = [
        (rows, is_zero)
        for rows, is_zero in zip(parts, zeros, strict=True)
        if len(rows) >= _ENOUGH_CELLS and _is_joined(is_zero, pooled * totals[rows].sum())
    ]
    is_missing = np.zeros(counts.shape[1], bool)
    if not suspects:
        return is_missing
    # A sorted sample lacks genes too, but its states do not expect them. The states come from the genes that
    # all parts have, or else a part that lacks genes would get states of its own.
    everywhere = counts[sampled][:, ~np.any([is_zero for _, is_zero in suspects], 0)]
    filled = np.flatnonzero(np.diff(everywhere.indptr))
    labels = np.zeros(len(sampled), int)
    if len(filled) >= _MIN_RUN_CELLS:
        labels[filled] = cluster(everywhere[filled], rng)
    states = States.of(counts[sampled], labels)
    for rows, is_zero in suspects:
        expected = states.expected(counts[rows])
        if _is_joined(is_zero & ~is_missing, expected):
            # All cells of that batch together show the rarer genes that it lacks.
            in_batch = counts @ (is_zero & (expected >= _MIN_EXPECTED_COUNTS)).astype(np.float32) == 0
            is_missing |= unmeasured_genes(counts[in_batch], states)
    return is_missing


def unstained_states(counts: sparse.csr_array, proteins: np.ndarray, states: States) -> np.ndarray:
    """Return states x proteins: whether the state is unlike all reference cells that have the antibody.

    It must have next to no such cells, and markers that they lack. The second condition spares a batch that
    has states of its own, but no cell types of its own.
    """
    is_known = ~np.isnan(proteins)
    is_unstained = np.zeros((len(states.depths), proteins.shape[1]), bool)
    patterns: dict[bytes, list[int]] = {}
    for column in np.flatnonzero(is_known.any(0) & ~is_known.all(0)).tolist():
        patterns.setdefault(is_known[:, column].tobytes(), []).append(column)
    labels = states.nearest(counts)
    sizes = np.bincount(labels, minlength=len(is_unstained))
    for columns in patterns.values():
        known = is_known[:, columns[0]]
        n_known = np.bincount(labels[known], minlength=len(sizes))
        is_bare = n_known < np.minimum(_STRAY_SHARE * known.mean() * sizes, _ENOUGH_CELLS)
        if is_bare.any():
            stained = known & ~is_bare[labels]
            markers = States.of(counts[stained], labels[stained]).markers(counts[~known], labels[~known])
            cutoff = min(marker_cutoff(markers[labels[~known]]), _MAX_STUDY_MARKERS)
            others = np.flatnonzero(is_bare[: len(markers)] & (markers > cutoff))
            is_unstained[others[:, None], columns] = True
    return is_unstained

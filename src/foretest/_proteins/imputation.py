"""Impute a query block by block, with models of the reference at the query's depth, and say how well."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from foretest._compute.parallel import Threads
from foretest._compute.products import column_sums
from foretest._proteins import gaps
from foretest._proteins.imputer import Imputer
from foretest._proteins.ridge import fit_ridge
from foretest._proteins.states import States, cluster, marker_cutoff
from foretest._stats.bases import curve_basis

MIN_CELLS = 30
"""Limit: the fewest reference cells from which a protein is learned."""
MIN_GENES = 20
"""Limit: fewer shared genes are an accident of naming, and not a panel."""
RELIABLE_R2 = 0.2
"""Tuned: above all but one of the isotype controls in three panels of blood cells."""
_BLOCK_CELLS = 2048
_SAMPLED_CELLS = 5000
"""Speed: the cells from which a library's depth, the states, and the cutoff for novelty are estimated."""
_N_FOLDS = 5
_HELD_OUT_CELLS = 2500
"""Speed: without donors, folds are run until this many cells have been held out."""
_MAX_FOLD_CELLS = 15_000
"""Speed: a fold learns from no more cells, so the accuracy of a larger reference errs on the low side."""
_STEPS_PER_HALVING = 2
"""Speed: libraries share a model whose depth is within 19% of theirs."""
_MIN_DEPTH = 10
"""Limit: the reference's median cell is not thinned to fewer counts."""
_MIXED_SPREAD = 2
"""Tuned: four studies of blood cells differed by less in the width of their log depths."""
_NOVELTY_QUANTILE, _NOVELTY_MARGIN = 0.99, 1.5
"""Tuned on blood cells: the margin over the reference's own oddest cells leaves room for another run."""
_STRAY_SURPRISE = 4.0
"""Tuned on blood cells: what is allowed besides, so that one stray count marks no shallow cell."""
_DEPTH_MARGIN = 4
"""Limit: a cell is novel if it is this many times shallower than all but the oddest reference cells."""


@dataclass(frozen=True)
class Reference:
    """Cells with both kinds of values, on the genes that the query has too."""

    counts: sparse.csr_array
    proteins: np.ndarray
    donors: np.ndarray | None

    def take(self, rows: np.ndarray) -> Reference:
        """Return those of these cells that have counts."""
        rows = rows[np.diff(self.counts.indptr)[rows] > 0]
        return Reference(
            self.counts[rows], self.proteins[rows], None if self.donors is None else self.donors[rows]
        )

    def on_genes(self, is_used: np.ndarray) -> Reference:
        """Return the cells that have counts of these genes."""
        return self if is_used.all() else replace(self, counts=self.counts[:, is_used]).filled()

    def filled(self) -> Reference:
        """Return the cells that have counts, or refuse too few."""
        n_cells = np.count_nonzero(np.diff(self.counts.indptr))
        if n_cells < MIN_CELLS:
            raise ValueError(
                f"Only {n_cells} cells of the reference have proteins and counts of the shared genes. Pass "
                f"a reference with at least {MIN_CELLS}."
            )
        return self if n_cells == len(self.proteins) else self.take(np.arange(len(self.proteins)))


@dataclass(frozen=True)
class Query:
    """Cells that are read on demand."""

    n_cells: int
    libraries: list[np.ndarray]
    """The rows of each library that are to be imputed."""
    read: Callable[[np.ndarray], sparse.csr_array]
    """From rows to their counts of the reference's genes."""

    def on_genes(self, is_used: np.ndarray) -> Query:
        """Return the same cells with only these genes."""
        return self if is_used.all() else replace(self, read=lambda rows: self.read(rows)[:, is_used])


class Imputation(NamedTuple):
    """A row for each cell of the query, with NaN where it was masked."""

    proteins: np.ndarray
    novelty: np.ndarray
    accuracy: pd.DataFrame
    libraries: pd.DataFrame
    """`depth`, relative to the reference for cells of the same kind, and `n_genes` that were used."""
    has_mixed_depths: bool
    has_mixed_genes: bool
    n_genes: int
    """The shared genes that all of the reference measured."""
    n_partly_measured: int
    """The shared genes that a part of the reference lacks."""


class _Part(NamedTuple):
    """What was found in libraries that have the same genes."""

    accuracy: pd.DataFrame
    """Empty unless it was asked for."""
    depths: np.ndarray
    has_mixed_depths: bool
    has_mixed_genes: bool


class _Block(NamedTuple):
    """The answers for some cells of one library."""

    rows: np.ndarray
    proteins: np.ndarray
    novelty: np.ndarray
    n_unstained: np.ndarray


class _Model(NamedTuple):
    """What was learned from the reference at one depth."""

    imputer: Imputer
    usual_surprise: float
    lowest_depth: float


def impute(
    query: Query, reference: Reference, seed: int, pool: Threads, advance: Callable[[float], object]
) -> Imputation:
    """Impute each library from the genes that it and all of the reference measured."""
    reference = reference.filled()
    n_known = (~np.isnan(reference.proteins)).sum(0)
    is_rare = n_known < MIN_CELLS
    if is_rare.all():
        raise ValueError(
            f"No protein has values in {MIN_CELLS} cells of the reference. Check protein_mod and its layer."
        )
    reference = replace(reference, proteins=np.where(is_rare, np.nan, reference.proteins).astype(np.float32))
    sampled = _spaced(np.arange(len(reference.proteins)))
    is_whole = ~gaps.partly_measured_genes(
        reference.counts, reference.donors, sampled, np.random.default_rng([seed, 6])
    )
    if is_whole.sum() < MIN_GENES:
        raise ValueError(
            f"The batches of the reference have only {is_whole.sum()} of the query's genes in common. Pass "
            "a reference without the batches that lack genes."
        )
    query, reference = query.on_genes(is_whole), reference.on_genes(is_whole)
    labelled = _labelled_sample(reference, seed)
    states = States.of(*labelled)
    # All cells together show the absence of rarer genes than one library does.
    samples = [_spaced(rows) for rows in query.libraries]
    if len(samples) > 1:
        samples.append(_spaced(np.concatenate(query.libraries)))
    found = np.array(pool.map(lambda rows: gaps.unmeasured_genes(query.read(rows), states), samples))
    unmeasured = found[: len(query.libraries)] | found[-1]
    groups = gaps.group_libraries(unmeasured, column_sums(labelled[0]) / labelled[0].sum())
    groups.sort(key=lambda group: -sum(len(query.libraries[library]) for library in group))

    proteins = np.full((query.n_cells, reference.proteins.shape[1]), np.nan, np.float32)
    novelty = np.full(query.n_cells, np.nan, np.float32)
    n_unstained = np.zeros(proteins.shape[1], int)

    def store(block: _Block) -> None:
        proteins[block.rows] = block.proteins
        novelty[block.rows] = block.novelty
        n_unstained[:] += block.n_unstained
        advance(len(block.rows))

    libraries = pd.DataFrame({"depth": 1.0, "n_genes": 0}, range(len(query.libraries)))
    parts: list[_Part] = []
    for group in groups:
        is_used = ~unmeasured[group].any(0)
        if is_used.sum() < MIN_GENES:
            raise ValueError(
                "The query, or one of its libraries, has no counts of the genes that it shares. Check layer "
                "and mask_var, or leave that library out with mask_obs."
            )
        cells = replace(query, libraries=[query.libraries[library] for library in group]).on_genes(is_used)
        known = reference.on_genes(is_used)
        sample = labelled if is_used.all() else _labelled_sample(known, seed)
        parts.append(_impute_part(cells, known, sample, seed, pool, store, validate=not parts))
        libraries.loc[group, "depth"] = parts[-1].depths
        libraries.loc[group, "n_genes"] = is_used.sum()
    return Imputation(
        proteins=proteins,
        novelty=novelty,
        accuracy=parts[0].accuracy.assign(n_cells=n_known, n_not_imputed=n_unstained),
        libraries=libraries,
        has_mixed_depths=any(part.has_mixed_depths for part in parts),
        has_mixed_genes=any(part.has_mixed_genes for part in parts),
        n_genes=int(is_whole.sum()),
        n_partly_measured=int((~is_whole).sum()),
    )


def _impute_part(
    query: Query,
    reference: Reference,
    labelled: tuple[sparse.csr_array, np.ndarray],
    seed: int,
    pool: Threads,
    store: Callable[[_Block], None],
    *,
    validate: bool,
) -> _Part:
    """Thin the reference to the depth of each library, learn from it, and predict."""
    sample, labels = labelled
    states = States.of(sample, labels)

    def survey(
        rows: np.ndarray,
    ) -> tuple[tuple[float, float], bool, Callable[[sparse.csr_array], np.ndarray]]:
        counts = query.read(_spaced(rows))
        return (
            _depth(states, counts),
            gaps.has_mixed_genes(counts, states),
            _group_novelty(states, counts, seed),
        )

    measured, lacks_genes, group_novelties = zip(*pool.map(survey, query.libraries), strict=True)
    depths, spreads = np.transpose(measured)
    # Counting noise widens the depths of a shallow library.
    usual_spread = _depth(states, sample)[1] + 1 / np.sqrt(depths * np.median(sample.sum(1)))
    sizes = np.array([len(rows) for rows in query.libraries])
    is_mixed = (spreads > _MIXED_SPREAD * usual_spread) & (sizes >= MIN_CELLS)
    rates = _thinning_rates(depths, float(np.median(sample.sum(1))))
    main_rate = np.quantile(np.repeat(rates, sizes), 0.5, method="lower")

    def thinned_reference(rate: float) -> Reference:
        counts = _thinned(reference.counts, rate, np.random.default_rng([seed, 1]))
        return replace(reference, counts=counts).filled()

    def learn(rate: float) -> _Model:
        cells = thinned_reference(rate)
        imputer = Imputer.fit(cells.counts, cells.proteins, np.random.default_rng([seed, 2]))
        lowest = float(np.quantile(cells.counts.sum(1), 1 - _NOVELTY_QUANTILE))
        return _Model(imputer, _usual_surprise(sample, labels, rate, seed), lowest)

    learning = {rate: pool.submit(learn, rate) for rate in np.unique(rates)}
    accuracy = pd.DataFrame()
    if validate:
        accuracy = _held_out_accuracy(thinned_reference(main_rate), states, seed, pool)
    is_unstained = gaps.unstained_states(reference.counts, reference.proteins, states)
    models = {rate: task.result() for rate, task in learning.items()}

    def predict(block: tuple[int, np.ndarray]) -> _Block:
        library, rows = block
        model = models[rates[library]]
        depth = float(depths[library] / rates[library])
        counts = query.read(rows)
        totals = counts.sum(1)
        has_counts = totals[:, None] > 0
        is_withheld = is_unstained[states.nearest(counts)] & has_counts
        proteins = np.where(has_counts & ~is_withheld, model.imputer.predict(counts, depth), np.nan)
        evidence, detected = states.surprise(counts, min(1, 1 / depth))
        novelties = [
            evidence / (_NOVELTY_MARGIN * model.usual_surprise * detected + _STRAY_SURPRISE),
            group_novelties[library](counts),
            model.lowest_depth * depth / (_DEPTH_MARGIN * np.maximum(totals, 0.1)),
        ]
        return _Block(rows, proteins, np.max(novelties, 0), is_withheld.sum(0))

    blocks = [
        (library, rows[first : first + _BLOCK_CELLS])
        for library, rows in enumerate(query.libraries)
        for first in range(0, len(rows), _BLOCK_CELLS)
    ]
    for block in pool.imap(predict, blocks):
        store(block)
    return _Part(accuracy, depths, bool(is_mixed.any()), any(lacks_genes))


def _group_novelty(
    states: States, sample: sparse.csr_array, seed: int
) -> Callable[[sparse.csr_array], np.ndarray]:
    """Cluster a sample of a library, and return a function that gives cells the novelty of their cluster."""
    sample = sample[np.diff(sample.indptr) > 0]
    if sample.shape[0] < MIN_CELLS:
        return lambda counts: np.zeros(counts.shape[0])
    labels = cluster(sample, np.random.default_rng([seed, 7]))
    markers = states.markers(sample, labels)
    novelty = markers[np.unique(labels)] / marker_cutoff(markers[labels])
    groups = States.of(sample, labels)
    return lambda counts: novelty[groups.nearest(counts)]


def _spaced(rows: np.ndarray) -> np.ndarray:
    return rows[:: 1 + (len(rows) - 1) // _SAMPLED_CELLS]


def _labelled_sample(reference: Reference, seed: int) -> tuple[sparse.csr_array, np.ndarray]:
    sample = reference.counts[_spaced(np.arange(len(reference.proteins)))]
    return sample, cluster(sample, np.random.default_rng([seed, 0]))


def _depth(states: States, counts: sparse.csr_array) -> tuple[float, float]:
    """Return how many times deeper a library is than the reference, and the width of its log depths."""
    ratios = states.relative_depths(counts)
    if not ratios.any():
        return 1.0, 0.0
    low, median, high = np.quantile(ratios[ratios > 0], [0.1, 0.5, 0.9])
    return float(median), float(np.log(high / low))


def _thinning_rates(library_depths: np.ndarray, reference_depth: float) -> np.ndarray:
    bounded = np.minimum(np.maximum(library_depths, _MIN_DEPTH / reference_depth), 1)
    return np.asarray(np.exp2(np.rint(_STEPS_PER_HALVING * np.log2(bounded)) / _STEPS_PER_HALVING))


def _thinned(counts: sparse.csr_array, rate: float, rng: np.random.Generator) -> sparse.csr_array:
    """Keep each molecule with this chance. A fraction of a count is first rounded at random."""
    if rate == 1:
        return counts
    thinned = counts.copy()
    for part in np.array_split(thinned.data, 1 + counts.nnz // 2**22):
        part[:] = rng.binomial((part + rng.random(len(part))).astype(int), rate)
    thinned.eliminate_zeros()
    return thinned


def _usual_surprise(counts: sparse.csr_array, labels: np.ndarray, rate: float, seed: int) -> float:
    """Return the surprise for each detected gene that few held-out cells of the reference exceed."""
    thinned = _thinned(counts, rate, np.random.default_rng([seed, 3]))
    folds = np.arange(len(labels)) % _N_FOLDS
    scores = []
    for fold in range(_N_FOLDS):
        states = States.of(counts[folds != fold], labels[folds != fold])
        evidence, detected = states.surprise(thinned[folds == fold])
        scores.append(evidence / np.maximum(detected, 1))
    return float(np.quantile(np.concatenate(scores), _NOVELTY_QUANTILE))


def _held_out_accuracy(reference: Reference, states: States, seed: int, pool: Threads) -> pd.DataFrame:
    """Repeat all of the learning, from the choice of genes on, without the cells that it is judged on."""
    n_cells = len(reference.proteins)
    order = np.random.default_rng([seed, 4]).permutation(n_cells)
    totals = reference.counts.sum(1)
    library_depths = np.ones(n_cells)
    if reference.donors is None:
        folds = np.argsort(order) % _N_FOLDS
        n_folds = min(_N_FOLDS, -(-_HELD_OUT_CELLS * _N_FOLDS // n_cells))
    else:
        donors = np.unique(reference.donors, return_inverse=True)[1]
        folds = donors % _N_FOLDS
        n_folds = int(folds.max()) + 1
        ratios = states.relative_depths(reference.counts)
        library_depths = pd.Series(ratios).groupby(donors).transform("median").to_numpy()

    predicted = np.full((2, *reference.proteins.shape), np.nan, np.float32)

    def hold_out(fold: int) -> None:
        rows = order[folds[order] != fold][:_MAX_FOLD_CELLS]
        if len(rows) < MIN_CELLS // 2:
            return
        training = reference.take(rows)
        imputer = Imputer.fit(training.counts, training.proteins, np.random.default_rng([seed, 5, fold]))
        # A held-out donor is a query with its own depth.
        depths = np.where(folds == fold, library_depths / np.median(library_depths[rows]), 1)
        for depth in np.unique(depths[folds == fold]):
            held = np.flatnonzero((folds == fold) & (depths == depth))
            predicted[0, held] = imputer.predict(reference.counts[held], float(depth))
        curve = curve_basis(np.log(np.clip(totals / depths, *imputer.depth_range))).astype(np.float32)
        by_depth = fit_ridge(curve[rows], training.proteins)[0]
        predicted[1, folds == fold] = by_depth.predict(curve[folds == fold])

    pool.map(hold_out, range(n_folds))
    return _accuracy_table(reference.proteins, *predicted)


def _accuracy_table(observed: np.ndarray, predicted: np.ndarray, by_depth: np.ndarray) -> pd.DataFrame:
    is_constant = np.fmin.reduce(observed) == np.fmax.reduce(observed)
    judged = pd.DataFrame(np.where(np.isnan(predicted), np.nan, observed), dtype=float)
    variance = judged.var(ddof=0).where(judged.max() > judged.min())
    error = np.square(judged - predicted).mean()
    # Between donors, depth alone can do worse than a constant, and beating it would then mean nothing.
    r2 = 1 - error / np.minimum(np.square(judged - by_depth).mean(), variance)
    status = np.select(
        [np.isnan(observed).all(0), is_constant, r2.isna(), r2 < RELIABLE_R2],
        ["too few cells", "constant", "not validated", "poorly predicted"],
        "predicted",
    )
    return pd.DataFrame(
        {
            "r2_total": 1 - error / variance,
            "r2": r2,
            "rmse": np.sqrt(error),
            "reliable": status == "predicted",
            "status": status,
        }
    )

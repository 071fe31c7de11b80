"""Do the p-values hold on this slide?"""

from __future__ import annotations

import logging
from numbers import Integral

import numpy as np
from anndata import AnnData

from foretest._data.slides import SlideReader, require_anndata
from foretest._data.spatial_results import read_selection, read_table, writable_copy, write_null
from foretest._threads import threads
from foretest.spatial.study import scan_study
from foretest.stats.tails import to_pvalues
from foretest.tl._progress import progress

logger = logging.getLogger(__name__)


def null_pvalues(
    adata: AnnData,
    key: str = "svg",
    *,
    n_shuffles: int = 5,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Rerun a stored spatial test with positions shuffled within slide and covariate level.

    A shuffle keeps each spot's counts, depth and covariates together and leaves no spatial gene, so
    these p-values should be uniform or larger. `pl.qq` draws them.

    Parameters
    ----------
    adata
        An object on which `spatial_variable_genes` has run.
    key
        That run's `key_added`. Its settings and masks are used again.
    n_shuffles
        The number of reruns.
    rng
        The seed for the shuffles.
    n_jobs
        The number of threads; by default, all cores that the process may use.
    copy
        Whether to write to a copy of `adata` and return it.

    Returns
    -------
    The copy if `copy`, and otherwise `None`. With the default key, `varm["svg_null_pval"]` holds
    genes x shuffles.
    """
    require_anndata(adata)
    if not isinstance(n_shuffles, Integral) or n_shuffles < 1:
        raise ValueError(f"n_shuffles={n_shuffles!r}: pass a whole number, at least 1.")
    slides = SlideReader(adata, read_selection(adata, key))
    wanted = (read_table(adata, key)["status"] != "masked").to_numpy(copy=True)
    generator, runs = np.random.default_rng(rng), []
    with threads(n_jobs) as pool, progress("Testing shuffles", n_shuffles * slides.n_spots) as advance:
        for _ in range(n_shuffles):
            seed = int(generator.integers(2**63))
            runs.append(scan_study(slides.shuffled(generator), wanted, seed, pool, advance).log_p)
    pvalues = to_pvalues(np.column_stack(runs))

    if copy:
        adata = writable_copy(adata)
    write_null(adata, key, pvalues)
    share = np.count_nonzero(pvalues <= 0.05) / max(np.count_nonzero(pvalues <= 1), 1)
    logger.info(
        "In %d shuffles, %.1f%% of p-values were below 0.05. Wrote varm['%s_null_pval'].",
        n_shuffles,
        100 * share,
        key,
    )
    return adata if copy else None

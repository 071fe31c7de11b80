"""The hypergeometric test of many gene sets at once."""

from __future__ import annotations

import numpy as np
from scipy import sparse


def overrepresentation(members: sparse.csr_array, is_hit: np.ndarray) -> dict[str, np.ndarray]:
    """Test terms x genes of 0 and 1, whose genes are the universe."""
    from scipy.stats import hypergeom

    sizes, hits = members.sum(1).astype(int), (members @ is_hit.astype(float)).astype(int)
    universe, drawn = len(is_hit), int(is_hit.sum())
    # `logsf` adds up each tail in Python, so it serves only where `sf` underflows.
    log_p = np.log(np.clip(hypergeom.sf(hits - 1, universe, sizes, drawn), 1e-300, 1))
    if (is_far := log_p < -600).any():
        log_p[is_far] = hypergeom.logsf(hits[is_far] - 1, universe, sizes[is_far], drawn)
    return {
        "log_p": log_p,
        "n_hits": hits,
        "n_genes": sizes,
        "fold": hits * universe / (sizes * max(drawn, 1)),
    }

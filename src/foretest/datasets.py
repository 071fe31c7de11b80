"""Example data, made on the spot: nothing is downloaded."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from foretest.simulate.tissue import simulate_tissue

__all__ = ["simulated_tissue"]


def simulated_tissue(
    *,
    n_spots: int = 3000,
    n_genes: int = 1000,
    spatial_share: float = 0.1,
    mean_count: float = 0.7,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate a section 4 mm long, with four layers and uneven sequencing depth.

    Parameters
    ----------
    n_spots
        The number of spots.
    n_genes
        The number of genes.
    spatial_share
        The share of genes that follow a layer, a gradient, patches or a niche.
    mean_count
        The mean count of a gene in a spot.
    rng
        The seed.

    Returns
    -------
    Counts in `X`, micrometres in `obsm["spatial"]`, `obs["layer"]`, and the truth in `var["pattern"]`,
    which is `"none"` for a gene that follows only depth.
    """
    if min(n_spots, n_genes) < 1 or mean_count <= 0 or not 0 <= spatial_share <= 1:
        raise ValueError("Pass positive n_spots, n_genes and mean_count, and a spatial_share from 0 to 1.")
    tissue = simulate_tissue(n_spots, n_genes, spatial_share, mean_count, np.random.default_rng(rng))
    adata = AnnData(tissue.counts, obsm={"spatial": 2000 * (tissue.coordinates + 1)})
    adata.obs_names = [f"spot{number}" for number in range(n_spots)]
    adata.var_names = [f"gene{number}" for number in range(n_genes)]
    adata.obs["layer"] = pd.Categorical([f"L{layer + 1}" for layer in tissue.layer])
    adata.var["pattern"] = pd.Categorical(tissue.pattern)
    return adata

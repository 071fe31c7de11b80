"""Test each .h5ad section in a folder, as it is and with its positions shuffled.

python benchmarks/real_sections.py FOLDER
"""

import sys
from pathlib import Path

import anndata as ad
from scipy import stats

import foretest as ft

SHUFFLES = 100

print("| Section | Spots | Genes tested | Significant | p < 0.05 | p < 0.001 | Shuffles with a hit |")
print("| --- " * 7 + "|")
for path in sorted(Path(sys.argv[1]).glob("*.h5ad")):
    adata = ad.read_h5ad(path)
    ft.tl.spatial_variable_genes(adata)
    ft.tl.null_pvalues(adata, n_shuffles=SHUFFLES)
    table, null = ft.get.results(adata), ft.get.null_pvalues(adata).dropna().to_numpy()
    spoiled = (stats.false_discovery_control(null).min(0) <= 0.05).sum()
    print(
        f"| {path.stem} | {adata.n_obs:,} | {table['pval'].count():,} | {table['significant'].sum():,} "
        f"| {(null < 0.05).mean():.3f} | {(null < 0.001).mean():.4f} | {spoiled} of {SHUFFLES} |"
    )

"""Tools: each reads an object, runs a test, and stores the result in the object."""

from foretest.tl._enrichment import enrichment
from foretest.tl._fab_pvalues import fab_pvalues
from foretest.tl._factorize import factorize
from foretest.tl._impute_proteins import impute_proteins
from foretest.tl._null_pvalues import null_pvalues
from foretest.tl._protein_power import protein_power
from foretest.tl._protein_predictability import protein_predictability
from foretest.tl._spatial_modules import spatial_modules
from foretest.tl._spatial_power import spatial_power
from foretest.tl._spatial_variable_genes import spatial_variable_genes

__all__ = [
    "enrichment",
    "fab_pvalues",
    "factorize",
    "impute_proteins",
    "null_pvalues",
    "protein_power",
    "protein_predictability",
    "spatial_modules",
    "spatial_power",
    "spatial_variable_genes",
]

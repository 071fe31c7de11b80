"""Tools: each reads an object, runs a test, and stores the result in the object."""

from foretest.tl._null_pvalues import null_pvalues
from foretest.tl._spatial_variable_genes import spatial_variable_genes

__all__ = ["null_pvalues", "spatial_variable_genes"]

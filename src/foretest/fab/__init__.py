"""FAB p-values (Hoff 2019; Bryan and Hoff) on arrays."""

from foretest.fab.inference import pvalues
from foretest.fab.linking import Linking, linking_model

__all__ = ["Linking", "linking_model", "pvalues"]

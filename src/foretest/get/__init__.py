"""Read stored results as tables. Nothing here changes the object."""

from foretest.get._fab import fab_summary, trace
from foretest.get._proteins import drivers, predictions
from foretest.get._results import hits, power, results
from foretest.get._spatial import expression_maps, importance, module_scores, null_pvalues, slides

__all__ = [
    "drivers",
    "expression_maps",
    "fab_summary",
    "hits",
    "importance",
    "module_scores",
    "null_pvalues",
    "power",
    "predictions",
    "results",
    "slides",
    "trace",
]

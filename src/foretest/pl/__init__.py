"""Plots. Each takes `ax`, returns axes, and neither shows nor saves the figure."""

from foretest.pl._enrichment import enrichment
from foretest.pl._expression_maps import expression_maps
from foretest.pl._fab import discoveries, fab_gain
from foretest.pl._importance import importance
from foretest.pl._modules import spatial_modules
from foretest.pl._power_curves import power_curves
from foretest.pl._predictability import predictability
from foretest.pl._predicted import predicted
from foretest.pl._qq import qq
from foretest.pl._trace import trace
from foretest.pl._upset import upset

__all__ = [
    "discoveries",
    "enrichment",
    "expression_maps",
    "fab_gain",
    "importance",
    "power_curves",
    "predictability",
    "predicted",
    "qq",
    "spatial_modules",
    "trace",
    "upset",
]

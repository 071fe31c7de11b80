"""Plots. Each takes `ax`, returns axes, and neither shows nor saves the figure."""

from foretest.pl._expression_maps import expression_maps
from foretest.pl._qq import qq

__all__ = ["expression_maps", "qq"]

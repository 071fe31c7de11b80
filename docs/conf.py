"""Build with `sphinx-build -W docs docs/_build`, which also runs the tutorials."""

from importlib.metadata import version as installed_version

project = "foretest"
author = copyright = "The foretest developers"
version = release = installed_version("foretest")

extensions = ["myst_nb", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
default_role = "literal"
autodoc_typehints = "none"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
napoleon_use_ivar = True
napoleon_use_rtype = False
nb_execution_mode = "force"
nb_execution_raise_on_error = True
nb_execution_timeout = 300
nb_output_stderr = "remove"

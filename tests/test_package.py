import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import foretest as ft

ROOT = Path(__file__).parents[1]
PUBLIC = [getattr(module, name) for module in (ft.tl, ft.pl, ft.get, ft.datasets) for name in module.__all__]
DATA = {
    "adata",
    "mdata",
    "key",
    "genes",
    "groupby",
    "modalities",
    "protein",
    "gene_sets",
    "sets",
    "result",
    "study",
    "query",
    "reference",
}


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__name__)
def test_options_are_keyword_only(function):
    parameters = inspect.signature(function).parameters.values()
    assert {p.name for p in parameters if p.kind is not p.KEYWORD_ONLY} <= DATA


def test_importing_loads_nothing_heavy():
    code = "import sys, foretest; print({'numba', 'matplotlib', 'anndata'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_readme_example_runs():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1], scope)
    assert scope["adata"].var["svg_significant"].any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("notebook", sorted((ROOT / "tutorials").glob("*.ipynb")), ids=lambda path: path.stem)
def test_each_tutorial_runs_and_finds_something(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, scope = json.loads(notebook.read_text("utf-8"))["cells"], {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), scope)
    assert (scope["table"]["pval"] < 1e-4).any()


def test_the_reference_lists_every_public_name():
    listed = set((ROOT / "docs" / "api.md").read_text("utf-8").split())
    modules = ("tl", "pl", "get", "datasets", "simulate", "fab", "learners")
    assert {f"{module}.{name}" for module in modules for name in getattr(ft, module).__all__} <= listed

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import foretest as ft
from foretest.cli import main

FILES = ["impute", "query.h5ad", "--reference", "cite.h5mu"]


@pytest.fixture(autouse=True)
def cells(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("NOTSET", "foretest")
    cells = ft.datasets.simulated_cite(n_cells=150, n_genes=60, n_proteins=4, mean_count=2)
    cells["prot"].var_names = ["=Ab", *cells["prot"].var_names[1:]]
    monkeypatch.setattr(ft.datasets, "simulated_cite", lambda: cells)
    cells["rna"][:50].copy().write_h5ad("query.h5ad")
    cells[50:].copy().write("cite.h5mu")
    return cells


def test_cells_accuracy_and_a_copy_are_saved(cells, capsys):
    outputs = ["-o", "cells.csv", "out.h5ad", "--accuracy", "accuracy.tsv"]
    assert main([*FILES, "--sample-key", "donor", *outputs]) == 0
    assert "r2_total" in capsys.readouterr().out
    expected = ft.tl.impute_proteins(cells["rna"][:50], cells[50:], sample_key="donor", copy=True)
    table = pd.read_csv("cells.csv", index_col="cell")
    assert list(table) == ["'=Ab", *cells["prot"].var_names[1:], "novelty", "is_novel"]
    for values in (table.iloc[:, :4], ad.read_h5ad("out.h5ad").obsm["protein_imputed"]):
        np.testing.assert_allclose(values, expected.obsm["protein_imputed"], rtol=1e-5)
    saved = pd.read_csv("accuracy.tsv", sep="\t")
    np.testing.assert_allclose(saved["r2"], ft.get.results(expected)["r2"], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "name"), [(FILES, "query"), (["impute", "--example"], "example")], ids=["files", "example"]
)
def test_without_an_output_the_table_is_saved(arguments, name):
    assert main(arguments) == 0
    assert len(pd.read_csv(f"{name}_protein_imputed.csv")) == 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "cite.h5mu"], "overwrite the input"),
        (["-o", "a.csv", "--accuracy", "a.csv"], "differ from each --output"),
        (["--reference-layer", "counts"], "--reference-layer 'counts' is not in"),
    ],
)
def test_errors(arguments, message, capsys):
    assert main([*FILES, *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_reference_is_required():
    with pytest.raises(SystemExit, match="2"):
        main(FILES[:2])

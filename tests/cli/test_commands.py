import inspect
import os
import signal
from contextlib import contextmanager, redirect_stdout

import anndata as ad
import h5py
import mudata
import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse

import foretest as ft
from foretest.cli import commands, main, options, outputs
from support import run


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    # Has pytest restore the level that the command sets.
    caplog.set_level("NOTSET", "foretest")


def test_example(tmp_path, capsys):
    assert main(["spatial", "--example", "--top", "3"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert sum("True" in line for line in lines) == 3
    assert (tmp_path / "example_svg.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_is_tested_and_left_alone(example, tmp_path, capsys):
    example.write_h5ad("mine.h5ad")
    saved = (tmp_path / "mine.h5ad").read_bytes()
    assert main(["spatial", "mine.h5ad", "--covariates", "layer", "--top", "1", "--figure", "maps.pdf"]) == 0
    assert f"{run(example, covariates='layer')['r2'].idxmax()} " in capsys.readouterr().out
    assert (tmp_path / "maps.pdf").exists()
    assert (tmp_path / "mine.h5ad").read_bytes() == saved


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.h5ad"], "no file absent.h5ad"),
        (["foreign.h5ad"], "cannot be read as h5ad"),
        (["mine.h5ad", "--layer", "counts"], "--layer 'counts' is not in"),
        (["mine.h5ad", "--figure", "absent/maps.png"], "folder 'absent' does not exist"),
        (["mine.h5ad", "--figure", "mine.h5ad"], "h5ad"),
        (["mine.h5ad", "-o", "./mine.h5ad"], "overwrite the input"),
        (["mine.h5ad", "-o", "out.xlsx"], "must end in"),
    ],
)
def test_errors_are_one_line(plain, tmp_path, capsys, arguments, message):
    plain.write_h5ad("mine.h5ad")
    saved = (tmp_path / "mine.h5ad").read_bytes()
    with h5py.File("foreign.h5ad", "w") as file:
        file["matrix"] = [1]
    assert main(["spatial", *arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert (tmp_path / "mine.h5ad").read_bytes() == saved


@pytest.mark.parametrize(("command", "key"), [("proteins", "predictability"), ("fab", "fab")])
def test_the_other_examples(tmp_path, command, key):
    assert main([command, "--example"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == [f"example_{key}.png"]


@pytest.mark.parametrize(
    ("source", "copy"), [("in.h5ad", "out.h5ad"), ("in.zarr", "out.h5ad"), ("in.h5ad", "out.zarr")]
)
def test_a_table_and_a_whole_annotated_copy(example, tmp_path, source, copy):
    example.var_names = ["=cmd()", "-1+1", *example.var_names[2:]]
    example.layers["counts"], example.raw, example.uns["mine"] = example.X.tocsc(), example, "kept"
    example.X = np.log1p(example.X.toarray())
    (example.write_zarr if source.endswith("zarr") else example.write_h5ad)(source)
    assert main(["spatial", source, "--layer", "counts", "-o", "out.csv", copy]) == 0
    expected = run(example, layer="counts")
    table = pd.read_csv("out.csv", index_col="gene")
    np.testing.assert_allclose(table.loc[["'=cmd()", "'-1+1", "gene2"], "pval"], expected["pval"][:3])
    saved = (ad.read_zarr if copy.endswith("zarr") else ad.read_h5ad)(copy)
    np.testing.assert_allclose(saved.var["svg_pval"], expected["pval"])
    np.testing.assert_array_equal(saved.X, example.X)
    assert (
        (saved.raw.X != example.raw.X).nnz,
        (saved.layers["counts"] != example.raw.X).nnz,
        saved.uns["mine"],
    ) == (0, 0, "kept")
    assert {path.name for path in tmp_path.iterdir()} == {source, copy, "out.csv"}


def test_proteins_from_h5mu_zarr_and_10x(tmp_path):
    mdata = ft.datasets.simulated_cite(n_cells=200, n_genes=40, n_proteins=4)
    mdata.write("in.h5mu")
    mdata.write_zarr("in.zarr")
    counts = sparse.hstack([mdata["rna"].X, mdata["prot"].X], "csr")
    names = [*mdata["rna"].var_names, *mdata["prot"].var_names]
    features = {
        "id": names,
        "name": names,
        "feature_type": ["Gene Expression"] * 40 + ["Antibody Capture"] * 4,
    }
    with h5py.File("in.h5", "w") as file:
        for name, values in {
            "data": counts.data,
            "indices": counts.indices,
            "indptr": counts.indptr,
            "shape": counts.shape[::-1],
            "barcodes": list(mdata.obs_names),
        }.items():
            file[f"matrix/{name}"] = values
        for name, values in features.items():
            file[f"matrix/features/{name}"] = values
    (tmp_path / "folder").mkdir()
    io.mmwrite("folder/matrix.mtx", counts.T)
    pd.DataFrame(features).to_csv("folder/features.tsv.gz", sep="\t", header=False, index=False)
    pd.Series(mdata.obs_names).to_csv("folder/barcodes.tsv.gz", header=False, index=False)
    ft.tl.protein_predictability(mdata, n_splits=1, controls=["IgG2", "IgG3"])
    for source in ("in.h5mu", "in.zarr", "in.h5", "folder"):
        assert (
            main(["proteins", source, "--n-splits", "1", "--controls", "IgG2", "IgG3", "-o", "out.tsv"]) == 0
        )
        np.testing.assert_allclose(
            pd.read_table("out.tsv")["neglog10p"], ft.get.results(mdata)["neglog10p"], rtol=1e-5
        )
    assert main(["proteins", "in.h5mu", "-o", "out.h5ad"]) == 1
    assert main(["proteins", "in.h5mu", "--n-splits", "1", "-o", "out.h5mu"]) == 0
    assert len(ft.get.results(mudata.read_h5mu("out.h5mu"))) == 4


def test_fab_from_two_tables(tmp_path):
    rng = np.random.default_rng(0)
    truth = pd.Series(rng.normal(0, 2, 300)).rename("g{}".format)
    for name in ("now.csv", "before.csv"):
        pd.DataFrame({"log2FoldChange": truth + rng.normal(size=300), "lfcSE": 1.0}).to_csv(name)
    assert main(["fab", "now.csv", "--features", "before.csv", "-o", "out.csv", "out.h5ad"]) == 0
    assert (pd.read_csv("out.csv")["change"] == "gained").sum() > 10
    assert main(["fab", "now.csv", "--features", "before.csv", "-o", "before.csv"]) == 1
    assert list(pd.read_csv("before.csv").columns[1:]) == ["log2FoldChange", "lfcSE"]


def test_a_stopped_run_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def half_written(_, path, **__):
        path.write_text("gene,")
        signal.raise_signal(signal.SIGTERM)

    (tmp_path / "out.csv").write_text("earlier")
    monkeypatch.setattr(pd.DataFrame, "to_csv", half_written)
    assert main(["fab", "--example", "-o", "out.csv"]) == 130
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "earlier"}


@pytest.mark.parametrize("command", ["spatial", "proteins", "impute", "fab"])
def test_each_option_is_an_argument_of_its_tool(command):
    tool = getattr(ft.tl, commands._TOOLS[command])
    assert set(options._OPTIONS[command]) <= set(inspect.signature(tool).parameters)


def test_masks_a_key_and_spots_outside_the_tissue(plain, capsys):
    plain.obs["in_tissue"] = np.sign(np.arange(plain.n_obs) % 4)
    plain.obs["half"] = np.arange(plain.n_obs) % 2 == 0
    plain.var["few"] = np.arange(plain.n_vars) < 5
    plain.write_h5ad("in.h5ad")
    shared = ["spatial", "in.h5ad", "--mask-var", "few", "--key-added", "mine", "-o", "out.h5ad"]
    for given, mask in (([], "in_tissue"), (["--mask-obs", "half"], "half"), (["--mask-obs", "none"], None)):
        assert main([*shared, *given]) == 0
        expected = run(plain, mask_obs=mask, mask_var="few")["pval"]
        np.testing.assert_allclose(ad.read_h5ad("out.h5ad").var["mine_pval"], expected)
        assert ("outside the tissue. --mask-obs none" in capsys.readouterr().err) == (not given)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("layer='mask_obs' is absent.", "--layer 'mask_obs' is absent."),
        (
            "Name their sample's column as sample_key, or 'x'.",
            "Name their sample's column as --sample-key, or 'x'.",
        ),
        ("Pass the layer with the counts as layer.", "Pass the layer with the counts as --layer."),
        ("Name two as group and reference.", "Name two as --group and --reference."),
        ("Check mask_obs, groupby and layer.", "Check --mask-obs, --groupby and --layer."),
        ("Pass groupby, or size_factors=None.", "Pass --groupby, or --size-factors None."),
        ("Pass slope=True for a dose.", "Pass --slope for a dose."),
        ("within needs sample_key. Leave out targets.", "--within needs --sample-key. Leave out --targets."),
        ("It needs both group and reference.", "It needs both --group and --reference."),
        ("It varies within a sample, and the controls have no slope.", None),
        ("One group has no effect, such as features give.", None),
        ("""The columns are ['size_factors', "it's line_key", 'a\\' alpha=1'].""", None),
        ("my line_key run/mask_obs is empty, as are a/n_jobs and table_key.csv.", None),
    ],
)
def test_messages_name_options_and_keep_the_users_names(message, expected):
    given = options.parse(["fab", "my line_key run"])
    assert options.in_shell_terms(message, given) == (expected or message)


@contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["out.h5ad", "out.h5mu", "out.csv"])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.99])
def test_a_write_that_runs_out_of_room_leaves_the_earlier_file(tmp_path, name, share):
    mdata = ft.datasets.simulated_cite(n_cells=200, n_genes=40, n_proteins=4)
    data = mdata if name == "out.h5mu" else mdata["rna"]
    path = tmp_path / name
    outputs.write(path, data, data.obs)
    earlier = path.read_bytes()
    with (
        pytest.raises(OSError, match=f"{name} was not written: .*[Ff]ile too large"),
        file_size_limit(int(share * len(earlier))),
        outputs.replacing(path) as draft,
    ):
        outputs.write(draft, data, data.obs)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {name: earlier}


def test_a_replaced_file_keeps_its_mode(tmp_path):
    path = tmp_path / "out.csv"
    path.touch(0o600)
    with outputs.replacing(path) as draft:
        draft.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize("terminal", ["cp1252", "closed pipe"])
def test_files_are_written_whatever_the_terminal(plain, tmp_path, terminal):
    plain.var_names = "TGFβ" + plain.var_names
    plain.write_h5ad("in.h5ad")
    target = "printed.txt"
    if terminal == "closed pipe":
        reader, target = os.pipe()
        os.close(reader)
    with open(target, "w", encoding="cp1252") as stream, redirect_stdout(stream):
        assert main(["spatial", "in.h5ad", "-o", "out.csv"]) == 0
    assert set(pd.read_csv("out.csv")["gene"]) == set(plain.var_names)


def test_a_matrix_that_fails_after_its_file_was_opened(plain, tmp_path, capsys):
    plain.write_zarr("in.zarr")
    for file in (tmp_path / "in.zarr" / "X").rglob("0*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:20])
    assert main(["spatial", "in.zarr", "-o", "out.csv"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("foretest: error: ")


def test_the_positions_beside_a_matrix_are_not_overwritten(tmp_path):
    (positions := tmp_path / "tissue_positions.csv").write_text("barcode")
    with pytest.raises(ValueError, match="positions of a slide"):
        outputs.check_targets([positions], None, [tmp_path / "filtered_feature_bc_matrix"])

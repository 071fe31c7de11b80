"""Every tool gives the in-memory result, wherever the object lies and wherever the work is done."""

import os
import signal
import threading
import warnings
from functools import partial
from pathlib import Path

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LinearRegression

import foretest as ft
from foretest import _disk
from foretest._data.matrix import read_matrix
from tissues import log_normalised


def study():
    """One object on which every test can run."""
    adata = ft.datasets.simulated_tissue(n_spots=600, n_genes=60, mean_count=1, spatial_share=0.3)
    rng = np.random.default_rng(0)
    adata.obs["sample"] = pd.Categorical(np.arange(600) % 6)
    adata.obs["arm"] = pd.Categorical(np.arange(600) % 2)
    adata.obsm["prot"] = rng.poisson(5 + 3 * adata.X[:, :3].toarray()).astype(float)
    adata.varm["side"] = rng.normal(size=(60, 2))
    return adata


def evidence(adata, **options):
    ft.tl.spatial_variable_genes(adata, **options)
    ft.tl.spatial_variable_genes(adata, library_key="arm", key_added="slides", **options)
    ft.tl.protein_predictability(adata, groupby="arm", n_splits=1, **options)
    ft.tl.fab_pvalues(adata, "arm", sample_key="sample", features="side", **options)
    return pd.concat(
        [
            ft.get.results(adata, key)["neglog10p"].sort_index()
            for key in ("svg", "slides", "predictability", "fab")
        ]
    ).to_numpy()


@pytest.fixture
def tiny_memory(monkeypatch):
    monkeypatch.setattr(_disk, "MEMORY_BYTES", 4000)
    monkeypatch.setattr(_disk, "BLOCK_ENTRIES", 1500)


def opened(adata, how, folder):
    if how == "backed":
        adata.write_h5ad(folder / "data.h5ad")
        return ad.read_h5ad(folder / "data.h5ad", backed="r")
    if how == "lazy":
        adata.write_zarr(folder / "data.zarr")
        return ad.experimental.read_lazy(folder / "data.zarr")
    adata.X = da.from_array(
        adata.X, {"by cells": (70, -1), "by genes": (-1, 7), "tiles": (250, 25)}[how], asarray=False
    )
    return adata


@pytest.mark.usefixtures("tiny_memory")
@pytest.mark.parametrize(
    "form", [sparse.csr_matrix, sparse.csc_matrix, sparse.csr_matrix.toarray], ids=["csr", "csc", "dense"]
)
@pytest.mark.parametrize("how", ["backed", "lazy", "by cells", "by genes", "tiles"])
def test_out_of_core(how, form, tmp_path):
    """scverse/scanpy#3464"""
    expected, adata = study(), study()
    adata.X = form(adata.X)
    adata = opened(adata, how, tmp_path)
    assert _disk.is_on_disk(read_matrix(adata, None))
    np.testing.assert_allclose(evidence(adata), evidence(expected), rtol=1e-5)
    for each in (adata, expected):
        ft.tl.spatial_modules(each, n_modules=2)
        ft.tl.null_pvalues(each, n_shuffles=1)
        ft.tl.enrichment(each, {"first": each.var_names[:20]}, key="module")
    for read in (
        ft.get.module_scores,
        ft.get.null_pvalues,
        lambda each: ft.get.expression_maps(each, "gene0"),
    ):
        np.testing.assert_allclose(
            *(read(each).select_dtypes("number") for each in (adata, expected)), atol=1e-5
        )
    assert not isinstance(adata.X, np.ndarray)
    assert not sparse.issparse(adata.X)


@pytest.mark.usefixtures("tiny_memory")
@pytest.mark.parametrize("scaled", [False, True])
def test_normalised_values_out_of_core(scaled, tmp_path):
    adata = study()
    logs = log_normalised(adata.X).astype(float)
    adata.X = (logs - logs.mean(0)) / logs.std(0) if scaled else logs
    np.testing.assert_allclose(evidence(opened(adata.copy(), "backed", tmp_path)), evidence(adata), rtol=1e-4)


@pytest.mark.parametrize("how", ["backed", "lazy"])
def test_a_copy_loads_nothing_and_a_refusal_changes_nothing(how, tmp_path):
    adata = opened(study(), how, tmp_path)
    kind = type(adata.var)
    with pytest.raises(KeyError):
        ft.tl.spatial_variable_genes(adata, covariates="absent")
    copy = ft.tl.spatial_variable_genes(adata, copy=True)
    assert (type(adata.var), list(adata.var.columns), len(adata.uns)) == (kind, ["pattern"], 0)
    assert not sparse.issparse(copy.X)
    assert len(ft.get.expression_maps(copy, "gene0")) == 600


BASELINE = study()
FORMS = [sparse.csr_matrix, sparse.csc_array, np.asarray, np.asfortranarray]


@given(
    st.sampled_from(FORMS),
    st.sampled_from([np.uint8, np.int64, np.float16, np.float32, np.float64]),
    st.integers(0, 99),
    st.sets(st.sampled_from(["zero", "once", "constant"])),
)
def test_containers_dtypes_row_order_and_degenerate_genes(form, dtype, seed, oddities):
    """scverse/scanpy#3596, YosefLab/Hotspot#40, scverse/rapids-singlecell#422"""
    reference, values = BASELINE.copy(), BASELINE.X.toarray()
    for gene, oddity in enumerate(sorted(oddities), 10):
        values[:, gene] = {"zero": 0, "once": np.arange(600) == 3, "constant": 2}[oddity]
    reference.X, order = values, np.random.default_rng(seed).permutation(600)
    adata = reference[order].copy()
    adata.X = form(values[order].astype(np.float32 if dtype == np.float16 and form in FORMS[:2] else dtype))
    found = evidence(adata)
    assert not np.isinf(found).any()
    np.testing.assert_allclose(found, evidence(reference), rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(sparse.csr_array(adata.X.astype(float)).toarray(), values[order])


@pytest.mark.parametrize("key", ["svg", "predictability", "fab"])
def test_ctrl_c_while_writing_waits_for_the_whole_result(key, request):
    # A shell has its background jobs ignore Ctrl-C.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    adata = study()

    class Interrupting(dict):
        def __setitem__(self, name, value):
            if name == key:
                signal.raise_signal(signal.SIGINT)
            super().__setitem__(name, value)

    adata.uns = Interrupting()
    with pytest.raises(KeyboardInterrupt):
        evidence(adata)
    assert ft.get.results(adata, key)["pval"].count()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    "call",
    [
        lambda adata: ft.tl.spatial_variable_genes(adata, learner="linear"),
        ft.tl.protein_predictability,
        lambda adata: ft.tl.fab_pvalues(adata, "arm", sample_key="sample", features="side"),
        ft.tl.spatial_modules,
        ft.tl.null_pvalues,
        ft.tl.protein_power,
    ],
)
def test_ctrl_c_during_the_work_keeps_the_earlier_results(call, monkeypatch):
    adata = study()
    evidence(adata)
    before = adata.copy()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("concurrent.futures.Future.result", interrupt)
    with pytest.raises(KeyboardInterrupt):
        call(adata)
    pd.testing.assert_frame_equal(adata.var, before.var)
    assert [list(getattr(adata, part)) for part in ("uns", "varm", "obsm")] == [
        list(getattr(before, part)) for part in ("uns", "varm", "obsm")
    ]
    assert not any(thread.name.startswith("foretest_") for thread in threading.enumerate())


class DiesOnce(LinearRegression):
    """Kills the first worker that fits it."""

    def __init__(self, marker=None):
        super().__init__()
        self.marker = marker

    def fit(self, x, y):
        if self.marker and not Path(self.marker).exists():
            Path(self.marker).touch()
            os._exit(1)
        return super().fit(x, y)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
def test_a_cluster_gives_the_same_results_although_a_worker_dies(tmp_path):
    from distributed import Client

    adata, local = study(), study()
    expected = evidence(local)
    ft.tl.spatial_variable_genes(local, learner=DiesOnce(), key_added="own", n_jobs=1)
    with Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=50,
        local_directory=tmp_path,
    ) as client:
        np.testing.assert_allclose(
            evidence(opened(adata, "by genes", tmp_path), n_jobs=1), expected, rtol=1e-5
        )
        kinds = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
        assert {"joined", "run"} <= set(kinds)
        ft.tl.spatial_variable_genes(adata, learner=DiesOnce(str(tmp_path / "died")), key_added="own")
    assert (tmp_path / "died").exists()
    np.testing.assert_allclose(adata.var["own_neglog10p"], local.var["own_neglog10p"])


def spatial_data(adata, regions=("cells",)):
    """The table has no positions, and lists its rows in another order than the shapes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from spatialdata import SpatialData
        from spatialdata.models import ShapesModel, TableModel
        from spatialdata.transformations import Identity, Scale

        table, shapes = adata.copy(), {}
        xy = table.obsm.pop("spatial")
        table.obs["region"] = pd.Categorical(np.resize(regions, len(xy)))
        table.obs["instance"] = np.arange(len(xy)) // len(regions) + 10
        for region, rows in table.obs.groupby("region", observed=True).indices.items():
            systems = {"global": Identity(), "doubled": Scale([2, 2], ("x", "y"))}
            shapes[region] = ShapesModel.parse(
                xy[rows[::-1]],
                geometry=0,
                radius=5.0,
                index=table.obs["instance"].to_numpy()[rows[::-1]],
                transformations=systems,
            )
        return SpatialData(
            shapes=shapes,
            tables={
                "counts": TableModel.parse(
                    table, region=list(regions), region_key="region", instance_key="instance"
                )
            },
        )


@pytest.mark.filterwarnings("ignore:::spatialdata")
def test_spatialdata_shapes():
    """scverse/spatialdata#387"""
    adata = study()
    sdata, expected = spatial_data(adata), evidence(adata)
    ft.tl.spatial_variable_genes(sdata, coordinate_system="doubled")
    np.testing.assert_allclose(sdata["counts"].var["svg_scale"], 2 * adata.var["svg_scale"], rtol=1e-3)
    ft.tl.protein_predictability(sdata, table_key="counts", n_splits=1)
    ft.tl.spatial_modules(sdata, n_modules=2)
    assert ft.pl.spatial_modules(sdata["counts"]).shape == (2, 1)
    two = spatial_data(study(), ("a", "b"))
    ft.tl.spatial_variable_genes(two)
    np.testing.assert_allclose(
        ft.get.results(two["counts"])["neglog10p"].sort_index(), expected[60:120], rtol=1e-3
    )
    for options, message in (
        ({"table_key": "table"}, "'counts'"),
        ({"coordinate_system": "microns"}, "doubled"),
    ):
        with pytest.raises(KeyError, match=message):
            ft.tl.spatial_variable_genes(sdata, **options)


@pytest.mark.filterwarnings("ignore")
def test_spatialdata_labels():
    from spatialdata import SpatialData
    from spatialdata.models import Labels2DModel, TableModel

    table = study()[:100].copy()
    del table.obsm["spatial"]
    table.obs["region"], table.obs["instance"] = pd.Categorical(["masks"] * 100), np.arange(100, 0, -1)
    masks = Labels2DModel.parse(
        np.kron(np.arange(1, 101).reshape(10, 10), np.ones((4, 4), int)), dims=("y", "x")
    )
    sdata = SpatialData(
        labels={"masks": masks},
        tables={
            "table": TableModel.parse(table, region="masks", region_key="region", instance_key="instance")
        },
    )
    ft.tl.spatial_variable_genes(sdata)
    row, column = np.divmod(np.arange(99, -1, -1), 10)
    np.testing.assert_allclose(sdata["table"].obsm["svg_centroids"], 4 * np.column_stack([column, row]) + 2)

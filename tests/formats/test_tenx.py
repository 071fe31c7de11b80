import json

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse

import foretest as ft
from foretest._formats.objects import read_object
from support import DATA, needs_data

pytestmark = pytest.mark.filterwarnings("ignore:::mudata")

COUNTS = np.array([[1, 0], [0, 2], [3, 4]])
BARCODES = ["AA-1", "CC-1", "GG-1"]
GENES = ["NA", "Actb"]
POSITIONS = pd.DataFrame(
    {
        "barcode": ["GG-1", "TT-1", "AA-1", "CC-1"],
        "in_tissue": [0, 1, 1, 1],
        "array_row": [0, 1, 2, 3],
        "array_col": [4, 5, 6, 7],
        "pxl_row_in_fullres": [31, 41, 11, 21],
        "pxl_col_in_fullres": [30, 40, 10, 20],
    }
)
XY = [[10, 11], [20, 21], [30, 31]]


def write_h5(path, counts=COUNTS, barcodes=BARCODES, genome=None):
    matrix = sparse.csr_matrix(counts)
    arrays = {name: getattr(matrix, name) for name in ("data", "indices", "indptr")}
    arrays |= {"shape": matrix.shape[::-1], "barcodes": barcodes}
    if genome:
        arrays |= {"genes": GENES, "gene_names": [f"{genome}_{gene}" for gene in GENES]}
    else:
        arrays |= {
            "features/id": GENES,
            "features/name": GENES,
            "features/feature_type": ["Gene Expression"] * 2,
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        for name, values in arrays.items():
            file[f"{genome or 'matrix'}/{name}"] = values
    return path


def write_mtx(folder, counts=COUNTS, prefix="", features="genes.tsv.gz"):
    folder.mkdir(parents=True, exist_ok=True)
    io.mmwrite(folder / f"{prefix}matrix.mtx", sparse.coo_matrix(counts.T))
    pd.Series(BARCODES).to_csv(folder / f"{prefix}barcodes.tsv", header=False, index=False)
    pd.Series(GENES, ["id1", "id2"]).to_csv(folder / f"{prefix}{features}", sep="\t", header=False)


@pytest.fixture
def outs(tmp_path):
    write_h5(tmp_path / "outs" / "filtered_feature_bc_matrix.h5")
    (tmp_path / "outs" / "spatial").mkdir()
    return tmp_path / "outs"


@pytest.mark.parametrize(
    ("name", "table", "options"),
    [
        ("tissue_positions.csv", POSITIONS, {"index": True}),
        ("tissue_positions.csv", POSITIONS.iloc[:, ::-1], {}),
        ("tissue_positions.csv", POSITIONS.rename(columns=str.upper), {"sep": ";"}),
        ("tissue_positions.csv", POSITIONS, {"header": False}),
        ("tissue_positions_list.csv", POSITIONS, {}),
        (
            "tissue_positions_list.csv",
            POSITIONS.assign(barcode=POSITIONS["barcode"] + " ", z=None),
            {"header": False},
        ),
        ("tissue_positions_list.csv.gz", POSITIONS, {"header": False}),
    ],
)
def test_positions_are_read_by_header_and_barcode(outs, name, table, options):
    table.to_csv(outs / "spatial" / name, **{"index": False} | options)
    adata = read_object(outs.parent)
    assert adata.obsm["spatial"].tolist() == XY
    assert adata.obs["in_tissue"].dtype == bool
    assert adata.obs["in_tissue"].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("table", "header", "message"),
    [
        (POSITIONS.iloc[:, :-1], True, "needs one column each"),
        (POSITIONS.assign(more=1), False, "has no header"),
        (POSITIONS.iloc[:, [0, 2, 3, 4, 5, 1]], False, "has no header"),
        (POSITIONS.assign(barcode=list("abcd")), True, "barcodes such as 'AA-1'"),
        (pd.concat([POSITIONS, POSITIONS]), True, "each once"),
    ],
)
def test_doubtful_positions_are_refused(outs, table, header, message):
    table.to_csv(outs / "spatial" / "tissue_positions.csv", header=header, index=False)
    with pytest.raises(ValueError, match=message):
        read_object(outs)


def test_the_filtered_matrix_is_read_before_the_raw_one(tmp_path):
    write_h5(tmp_path / "raw_feature_bc_matrix.h5", 2 * COUNTS)
    write_mtx(tmp_path / "raw_gene_bc_matrices" / "mm10", 3 * COUNTS)
    assert read_object(tmp_path).X.sum() == 2 * COUNTS.sum()
    write_mtx(tmp_path / "filtered_gene_bc_matrices" / "mm10")
    adata = read_object(tmp_path)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)
    assert list(adata.var_names) == GENES


def test_visium_hd_names_its_choices_and_reads_each(tmp_path):
    bins = tmp_path / "binned_outputs" / "square_008um"
    write_h5(bins / "filtered_feature_bc_matrix.h5")
    (bins / "spatial").mkdir()
    POSITIONS.to_parquet(bins / "spatial" / "tissue_positions.parquet")
    write_h5(tmp_path / "binned_outputs" / "square_016um" / "filtered_feature_bc_matrix.h5")
    cells = tmp_path / "segmented_outputs"
    write_h5(cells / "filtered_feature_cell_matrix.h5", barcodes=[f"cellid_00000000{n}-1" for n in (1, 2, 3)])
    diamond = np.array([[1, 0], [0, 1], [-1, 0], [0, -1], [1, 0]])
    outlines = [
        {"geometry": {"coordinates": [(diamond + XY[n - 1]).tolist()]}, "properties": {"cell_id": n}}
        for n in (3, 1, 2)
    ]
    (cells / "cell_segmentations.geojson").write_text(json.dumps({"features": outlines}))
    with pytest.raises(ValueError, match=r"Pass one of .*square_008um.*square_016um.*segmented_outputs"):
        read_object(tmp_path)
    assert read_object(bins).obsm["spatial"].tolist() == XY
    assert read_object(cells).obsm["spatial"].tolist() == XY


@pytest.mark.parametrize("ids", [[1, 2, 3], [1.0, 2.0, 3.0], ["1", "2", "3"], [b"1", b"2", b"3"]])
def test_xenium_with_only_parquet(tmp_path, ids):
    write_h5(tmp_path / "cell_feature_matrix.h5", barcodes=["1", "2", "3"])
    cells = pd.DataFrame(XY, columns=["x_centroid", "y_centroid"]).assign(cell_id=ids, cell_area=[5, 6, 7])
    cells[::-1].to_parquet(tmp_path / "cells.parquet", index=False)
    adata = read_object(tmp_path)
    assert adata.obsm["spatial"].tolist() == XY
    assert adata.obs["cell_area"].tolist() == [5, 6, 7]


def test_several_samples_in_a_folder_are_named_and_each_is_read(tmp_path):
    write_mtx(tmp_path, prefix="GSM1_")
    write_mtx(tmp_path, 2 * COUNTS, "GSM2_", "features.tsv")
    write_h5(tmp_path / "GSM3_filtered_feature_bc_matrix.h5")
    POSITIONS.to_csv(tmp_path / "GSM2_tissue_positions.csv.gz", index=False)
    with pytest.raises(ValueError, match=r"Pass one of .*GSM1_matrix.mtx.*GSM2_matrix.mtx.*GSM3_"):
        read_object(tmp_path)
    assert "spatial" not in read_object(tmp_path / "GSM1_matrix.mtx").obsm
    second = read_object(tmp_path / "GSM2_matrix.mtx")
    np.testing.assert_array_equal(second.X.toarray(), 2 * COUNTS)
    assert second.obsm["spatial"].tolist() == XY


def test_the_genomes_of_cell_ranger_2_are_joined_by_barcode(tmp_path):
    write_h5(tmp_path / "both.h5", genome="hg19")
    adata = read_object(write_h5(tmp_path / "both.h5", COUNTS[:2], ["TT-1", "AA-1"], "mm10"))
    assert adata[["AA-1", "TT-1"]].X.toarray().tolist() == [[1, 0, 0, 2], [0, 0, 1, 0]]
    assert adata.var["genome"].tolist() == ["hg19", "hg19", "mm10", "mm10"]


@pytest.mark.parametrize(("array", "value"), [("indices", 2), ("indices", -1), ("indptr", 100)])
def test_an_index_out_of_range_is_refused(outs, array, value):
    with h5py.File(outs / "filtered_feature_bc_matrix.h5", "r+") as file:
        file["matrix"][array][1] = value
    with pytest.raises(ValueError, match="cannot be read as 10x output"):
        read_object(outs)


def test_a_folder_without_a_matrix(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="holds no feature-barcode matrix"):
        read_object(tmp_path)


@needs_data
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "cell_ranger_1.2/filtered_gene_bc_matrices_h5.h5",
        "cell_ranger_1.2/filtered_gene_bc_matrices/hg19_chr21",
        "cell_ranger_3.0/filtered_feature_bc_matrix.h5",
        "cell_ranger_3.0/filtered_feature_bc_matrix",
        "visium_raw_outs/raw_feature_bc_matrix.h5",
    ],
)
def test_real_matrices_equal_those_that_scanpy_reads(name):
    sc = pytest.importorskip("scanpy")
    path = DATA / "formats" / "10x" / name
    expected = sc.read_10x_mtx(path, make_unique=False) if path.is_dir() else sc.read_10x_h5(path)
    found = read_object(path)
    assert (found.X != expected.X).nnz == 0
    assert list(found.obs_names) == list(expected.obs_names)
    assert list(found.var["gene_ids"].items()) == list(expected.var["gene_ids"].items())


@needs_data
def test_cell_ranger_and_xenium_output():
    adata = read_object(DATA / "cite" / "1k_PBMCs_TotalSeq_B_3p_LT_filtered_feature_bc_matrix.h5")
    ft.tl.protein_predictability(adata, n_splits=1, background=False)
    assert ft.get.results(adata).query("not significant")["protein"].tolist() == ["IgG1_control_TotalSeqC"]
    found, expected = (
        read(DATA / "spatial" / name)
        for read, name in (
            (read_object, "xenium_mouse_brain_outs"),
            (ad.read_h5ad, "xenium_mouse_brain.h5ad"),
        )
    )
    assert (found.X != expected.X).nnz == 0
    assert found.obsm["spatial"] == pytest.approx(expected.obsm["spatial"], abs=1e-2)

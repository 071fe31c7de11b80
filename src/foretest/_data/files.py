"""Objects in files: h5ad, h5mu, zarr and 10x Genomics' formats. They are only ever opened to read."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import anndata
import h5py

from foretest._data.tenx import read_10x


def read_object(path: Path) -> Any:
    """Return an AnnData, MuData or SpatialData object. The matrices of h5ad and zarr stay in their file."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    kind = path.suffix.lower()
    if kind not in (".h5ad", ".h5mu", ".zarr", ".h5") and not path.is_dir():
        raise ValueError(f"{path} is none of .h5ad, .h5mu, .zarr, or a 10x .h5 file or folder.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _read(path, kind)
    except Exception as error:
        # A foreign file fails inside these libraries with any kind of error.
        raise ValueError(
            f"{path} cannot be read as {kind[1:] if kind in ('.h5ad', '.h5mu', '.zarr') else '10x output'} "
            f"({error})."
        ) from error


def _read(path: Path, kind: str) -> Any:
    if kind == ".h5ad":
        return _with_matrices_in_file(h5py.File(path, "r"), path)
    if kind not in (".h5mu", ".zarr"):
        return read_10x(path)
    import mudata

    if kind == ".h5mu":
        return mudata.read_h5mu(path)
    if (path / "tables").is_dir():
        from spatialdata import read_zarr

        return read_zarr(path)
    import zarr

    return (
        mudata.read_zarr(path)
        if (path / "mod").is_dir()
        else _with_matrices_in_file(zarr.open_group(path, mode="r"), path)
    )


def _with_matrices_in_file(root: Any, path: Path) -> anndata.AnnData:
    """Unlike `backed="r"`, this leaves the layers in the file too."""
    if root.attrs.get("encoding-type") != "anndata":
        return anndata.read_h5ad(path)

    def read(element: Any, name: str) -> Any:
        encoding = element.attrs.get("encoding-type")
        if name in ("", "/layers", "/raw") and encoding != "null":
            return {key: read(element[key], f"{name}/{key}") for key in element}
        if name in ("/X", "/raw/X") or name.startswith("/layers/"):
            return (
                element
                if encoding == "array"
                else anndata.io.sparse_dataset(element)
                if encoding in ("csr_matrix", "csc_matrix")
                else None
            )
        return anndata.io.read_elem(element)

    return anndata.AnnData(**read(root, ""))

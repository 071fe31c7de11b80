"""Files, for the command line."""

from __future__ import annotations

from pathlib import Path

import anndata


def read_object(path: Path) -> anndata.AnnData:
    """Read a file, and make its gene names unique so that each can be drawn."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Pass an .h5ad file.")
    try:
        adata = anndata.read_h5ad(path)
    except Exception as error:
        # A foreign HDF5 file fails inside anndata with any kind of error.
        raise ValueError(
            f"{path} cannot be read as h5ad ({error}). Save it with adata.write_h5ad."
        ) from error
    adata.var_names_make_unique()
    return adata

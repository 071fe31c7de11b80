"""Write results without harm: never over an input, never by halves, and with names as text."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import pandas as pd

_TABLES = {".csv": ",", ".tsv": "\t"}
_COPIES = (".h5ad", ".h5mu", ".zarr")
_FIGURES = (".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg", ".tif", ".tiff")


def check_targets(outputs: Sequence[Path], figure: Path | None, inputs: Sequence[Path]) -> None:
    """Refuse before any work is done."""
    for path, kinds in [(path, (*_TABLES, *_COPIES)) for path in outputs] + (
        [(figure, _FIGURES)] if figure else []
    ):
        for source in (source for source in inputs if source.exists()):
            is_inside = source.resolve() in path.resolve().parents and (
                path.exists() or source.suffix == ".zarr"
            )
            if is_inside or (path.exists() and path.samefile(source)):
                raise ValueError(f"{path} would overwrite the input {source}. Choose another name.")
        if path.suffix.lower() not in kinds:
            raise ValueError(f"{path} must end in one of {', '.join(kinds)}.")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"The folder {path.parent} does not exist. Make it, or choose another.")
        if path.is_dir():
            raise FileExistsError(
                f"The folder {path} exists, and is not replaced. Remove it, or choose another name."
            )


def check_kinds(outputs: Sequence[Path], data: Any) -> None:
    """Refuse a copy in a format that cannot hold the object."""
    wrong, right = (".h5ad", ".h5mu") if hasattr(data, "mod") else (".h5mu", ".h5ad")
    for path in outputs:
        if path.suffix.lower() == wrong:
            raise ValueError(
                f"{path} cannot hold a {type(data).__name__} object. End its name in {right} or .zarr."
            )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write to, which becomes `path` only if all goes well."""
    with tempfile.TemporaryDirectory(prefix=".foretest-", dir=path.parent) as folder:
        yield (draft := Path(folder) / path.name)
        os.replace(draft, path)


def write(path: Path, data: Any, table: pd.DataFrame) -> None:
    """Write the table or the whole object, as the name's ending says."""
    with replacing(path) as draft:
        if (kind := path.suffix.lower()) in _TABLES:
            _as_text(table).to_csv(draft, sep=_TABLES[kind], index=False)
            return
        with anndata.settings.override(allow_write_nullable_strings=True):
            (data.write_zarr if kind == ".zarr" else data.write)(draft)


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    table = table.reset_index(drop=table.index.name is None)
    names = table.select_dtypes(exclude=["number", "bool"]).astype("string")
    return table.assign(
        **{
            name: column.str.replace(r"^(\s*[-+=@]|[\t\r])", r"'\1", regex=True)
            for name, column in names.items()
        }
    )

"""Print and write results: never over an input, never by halves, and with names as text."""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import anndata
import pandas as pd

from foretest._formats.tenx import POSITION_FILES

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = r"^(\s*[-+=@]|[\t\r])"
_OUTPUTS = (*_SEPARATORS, ".h5ad", ".h5mu", ".zarr")
_FIGURES = (".png", ".pdf", ".svg", ".eps", ".jpg", ".jpeg", ".tif", ".tiff")


def check_targets(outputs: Sequence[Path], figure: Path | None, inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, a file that cannot or must not be written."""
    for path in filter(None, [*outputs, figure]):
        for source in filter(Path.exists, inputs):
            is_inside = source.resolve() in path.resolve().parents
            would_replace = path.exists() and (is_inside or path.samefile(source))
            if would_replace or (is_inside and source.suffix == ".zarr"):
                raise ValueError(f"{path} would overwrite the input {source}. Choose another name.")
        if path.exists() and path.name.endswith(POSITION_FILES):
            raise ValueError(f"{path} would overwrite the positions of a slide. Choose another name.")
        endings = _FIGURES if path is figure else _OUTPUTS
        if path.suffix.lower() not in endings:
            raise ValueError(f"{path} must end in one of {', '.join(endings)}.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise OSError(f"The folder {str(path.parent)!r} does not exist or is read-only. Choose another.")
        if path.is_dir():
            raise OSError(f"The folder {path} exists, and is not replaced. Remove it, or choose another.")


def check_second_table(flag: str, path: Path | None, outputs: Sequence[Path]) -> None:
    """Refuse a name for a further table that is no table's, or that an output has too."""
    if path and (path.suffix.lower() not in _SEPARATORS or path.resolve() in map(Path.resolve, outputs)):
        raise ValueError(f"{flag} {path} must end in .csv or .tsv, and differ from each --output.")


def check_kinds(outputs: Sequence[Path], data: Any) -> None:
    """Refuse a copy in a format that cannot hold the object."""
    wrong, right = (".h5ad", ".h5mu") if hasattr(data, "mod") else (".h5mu", ".h5ad")
    for path in outputs:
        if path.suffix.lower() == wrong:
            raise ValueError(f"{path} cannot hold these data. End its name in {right} or .zarr.")


def show(text: str) -> None:
    """Print. A reader that has left, as `head` does, must not stop the files from being written."""
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
        if not isinstance(error, BrokenPipeError):
            raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write to. Only if all goes well does it become `path`, whose mode it keeps."""
    try:
        with tempfile.TemporaryDirectory(prefix=".foretest-", dir=path.parent) as folder:
            yield (draft := Path(folder) / path.name)
            if path.exists():
                shutil.copymode(path, draft)
            os.replace(draft, path)
    except Exception as error:
        # matplotlib hides a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"{path} was not written: {cause}.") from error
    show(f"Saved {path}")


def write(path: Path, data: Any, table: pd.DataFrame) -> None:
    """Write the table or the whole object, as the name's ending says."""
    kind = path.suffix.lower()
    if kind in _SEPARATORS:
        _as_text(table).to_csv(path, sep=_SEPARATORS[kind], index=False)
        return
    save = data.write_zarr if kind == ".zarr" else data.write
    with anndata.settings.override(allow_write_nullable_strings=True), catch_warnings(action="ignore"):
        if sys.platform == "win32":  # It cannot fork.
            save(path)
        else:
            _save_in_child(save, path)


def _save_in_child(save: Callable[[Path], None], path: Path) -> None:
    """Write in a forked process, since HDF5 crashes its own once a write has failed (h5py issue 914)."""
    context = multiprocessing.get_context("fork")
    reasons = context.SimpleQueue()

    def give_up(error: BaseException | None) -> None:
        cause = re.search("error message = '(.*?)'", str(error))  # The system's words, among HDF5's.
        reasons.put(cause[1] if cause else str(error)[:1000])  # A longer text could fill the pipe.
        os._exit(1)

    def attempt() -> None:
        # h5py only prints an error that it meets in closing a dataset, and goes on.
        sys.excepthook = lambda _, error, __: give_up(error)
        try:
            save(path)
        except BaseException as error:
            give_up(error)

    child = context.Process(target=attempt)
    child.start()
    try:
        child.join()
    finally:
        child.kill()
        child.join()
    if child.exitcode:
        raise OSError("its writer crashed" if reasons.empty() else reasons.get())


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    table = table.reset_index(drop=table.index.name is None)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].astype("string").str.replace(_FORMULA, r"'\1", regex=True)
    return table.rename(columns=lambda name: re.sub(_FORMULA, r"'\1", str(name)))

"""The `foretest` command."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import foretest as ft

_GENES_DRAWN = 4
_SLIDES_DRAWN = 4


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("foretest").setLevel(logging.INFO)
    try:
        _spatial(options)
    except (KeyError, OSError, ValueError) as error:
        print(f"foretest: error: {error.args[0] if isinstance(error, KeyError) else error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="foretest", description=ft.__doc__)
    parser.add_argument("--version", action="version", version=ft.__version__)
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "Print the genes that vary most clearly in space, and save a figure of them."
    spatial = commands.add_parser("spatial", help=summary, description=summary)
    source = spatial.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", type=Path, metavar="FILE.h5ad", help="it is only read")
    source.add_argument("--example", action="store_true", help="use a simulated tissue")
    spatial.add_argument("--layer", help="the layer to test in place of X")
    spatial.add_argument("--spatial-key", default="spatial", help="the obsm entry with coordinates (spatial)")
    spatial.add_argument("--library-key", help="the obs column that names each spot's slide")
    spatial.add_argument(
        "--covariates", nargs="+", metavar="KEY", help="obs columns or obsm entries to allow for"
    )
    spatial.add_argument("--size-factors", default="auto", help="an obs column, auto or none (auto)")
    spatial.add_argument("--top", type=int, default=10, help="how many genes to print (10)")
    spatial.add_argument("--figure", type=Path, help="where to save it (FILE_svg.png, in the current folder)")
    spatial.add_argument("--n-jobs", type=int, help="the number of threads (all cores)")
    return parser


def _spatial(options: argparse.Namespace) -> None:
    figure = options.figure or Path(f"{'example' if options.example else options.file.stem}_svg.png")
    if not figure.parent.is_dir():
        raise FileNotFoundError(
            f"The folder {figure.parent} does not exist. Make it, or pass another --figure."
        )
    if options.example:
        adata = ft.datasets.simulated_tissue()
    else:
        # Here and not at the top, so that --help does not wait for anndata.
        from foretest._data.files import read_object

        adata = read_object(options.file)
    ft.tl.spatial_variable_genes(
        adata,
        spatial_key=options.spatial_key,
        library_key=options.library_key,
        covariates=options.covariates,
        size_factors=None if options.size_factors.lower() == "none" else options.size_factors,
        layer=options.layer,
        n_jobs=options.n_jobs,
    )
    table = ft.get.results(adata).drop(columns=["pval", "status"])
    print(table.head(options.top).to_string(float_format="{:.4g}".format))
    shown = list(ft.get.slides(adata).index[:_SLIDES_DRAWN])
    axes = ft.pl.expression_maps(adata, n_genes=_GENES_DRAWN, library_id=shown)
    axes.flat[0].figure.savefig(figure, dpi=150, bbox_inches="tight")
    print(f"Saved {figure}")

"""The command's options. Each that is not about files has the name of an argument in Python."""

from __future__ import annotations

import argparse
from pathlib import Path

import foretest as ft

_SUMMARIES = {
    "spatial": "Print the genes that vary most clearly in space, and save a figure of them.",
    "proteins": "Print the proteins that RNA predicts best, and save a map of all.",
    "fab": "Print the strongest effects given features of the genes, and save a figure of the gain.",
}
_SHARED = {
    "--layer": "the layer to use in place of X",
    "--size-factors": "an obs column, auto (the default) or none",
    "--table-key": "the table of a SpatialData store",
    "--correction": "bh (the default), by or storey",
}
_LEARNER = {
    "--learner": "such as forest or xgboost",
    "--statistic": "covariance (the default), paired_t, t or rank_sum",
}
_OWN = {
    "spatial": _LEARNER
    | {
        "--spatial-key": "the obsm entry with coordinates (spatial)",
        "--library-key": "the obs column that names each spot's slide",
        "--depth-model": "curve (the default), or share to ask about each gene's share of the counts",
        "--coordinate-system": "that of a SpatialData store in which to take positions",
    },
    "proteins": _LEARNER
    | {
        "--rna-mod": "the modality with RNA (rna)",
        "--protein-mod": "the modality or obsm entry with proteins (prot)",
        "--protein-layer": "the proteins' layer to use in place of X",
        "--groupby": "the obs column with cell types",
        "--split-by": "the obs column with donors, to hold out whole",
    },
    "fab": {
        "--groupby": "the obs column with the conditions",
        "--group": "the condition to test",
        "--reference": "the condition to compare it with",
        "--sample-key": "the obs column by which to sum cells into samples",
        "--effect": "a table's column of effects",
        "--standard-error": "its column of standard errors, or the layer with them",
        "--gene-symbols": "the column on which to join features",
        "--line-key": "the obs column with each replicate's cell line",
        "--line-features": "features of those lines: a file or an obsm entry",
        "--linking": "robust (the default) or textbook",
    },
}
_LISTS = {
    "spatial": {"--controls": "negative probes that are not recognised, or their var column"},
    "proteins": {
        "--genes": "gene names, or keys such as markers",
        "--given": "those that the null may use",
        "--controls": "isotype controls, or their var column",
    },
}


def parser() -> argparse.ArgumentParser:
    """Build it. An option that is not given is absent, so that Python's default holds."""
    root = argparse.ArgumentParser(prog="foretest", description=ft.__doc__)
    root.add_argument("--version", action="version", version=ft.__version__)
    commands = root.add_subparsers(required=True, dest="command")
    for name, summary in _SUMMARIES.items():
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        source = command.add_mutually_exclusive_group(required=True)
        kinds = ".h5ad, .h5mu, .zarr, or a 10x .h5 file or folder" + ", or a table of effects" * (
            name == "fab"
        )
        source.add_argument(
            "file", nargs="?", type=Path, default=None, metavar="FILE", help=f"{kinds}; it is only read"
        )
        source.add_argument("--example", action="store_true", default=False, help="use simulated data")
        command.add_argument(
            "-o",
            "--output",
            type=Path,
            nargs="+",
            default=[],
            metavar="FILE",
            help="the table as .csv or .tsv, or an annotated copy as .h5ad, .h5mu or .zarr",
        )
        command.add_argument(
            "--figure",
            type=Path,
            default=None,
            help="where to save it; without --output, it goes to the current folder",
        )
        command.add_argument("--top", type=int, default=10, help="how many rows to print (10)")
        if name == "fab":
            command.add_argument("--features", help="a table, a saved factorisation, or a varm entry")
        for flag, meaning in (_OWN[name] | _SHARED).items():
            command.add_argument(flag, metavar="NAME", help=meaning)
        for flag, meaning in (
            {"--covariates": "obs columns or obsm entries to allow for"} | _LISTS.get(name, {})
        ).items():
            command.add_argument(flag, nargs="+", metavar="NAME", help=meaning)
        command.add_argument("--alpha", type=float, help="the false discovery rate (0.05)")
        command.add_argument("--n-jobs", type=int, help="the number of threads (all cores)")
        if name != "fab":
            command.add_argument("--n-splits", type=int, help="a learner's random splits (5)")
            command.add_argument("--rng", type=int, help="the seed (0)")
        if name == "proteins":
            command.add_argument("--n-modules", type=int, help="test this many co-expression modules")
    return root

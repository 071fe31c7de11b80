"""The command's options. Each that is not about files has the name of an argument in Python."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import foretest as ft

_SUMMARIES = {
    "spatial": "Print the genes that vary most clearly in space, and save a figure of them.",
    "proteins": "Print the proteins that RNA predicts best, and save a map of all.",
    "impute": "Predict a reference's proteins in cells with RNA only, and print how well that works.",
    "fab": "Print the genes that differ most clearly between conditions, and save a figure of them.",
}
_SHARED = {
    "covariates": "obs columns or obsm entries to allow for",
    "layer": "the layer to use in place of X",
    "size_factors": "an obs column, auto (the default) or none",
    "mask_obs": "the boolean obs column of the spots or cells to use, or none (in_tissue, if it is one)",
    "mask_var": "the boolean var column of the genes or proteins to test",
    "table_key": "the table of a SpatialData store",
    "key_added": "the name of the results in an annotated copy",
    "correction": "bh (the default), by or storey",
    "alpha": "the false discovery rate (0.05)",
    "n_jobs": "the number of threads (all cores)",
}
_LEARNER = {
    "learner": "such as forest or xgboost",
    "statistic": "covariance (the default), paired_t, t or rank_sum",
    "n_splits": "a learner's random splits (5)",
    "rng": "the seed (0)",
}
_SPATIAL = {
    "spatial_key": "the obsm entry with coordinates (spatial)",
    "library_key": "the obs column that names each spot's slide",
    "depth_model": "curve (the default), or share to ask about each gene's share of the counts",
    "coordinate_system": "that of a SpatialData store in which to take positions",
    "controls": "negative probes that are not recognised, or their var column",
}
_PROTEINS = {
    "rna_mod": "the modality with RNA (rna)",
    "protein_mod": "the modality or obsm entry with proteins (prot)",
    "protein_layer": "the proteins' layer to use in place of X",
    "groupby": "the obs column with cell types",
    "sample_key": "the obs column with donors, to hold out whole",
    "split_by": "another name for --sample-key",
    "background": "test against the panel's background (the default), or against no signal at all",
    "genes": "gene names, or keys such as markers",
    "given": "genes or proteins that the null may use; proteins means all others",
    "controls": "isotype controls, or their var column",
    "n_modules": "test this many co-expression modules",
}
_IMPUTE = {
    "rna_mod": "the modality with RNA (rna)",
    "protein_mod": "the reference's modality or obsm entry with proteins (prot)",
    "sample_key": "the reference's obs column with donors, to hold out whole",
    "library_key": "the query's obs column with runs that differ in depth",
    "layer": "the query's layer to use in place of X",
    "reference_layer": "the same for the reference's RNA",
    "protein_layer": "the same for its proteins",
    "mask_obs": "the query's boolean obs column of the cells to impute, or none (in_tissue, if it is one)",
    "mask_var": "the query's boolean var column of the genes to use",
    "rng": _LEARNER["rng"],
} | {name: _SHARED[name] for name in ("table_key", "key_added", "n_jobs")}
_FAB = {
    "groupby": "the obs column with the conditions, or with a dose",
    "group": "the conditions to test, or a count table's treated columns; spaces or commas part them",
    "reference": "the condition to compare them with, or a count table's control columns",
    "sample_key": "the obs column with donors, by which cells are summed",
    "within": "the obs column with cell types or regions, each of which is tested",
    "features": "a GMT file, a table (FILE::COLUMN for one column), an atlas, factors, or a varm entry",
    "slope": "test the effect of each unit of a numeric --groupby",
    "interaction": "an obs column: test whether the effect differs between its values",
    "controls": "genes or guides that should not change: names, a file of them, or a var column",
    "targets": "a screen's var column with each guide's gene (found in a count table)",
    "effect": "a table's column of effects",
    "standard_error": "its column of standard errors, or the layer with them",
    "gene_symbols": "the column on which to join features",
    "line_key": "the obs column with each replicate's cell line",
    "line_features": "features of those lines: a file or an obsm entry",
    "linking": "robust (the default) or textbook",
    "correction": "adaptive (the default), or plain bh, by or storey",
}
_TESTS = {"spatial": _SPATIAL | _LEARNER, "proteins": _PROTEINS | _LEARNER, "fab": _FAB}
# A command's own options come first, and their wording wins.
_OPTIONS = {name: own | _SHARED | own for name, own in _TESTS.items()} | {"impute": _IMPUTE}
_NUMBERS = {"alpha": float, "n_jobs": int, "n_splits": int, "rng": int, "n_modules": int}
_SWITCHES: dict[str, Any] = {"slope": "store_true", "background": argparse.BooleanOptionalAction}
COMPARED = ("group", "reference")
LISTS = ("covariates", "controls", "genes", "given", *COMPARED)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Read a command line. A tool's option that is not given is absent, so that Python's default holds."""
    root, commands = _parsers()
    options = root.parse_args(arguments)
    if options.file is None and not options.example:
        # In `--group treated counts.h5ad`, the list has taken the file.
        lists = [values for name in COMPARED if len(values := getattr(options, name, [])) > 1]
        if not lists:
            commands[options.command].error("one of the arguments FILE --example is required")
        options.file = Path(max(lists, key=lambda values: os.path.exists(values[-1])).pop())
    if options.command == "impute" and options.example == bool(options.reference_file):
        commands["impute"].error("pass both FILE and --reference, or only --example")
    return options


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    root = argparse.ArgumentParser(prog="foretest", description=ft.__doc__)
    root.add_argument("--version", action="version", version=ft.__version__)
    root.set_defaults(guides=None, figure=None, reference_file=None, accuracy=None)
    commands = root.add_subparsers(required=True, dest="command")
    for name, summary in _SUMMARIES.items():
        command = commands.add_parser(name, help=summary, description=summary)
        source = command.add_mutually_exclusive_group()
        kinds = ".h5ad, .h5mu, .zarr, or a 10x file or folder; for fab, also a table of counts or effects"
        source.add_argument("file", nargs="?", type=Path, metavar="FILE", help=kinds)
        source.add_argument("--example", action="store_true", help="use simulated data")
        kinds = "the table as .csv or .tsv, or an annotated copy as .h5ad, .h5mu or .zarr"
        command.add_argument("-o", "--output", type=Path, nargs="+", default=[], metavar="FILE", help=kinds)
        if name == "impute":
            for flag, place, meaning in (
                ("--reference", "reference_file", "the cells with both RNA and proteins"),
                ("--accuracy", "accuracy", "each protein's held-out accuracy, as .csv or .tsv"),
            ):
                command.add_argument(flag, dest=place, type=Path, metavar="FILE", help=meaning)
        else:
            meaning = "where to save it (without -o: the current folder)"
            command.add_argument("--figure", type=Path, help=meaning)
        command.add_argument("--top", type=int, default=10, help="how many rows to print (10)")
        if name == "fab":
            command.add_argument(
                "--guides", type=Path, metavar="FILE", help="a screen's guides, as .csv or .tsv"
            )
        for argument, meaning in _OPTIONS[name].items():
            if switch := _SWITCHES.get(argument):
                command.add_argument(_flag(argument), action=switch, default=argparse.SUPPRESS, help=meaning)
                continue
            command.add_argument(
                _flag(argument),
                type=_NUMBERS.get(argument, str),
                nargs="+" if argument in LISTS else None,
                default=argparse.SUPPRESS,
                metavar="NUMBER" if argument in _NUMBERS else "NAME",
                help=meaning,
            )
    return root, commands.choices


def in_shell_terms(message: str, options: argparse.Namespace) -> str:
    """Turn the Python arguments in a message into options. Quoted names and the user's paths stay."""
    files = [options.file, options.figure, options.guides, options.reference_file, *options.output]
    paths = "|".join(re.escape(str(file)) for file in files)
    own = rf"""(?<!\w)'(?:[^'\\]|\\.)*'|"[^"]*"|(?<!\S)(?:{paths})(?!\w)\S*"""
    argument = rf"(?<![\w/.-])(?:{'|'.join(_OPTIONS[options.command])})(?![\w/-]|\.\w)"
    listed = rf"(?:(?<!such) as )?{argument}(?:=(?:True\b)?|(?:(?:,| and| or) {argument})*)"

    def reword(match: re.Match[str]) -> str:
        # A word such as "layer" is plain English, unless it has a value, follows "as", is listed with code,
        # starts a sentence in lower case, or is to be left out.
        is_code = re.search("[_=]|groupby|^ as |group(,| and| or) reference", match[0])
        if match["own"] or not (
            is_code or re.search(r"(^|\. |error: |Leave out )$", message[: match.start()])
        ):
            return match[0]
        return re.sub(argument, lambda name: _flag(name[0]), match[0]).replace("=True", "").replace("=", " ")

    return re.sub(f"(?P<own>{own})|{listed}", reword, message)


def _flag(argument: str) -> str:
    return "--" + argument.replace("_", "-")

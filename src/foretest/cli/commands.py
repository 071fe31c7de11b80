"""Run one command: read, test, print and write."""

import argparse
import inspect
import logging
from pathlib import Path
from typing import Any

import numpy as np

import foretest as ft
from foretest._formats.objects import OBJECT_ENDINGS, read_object
from foretest._formats.tables import read_table
from foretest._inputs.arguments import as_names
from foretest._inputs.containers import table_of
from foretest._store.reader import read_run
from foretest.cli.options import COMPARED, LISTS
from foretest.cli.outputs import check_kinds, check_second_table, check_targets, replacing, show, write

logger = logging.getLogger(__name__)

_TOOLS = {
    "spatial": "spatial_variable_genes",
    "proteins": "protein_predictability",
    "impute": "impute_proteins",
    "fab": "fab_pvalues",
}
_PRINTED = {
    "spatial": "qval significant r2 fold_change scale found_by exceeds_controls n_slides",
    "proteins": "protein group gene_set qval r2 exceeds_controls top_genes",
    "fab": "effect ci_low ci_high qval classical_qval change n_guides",
}
_MAX_SLIDES_DRAWN = 4


def run(options: argparse.Namespace) -> None:
    """Check the outputs' names, run the tool, and then print and save its results."""
    command = options.command
    tool = getattr(ft.tl, _TOOLS[command])
    parameters = inspect.signature(tool).parameters
    arguments = {name: _in_python(name, value) for name, value in vars(options).items() if name in parameters}
    key = arguments.get("key_added", parameters["key_added"].default)
    stem = f"{'example' if options.example else options.file.resolve().stem}_{key}"
    if command == "impute":
        _impute(options, arguments, key, options.output or [Path(f"{stem}.csv")])
        return
    figure = options.figure
    if figure is None and not options.output:
        figure = Path(f"{stem}.png")
    check_second_table("--guides", options.guides, options.output)
    check_targets(
        [*options.output, *filter(None, [options.guides])], figure, _inputs(options.file, arguments)
    )

    source, defaults = _example(command) if options.example else (_read(command, options.file), {})
    data = table_of(source, arguments.get("table_key"))
    check_kinds(options.output, data)
    for name in set(COMPARED) & set(arguments):
        arguments[name] = _split_at_commas(arguments[name], data, (defaults | arguments).get("groupby"))
    _keep_to_tissue(data, arguments)
    returned = tool(source, **defaults | arguments)
    data = data if returned is None else returned

    result = read_run(data, key)
    if options.guides and "genes" not in result.record:
        raise ValueError("--guides is for a screen. Pass --targets, or a count table with guides and genes.")
    table = ft.get.results(data, key)
    top = table.filter([*result.units, *_PRINTED[command].split()]).head(options.top)
    show(top.to_string(float_format="{:.4g}".format, index=command != "proteins"))
    for path in options.output:
        with replacing(path) as draft:
            write(draft, data, table)
    if options.guides:
        with replacing(options.guides) as draft:
            write(draft, data, ft.get.results(data, key, per_guide=True))
    if figure:
        axes = np.ravel(_draw(command, data, key))
        with replacing(figure) as draft:
            axes[0].figure.savefig(draft, dpi=150, bbox_inches="tight")


def _impute(options: argparse.Namespace, arguments: dict[str, Any], key: str, outputs: list[Path]) -> None:
    """Print the proteins' accuracy. The table that is saved has a row for each cell."""
    check_second_table("--accuracy", options.accuracy, outputs)
    files = [] if options.example else [options.file, options.reference_file]
    check_targets([*outputs, *filter(None, [options.accuracy])], None, files)
    if options.example:
        example = ft.datasets.simulated_cite()
        source, reference = example["rna"][: example.n_obs // 3].copy(), example[example.n_obs // 3 :]
    else:
        source, reference = map(read_object, files)
    data = table_of(source, arguments.get("table_key"))
    check_kinds(outputs, data)
    _keep_to_tissue(data, arguments)
    ft.tl.impute_proteins(source, reference, **arguments)

    accuracy = ft.get.results(data, key)
    show(accuracy.head(options.top).to_string(float_format="{:.3f}".format, index=False))
    result = read_run(data, key)
    marks = {name: result.entry(name).to_numpy() for name in ("novelty", "is_novel")}
    cells = result.entry("").assign(**marks).rename_axis("cell")
    for path in filter(None, [*outputs, options.accuracy]):
        with replacing(path) as draft:
            write(draft, data, accuracy if path is options.accuracy else cells)


def _keep_to_tissue(data: Any, arguments: dict[str, Any]) -> None:
    in_tissue = np.asarray(getattr(data, "obs", {}).get("in_tissue", ()))
    if "mask_obs" not in arguments and in_tissue.dtype.kind in "biu" and set(in_tissue) == {0, 1}:
        logger.warning(
            "Left out %d spots outside the tissue. mask_obs=none tests them.", (in_tissue == 0).sum()
        )
        arguments["mask_obs"] = "in_tissue"


def _in_python(name: str, value: Any) -> Any:
    if name in ("size_factors", "mask_obs") and value.lower() == "none":
        return None
    # One word may name a column, which a list of one could not.
    return value[0] if name in LISTS and len(value) == 1 else value


def _inputs(file: Path | None, arguments: dict[str, Any]) -> list[Path]:
    """Return whatever may be a file that is read. `file::name` is one column of a file."""
    names = [arguments.get(name) for name in ("features", "line_features", "controls")]
    texts = [name for name in names if isinstance(name, str)]
    return [Path(name) for name in (file, *texts, *(text.rpartition("::")[0] for text in texts)) if name]


def _split_at_commas(given: str | list[str], data: Any, groupby: str | None) -> str | list[str]:
    """Read `a,b` as two names, as MAGeCK does, unless a column or a condition is called that."""
    if not any("," in value for value in as_names(given)):
        return given
    known = read_table(data).columns if isinstance(data, Path) else data.obs.get(groupby, ())
    whole = set(map(str, known))
    names = [
        name.strip()
        for value in as_names(given)
        for name in ([value] if value in whole else value.split(","))
    ]
    names = [name for name in names if name]
    return names[0] if len(names) == 1 else names


def _example(command: str) -> tuple[Any, dict[str, str]]:
    """Return simulated data, and the arguments that they need."""
    if command == "proteins":
        return ft.datasets.simulated_cite(), {"groupby": "cell_type", "controls": "isotype_control"}
    if command == "fab":
        design = {"groupby": "condition", "sample_key": "donor", "within": "cell_type"}
        return ft.datasets.simulated_donors(), design
    return ft.datasets.simulated_tissue(), {}


def _read(command: str, file: Path) -> Any:
    if command == "fab" and file.is_file() and not file.name.lower().endswith(OBJECT_ENDINGS):
        return file  # A table of counts or effects, which the tool reads.
    data = read_object(file)
    if command == "spatial" and hasattr(data, "var_names_make_unique"):
        data.var_names_make_unique()  # Each gene that is drawn needs a name of its own.
    return data


def _draw(command: str, data: Any, key: str) -> Any:
    if command == "spatial":
        slides = ft.get.slides(data, key=key).index[:_MAX_SLIDES_DRAWN]
        return ft.pl.expression_maps(data, key=key, library_id=list(slides))
    if command == "proteins":
        return ft.pl.predictability(data, key)
    result = read_run(data, key)
    plot = ft.pl.effects if result.units else ft.pl.volcano
    return plot(data, key, gene_symbols=result.params.get("gene_symbols"))

"""The ways to say which genes and proteins are meant: names, columns of `var`, and scanpy's markers."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from foretest._inputs.arguments import require_key
from foretest._inputs.containers import in_memory
from foretest._inputs.identifiers import as_identifiers, match_names
from foretest._proteins.read import Modalities
from foretest._proteins.run import EVERY_GROUP, GeneChoice, in_any_group

logger = logging.getLogger(__name__)

MAX_SETS = 500
ALL_PROTEINS = "proteins"
_MAX_MARKERS = 100
"""Limit: how many of a group's top genes `"markers"` means."""
_MAX_MARKER_QVALUE = 0.05
"""Limit: the usual adjusted p-value up to which a raised gene is a marker."""
_ALIASES = {"variable": "highly_variable", "markers": "rank_genes_groups"}


def given_proteins(given: Any, found: Modalities, protein_mod: str) -> tuple[Any, np.ndarray]:
    """Split `given` into its genes, or `None`, and a boolean for each protein.

    `"proteins"` is the whole panel. CD4 is the gene if there is one, and `"prot:CD4"` the protein.
    """
    is_given = np.zeros(len(found.protein_names), bool)
    if given is None or isinstance(given, Mapping | pd.DataFrame):
        return given, is_given
    values = list(given) if pd.api.types.is_list_like(given) else [given]
    taken = {*found.genes.index, *found.genes.columns}
    rest = []
    for value in values:
        if not isinstance(value, str) or value in taken:
            rest.append(value)
        elif value == ALL_PROTEINS:
            is_given[:] = True
        elif value in found.protein_names:
            is_given[found.protein_names.get_loc(value)] = True
        elif value.startswith((f"{protein_mod}:", "prot:")):
            is_given |= found.protein_mask("given", [value.split(":", 1)[1]])
        else:
            rest.append(value)
    if not is_given.any():
        return given, is_given
    return (rest[0] if len(rest) == 1 else rest or None), is_given


def named_as_controls(proteins: pd.Index) -> np.ndarray:
    """Recognise isotype controls by name. IgG alone may be an antibody against the cells' own IgG."""
    return np.asarray(proteins.astype(str).str.contains("isotype|control|ctrl", case=False))


class GeneChooser:
    """Resolves `genes` and `given`. `groups` holds each group's barcodes; without it, markers are pooled."""

    def __init__(self, found: Modalities, groups: Mapping[str, pd.Index] | None) -> None:
        self._var = found.genes
        self._names = as_identifiers(self._var.index)
        self._groups = groups
        # For each key of uns that holds a ranking, the object that has it.
        self._ranked = {
            key: data
            for data in (found.whole, found.rna)
            for key, entry in data.uns.items()
            if isinstance(entry, Mapping) and {"names", "scores"} <= set(entry)
        }

    def sets(self, genes: Any) -> dict[str, GeneChoice]:
        """Return each set to test, by its label."""
        genes = "all" if genes is None else genes
        if (
            isinstance(genes, str)
            and genes != "all"
            and genes in self._var
            and not _is_mask(self._var[genes])
        ):
            codes, labels = pd.factorize(self._var[genes], sort=True)
            genes = {label: codes == code for code, label in enumerate(labels[: MAX_SETS + 1])}
        genes = [genes] if isinstance(genes, str) else genes
        keys = {"all", *_ALIASES, *self._var, *self._ranked}
        if isinstance(genes, list | tuple) and all(isinstance(key, str) and key in keys for key in genes):
            genes = {key: key for key in genes}
        elif not isinstance(genes, Mapping):
            genes = {"markers" if isinstance(genes, pd.DataFrame) else "genes": genes}
        if not 0 < len(genes) <= MAX_SETS:
            raise ValueError(
                f"genes must give from 1 to {MAX_SETS} sets. Pass names, a boolean column of var, or a "
                "column with few labels."
            )
        return {str(label): self.one("genes", choice) for label, choice in genes.items()}

    def one(self, argument: str, choice: Any) -> GeneChoice:
        """Return one set, which may differ between groups. `"all"` is every gene, whatever `uns` holds."""
        if isinstance(choice, str) and choice != "all" and choice not in self._var:
            key = choice if choice in self._ranked else _ALIASES.get(choice, choice)
            choice = self._markers(argument, key) if key in self._ranked else choice
        if isinstance(choice, pd.DataFrame) and "names" not in choice:
            raise ValueError(f"{argument} needs the column 'names', as sc.get.rank_genes_groups_df gives it.")
        if isinstance(choice, pd.DataFrame) and "group" in choice:
            choice = dict(list(choice.groupby("group", observed=True)["names"]))
        elif isinstance(choice, pd.DataFrame):
            choice = choice["names"]  # scanpy's table of one group has no column "group".
        if not isinstance(choice, Mapping):
            return {EVERY_GROUP: self._positions(argument, choice)}
        by_group = {str(group): self._positions(argument, genes) for group, genes in choice.items()}
        if self._groups is None:
            return {EVERY_GROUP: in_any_group(by_group)}
        if not set(by_group) & set(self._groups):
            raise ValueError(
                f"{argument} has genes for {list(by_group)[:5]}, but the groups are "
                f"{list(self._groups)[:5]}. Rank the genes by the same groupby."
            )
        if without := [group for group in self._groups if group not in by_group]:
            logger.warning("%s has no genes for the groups %s.", argument, without[:10])
        return by_group

    def _markers(self, argument: str, key: str) -> dict[str, list[str]]:
        """Return each group's top genes from `sc.tl.rank_genes_groups`, if raised and significant."""
        ranking = in_memory(self._ranked[key].uns[key])
        params = ranking.get("params", {})
        names = pd.DataFrame(ranking["names"])
        if params.get("method") == "logreg" and names.shape[1] == 1:
            raise ValueError(
                f"{argument}={key!r} is a logreg of two groups, which scanpy stores as one list that can "
                "have the other group's label. Rank the genes with method='wilcoxon'."
            )
        if self._groups is not None and "groupby" in params:
            labels = self._ranked[key].obs.reindex(columns=[params["groupby"]]).iloc[:, 0].astype(str)
            if not all(labels.reindex(cells).eq(group).all() for group, cells in self._groups.items()):
                raise ValueError(
                    f"{argument}={key!r} ranks the genes by {params['groupby']!r}, whose labels are not "
                    "those of the groups. Rank them by the same groupby, or pass a dict by group."
                )
        is_marker = (pd.DataFrame(ranking["scores"]) > 0) & names.notna()
        if "pvals_adj" in ranking:
            is_marker &= pd.DataFrame(ranking["pvals_adj"]) <= _MAX_MARKER_QVALUE
        return {group: names.loc[is_marker[group], group].head(_MAX_MARKERS).tolist() for group in names}

    def _positions(self, argument: str, choice: Any) -> np.ndarray:
        if isinstance(choice, str) and choice == "all":
            return np.arange(len(self._var))
        if isinstance(choice, str) and choice not in self._names:
            key = choice if choice in self._var else _ALIASES.get(choice, choice)
            if choice == "variable" and key not in self._var:
                raise KeyError(
                    f"{argument}='variable' needs var[{key!r}]. Run sc.pp.highly_variable_genes first."
                )
            if key in self._var or match_names([choice], self._names)[0] not in self._names:
                require_key(argument, key, "var, var_names or uns", [*self._var, *self._names])
                if not _is_mask(choice := self._var[key]):
                    raise ValueError(f"{argument}={key!r} is not a boolean column. Pass one, or gene names.")
        values = np.array(list(choice) if pd.api.types.is_list_like(choice) else [choice], object)
        if _is_mask(values) and len(values) == len(self._var):
            return np.flatnonzero(values)
        names = match_names(values, self._names)
        unknown = sorted(names.difference(self._names))
        if unknown and len(unknown) == names.nunique():
            raise KeyError(
                f"None of {argument}, such as {unknown[:3]}, is a gene like {list(self._names[:3])}."
            )
        if unknown:
            logger.warning(
                "Left out %d names in %s that are no genes here: %s.", len(unknown), argument, unknown[:3]
            )
        return np.flatnonzero(self._names.isin(names))


def _is_mask(values: pd.Series | np.ndarray) -> bool:
    return bool(pd.api.types.infer_dtype(values, skipna=False) == "boolean" and pd.notna(values).all())

"""The entry point of record linkage: finding duplicates within a stored table, or links from queries to it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from nearkin._errors import Message, NearkinError, format_option, warn_notes
from nearkin._runtime import progress
from nearkin._schema.inference import apply_reading_options
from nearkin._schema.schema import TableOptions
from nearkin._table.table import Table
from nearkin._unsupervised.linkage.comparisons import RecordComparator
from nearkin._unsupervised.linkage.constraints import LinkageConstraints
from nearkin._unsupervised.linkage.fields import LinkageField
from nearkin._unsupervised.linkage.model import DuplicateModel, LinkModel, ScoredPairs
from nearkin._unsupervised.linkage.pairs import DuplicateResult, LinkageResult, LinkResult, merge_directions
from nearkin._unsupervised.linkage.records import UniqueRecords
from nearkin._unsupervised.snapshot import TableSnapshot

_ComparedTable = tuple[TableSnapshot, list[str]]  # A table and the names of its compared columns.
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class RecordLinker:
    """A stored table and its linkage settings. The model is estimated anew on each call."""

    table: TableSnapshot
    weights: dict[str, float]  # By name of compared column; all positive.
    text_columns: list[str]  # Never compared as numbers.
    accepts_extra_columns: bool  # Whether a column that only the queries have counts in their whole-row text.
    n_jobs: int | None

    @classmethod
    def from_table(cls, table: Table, options: TableOptions, feature_weights: Any, n_jobs: int | None = None) -> Self:
        """Build a linker that compares every column that `options` and zero weights leave, including identifiers."""
        table = apply_reading_options(table, options)
        selected_names = set(table.names) - set(_resolve_names(table, options.drop, options.id, options.group))
        if options.columns is not None:
            selected_names = set(_resolve_names(table, options.columns, options.location, options.cyclic, options.time))
        user_weights = _resolve_weights(
            table, [name for name in table.names if name in selected_names], feature_weights
        )
        weights = {
            name: weight for name in table.names if name in selected_names and (weight := user_weights.get(name, 1.0))
        }
        return cls(
            table=TableSnapshot.from_table(table, {*selected_names, *_resolve_names(table, options.id, options.group)}),
            weights=weights,
            text_columns=_resolve_names(table, options.categorical, options.text),
            accepts_extra_columns=options.columns is None,
            n_jobs=n_jobs,
        )

    def find_duplicates(self, threshold: float, constraints: LinkageConstraints | None = None) -> DuplicateResult:
        """Return the pairs of stored records that satisfy `constraints` and have match probability >= `threshold`."""
        check_threshold(threshold)
        constraints = constraints or LinkageConstraints.make_unconstrained(self.table.row_count)
        linkage = self._score_pairs([(self.table, list(self.weights))], constraints)
        pairs = merge_directions(linkage.pairs, len(linkage.records.counts), threshold)
        return DuplicateResult(linkage.records, linkage.comparator, constraints.filter_pairs(pairs, linkage.records))

    def find_links(self, queries: Table, constraints: LinkageConstraints | None = None) -> LinkResult:
        """Return every scored (query, stored record) candidate pair that satisfies `constraints`, with no threshold."""
        constraints = constraints or LinkageConstraints.make_unconstrained(self.table.row_count + queries.row_count)
        linkage = self._score_pairs([(self.table, list(self.weights)), self._align_columns(queries)], constraints)
        pairs = constraints.filter_pairs(linkage.pairs, linkage.records)
        return LinkResult(
            linkage.records, linkage.comparator, pairs, stored_count=self.table.row_count, query_count=queries.row_count
        )

    def _align_columns(self, queries: Table) -> _ComparedTable:
        """Return a snapshot of `queries` with the stored column names and parse options, and the names to compare.

        Warns about compared columns that only one table has.
        """
        if not (self.table.has_column_names and queries.has_column_names):
            if len(queries.names) != len(self.table.names):
                raise NearkinError(
                    f"Columns without names are matched by position, but the queries have {len(queries.names)} "
                    f"and the stored table has {len(self.table.names)}."
                )
            queries = replace(queries, names=self.table.names)
        stored_names = {
            column_index: name
            for name in self.table.names
            if (column_index := queries.find_column_index(name)) is not None
        }
        queries = replace(queries, names=tuple(stored_names.get(*entry) for entry in enumerate(queries.names)))
        names = [
            name
            for name in queries.names
            if name in self.weights or (self.accepts_extra_columns and name not in self.table.names)
        ]
        if unshared_names := sorted(set(names) ^ set(self.weights)):
            listed_names = ", ".join(map(repr, unshared_names[:_MAX_LISTED_NAMES])) + ", ..." * (
                len(unshared_names) > _MAX_LISTED_NAMES
            )
            advice = "Give columns that hold the same thing the same name, and drop those that do not."
            warn_notes(
                [f"Only one of the tables has {listed_names}, so these count only as part of the row's text. {advice}"]
            )
        queries = replace(queries, parse_options=self.table.parse_options)
        return TableSnapshot.from_table(queries, names), names

    def _score_pairs(self, parts: list[_ComparedTable], constraints: LinkageConstraints) -> LinkageResult:
        """Merge equal rows into records, fit the linkage model, and return the scored candidate pairs.

        `parts` holds the stored table alone to find duplicates, or followed by the queries to find links.
        """
        stored_count, model_class = self.table.row_count, DuplicateModel if len(parts) == 1 else LinkModel
        names = list(dict.fromkeys(name for _, compared_names in parts for name in compared_names))
        if not names:
            raise NearkinError(Message("No column is left to compare. Name some with ", format_option("columns"), "."))
        tables = [snapshot.to_table(names) for snapshot, _ in parts]
        tables = [replace(table, parse_options=replace(table.parse_options, invalid="missing")) for table in tables]

        def read_field(name: str) -> LinkageField:
            # A number that the other table holds within a longer text can only be matched as text.
            may_be_numeric = name not in self.text_columns and all(
                name in compared_names for _, compared_names in parts
            )
            return LinkageField.from_raw_columns(name, [table.get_column(name) for table in tables], may_be_numeric)

        with progress.report_progress("Reading the columns"):
            fields = tables[0].map_columns(read_field, names, self.n_jobs)
            # Duplicates always differ in a row number.
            if len(parts) == 1:
                fields = [field for field in fields if not field.is_row_number()] or fields
            is_query = np.arange(len(constraints.features)) >= stored_count
            keys = np.column_stack([constraints.get_paired_features(), is_query])
            records = UniqueRecords.from_fields(fields, constraints.select_rows(stored_count), keys)
            comparator = RecordComparator(records.fields, records.counts, len(parts), model_class.idf_power)
        stored_indices = np.flatnonzero(records.first_rows < stored_count)
        query_indices = stored_indices if len(parts) == 1 else np.flatnonzero(records.first_rows >= stored_count)
        if not (len(stored_indices) and len(query_indices)):
            return LinkageResult(records, comparator, ScoredPairs(stored_indices[:0], stored_indices[:0], np.empty(0)))
        field_weights = np.array([self.weights.get(field.name, 1.0) for field in fields])
        model = model_class(comparator, field_weights, query_indices, stored_indices, n_jobs=self.n_jobs)
        return LinkageResult(records, comparator, model.score_pairs())


def check_threshold(threshold: object) -> None:
    """Raise NearkinError unless `threshold` is a real number in [0, 1]."""
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise NearkinError(
            Message(format_option("threshold"), f" must be a probability from 0 to 1, not {threshold!r}.")
        )


def _resolve_names(table: Table, *options: Any) -> list[str]:
    """Return the column names that `options` refer to. Each option is None, a name or index, or several of them."""
    name_lists = (
        [option] if isinstance(option, str) or not isinstance(option, Iterable) else option for option in options
    )
    return [table.names[table.get_column_index(name)] for names in name_lists for name in names if name is not None]


def _resolve_weights(table: Table, selected_names: list[str], feature_weights: Any) -> dict[str, float]:
    """Return `feature_weights` as validated non-negative weights by column name; {} for None.

    It may be a mapping, or a sequence with one weight per column of `table` or of `selected_names`.
    """
    if feature_weights is None:
        return {}
    if not hasattr(feature_weights, "items"):
        if np.ndim(feature_weights) != 1 or len(feature_weights) not in (len(table.names), len(selected_names)):
            raise NearkinError(
                f"feature_weights needs a dict, or one weight for each of the {len(selected_names)} columns."
            )
        names = selected_names if len(feature_weights) == len(selected_names) else table.names
        feature_weights = dict(zip(names, feature_weights, strict=True))
    weights = {table.names[table.get_column_index(name)]: weight for name, weight in feature_weights.items()}
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < np.inf:
            raise NearkinError(f"The weight of column {name!r} must be a number, 0 or more, not {weight!r}.")
    return weights

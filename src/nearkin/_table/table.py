"""`Table` and `RawColumn`, the common interface to every kind of input, with row locations for error messages."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np

from nearkin._errors import (
    FileNamePart,
    LocationPart,
    Message,
    NearkinError,
    check_choice,
    combine_errors,
    format_option,
    suggest_name,
)
from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.parallel import map_in_threads
from nearkin._table.advice import INVALID_CELL_ADVICE
from nearkin._table.values import (
    MAX_SHORT_COLUMN_ROWS,
    CellType,
    ColumnValues,
    FactorizedValues,
    MixedValues,
    TypedValues,
    VectorValues,
    factorize_values,
    format_clock_time,
)
from nearkin._text.formatting import format_count

SAMPLE_SIZE = 1000  # Rows in `RawColumn.sample`.
_MAX_LISTED_CELLS = 10
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class ParseOptions:
    """Validated user options for parsing cell values. `read_table` documents them."""

    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] = ()
    missing_by_column: tuple[tuple[str, str], ...] = ()  # (column name, value that is missing in that column) pairs.
    date_formats: tuple[tuple[str, str], ...] = ()  # (column name, `strptime` format) pairs.
    last_year: int | None = None  # The latest year that a two-digit year can denote.
    invalid: str | None = None  # With "missing", a cell that fails to parse is a missing value instead of an error.

    def with_options(self, date_format: Mapping[Any, str] | None, invalid: str | None) -> ParseOptions:
        """Return a copy with the validated `date_format` entries appended, and `invalid` replaced unless it is None."""
        formats = {} if date_format is None else date_format
        if not isinstance(formats, Mapping) or not all(
            isinstance(text, str) and "%" in text for text in formats.values()
        ):
            problem = f" takes each column with a strptime format, such as %d%m%Y for 'sold'; got {date_format!r}."
            raise NearkinError(Message(format_option("date_format"), problem))
        invalid = (
            self.invalid if invalid is None else check_choice(format_option("invalid"), invalid, ("raise", "missing"))
        )
        pairs = tuple((str(name), text) for name, text in formats.items())
        return replace(self, date_formats=self.date_formats + pairs, invalid=invalid)


@dataclass(eq=False)
class Table:
    """Named columns that are fetched and converted lazily, with the options and shared state for parsing them."""

    names: tuple[str, ...]
    row_count: int
    fetch_column: Callable[[int], ColumnValues | VectorValues]  # Returns the column at an index.
    has_column_names: bool = True
    to_matrix: Callable[[], np.ndarray] | None = None  # Returns all columns as one array; None unless all are numeric.
    parse_options: ParseOptions = ParseOptions()
    file_name: str | None = None
    line_numbers: np.ndarray | None = None  # (n_rows,): each row's 1-based line in the file.
    row_offset: int = 0  # The index in the file of this chunk's first row.
    delimiter: str | None = None
    notes: list[str] = field(default_factory=list)  # Messages for the user about how the table was read.
    # Cache for `infer_shared_format`: the decimal marks and date orders for which the columns have evidence.
    format_evidence: dict[str, set[str]] = field(default_factory=dict)
    # (column name, aspect) -> the decision of `RawColumn.get_or_decide`. Shared by the chunks of one file.
    format_decisions: dict[tuple[str, str], Any] = field(default_factory=dict)
    parent: Table | None = None  # The table from which these columns or rows were selected.
    ignored_columns: frozenset[str] = frozenset()  # Dropped or extra columns, excluded from format evidence.

    @property
    def total_row_count(self) -> int:
        """The row count of the full table. It exceeds `row_count` in a subclass that holds only a sample."""
        return self.row_count

    def get_column(self, name: object) -> RawColumn:
        """Return a lazy `RawColumn` for `name`, a column name or an integer index."""
        return RawColumn(self, self.names[self.get_column_index(name)])

    def find_column_index(self, name: object) -> int | None:
        """Return the index of the column `name`, or None if there is none.

        Without an exact match, a unique match ignoring case, padding and underscores for spaces is accepted.
        """
        column_index = self._indices_by_name.get(str(name))
        return (
            self._indices_by_normalized_name.get(normalize_column_name(str(name)))
            if column_index is None
            else column_index
        )

    def get_column_index(self, name: object) -> int:
        """Return the index of the column `name`, falling back to an integer `name` as an index. Raise if unknown."""
        column_index = self.find_column_index(name)
        if column_index is None and isinstance(name, int | np.integer) and -len(self.names) <= name < len(self.names):
            return int(name) % len(self.names)
        if column_index is None:
            raise NearkinError(
                f"{self.file_name or 'The table'} has no column {name!r}. {suggest_name(name, self.names)}",
                column=str(name),
            )
        return column_index

    def drop_columns(self, *names: object) -> Table:
        """Return a table without the columns `names`."""
        dropped_indices = {self.get_column_index(name) for name in names}
        remaining_indices = [index for index in range(len(self.names)) if index not in dropped_indices]
        return replace(
            self,
            names=tuple(self.names[index] for index in remaining_indices),
            fetch_column=lambda index: self.fetch_column(remaining_indices[index]),
            to_matrix=None,
            parent=self.parent or self,
        )

    def with_missing_values(
        self, missing: tuple[str, ...], missing_by_column: tuple[tuple[str, str], ...] = ()
    ) -> Table:
        """Return a copy with more missing values: `missing` for all columns, and `(column name, value)` pairs."""
        options = self.parse_options
        return replace(
            self,
            parse_options=replace(
                options,
                missing=options.missing + missing,
                missing_by_column=options.missing_by_column + missing_by_column,
            ),
        )

    def infer_shared_format(self, aspect: str, find_evidence: Callable[[RawColumn], Iterable[str]]) -> str | None:
        """Return the format that the text columns agree on for `aspect`, such as "decimal" or "date order".

        `find_evidence` returns the formats that one column proves. It is applied to every column of the parent table,
        or of this one if there is no parent, except `ignored_columns`, and the union is cached. Return None unless the
        union has exactly one element.
        """
        table = self.parent or self
        aspect = repr((aspect, sorted(self.ignored_columns)))
        if aspect not in self.format_evidence:
            text_columns = (
                _get_text_part(table.get_column(name)) for name in table.names if name not in self.ignored_columns
            )
            self.format_evidence[aspect] = {
                text_format for column in text_columns if column for text_format in find_evidence(column)
            }
        return next(iter(self.format_evidence[aspect])) if len(self.format_evidence[aspect]) == 1 else None

    def map_columns(
        self, function: Callable[[ItemT], ResultT], items: Sequence[ItemT], n_jobs: int | None = None
    ) -> list[ResultT]:
        """Return `function(item)` for each of `items`, one per column, using `n_jobs` threads if the table is long.

        Any `NearkinError`s are collected and raised as one combined error.
        """

        def call_capturing_error(item: ItemT) -> ResultT | NearkinError:
            try:
                return function(item)
            except NearkinError as error:
                return error

        results = map_in_threads(call_capturing_error, items, 1 if self.row_count < 20_000 else n_jobs)
        if errors := [result for result in results if isinstance(result, NearkinError)]:
            raise combine_errors(errors)
        return cast(list[ResultT], results)

    def format_location(self, row_index: int) -> str:
        """Return a row's location for the start of a message, such as "data.csv, line 7" or "Row 5"."""
        if self.line_numbers is not None and not len(self.line_numbers):  # A row given on the command line.
            return str(self.file_name)
        return (
            Message(FileNamePart(self.file_name), f", {self.format_row_reference(row_index)}")
            if self.file_name
            else self.format_row_reference(row_index).capitalize()
        )

    def format_row_reference(self, row_index: int) -> str:
        """Return "line N" (1-based) if line numbers are known, and otherwise "row N" (0-based in the whole input)."""
        return (
            f"row {self.row_offset + row_index}"
            if self.line_numbers is None
            else f"line {self.line_numbers[row_index]}"
        )

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _indices_by_normalized_name(self) -> dict[str, int | None]:
        """The column index for each normalized name, or None if several columns share that name."""
        indices: dict[str, int | None] = {}
        for index, name in enumerate(map(normalize_column_name, self.names)):
            indices[name] = None if name in indices else index
        return indices


@dataclass(eq=False)
class RawColumn:
    """One column of a table before type inference. Its values are fetched on first use and cached."""

    table: Table
    name: str
    values_override: ColumnValues | VectorValues | None = None  # A part or sample to use instead of the table's column.

    @cached_property
    def _fetched_values(self) -> ColumnValues | VectorValues:
        return (
            self.table.fetch_column(self.table.get_column_index(self.name))
            if self.values_override is None
            else self.values_override
        )

    @cached_property
    def source(self) -> ColumnValues:
        """The column's values in their original representation. Raises `NearkinError` for a column of vectors."""
        if isinstance(self._fetched_values, VectorValues):
            raise NearkinError(
                f"Column {self.name!r} holds lists of numbers, where single values are needed.", column=self.name
            )
        return self._fetched_values

    @property
    def vectors(self) -> np.ndarray | None:
        """The array of shape `(n_rows, dimension_count)` if each cell is a numeric vector, else None."""
        return self._fetched_values.array if isinstance(self._fetched_values, VectorValues) else None

    @property
    def cell_type(self) -> CellType:
        """The type of the cells. A mixed column counts as text, since `values` formats all its cells as text."""
        return self.source.cell_type if isinstance(self.source, TypedValues) else CellType.TEXT

    @property
    def is_text(self) -> bool:
        return self.cell_type is CellType.TEXT

    @property
    def is_declared_categorical(self) -> bool:
        return isinstance(self.source, FactorizedValues) and self.source.is_declared_categorical

    @property
    def parts(self) -> list[RawColumn]:
        """One full-length column for each cell type of a mixed column; otherwise just this column."""
        return self._mixed_parts or [self]

    @property
    def text_part(self) -> RawColumn | None:
        """The part that holds text and so needs parsing, or None if there is none."""
        return next((part for part in self.parts if part.is_text), None)

    @property
    def sample(self) -> RawColumn:
        """`SAMPLE_SIZE` evenly spaced rows of a long text column, to rule out types cheaply; else this column."""
        return self._sample or self

    @cached_property
    def missing_values(self) -> tuple[str, ...]:
        """The user-defined missing values that apply to this column."""
        table, parse_options = self.table, self.table.parse_options
        column_values = (
            value
            for name, value in parse_options.missing_by_column
            if table.find_column_index(name) == table.find_column_index(self.name)
        )
        return (*parse_options.missing, *column_values)

    @cached_property
    def date_format(self) -> str | None:
        """The user-defined `strptime` format for this column, or None."""
        table, formats = self.table, self.table.parse_options.date_formats
        return next(
            (value for name, value in formats if table.find_column_index(name) == table.find_column_index(self.name)),
            None,
        )

    @cached_property
    def values(self) -> Any:
        """The cells as a NumPy array if they are typed, and otherwise as a Polars string series."""
        if isinstance(self.source, TypedValues):
            return self.source.array
        if not isinstance(self.source, FactorizedValues | MixedValues):
            return self.source
        import polars as pl

        texts, codes = self.factorized
        return pl.Series([text or None for text in texts], dtype=pl.String).gather(codes)

    @cached_property
    def float_values(self) -> np.ndarray:
        """The cells of a typed column as float64, with dates in days since 1970 and NaN for missing."""
        assert isinstance(self.source, TypedValues)
        return self.source.to_floats()

    @cached_property
    def value_counts(self) -> np.ndarray:
        """The number of rows that hold each unique text of `factorized`."""
        texts, codes = self.factorized
        return np.bincount(codes, minlength=len(texts))

    @cached_property
    def factorized(self) -> tuple[list[str], np.ndarray]:
        """`(texts, codes)`: the unique values as text, and each row's index into them. A null cell is ""."""
        factorized = factorize_values(self.source)
        return factorized.texts, factorized.codes

    def get_parser(self, parser_factory: Callable[[RawColumn], ResultT]) -> ResultT:
        """Return the cached result of `parser_factory` for this column, so type detection and parsing share work."""
        if parser_factory not in self._parsers:
            # Give the parser a copy, because a reference cycle would keep a long column in memory.
            copy = replace(self, values_override=self.source)
            cached_names = (RawColumn.factorized.attrname, RawColumn.values.attrname)
            vars(copy).update({name: value for name, value in vars(self).items() if name in cached_names})
            self._parsers[parser_factory] = parser_factory(copy)
        return self._parsers[parser_factory]

    def get_or_decide(self, aspect: str, choose: Callable[[], ResultT]) -> ResultT:
        """Return the column's stored decision on `aspect`, calling `choose` and storing its result if there is none.

        Decisions are shared by the chunks of a file, so that all are parsed consistently. None counts as undecided.
        """
        if self.table.format_decisions.get((self.name, aspect)) is None:
            self.table.format_decisions[self.name, aspect] = choose()
        return self.table.format_decisions[self.name, aspect]

    def build_message(self, mask: np.ndarray, *problem: str) -> Message:
        """Return a message with the location and value of the first cell in `mask`, followed by the `problem` parts."""
        row_index = int(np.argmax(mask))
        location = LocationPart(self.table.format_location(row_index), f", column {self.name!r}: ")
        return Message(
            location,
            f"{self._quote_cell(row_index)} ",
            *problem,
            row=self.table.row_offset + row_index,
            column=self.name,
        )

    def build_error(self, mask: np.ndarray, problem: str, advice: str = "") -> NearkinError:
        """Return an error about the first cell in `mask`, which also counts the others and lists some of them."""
        other_indices = np.flatnonzero(mask)[1:]
        examples = [
            f"{self.table.format_row_reference(row_index)}, {self._quote_cell(row_index)}"
            for row_index in other_indices[:_MAX_LISTED_CELLS].tolist()
        ]
        examples += ["..."] * (len(other_indices) > len(examples))
        others_sentence = (
            f" The column has {len(other_indices):,} more like it ({'; '.join(examples)})." if examples else ""
        )
        return NearkinError(self.build_message(mask, problem, others_sentence, advice))

    def reject_cells(self, mask: np.ndarray, problem: str, advice: str = INVALID_CELL_ADVICE) -> None:
        """Raise `NearkinError` if `mask`, shape `(n_rows,)`, marks any cell as invalid.

        With `invalid="missing"`, add or update a note instead. The caller must then read those cells as NaN.
        """
        if not mask.any():
            return
        if self.table.parse_options.invalid != "missing":
            raise self.build_error(mask, problem, advice)
        # Keep one note per file, with the first invalid cell and the count over all chunks so far.
        example, counts_by_chunk = self.get_or_decide(
            problem, lambda: (self.build_message(mask, problem), dict[int, int]())
        )

        def build_note() -> Message:
            return Message(
                example,
                f" Read as missing: {format_count(sum(counts_by_chunk.values()), 'cell')}.",
                parameter="invalid",
            )

        with suppress(ValueError):
            self.table.notes.remove(build_note())
        counts_by_chunk[self.table.row_offset] = int(np.count_nonzero(mask))
        self.table.notes.append(build_note())

    def _quote_cell(self, row_index: int) -> str:
        """Return the `repr` of a cell's text for a message, truncated to 60 characters."""
        if self.cell_type is CellType.DURATION:
            value = format_clock_time(self.values[row_index] * 86_400)
        elif isinstance(self.source, TypedValues):
            (value,) = replace(self.source, array=self.values[row_index : row_index + 1]).factorize_values().texts
        else:
            value = self.values[row_index] or ""
        return repr(value if len(value) <= 60 else f"{value[:57]}...")

    @cached_property
    def _parsers(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def _mixed_parts(self) -> list[RawColumn]:
        return (
            [replace(self, values_override=part) for part in self.source.parts]
            if isinstance(self.source, MixedValues)
            else []
        )

    @cached_property
    def _sample(self) -> RawColumn | None:
        if not self.is_text or len(self.source) <= MAX_SHORT_COLUMN_ROWS:
            return None
        return replace(
            self, values_override=self.values.gather(np.linspace(0, len(self.source) - 1, SAMPLE_SIZE, dtype=int))
        )


def _get_text_part(raw_column: RawColumn) -> RawColumn | None:
    """Return the column's text part, or None if it has none, is declared categorical or cannot be read."""
    try:
        return None if raw_column.is_declared_categorical else raw_column.text_part
    except (NearkinError, TypeError):  # An unreadable column is an error only where it is used.
        return None


def normalize_text(text: str) -> str:
    """Return `text` with whitespace collapsed, NFKC-normalized and case-folded, for comparing names or labels."""
    return unicodedata.normalize("NFKC", " ".join(text.split())).casefold()


def normalize_column_name(name: str) -> str:
    """Return `normalize_text(name)`, treating underscores as spaces."""
    return normalize_text(name.replace("_", " "))


def deduplicate_names(names: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return `names`, with a suffix such as `_2` on each that repeats an earlier name or is in `reserved`."""
    used_names, original_names, last_suffixes, unique_names = set(reserved), set(names), dict[str, int](), []
    for name in names:
        candidate = name
        while candidate in used_names or (candidate != name and candidate in original_names):
            last_suffixes[name] = last_suffixes.get(name, 1) + 1
            candidate = f"{name}_{last_suffixes[name]}"
        used_names.add(candidate)
        unique_names.append(candidate)
    return unique_names

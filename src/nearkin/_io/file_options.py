"""User options for reading a file, and their validation."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeAlias

from nearkin._errors import Message, NearkinError, check_choice, format_option
from nearkin._table.table import ParseOptions, Table
from nearkin._table.values import format_cell

MissingValueSpec: TypeAlias = Sequence[object] | Mapping[Any, object] | str | float | None

CELLS_AND_SKIP = Message(format_option("cells"), " and ", format_option("skip"))
_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}
_DECIMAL_NAMES = {".": ".", ",": ",", "point": ".", "dot": ".", "comma": ","}
_ORDER_NAMES = {"dmy": "dmy", "mdy": "mdy", "ymd": "ymd", "day-first": "dmy", "month-first": "mdy", "year-first": "ymd"}
_CELL_RANGE = re.compile(r"([A-Z]{1,3})([1-9][0-9]{0,11})?(:([A-Z]{1,3})([1-9][0-9]{0,11})?)?")


@dataclass(frozen=True)
class CellRange:
    """The 0-based row and column slices of a sheet or text file that hold the table. A None stop is unbounded."""

    rows: slice
    columns: slice


@dataclass(frozen=True)
class FileOptions:
    """The unvalidated options of `read_table`, which documents them. None means inferred from the file."""

    sheet: str | int | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    missing: MissingValueSpec = None
    header: bool | None = None
    cells: str | None = None
    skip: int | None = None
    quotes: bool | None = None
    date_format: Mapping[Any, str] | None = None
    last_year: int | None = None
    invalid: str | None = None
    display_name: str | None = None  # The file's name in messages; defaults to its path.
    # Column names that the caller requires. A first row that contains one is a header.
    expected_columns: Sequence[str] = ()

    def to_parse_options(self) -> ParseOptions:
        """Validate the options that concern cell values, and return them as `ParseOptions`."""
        decimal = self.decimal and _DECIMAL_NAMES[check_choice(format_option("decimal"), self.decimal, _DECIMAL_NAMES)]
        order = self.date_order and self.date_order.lower()
        order = order and _ORDER_NAMES[check_choice(format_option("date_order"), order, _ORDER_NAMES)]
        global_values, column_values = list[str](), list[tuple[str, str]]()
        for item in _to_list(self.missing):
            if isinstance(item, Mapping):
                column_values += [
                    (str(name), format_cell(value)) for name, values in item.items() for value in _to_list(values)
                ]
            else:
                global_values.append(format_cell(item))
        if self.last_year is not None and not (isinstance(self.last_year, Integral) and 100 <= self.last_year <= 9999):
            raise _build_option_error("last_year", self.last_year, "Give a year of four digits.")
        parse_options = ParseOptions(
            decimal or None, order or None, tuple(global_values), tuple(column_values), last_year=self.last_year
        )
        return parse_options.with_options(self.date_format, self.invalid)

    def resolve_encoding(self) -> str:
        """Return the canonical codec name for `encoding`, by default "utf-8". Raise if it is not a text encoding."""
        if self.encoding is None:
            return "utf-8"
        try:
            "a".encode(self.encoding)  # Rejects non-text codecs, such as zip.
            return codecs.lookup(self.encoding).name
        except (LookupError, ValueError) as error:
            examples = "utf-8, utf-16, cp1252, shift_jis"
            problem = f"{self.encoding!r} is not an encoding. Some that are: {examples}."
            raise NearkinError(problem, parameter="encoding") from error

    def resolve_delimiter(self) -> str | None:
        """Return the delimiter as one character, translating names such as "tab"; None if it is unspecified."""
        name = self.delimiter
        character = name and _DELIMITER_NAMES.get(name.lower(), name)
        if character is not None and (len(character) != 1 or not character.isascii() or character in '"\r\n\0'):
            raise _build_option_error("delimiter", name, "Give one character, such as ';', or tab or space.")
        return character

    def resolve_cell_range(self) -> CellRange:
        """Return the range that `cells` or `skip` selects, by default the whole file. Raise if both are set."""
        if self.cells is not None and self.skip is not None:
            raise NearkinError(Message(CELLS_AND_SKIP, " both say where the table starts. Give one of them."))
        if self.cells is not None:
            return _parse_cell_range(self.cells)
        skip = 0 if self.skip is None else self.skip
        if isinstance(skip, bool) or not isinstance(skip, Integral) or skip < 0:
            raise _build_option_error("skip", skip, "Give the number of lines above the header.")
        return CellRange(slice(int(skip), None), slice(0, None))

    @property
    def has_explicit_start(self) -> bool:
        """Whether `cells` or `skip` specifies where the table starts."""
        return self.cells is not None or self.skip is not None

    def build_empty_file_error(self, file_name: str) -> NearkinError:
        """Return the error for a file without cells, naming `cells` or `skip` if either restricted the range."""
        if self.cells:
            return NearkinError(Message(f"{file_name} is empty in ", format_option("cells", self.cells), "."))
        if self.skip:
            return NearkinError(Message(f"{file_name} is empty after ", format_option("skip", self.skip), "."))
        return NearkinError(f"{file_name} is empty.")


def parse_missing_values(text: str) -> Iterator[str | dict[str, str]]:
    """Parse a `--missing` argument, yielding a value for all columns or `{column: value}` for one.

    "-200,n/a" applies to every column, and "age=-1,999,size=0" to the named columns. A value such as "<=5" does not
    name a column.
    """
    column = None
    # Commas separate values, unless the value is one number with a decimal comma, such as -99,9.
    for part in [text] if re.fullmatch(r"([^=]+=)?-?\d+,\d{1,2}", text) else text.split(","):
        name, separator, value = part.partition("=")
        if separator and re.search(r"\w", name):
            column, part = name, value
        yield part if column is None else {column: part}


def parse_date_formats(pairs: Iterable[str]) -> dict[str, str]:
    """Parse `--date-format` arguments such as "sold=%d%m%Y" into a mapping of column name to format."""
    formats = {}
    for pair in pairs:
        name, separator, date_format = pair.rpartition("=")
        if not separator or "%" not in date_format:
            raise _build_option_error("date_format", pair, "Give a column and its format, such as sold=%d%m%Y.")
        formats[name] = date_format
    return formats


def resolve_column_names(table: Table, parse_options: ParseOptions) -> ParseOptions:
    """Return `parse_options` with its column names replaced by their exact names in `table`. Raise if unknown."""

    def resolve_pairs(parameter: str, pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        try:
            return tuple((table.get_column(name).name, value) for name, value in pairs)
        except NearkinError as error:
            raise NearkinError(Message(format_option(parameter), f": {error}")) from None

    missing_by_column = resolve_pairs("missing", parse_options.missing_by_column)
    date_formats = resolve_pairs("date_format", parse_options.date_formats)
    return replace(parse_options, missing_by_column=missing_by_column, date_formats=date_formats)


def format_column_letters(column_index: int) -> str:
    """Return the spreadsheet letters for a 0-based `column_index`: A for 0, AA for 26."""
    quotient, remainder = divmod(column_index, 26)
    return (format_column_letters(quotient - 1) if quotient else "") + chr(ord("A") + remainder)


def parse_column_letters(letters: str) -> int:
    """Return the 0-based column index for uppercase spreadsheet `letters`: 0 for A, 26 for AA."""
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1


def _parse_cell_range(cells: str) -> CellRange:
    """Parse a range in A1 notation, such as "A5:F15", "A5:F" or "A5". Raise if it is invalid or empty."""
    if match := _CELL_RANGE.fullmatch(re.sub(r"[$\s]", "", str(cells)).upper()):
        left, top, _, right, bottom = match.groups()
        rows = slice(int(top or 1) - 1, int(bottom) if bottom else None)
        columns = slice(parse_column_letters(left), parse_column_letters(right) + 1 if right else None)
        if (top or right) and all(span.stop is None or span.start < span.stop for span in (rows, columns)):
            return CellRange(rows, columns)
    raise _build_option_error("cells", cells, "Give the top left and the bottom right cell, such as A5:F15.")


def _build_option_error(parameter: str, value: object, advice: str) -> NearkinError:
    return NearkinError(Message(format_option(parameter), f" cannot be {value!r}. {advice}"))


def _to_list(values: object) -> list[object]:
    """Return `values` as a list: None is empty, and a scalar, string or mapping is a single item."""
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else [values]

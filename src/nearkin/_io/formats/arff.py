"""Reader for ARFF, the format of Weka and OpenML, using SciPy. The header declares each column's type."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from nearkin._errors import NearkinError
from nearkin._io import limits
from nearkin._io.file_table import FileTable
from nearkin._table.table import ParseOptions

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_CELL = rf"""{_QUOTED}|[^\s,'"{{}}%][^,{{}}%]*+"""
_CELLS = rf"\s*+(?:{_CELL})\s*+(?:,\s*+(?:{_CELL})\s*+)*+"
_ROW = re.compile(rf"({_CELLS})(?:%.*)?")
_PLAIN_ROW = re.compile(r"[\w.,?+-]+", re.ASCII)
_ATTRIBUTE = re.compile(
    rf"""@attribute\s+(?P<name>{_QUOTED}|[^\s{{'"][^\s{{]*+)\s*"""
    rf"(?:\{{(?P<levels>{_CELLS})\}}|(?:numeric|real|integer)\b|(?P<date>date)\b\s*(?P<format>{_CELL})?)",
    re.IGNORECASE,
)
_ISO_FORMAT = "yyyy-MM-dd'T'HH:mm:ss"  # The default format of a date attribute.


def is_arff(first_block: bytes) -> bool:
    """Return whether `first_block` starts with `@relation`, after any comment lines."""
    return re.match(rb"(?:\s*+%[^\n]*+)*+\s*@relation\s", first_block, re.IGNORECASE) is not None


def read_arff(blocks: Iterable[bytes], file_name: str, parse_options: ParseOptions) -> FileTable:
    """Read dense ARFF from UTF-8 `blocks` as one table. Nominal attributes become categorical columns."""
    from scipy.io import arff

    line_reader, field_size_limit = _ArffLineReader(blocks, file_name), csv.field_size_limit()
    try:
        data, _ = arff.loadarff(line_reader)
    except NearkinError:
        raise
    except ValueError as error:
        problem = "a value is not the number, the date or one of the labels that its attribute declares"
        raise line_reader.build_error(problem) from error
    except (arff.ArffError, csv.Error, re.error, StopIteration) as error:
        if isinstance(error.__cause__, NearkinError):
            raise error.__cause__ from None
        raise line_reader.build_error("this is not valid ARFF") from error
    finally:
        csv.field_size_limit(field_size_limit)  # SciPy raises this limit for the whole process.
    values = pl.DataFrame(
        {name: _to_series(data[f"a{index}"]) for index, name in enumerate(line_reader.attribute_names)}
    )
    table = FileTable.from_frame(
        values, file_name=file_name, parse_options=parse_options, line_numbers=np.array(line_reader.row_line_numbers)
    )
    return replace(table, dialect={"format": "arff"})


def _to_series(values: np.ndarray) -> pl.Series:
    """Convert one attribute of SciPy's record array to a date, float or categorical series, with null for missing."""
    if values.dtype.kind == "M":
        has_time = np.datetime_data(values.dtype)[0] in "hms"
        return pl.Series(values.astype("datetime64[ms]" if has_time else "datetime64[D]"))
    if values.dtype.kind == "f":
        return pl.Series(np.ascontiguousarray(values), nan_to_null=True)
    # The order in which a nominal attribute declares its values has no meaning.
    levels, codes = np.unique(values, return_inverse=True)
    labels = [None if level == b"?" else _unescape_text(level.decode()) for level in levels]
    return pl.Series(labels, dtype=pl.Categorical).gather(codes)


class _ArffLineReader:
    """A file-like line iterator that validates ARFF and normalizes it to the subset that SciPy parses correctly.

    SciPy infers the quoting from the first row, supports only ASCII, and silently drops a row's extra values.
    """

    def __init__(self, blocks: Iterable[bytes], file_name: str) -> None:
        self.file_name, self.line_number = file_name, 0
        self.attribute_names: dict[str, None] = {}  # An ordered set.
        self.row_line_numbers: list[int] = []  # The 1-based line of each data row.
        self._lines = self._normalize_lines(blocks)

    read = None  # SciPy distinguishes a file from a path by this attribute.

    def __iter__(self) -> Iterator[str]:
        return self._lines

    def __next__(self) -> str:
        return next(self._lines)

    def build_error(self, problem: str) -> NearkinError:
        """Return an error that reports `problem` at the current line."""
        return NearkinError(f"{self.file_name}, line {self.line_number}: {problem}.")

    def _normalize_lines(self, blocks: Iterable[bytes]) -> Iterator[str]:
        """Yield the normalized attribute lines, `@data` and the data rows, updating `line_number`."""
        in_data = False
        for line in (line.strip() for block in blocks for line in block[:-1].decode().split("\n")):
            self.line_number += 1
            if not line or line.startswith("%"):
                continue
            if in_data:
                yield self._normalize_row(line)
            elif line.lower().startswith("@attribute"):
                yield self._normalize_attribute(line)
            elif in_data := line.lower().startswith("@data"):
                yield "@data"

    def _normalize_attribute(self, line: str) -> str:
        """Record the attribute's name, and return its declaration renamed to `a<index>`, with its values escaped."""
        if not (match := _ATTRIBUTE.match(line)):
            raise self.build_error(
                "an attribute needs a name, and then numeric, date or a list such as {low, 'very high'}. "
                "String and relational attributes cannot be read: save such a table as CSV"
            )
        if (name := _unquote_cell(match["name"])) in self.attribute_names:
            raise self.build_error("an earlier attribute has this name too")
        self.attribute_names[name] = None
        attribute_type = f"{{{_escape_cells(match['levels'])}}}" if match["levels"] else "numeric"
        if match["date"]:
            date_format = _unquote_cell(match["format"] or _ISO_FORMAT).replace("'", "")
            attribute_type = f"date {_escape_text(date_format)}"
        return f"@attribute a{len(self.attribute_names) - 1} {attribute_type}"

    def _normalize_row(self, line: str) -> str:
        """Validate a data row, record its line number, and return it with its cells escaped."""
        if line.startswith("{"):
            raise self.build_error("sparse rows cannot be read. Save the table as dense ARFF or as CSV")
        if not _PLAIN_ROW.fullmatch(line):
            match = _ROW.fullmatch(line)
            line = _escape_cells(match[1]) if match else ""
        if not line or line.count(",") + 1 != len(self.attribute_names):
            raise self.build_error("the row does not have one value for each attribute, with commas between them")
        self.row_line_numbers.append(self.line_number)
        limits.check_shape(self.file_name, len(self.row_line_numbers), len(self.attribute_names))
        return line


def _unquote_cell(cell: str) -> str:
    """Return a quoted `cell` without its quotes and backslash escapes, or an unquoted one stripped."""
    if cell[0] not in "'\"":
        return cell.strip()
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "r": "\r", "t": "\t"}.get(match[1], match[1]), cell[1:-1])


def _escape_cells(cells: str) -> str:
    """Unquote and escape each of the comma-separated `cells`, keeping the missing-value marker `?`."""
    return ",".join(
        "?" if cell.strip() == "?" else _escape_text(_unquote_cell(cell)) for cell in re.findall(_CELL, cells)
    )


def _escape_text(text: str) -> str:
    """Return `text` as ASCII without quotes, commas or spaces, writing such characters as `&<code point>;`.

    Empty text becomes a single `&`, so that an empty label is preserved.
    """
    return re.sub(r"[^\w.:/+-]", lambda match: f"&{ord(match[0])};", text, flags=re.ASCII) or "&"


def _unescape_text(text: str) -> str:
    """Invert `_escape_text`."""
    return re.sub(r"&(?:(\d+);)?", lambda match: chr(int(match[1])) if match[1] else "", text)

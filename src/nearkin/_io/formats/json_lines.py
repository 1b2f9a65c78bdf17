"""Reader for JSON lines, which has one object on each line. Values keep their types."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from nearkin._errors import NearkinError
from nearkin._io import limits
from nearkin._io.file_table import FileTable
from nearkin._io.formats.cell_types import MixedColumn
from nearkin._table.table import ParseOptions

_COMMENT_PREFIXES = (b"#", b"//", b"```")


def is_json(first_block: bytes) -> bool:
    """Return whether `first_block` starts with a JSON object or an array of objects, after any comment lines."""
    return re.match(rb'(?:\s*+(?:#|//|```)[^\n]*+)*+\s*(\[\s*)?\{\s*("[^\n]*?"\s*:|\})', first_block) is not None


def read_json_lines(blocks: Iterable[bytes], file_name: str, parse_options: ParseOptions) -> FileTable:
    """Read UTF-8 `blocks` of JSON lines as one table. A key that a record lacks is a missing value."""
    columns, line_numbers = dict[str, list[object]](), list[int]()
    for line_number, line in enumerate((line for block in blocks for line in block.splitlines()), 1):
        if not line.strip() or line.lstrip().startswith(_COMMENT_PREFIXES):
            continue
        for key, value in _parse_record(line, f"{file_name}, line {line_number}").items():
            cells = columns.setdefault(key, [])
            if len(cells) < len(line_numbers):
                cells += [None] * (len(line_numbers) - len(cells))
            cells.append(value)
        line_numbers.append(line_number)
        limits.check_shape(file_name, len(line_numbers), len(columns))
    if not columns:
        raise NearkinError(f"{file_name} is empty.")
    try:
        mixed_columns = {
            key: MixedColumn.from_cells(cells + [None] * (len(line_numbers) - len(cells)))
            for key, cells in columns.items()
        }
        values = pl.DataFrame({key: column.to_series() for key, column in mixed_columns.items()})
    except UnicodeError as error:
        raise NearkinError(f"{file_name} has a \\u escape that is half of a character. Correct it.") from error
    display_frame = pl.DataFrame(
        {
            series.name: mixed_columns[series.name].to_text() if series.dtype == pl.Struct else series
            for series in values
        }
    )
    table = FileTable.from_frame(
        values,
        file_name=file_name,
        parse_options=parse_options,
        line_numbers=np.array(line_numbers),
        display_frame=display_frame,
    )
    return replace(table, dialect={"format": "json lines"})


def _parse_record(line: bytes, location: str) -> dict[str, object]:
    """Parse `line` as a JSON object and return it flattened. `location` prefixes any error message."""
    advice = "JSON lines have one whole object on each line, as to_json(orient='records', lines=True) writes them."
    try:
        record = json.loads(line.decode())
        if isinstance(record, dict):
            return dict(_flatten_record(record))
    except (ValueError, RecursionError) as error:
        raise NearkinError(f"{location}: this is not valid JSON. {advice}") from error
    raise NearkinError(f"{location}: this is not a JSON object. {advice}")


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield `(column_name, value)` pairs, naming the keys of nested objects `outer.inner`.

    Lists, and integers that do not fit in 64 bits, become JSON text. NaN becomes None.
    """
    for key, value in record.items():
        if type(value) is dict:
            yield from _flatten_record(value, f"{prefix}{key}.")
        elif type(value) is list or (type(value) is int and value.bit_length() > 63):
            yield prefix + key, json.dumps(value, ensure_ascii=False)
        else:
            yield prefix + key, value if value == value else None

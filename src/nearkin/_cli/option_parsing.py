"""Parsers for option values: lists, integer ranges, column names and COL=VALUE pairs."""

import csv
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nearkin._errors import NearkinError, suggest_name

if TYPE_CHECKING:
    from nearkin._table.table import Table


MAX_INTEGER_COUNT = 10_000


def parse_integer_ranges(text: str, flag: str, max_count: int = MAX_INTEGER_COUNT) -> list[int]:
    """Parse integers and inclusive ranges, such as "1,3,5-7", into a list in the given order, without duplicates.

    Raises `NearkinError`, naming the option `flag`, if `text` is malformed or selects more than `max_count` integers.
    """
    integers: dict[int, None] = {}
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,15})\s*(?:(?:-|\u2013|\.\.|:)\s*(\d{1,15})\s*)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise NearkinError(f"{flag} cannot be {text!r}. Give whole numbers, such as 5, 1-10 or 1,3,5.")
        integer_range = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(integers) + len(integer_range) > max_count:
            raise NearkinError(f"{flag} names more than {max_count:,} numbers, which is the limit.")
        integers |= dict.fromkeys(integer_range)
    return list(integers)


def parse_column_names(texts: Sequence[str] | str | None, table: "Table") -> list[str] | None:
    """Parse comma-separated lists of columns into names spelled as in `table`; None if `texts` is empty.

    A text that is itself a column name is not split, so a name may contain a comma.
    """
    if not texts:
        return None
    name_lists = ([text] if table.find_column_index(text) is not None else split_list(text) for text in texts)
    return [table.names[table.get_column_index(name)] for names in name_lists for name in names]


def parse_column_values(texts: Sequence[str] | None, table: "Table", flag: str) -> dict[str, float] | None:
    """Parse COL=NUMBER pairs, such as "age=7,income=10", into a dict by column name; None if `texts` is empty.

    Each column must be in `table`, and each number must be finite. `flag` is the option's name, for error messages.
    """
    if not texts:
        return None
    values_by_column = {}
    for text in texts:
        for pair in [text] if text.count("=") == 1 else split_list(text):
            name, value = split_pair(pair, table, flag)
            try:
                values_by_column[name] = float(value)
            except ValueError:
                values_by_column[name] = math.nan
            if not math.isfinite(values_by_column[name]):
                raise NearkinError(f"{flag} needs a number for {name!r}, not {value!r}.")
    return values_by_column


def split_list(text: str) -> list[str]:
    """Split `text` at commas, with CSV quoting, and drop empty items. Return `[text]` if no item remains."""
    return [part for part in next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True)) if part] or [text]


def split_pair(pair: str, table: "Table", flag: str) -> tuple[str, str]:
    """Split COL=VALUE into the column's name, spelled as in `table`, and the value.

    Either part may contain "=": the split is at the first "=" that follows a column name.
    """
    if "=" not in pair:
        raise NearkinError(f"{flag} takes COL=VALUE, not {pair!r}.")
    for separator in re.finditer("=", pair):
        if (column_index := table.find_column_index(pair[: separator.start()])) is not None:
            return table.names[column_index], pair[separator.end() :]
    name = pair.partition("=")[0]
    raise NearkinError(f"{flag}: there is no column {name!r}. {suggest_name(name, table.names)}")

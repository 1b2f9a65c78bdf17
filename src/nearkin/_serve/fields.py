"""The page's form fields for file options, and the rewording of messages to refer to those fields."""

from collections.abc import Sequence

from starlette.datastructures import QueryParams

from nearkin._errors import Message, NearkinError, OptionPart, format_for_cli, format_option, rewrite_parts
from nearkin._io.file_options import FileOptions, parse_date_formats, parse_missing_values

FILE_OPTION_LABELS = {
    "encoding": "Encoding",
    "missing": "Missing values",
    "invalid": "Invalid cells",
    "sheet": "Sheet",
    "cells": "Cells",
    "skip": "Lines to skip",
    "header": "Header",
    "delimiter": "Delimiter",
    "quotes": "Quotation marks",
    "decimal": "Decimal mark",
    "date_order": "Date order",
    "date_format": "Date formats",
    "last_year": "Last two-digit year",
}
_FIELD_LABELS = FILE_OPTION_LABELS | {
    "categorical": "Categories",
    "columns": "Use it anyway",
    "drop": "Leave out",
    "text": "Text",
    "id": "Row label",
    "time": "Time",
    "group": "Group",
    "task": "It holds",
    "comparables": "Comparables",
    "series": "Series columns",
    "horizon": "Periods ahead",
    "season_length": "Season length",
}
_ROLE_PARAMETERS = ("categorical", "columns", "drop", "text", "id", "time", "group")
_BOOLEANS = {"True": True, "False": False}
_AUTO_CHOICE = {"": "work it out"}
FIELD_CHOICES = {  # For each drop-down field, the label of each value.
    "encoding": {
        "": "UTF-8",
        "cp1252": "cp1252, Western",
        "utf-16": "utf-16, Unicode text",
        "utf-16-le": "utf-16-le, with no mark",
        "cp1250": "cp1250, Central",
        "cp1251": "cp1251, Cyrillic",
        "cp1253": "cp1253, Greek",
        "cp1254": "cp1254, Turkish",
        "cp1255": "cp1255, Hebrew",
        "cp1256": "cp1256, Arabic",
        "cp1257": "cp1257, Baltic",
        "cp1258": "cp1258, Vietnamese",
        "cp874": "cp874, Thai",
        "gb18030": "gb18030, Chinese",
        "cp950": "cp950, Taiwan",
        "cp932": "cp932, Japanese",
        "cp949": "cp949, Korean",
        "mac-roman": "mac-roman, old Mac",
    },
    "invalid": {"": "stop, or as at fit", "raise": "always stop", "missing": "read as missing"},
    "header": _AUTO_CHOICE | {"True": "first row holds names", "False": "none"},
    "quotes": _AUTO_CHOICE | {"True": "enclose cells", "False": "ordinary characters"},
    "decimal": _AUTO_CHOICE | {".": "point: 1.5", ",": "comma: 1,5"},
    "date_order": _AUTO_CHOICE | {"dmy": "day first", "mdy": "month first", "ymd": "year first"},
    "task": _AUTO_CHOICE | {"regression": "amounts", "classification": "classes"},
}


def format_for_page(message: str) -> str:
    """Return `message` with each parameter name replaced by the label of the corresponding form field."""

    def reword_part(part: Message) -> str | None:
        """Return the page's wording of `part`, or None to rewrite its child parts instead."""
        if not isinstance(part, OptionPart) or part.parameter not in _FIELD_LABELS:
            # A leaf part may be worded for each interface. Use the command line's, which has no Python syntax.
            return None if any(isinstance(child, Message) for child in part.parts) else format_for_cli(part)
        label, value = _FIELD_LABELS[part.parameter], str(part.value)
        if part.parameter in _ROLE_PARAMETERS:  # Each is a choice in a column's "Use" field.
            return f"“Use: {label}”" if part.value is None else f"“Use of {value}: {label}”"
        return (
            f"“{label}”"
            if part.value is None
            else f"“{label}: {FIELD_CHOICES.get(part.parameter, {}).get(value, value)}”"
        )

    return rewrite_parts(message, reword_part)


def get_file_option_fields(query_params: QueryParams) -> dict[str, str]:
    """Return the stripped text of each file option field in `query_params`, or "" if the field is absent."""
    return {name: query_params.get(name, "").strip() for name in FILE_OPTION_LABELS}


def build_file_options(fields: dict[str, str], display_name: str, expected_columns: Sequence[str] = ()) -> FileOptions:
    """Parse the result of `get_file_option_fields` into `FileOptions`. An empty field leaves its option unset.

    `display_name` is the file's name in messages. `expected_columns` helps to detect the header row.
    """
    missing, formats = (
        list(filter(None, map(str.strip, fields[name].split(";")))) for name in ("missing", "date_format")
    )
    return FileOptions(
        sheet=fields["sheet"] or None,
        encoding=fields["encoding"] or None,
        delimiter=fields["delimiter"] or None,
        decimal=fields["decimal"] or None,
        date_order=fields["date_order"] or None,
        missing=[value for text in missing for value in _parse_missing_item(text)],
        date_format=parse_date_formats(formats),
        header=_BOOLEANS.get(fields["header"]),
        quotes=_BOOLEANS.get(fields["quotes"]),
        cells=fields["cells"] or None,
        skip=_parse_integer_field(fields, "skip"),
        last_year=_parse_integer_field(fields, "last_year"),
        invalid=fields["invalid"] or None,
        display_name=display_name,
        expected_columns=expected_columns,
    )


def _parse_missing_item(text: str) -> list[str | dict[str, str]]:
    """Parse one semicolon-separated item of "Missing values". "n/a, ask" lists two values, and "1,000" is one."""
    return [*parse_missing_values(text)] if "=" in text else [*dict.fromkeys([text, *text.split(", ")])]


def _parse_integer_field(fields: dict[str, str], name: str) -> int | None:
    """Return `fields[name]` as a non-negative integer, or None if it is empty."""
    if not (text := fields[name]):
        return None
    if not (text.isdecimal() and len(text) < 10):
        raise NearkinError(Message(format_option(name), f" must be a whole number; got {text!r}."))
    return int(text)

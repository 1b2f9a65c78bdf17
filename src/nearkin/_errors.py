"""Errors, warnings and the structured message that both carry."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Self

MAX_LISTED_ERRORS = 20
_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep


class Message(str):
    """The text of an error or note in its Python wording, with its command-line wording and its subject.

    Join parts with `Message("Give ", format_option("decimal"), ".")`; an f-string would lose `cli_text`. `row`
    (0-based), `column` and `parameter` default to those of the first part that has them.
    """

    parts: tuple[str, ...]
    cli_text: str
    row: int | None
    column: str | None
    parameter: str | None

    def __new__(
        cls, *parts: str, row: int | None = None, column: str | None = None, parameter: str | None = None
    ) -> Self:
        message = super().__new__(cls, "".join(parts))
        message.parts = parts
        message.cli_text = "".join(map(format_for_cli, parts))
        for part in parts:
            if isinstance(part, Message):
                row = part.row if row is None else row
                column = part.column if column is None else column
                parameter = part.parameter if parameter is None else parameter
        message.row, message.column, message.parameter = row, column, parameter
        return message


class OptionPart(Message):
    """The part of a message that names a parameter, and optionally its `value`. See `format_option`."""

    value: object


class AdvicePart(Message):
    """The part of a message that recommends parameters. It is omitted where the user cannot set any."""


class LocationPart(Message):
    """The part of a message that names a cell. It is omitted beside a form field."""


class FileNamePart(Message):
    """The part of a message that is a file's path. A model file keeps only its last component."""


class _Diagnostic(Exception):
    """An exception whose one argument is a `Message`."""

    def __init__(
        self, message: str = "", *, row: int | None = None, column: str | None = None, parameter: str | None = None
    ) -> None:
        self.message = Message(message, row=row, column=column, parameter=parameter)
        self.row, self.column, self.parameter = self.message.row, self.message.column, self.message.parameter
        super().__init__(self.message)


class NearkinError(_Diagnostic, ValueError):
    """Invalid input or settings. The message says what is wrong and what to do.

    Attributes
    ----------
    row : int or None
        The number of the data row that the error is about, from 0.
    column : str or None
        The name of the column that it is about.
    parameter : str or None
        The parameter that is invalid, or that resolves the error.
    errors : tuple of NearkinError
        One error for each column, if several are reported together; otherwise this error alone.
    """

    _column_errors: tuple["NearkinError", ...] = ()

    @property
    def errors(self) -> tuple["NearkinError", ...]:
        return self._column_errors or (self,)


def combine_errors(errors: Sequence[NearkinError]) -> NearkinError:
    """Return one error with a line for each of `errors`, and the attributes of the first."""
    first_error, *other_errors = column_errors = tuple(item for error in errors for item in error.errors)
    if not other_errors:
        return first_error
    lines = [Message("\n", error.message) for error in other_errors[: MAX_LISTED_ERRORS - 1]]
    if len(other_errors) > len(lines):
        lines.append(Message(f"\n{len(other_errors) - len(lines):,} more columns have errors."))
    combined = NearkinError(Message(first_error.message, *lines))
    combined._column_errors = column_errors
    return combined


class NearkinWarning(_Diagnostic, UserWarning):
    """A note about the data, such as a skipped line. It has the same attributes as `NearkinError`."""


def warn_notes(notes: Iterable[str]) -> None:
    """Issue each distinct note as a `NearkinWarning`, attributed to the first caller outside this package."""
    if not (notes := dict.fromkeys(notes)):
        return
    frame, stacklevel = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frame, stacklevel = frame.f_back, stacklevel + 1
    for note in notes:
        warnings.warn(NearkinWarning(note), stacklevel=stacklevel)


def build_variant_message(*, python_text: str, cli_text: str, parameter: str | None = None) -> Message:
    """Return a message that reads `python_text` in Python and `cli_text` on the command line."""
    message = Message(python_text, parameter=parameter)
    message.cli_text = cli_text
    return message


def format_option(name: str, value: object = None) -> Message:
    """Return a message part for an option: `date_order='dmy'` in Python, `--date-order dmy` on the command line.

    If `value` is None, only the option's name is shown.
    """
    part = OptionPart(f"{name}=" if value is None else f"{name}={value!r}", parameter=name)
    flag, text = name.replace("_", "-"), str(value)
    if value is None or isinstance(value, bool):
        part.cli_text = f"--{'no-' * (value is False)}{flag}"
    elif text[:1] == "-" and text[1:]:  # After a space, the value would be parsed as another option.
        part.cli_text = f"--{flag}={text}"
    else:  # Quote a symbol, which would otherwise look like punctuation.
        part.cli_text = f"--{flag} {text if text[:1].isalnum() else repr(value)}"
    part.value = value
    return part


def rewrite_parts(text: str, rewrite: Callable[[Message], str | None]) -> str:
    """Return `text` with each part replaced by `rewrite(part)`. Where that is None, recurse into the part."""
    if not isinstance(text, Message):
        return text
    replacement = rewrite(text)
    return "".join(rewrite_parts(part, rewrite) for part in text.parts) if replacement is None else replacement


def omit_parts(text: str, *part_types: type[Message]) -> Message:
    """Return the message without its parts of `part_types`, preserving its row, column and parameter."""
    message = Message(text)
    remainder = rewrite_parts(message, lambda part: "" if isinstance(part, part_types) else None).strip()
    return Message(remainder, row=message.row, column=message.column, parameter=message.parameter)


def prepare_stored_note(note: str) -> Message:
    """Return `note` for storage in a model, without directories in paths and without interface-specific advice."""

    def rewrite_part(part: Message) -> str | None:
        return (
            "" if isinstance(part, AdvicePart) else os.path.basename(part) if isinstance(part, FileNamePart) else None
        )

    message = Message(note)
    return Message(
        rewrite_parts(message, rewrite_part), row=message.row, column=message.column, parameter=message.parameter
    )


def format_for_cli(text: object) -> str:
    """Return the command-line wording of a `Message`, error or warning, and `str(text)` for anything else."""
    if isinstance(text, _Diagnostic):
        text = text.message
    return text.cli_text if isinstance(text, Message) else str(text)


def find_closest_name(name: object, known_names: Iterable[object]) -> str | None:
    """Return the known name that is most similar to `name`, ignoring case, or None if none is close."""
    names = {str(candidate).casefold(): str(candidate) for candidate in known_names}
    return next((names[match] for match in get_close_matches(str(name).casefold(), names, n=1)), None)


def suggest_name(name: object, known_names: Iterable[object]) -> str:
    """Return a sentence that suggests the known name closest to `name`, or else lists the first 12."""
    names = {str(candidate).casefold(): str(candidate) for candidate in known_names}
    if (closest_name := find_closest_name(name, names.values())) is not None:
        return f"Did you mean {closest_name!r}?"
    name_list = ", ".join(repr(candidate) for candidate in list(names.values())[:12])
    return f"Choose from {name_list}{', ...' if len(names) > 12 else '.'}"


def suggest_respelling(expected_name: str, unknown_names: Iterable[object]) -> str:
    """Return a sentence that suggests `expected_name` for the closest of `unknown_names`, or "" if none is close."""
    closest_name = find_closest_name(expected_name, unknown_names)
    return "" if closest_name is None else f"Did you mean {expected_name!r} instead of {closest_name!r}?"


def check_choice(parameter: str, value: object, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`, and otherwise raise a `NearkinError` that names `parameter`."""
    if not isinstance(value, str) or value not in choices:
        raise NearkinError(Message(parameter, f" cannot be {value!r}. {suggest_name(value, choices)}"))
    return value

"""Fast paths for long columns in machine-written formats: boolean literals and ISO 8601 dates.

Each returns exactly the series that general type inference would, or None if any cell has another format.
"""

import re
from functools import cache

import numpy as np
import polars as pl

from nearkin._runtime.parallel import run_parallel_chunks

_BOOLEAN_LITERALS = (("true", "false"), ("True", "False"), ("TRUE", "FALSE"))
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d)?", re.ASCII)
_BLOCK_ROWS = 65_536  # Small enough that a block stays in the CPU cache through all the steps.
_MILLISECONDS_PER_DAY = 86_400_000


def parse_standard_format(text: pl.Series) -> pl.Series | None:
    """Return `text` as a Boolean, Date or Datetime series if all its cells share one standard format; else None."""
    first_value = next(filter(None, text.head(50)), "")
    for true_literal, false_literal in _BOOLEAN_LITERALS:
        if first_value in (true_literal, false_literal):
            is_true = text == true_literal
            return is_true if (is_true | (text == false_literal)).all() else None
    return _parse_iso_dates(text, first_value) if _ISO.fullmatch(first_value) else None


def _parse_iso_dates(text: pl.Series, example: str) -> pl.Series | None:
    """Parse ISO 8601 cells laid out like `example`, or return None if any differs or is not a valid date.

    Fields have fixed offsets, so they are parsed by byte arithmetic. The result is a Date series if every time is
    midnight, and a Datetime series otherwise.
    """
    if not (text.str.len_bytes() == len(example)).all():
        return None
    encoded = (text.fill_null(example) if text.has_nulls() else text).cast(pl.Binary)
    # After subtracting `zero_bytes`, a digit is its value and a separator is 0. Any other byte exceeds `max_digits`.
    zero_bytes = np.frombuffer(re.sub(r"\d", "0", example).encode(), np.uint8)
    max_digits = np.uint8(9) * (zero_bytes == ord("0"))
    milliseconds, invalid_blocks = np.empty(len(text), np.int64), list[int]()

    def parse_block(start: int, stop: int) -> None:
        characters = encoded[start:stop].bin.reinterpret(dtype=pl.Array(pl.UInt8, len(example))).to_numpy()
        digits = characters.T.copy()  # Shape (n_characters, n_rows).
        digits -= zero_bytes[:, None]
        field_offsets = [index for index in (0, 2, 5, 8, 11, 14, 17) if index < len(example)]
        century, year, month, day, *clock = (10 * digits[index] + digits[index + 1] for index in field_offsets)
        hour, minute, second = clock or np.zeros((3, 1), np.uint8)
        is_valid = (digits.max(axis=1) <= max_digits).all() and hour.max() < 24 and max(minute.max(), second.max()) < 60
        if not is_valid or (days := _compute_epoch_days(century * np.int32(100) + year, month, day)) is None:
            invalid_blocks.append(start)
            return
        seconds = (hour * np.int32(60) + minute) * 60 + second
        milliseconds[start:stop] = days * np.int64(_MILLISECONDS_PER_DAY) + seconds * 1000

    run_parallel_chunks(parse_block, len(text), _BLOCK_ROWS, n_jobs=None)
    if invalid_blocks:
        return None
    timestamps = pl.Series(milliseconds).cast(pl.Datetime("ms"))
    if not any((part % _MILLISECONDS_PER_DAY).any() for part in (milliseconds[:50], milliseconds) if len(example) > 10):
        timestamps = timestamps.cast(pl.Date)
    return (
        pl.select(pl.when(text.is_not_null()).then(timestamps)).to_series().alias("")
        if text.has_nulls()
        else timestamps
    )


def _compute_epoch_days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray | None:
    """Return the days since 1970 of each date, or None if any date does not exist."""
    if min(year.min(), month.min(), day.min()) < 1 or month.max() > 12:
        return None
    month_indices = (12 * year + month - 1).astype(np.intp)
    days = _get_month_starts().take(month_indices) + day - 1
    return days if (days < _get_month_starts()[1:].take(month_indices)).all() else None


@cache
def _get_month_starts() -> np.ndarray:
    """Return the first day of each month in days since 1970, indexed by `12 * year + month - 1`."""
    return (np.datetime64("0000-01") + np.arange(12 * 10_000 + 1)).astype("datetime64[D]").astype(np.int32)

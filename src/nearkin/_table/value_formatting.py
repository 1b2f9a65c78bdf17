"""Lossless formatting of typed values as text, for output formats that lack their type."""

import polars as pl

TIME_FORMAT = "%H:%M:%S%.f"
TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}


def is_mixed(series: pl.Series) -> bool:
    """Return whether `series` is a mixed-type column: a struct with the fields `typed` and `text`."""
    return isinstance(series.dtype, pl.Struct) and series.struct.fields == ["typed", "text"]


def mark_as_text(series: pl.Series) -> pl.Series:
    """Return `series` as a mixed column without typed cells, so that no writer converts its text to numbers."""
    return series.to_frame("text").select(pl.struct(typed=pl.lit(None, pl.Boolean), text="text")).to_series()


def to_text_series(series: pl.Series) -> pl.Series:
    """Return `series`, of any dtype, as strings without loss of precision. Nulls stay null."""
    dtype = series.dtype
    if is_mixed(series):
        return series.struct["text"].fill_null(to_text_series(series.struct["typed"]))
    if isinstance(dtype, pl.Duration):
        return _format_durations(series.to_physical(), TICKS_PER_SECOND[dtype.time_unit])
    if isinstance(dtype, pl.Datetime):
        return series.dt.to_string(f"%Y-%m-%d {TIME_FORMAT}{'%:z' if dtype.time_zone else ''}")
    if dtype == pl.Time:
        return series.dt.to_string(TIME_FORMAT)
    if dtype.is_nested() or isinstance(dtype, pl.Binary | pl.Object):
        return pl.Series([None if value is None else str(value) for value in series.to_list()], dtype=pl.String)
    return series.cast(pl.String)


def _format_durations(ticks: pl.Series, ticks_per_second: int) -> pl.Series:
    """Format durations, given as integer `ticks`, as spreadsheets do: 26:05:00 or -0:00:01.5."""
    magnitude = pl.col("ticks").abs()
    seconds = magnitude // ticks_per_second

    def pad_digits(number: pl.Expr, digit_count: int) -> pl.Expr:
        return number.cast(pl.String).str.zfill(digit_count)

    sign = pl.when(pl.col("ticks") < 0).then(pl.lit("-")).otherwise(pl.lit(""))
    integer_part = pl.format(
        "{}{}:{}:{}", sign, seconds // 3600, pad_digits(seconds // 60 % 60, 2), pad_digits(seconds % 60, 2)
    )
    fraction = "." + pad_digits(magnitude % ticks_per_second, len(str(ticks_per_second)) - 1)
    return ticks.to_frame("ticks").select(integer_part + fraction.str.replace(r"\.?0*$", "")).to_series()

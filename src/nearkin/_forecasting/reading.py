"""Reading a long table, with a row for each series and date, as a `SeriesTable`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple
from zoneinfo import available_timezones

import numpy as np

from nearkin._errors import AdvicePart, Message, NearkinError, format_option
from nearkin._forecasting.panel import Panel
from nearkin._forecasting.series_table import SeriesTable
from nearkin._forecasting.time_grid import DAY, GridFit, fit_time_grid
from nearkin._schema import types
from nearkin._schema.target import infer_target
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._table.table import RawColumn, Table
from nearkin._table.values import CellType, TypedValues
from nearkin._text.formatting import format_count

MAX_PERIODS_PER_ROW = 20  # A table is refused if it has more periods than this for each row, as a mistyped year gives.
_UTC_OFFSET_PATTERN = r"(:\d\d(?:\.\d+)?) ?(?:Z|[+-]\d\d:?\d\d)\s*$"
_INTEGER_PATTERN = re.compile(r"-?(0|[1-9][0-9]{0,17})")


class _Times(NamedTuple):
    """A time column's values: numbers, or milliseconds since 1970."""

    values: FloatArray
    is_date: bool
    time_zone: str | None = None


def find_date_columns(table: Table) -> list[str]:
    """Return the names of the columns that hold dates."""

    def is_date(name: str) -> bool:
        raw_column = replace(table, notes=[]).get_column(name)
        try:
            return not types.is_clearly_categorical(raw_column) and types.infer_column(raw_column)[0].is_date
        except NearkinError:  # An unreadable column is an error only where it is used.
            return False

    return list(filter(is_date, table.names))


def read_series(table: Table, y: Any, time: Any, series: Any) -> tuple[SeriesTable, list[str]]:
    """Return the series in `table`, whose values are `y`, and the names of the columns that are not used.

    `time` names one column, or is None for the only date column. `series` names any number. Notes go to `table.notes`.
    """
    time_column = table.get_column(_choose_time_column(table) if time is None else time)
    names = (
        [] if series is None else [series] if isinstance(series, str) or not isinstance(series, Iterable) else series
    )
    key_columns = [table.get_column(name) for name in names]
    target, values = infer_target(y, "regression", feature_table=table)
    used_names = [time_column.name, *(column.name for column in key_columns)]
    if repeated := [name for name in used_names if used_names.count(name) > 1]:
        raise NearkinError(f"Column {repeated[0]!r} is named twice, as the time or a series.", column=repeated[0])
    if len(values) != table.row_count:
        raise NearkinError(f"X has {format_count(table.row_count, 'row')}, but y has {len(values):,}.")

    # A row without a value is a missing period, like an absent row. So dates typed in advance are forecast.
    has_value = ~np.isnan(values)
    times = _read_times(time_column, has_value)
    rows = np.flatnonzero(has_value & ~np.isnan(times.values))
    series_indices, keys = _read_keys(key_columns, rows)
    order = np.lexsort((times.values[rows], series_indices))
    rows, series_indices = rows[order], series_indices[order]
    _check_distinct_times(time_column, rows, series_indices, times.values[rows], keys)

    fit = fit_time_grid(series_indices, times.values[rows], is_date=times.is_date)
    if times.time_zone and np.median(np.diff(times.values[rows])[np.diff(series_indices) == 0]) > 0.9 * DAY:
        times = _read_local_times(time_column, times)  # Local days have 23 to 25 hours.
        fit = fit_time_grid(series_indices, times.values[rows], is_date=True)
    _check_regular(time_column, rows, series_indices, fit)
    panel = _build_panel(series_indices, fit.periods, values[rows])
    unused_names = [name for name in table.names if name not in (*used_names, target.name)]
    return SeriesTable(panel, fit.grid, target.name, time_column.name, keys, times.time_zone), unused_names


def _choose_time_column(table: Table) -> str:
    names = table.names if len(table.names) == 1 else find_date_columns(table)
    if len(names) != 1:
        problem = f"dates in {', '.join(map(repr, names))}" if names else "no column of dates"
        advice = Message("Name the column of dates or evenly spaced numbers with ", format_option("time"), ".")
        raise NearkinError(Message(f"{table.file_name or 'The table'} has {problem}. ", advice))
    return names[0]


def _read_times(raw_column: RawColumn, has_value: BoolArray) -> _Times:
    """Parse the time column. A row in `has_value` must have a time."""
    if raw_column.is_declared_categorical:
        raw_column = replace(raw_column, values_override=raw_column.values)
    column, values = types.infer_column(raw_column, is_time=True)
    if not (column.is_date or isinstance(column, types.Number)):
        message = f"The time column {column.name!r} must hold dates or numbers, but it is a {column.type_name}."
        raise NearkinError(message, column=column.name, parameter="time")
    problem = "is not a time, and a value cannot be placed without one. Fill it in, or delete the row."
    raw_column.reject_cells(has_value & np.isnan(values), problem, advice="")
    if not isinstance(column, types.Date):
        return _Times(values, is_date=False)
    time_zone = getattr(raw_column.source, "time_zone", None)
    if column.has_time_zone and time_zone not in available_timezones():
        time_zone = "UTC"
    return _Times(np.rint(values * DAY), True, time_zone)


def _read_local_times(raw_column: RawColumn, times: _Times) -> _Times:
    """Return zoned `times` as the local clock shows them. Text gives an offset and no zone, so its result has none."""
    import polars as pl

    if raw_column.is_text:
        local_column = replace(raw_column, values_override=raw_column.values.str.replace(_UTC_OFFSET_PATTERN, "$1"))
    elif times.time_zone == "UTC":
        return times
    else:
        zoned = pl.Series(raw_column.values).dt.replace_time_zone("UTC").dt.convert_time_zone(str(times.time_zone))
        local_values = TypedValues(CellType.DATE, zoned.dt.replace_time_zone(None).to_numpy())
        local_column = replace(raw_column, values_override=local_values)
    local_times = _read_times(local_column, ~np.isnan(times.values))
    return local_times if raw_column.is_text else local_times._replace(time_zone=times.time_zone)


def _read_keys(key_columns: list[RawColumn], rows: IntArray) -> tuple[IntArray, dict[str, list[str] | list[int]]]:
    """Return the series index of each of `rows`, and each column's key for each series, in sorted order."""
    series_indices, keys = np.zeros(len(rows), np.int64), dict[str, np.ndarray]()
    for raw_column in key_columns:
        column, codes = types.fit_category(raw_column)
        is_unnamed = np.zeros(len(codes), np.bool_)
        is_unnamed[rows] = np.isnan(codes[rows])
        if is_unnamed.any():
            raise raw_column.build_error(is_unnamed, "names no series. Fill it in, or delete the row.")
        levels = np.array(column.levels, dtype=object)
        if all(map(_INTEGER_PATTERN.fullmatch, column.levels)):
            numbers = levels.astype(np.int64)
            order = np.argsort(numbers)  # so that shop 2 comes before shop 10
            levels, codes = (
                (levels if raw_column.is_text else numbers)[order],
                np.argsort(order)[codes[rows].astype(int)],
            )
        else:
            codes = codes[rows].astype(np.int64)
        pairs, series_indices = np.unique(series_indices * len(levels) + codes, return_inverse=True)
        keys = {name: values[pairs // len(levels)] for name, values in keys.items()}
        keys[raw_column.name] = levels[pairs % len(levels)]
    return series_indices, {name: values.tolist() for name, values in keys.items()}


def _build_row_mask(raw_column: RawColumn, rows: IntArray) -> BoolArray:
    return np.bincount(rows, minlength=raw_column.table.row_count) > 0


def _check_distinct_times(
    time_column: RawColumn, rows: IntArray, series_indices: IntArray, times: FloatArray, keys: dict[str, Any]
) -> None:
    """Raise `NearkinError` if a series has two rows for one time, or if no series has two times."""
    is_consecutive = series_indices[1:] == series_indices[:-1]
    if len(repeats := np.flatnonzero(is_consecutive & (times[1:] == times[:-1]))):
        first = repeats[np.argmin(rows[repeats + 1])]
        series_name = ", ".join(f"{name} {values[series_indices[first]]!r}" for name, values in keys.items())
        problem = (
            f"is also in {time_column.table.format_row_reference(rows[first])}{series_name and f', for {series_name}'}"
            ", and a series has one value for each time."
        )
        advice = Message(
            " Sum or average such rows first",
            AdvicePart(", or name the columns that tell the series apart with ", format_option("series")),
            ".",
        )
        raise time_column.build_error(_build_row_mask(time_column, rows[repeats + 1]), problem, advice)
    if not is_consecutive.any():
        raise NearkinError(
            f"No series has values at two times in {time_column.name!r}, so the step between periods is unknown.",
            column=time_column.name,
        )


def _check_regular(time_column: RawColumn, rows: IntArray, series_indices: IntArray, fit: GridFit) -> None:
    """Raise `NearkinError` if a row is off the grid, or if most periods have no row."""
    step, advice = fit.grid.describe_step(), " Correct the time, or sum or average the rows into regular periods first."
    if fit.is_irregular.any():
        problem = f"is irregular: the other rows are evenly spaced, in steps of {step}."
        if fit.is_irregular.mean() > 0.25:
            problem = f"is irregular: a forecast needs evenly spaced times, and the median gap is {step}."
            advice += " If an absent period means zero, add a row for it."
        raise time_column.build_error(_build_row_mask(time_column, rows[fit.is_irregular]), problem, advice)
    period_count = max(np.diff(fit.periods)[np.diff(series_indices) == 0].sum(), np.ptp(fit.periods))
    if period_count > MAX_PERIODS_PER_ROW * len(rows):
        distances = np.abs(fit.periods - np.median(fit.periods))
        problem = (
            f"is {distances.max():,.0f} steps of {step} from the middle of the table, which has only "
            f"{format_count(len(rows), 'row')} to fill them."
        )
        raise time_column.build_error(_build_row_mask(time_column, rows[[distances.argmax()]]), problem, advice)


def _build_panel(series_indices: IntArray, periods: IntArray, values: FloatArray) -> Panel:
    """Return the panel of rows that are sorted by series and period."""
    ends = np.cumsum(np.bincount(series_indices))
    first_periods = periods[np.append(0, ends[:-1])]
    lengths = periods[ends - 1] + 1 - first_periods
    panel = Panel.from_lengths(np.full(lengths.sum(), np.nan), first_periods, lengths)
    panel.values[(panel.starts - first_periods)[series_indices] + periods] = values
    return panel

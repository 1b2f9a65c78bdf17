"""The user's settings for forecasting an uploaded table, their defaults, and the forecast itself."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

import numpy as np
from starlette.datastructures import QueryParams

from nearkin._errors import NearkinError
from nearkin._io.read import open_table
from nearkin._persistence.model_file import save_model
from nearkin._runtime.progress import report_progress
from nearkin._schema import types
from nearkin._schema.column import Column
from nearkin._serialization import FloatArray
from nearkin._serve.fields import build_file_options, format_for_page, get_file_option_fields
from nearkin._serve.form_errors import FormValidationError
from nearkin._serve.uploads import Upload
from nearkin._table.table import Table

MIN_TIME_COUNT = 4  # distinct values in a column that is offered as the time
MIN_KEY_GAIN = 1.5  # A default series column multiplies the number of distinct (time, series) pairs by at least this.
_TIME_NAME_PATTERN = re.compile(r"(?i)\b(year|quarter|month|week|day|hour|period|time|t)s?\b")
_HORIZONS_BY_MAX_GAP = {1 / 1440: 60, 1 / 48: 48, 1 / 24: 24, 1: 14, 14: 13, 31: 12, 92: 8}  # gaps in days


@dataclass(frozen=True)
class ForecastRequest:
    """The unparsed fields of the forecast form, as in `?target=sales&time=date&series=store&horizon=12`."""

    file_options: dict[str, str]
    target: str
    time: str
    series: list[str]
    horizon: str
    season_length: str

    @classmethod
    def from_query_params(cls, query_params: QueryParams) -> Self:
        return cls(
            file_options=get_file_option_fields(query_params),
            target=query_params.get("target", ""),
            time=query_params.get("time", ""),
            series=query_params.getlist("series"),
            horizon=query_params.get("horizon", "").strip(),
            season_length=query_params.get("season_length", "").strip(),
        )

    def build_url(self, upload: Upload) -> str:
        """Return the relative URL of the forecast form for `upload`, with this request's choices."""
        fields = {"table": upload.id, **vars(self), "file_options": "", **self.file_options}
        return f"forecast?{urlencode({name: value for name, value in fields.items() if value}, doseq=True)}"

    def read_table(self, upload: Upload) -> Table:
        return open_table(upload.path, build_file_options(self.file_options, upload.name))

    def parse_counts(self) -> tuple[int, list[int] | None]:
        """Return the horizon and the season lengths. Raises `FormValidationError` for any invalid field."""
        field_errors = {name: "Choose a column." for name in ("target", "time") if not getattr(self, name)}
        if not re.fullmatch(r"[1-9][0-9]{0,8}", self.horizon):
            field_errors["horizon"] = "Give a whole number of periods, such as 12."
        if not re.fullmatch(r"([1-9][0-9]{0,8}([, ]+[1-9][0-9]{0,8})*)?", self.season_length):
            field_errors["season_length"] = "Give whole numbers, such as 12 or 24, 168, or leave this empty."
        if field_errors:
            raise FormValidationError(field_errors)
        return int(self.horizon), list(map(int, re.findall("[0-9]+", self.season_length))) or None


@dataclass(frozen=True)
class ForecastForm:
    """A request with its defaults filled in, and the columns to choose from."""

    request: ForecastRequest
    column_names: tuple[str, ...] = ()
    field_errors: dict[str, str] = field(default_factory=dict)


def is_time_column(column: Column, values: FloatArray) -> bool:
    """Return whether a typed column holds dates, or evenly spaced numbers that are years or are named like a time."""
    if not isinstance(column, types.Number) or column.is_date:
        return column.is_date
    is_named = bool(_TIME_NAME_PATTERN.search(column.name.replace("_", " ")))
    if not is_named and not 1500 <= np.fmin.reduce(values, initial=np.inf) < np.fmax.reduce(values, initial=0) <= 2200:
        return False
    gaps = np.diff(np.unique(values[~np.isnan(values)]))
    return len(gaps) >= MIN_TIME_COUNT - 1 and bool(np.isclose(gaps, gaps.min(), rtol=0.02).mean() >= 0.9)


def build_forecast_form(upload: Upload, request: ForecastRequest) -> ForecastForm:
    """Read `upload`, and choose defaults for `request` unless it names a time column. Errors go in the result."""
    try:
        table = request.read_table(upload)
    except NearkinError as error:
        return ForecastForm(request, field_errors={"reading": format_for_page(error.message)})
    return ForecastForm(request if request.time else _choose_defaults(table, request), table.names)


def forecast_and_save(upload: Upload, request: ForecastRequest, output_path: Path) -> None:
    """Forecast `upload` under `request`, and save the forecaster to `output_path`."""
    from nearkin._forecasting.fitting import ForecastSettings
    from nearkin._training.forecast import fit_forecaster_to_column

    table, (horizon, season_lengths) = request.read_table(upload), request.parse_counts()
    settings = ForecastSettings(horizon, request.time, request.series, season_lengths)
    with report_progress("Forecasting"):
        save_model(fit_forecaster_to_column(table, request.target, settings), output_path)


def _choose_defaults(table: Table, request: ForecastRequest) -> ForecastRequest:
    columns: dict[str, tuple[Column, FloatArray]] = {}
    for name in table.names:
        with suppress(NearkinError):  # An unreadable column is an error only where it is used.
            columns[name] = types.infer_column(table.get_column(name))
    if not (time_names := [name for name, typed_column in columns.items() if is_time_column(*typed_column)]):
        return replace(request, horizon=request.horizon or "12")
    time = next((name for name in time_names if columns[name][0].is_date), time_names[0])
    time_column, times = columns.pop(time)
    columns = {name: columns[name] for name in columns if columns[name][1].ndim == 1}
    target = request.target if request.target in columns else ""
    numeric_names = [name for name, (column, _) in columns.items() if isinstance(column, types.Number)]
    candidates = sorted(columns.keys() - {target}, key=lambda name: (name in numeric_names, table.names.index(name)))
    series = _choose_series_columns(times, {name: columns[name][1] for name in candidates})
    # The most varied column is more likely a measurement than a flag or a code is.
    target = target or max(
        (name for name in numeric_names if name not in series and not _is_counter(columns[name][1])),
        key=lambda name: (name not in time_names, len(np.unique(columns[name][1]))),
        default="",
    )
    gaps = np.diff(np.unique(times[~np.isnan(times)]))
    gap = np.median(gaps) if time_column.is_date and len(gaps) else np.inf
    horizon = next((count for max_gap, count in _HORIZONS_BY_MAX_GAP.items() if gap <= 1.01 * max_gap), 5)
    return replace(request, target=target, time=time, series=series, horizon=request.horizon or str(horizon))


def _is_counter(values: FloatArray) -> bool:
    return bool((np.diff(values) == 1).all())


def _choose_series_columns(times: FloatArray, candidates: dict[str, FloatArray]) -> list[str]:
    """Return the first of `candidates` that tell apart the rows of one time, each value spanning many times."""
    distinct_times, pair_codes = np.unique(times, return_inverse=True)
    names, pair_count = [], len(distinct_times)
    for name, values in candidates.items():
        if MIN_KEY_GAIN * pair_count > len(times):
            break
        levels, codes = np.unique(values, return_inverse=True)
        if np.isnan(levels).any() or len(levels) * len(distinct_times) > 4 * len(times):
            continue
        pairs, new_codes = np.unique(pair_codes * len(levels) + codes, return_inverse=True)
        if len(pairs) >= MIN_KEY_GAIN * pair_count:
            names.append(name)
            pair_count, pair_codes = len(pairs), new_codes
    return names

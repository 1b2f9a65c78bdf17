"""Layout of a forecast as sentences and tables, shared by the terminal, reports and the web page."""

from dataclasses import dataclass

import numpy as np

from nearkin._forecasting.analogue_grid import AnalogueGrid
from nearkin._forecasting.model import Forecast, ForecastModel
from nearkin._inspection.rendering.layout import TextTable
from nearkin._inspection.rendering.number_format import NumberFormat, format_weight
from nearkin._serialization import FloatArray, IntArray, State
from nearkin._text.formatting import format_count

ANALOGUE_LETTERS = "ABC"  # the names of the leading analogues
MAX_LISTED_STEPS = 12
METHOD_NOTE = (
    "An analogue is a past window that resembles the end of this series. What followed it is adjusted to this series' "
    "level, trend and season, which are estimates. What remains is its surprise: the scale adjustment rescales that to "
    "this series and shrinks it, because much of it is noise. So the adjusted values agree more than the outcomes did."
)


@dataclass(frozen=True)
class ForecastLayout:
    """The formatted parts of one series' explanation, independent of the output format."""

    headline: str
    forecast_table: TextTable
    forecast_notes: list[str]  # on the periods that `forecast_table` omits
    analogue_caption: str
    analogue_table: TextTable
    sum_caption: str
    sum_table: TextTable  # for one step, with a column for each leading analogue, the rest, and all of them
    notes: list[str]
    grid: AnalogueGrid
    leading_rows: IntArray  # of `grid`


def build_forecast_layout(
    model: ForecastModel, series_index: int, forecast: Forecast, coverage: float, step: int = 1
) -> ForecastLayout:
    """Format one series' part of `forecast`, and the sum that gives its value `step` periods ahead."""
    table, grid, column = model.series, AnalogueGrid.from_model(model, series_index), step - 1
    values = np.array([array[series_index] for array in forecast])
    number_format = NumberFormat.from_values(values[0])
    prediction, lower, upper = map(number_format.format_value, values[:, column])
    last_period = table.panel.last_periods[series_index]
    times = table.format_times(np.full(model.horizon, series_index), last_period + 1 + np.arange(model.horizon))
    weighted_rows = np.flatnonzero(grid.weights[:, column])
    order = np.argsort(-grid.weights[weighted_rows].sum(axis=1), kind="stable")
    leading_rows, other_rows = np.split(weighted_rows[order], [len(ANALOGUE_LETTERS)])

    notes = []
    if grid.periods[leading_rows[0], column] == grid.origins[leading_rows[0]]:
        notes.append(f"No past window reaches {times[column]}, so it rests on this series' own last value, adjusted.")
    elif not model.locate_series(series_index)[0].surprise_strength:
        notes.append("The analogues' surprises did not help in the backtest, so the scale adjustment removes them.")
    name = f"{table.target_name} of {table.labels[series_index]}" if table.keys else table.target_name
    return ForecastLayout(
        headline=f"Forecast {name} for {times[column]}: {prediction} ({100 * coverage:g}% interval {lower} to {upper})",
        forecast_table=[
            [table.time_name, "forecast", "lower", "upper"],
            *(
                [times[index], *map(number_format.format_value, values[:, index])]
                for index in select_listed_steps(model.horizon)
            ),
        ],
        forecast_notes=[f"The table lists {MAX_LISTED_STEPS} of the {model.horizon:,} periods."]
        * (model.horizon > MAX_LISTED_STEPS),
        analogue_caption=f"The leading analogues, of {len(weighted_rows):,}" if len(other_rows) else "The analogues",
        analogue_table=_build_analogue_table(model, grid, leading_rows, column),
        sum_caption=f"How they add up to the forecast for {times[column]}",
        sum_table=_build_sum_table(grid, leading_rows, other_rows, column, number_format),
        notes=notes,
        grid=grid,
        leading_rows=leading_rows,
    )


def select_listed_steps(horizon: int) -> list[int]:
    """Return the indices of the steps that a table lists: all, or evenly spread from the first to the last."""
    return np.linspace(0, horizon - 1, min(horizon, MAX_LISTED_STEPS)).round().astype(int).tolist()


def describe_series(summary: State) -> list[tuple[str, str]]:
    """Return (heading, text) pairs on the data and the settings in a forecaster's `summary`."""
    key_names, settings = " and ".join(summary["series_columns"]), summary["settings"]
    missing_text = f", {format_count(summary['missing_periods'], 'period')} missing" * bool(summary["missing_periods"])
    seasons = " and ".join(f"{length:,}" for length in summary["season_lengths"])
    return [
        *[("Series", f"{summary['series_count']:,}, by {key_names}")] * bool(key_names),
        ("History", f"{format_count(summary['rows'], 'value')}, {summary['start']} to {summary['end']}{missing_text}"),
        ("Step", f"{summary['step']}; " + (f"seasons of {seasons} periods" if seasons else "no season")),
        (
            "Analogues",
            f"{settings['analogues']:,}{' for a typical series' * bool(key_names)}, "
            f"matched on windows of {format_count(settings['window_length'], 'period')}",
        ),
    ]


def build_backtest_table(summary: State) -> TextTable:
    """Return the backtest's mean absolute error by step, beside the naive forecast's; empty without a backtest."""
    if not (steps := [step for step in summary["errors_by_horizon"] if step["cases"]]):
        return []
    format_error = NumberFormat.from_values(np.array([summary["mae"], summary["naive_mae"]])).format_value
    return [
        ["periods ahead", "cases", "this forecast", get_naive_name(summary)],
        *(
            [f"{step['horizon']:,}", f"{step['cases']:,}", format_error(step["mae"]), format_error(step["naive_mae"])]
            for step in (steps[index] for index in select_listed_steps(len(steps)))
        ),
        ["all", "", format_error(summary["mae"]), format_error(summary["naive_mae"])],
    ]


def get_naive_name(summary: State) -> str:
    return "seasonal naive" if summary["season_lengths"] else "naive"


def _build_analogue_table(model: ForecastModel, grid: AnalogueGrid, rows: IntArray, column: int) -> TextTable:
    table, series_indices = model.series, grid.series_indices[rows]
    columns = {
        "": list(ANALOGUE_LETTERS[: len(rows)]),
        **({"series": [table.labels[index] for index in series_indices]} if table.keys else {}),
        "window from": table.format_times(series_indices, grid.window_starts[rows]),
        "to": table.format_times(series_indices, grid.origins[rows]),
        "outcome at": table.format_times(series_indices, grid.periods[rows, column]),
    }
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _build_sum_table(
    grid: AnalogueGrid, leading_rows: IntArray, other_rows: IntArray, column: int, number_format: NumberFormat
) -> TextTable:
    """Return the sum for one step. A column for several analogues holds their weighted means."""
    groups = dict(zip(ANALOGUE_LETTERS, leading_rows[:, None], strict=False))
    groups |= {f"{len(other_rows):,} more": other_rows} if len(other_rows) else {}
    groups["all"] = np.concatenate([leading_rows, other_rows])
    weights = np.array([grid.weights[rows, column].sum() for rows in groups.values()])

    def compute_means(array: FloatArray) -> FloatArray:
        return np.array([grid.weights[rows, column] @ array[rows, column] for rows in groups.values()]) / weights

    adjusted_values = compute_means(grid.adjusted_values)
    return [
        ["", *groups],
        ["outcome", *map(number_format.format_value, compute_means(grid.values))],
        *(
            [f"  {name}", *map(number_format.format_difference, compute_means(amounts))]
            for name, amounts in grid.adjustments.items()
            if not all(map(number_format.is_zero, compute_means(amounts)))
        ),
        ["adjusted", *map(number_format.format_value, adjusted_values)],
        ["weight", *map(format_weight, weights)],
        ["adds", *map(number_format.format_value, weights * adjusted_values)],
    ]

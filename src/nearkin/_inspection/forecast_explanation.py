"""The result type of a forecaster's `explain`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from nearkin._errors import Message, NearkinError, format_option
from nearkin._forecasting.analogue_grid import AnalogueGrid
from nearkin._forecasting.model import ForecastModel
from nearkin._inspection.rendering.forecast_layout import METHOD_NOTE, build_forecast_layout
from nearkin._inspection.rendering.layout import TextTable
from nearkin._inspection.rendering.render import render_html_blocks, render_text_blocks
from nearkin._serialization import IntArray, State
from nearkin._table.table import deduplicate_names

if TYPE_CHECKING:
    import polars as pl

MAX_EXPLAINED_VALUES = 20_000_000  # series x analogues x horizon
MAX_DISPLAYED_SERIES = 3


@dataclass(frozen=True, repr=False)
class ForecastExplanation:
    """The analogues, weights and adjustments behind forecasts. It prints as a table and renders in a notebook."""

    model: ForecastModel
    series_indices: IntArray
    coverage: float
    step: int = 1  # the number of periods ahead whose sum is displayed

    def __post_init__(self) -> None:
        if not len(self):
            raise NearkinError("series is empty. Name at least one series, or give None for all.", parameter="series")
        if not isinstance(self.step, Integral) or not 1 <= self.step <= self.model.horizon:
            problem = f" must be from 1 to the horizon, {self.model.horizon:,}, not {self.step!r}."
            raise NearkinError(Message(format_option("step"), problem))

    def __len__(self) -> int:
        return len(self.series_indices)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return render_html_blocks(self._iter_blocks(MAX_DISPLAYED_SERIES))

    def to_text(self, max_series: int = MAX_DISPLAYED_SERIES) -> str:
        """Return the explanation of the first `max_series` series, as text of at most 80 columns."""
        return render_text_blocks(self._iter_blocks(max_series))

    def to_frame(self) -> "pl.DataFrame":
        """Return a Polars data frame with one row for each series, future period and analogue.

        The analogue is a window of `analogue_series`, from `window_start` to `window_end`. Its `value` at
        `analogue_time` plus the four adjustments is `adjusted`, and the forecast is the sum of `weight * adjusted`.
        """
        import polars as pl

        table, grids = self.model.series, self._build_grids()
        # Each grid is transposed, so that the rows of one future period are together.
        cells = [np.nonzero(grid.weights.T) for grid in grids]

        def gather(get_array: Callable[[AnalogueGrid], np.ndarray]) -> np.ndarray:
            arrays = zip(map(get_array, grids), cells, strict=True)
            return np.concatenate(
                [array[rows, steps] if array.ndim > 1 else array[rows] for array, (steps, rows) in arrays]
            )

        series_indices = np.repeat(self.series_indices, [len(steps) for steps, _ in cells])
        periods = table.panel.last_periods[series_indices] + 1 + np.concatenate([steps for steps, _ in cells])
        analogue_indices = gather(lambda grid: grid.series_indices)
        columns = {
            "analogue_series": pl.Series(table.labels).gather(analogue_indices),
            "window_start": table.build_time_column(analogue_indices, gather(lambda grid: grid.window_starts)),
            "window_end": table.build_time_column(analogue_indices, gather(lambda grid: grid.origins)),
            "analogue_time": table.build_time_column(analogue_indices, gather(lambda grid: grid.periods)),
            "weight": gather(lambda grid: grid.weights),
            "value": gather(lambda grid: grid.values),
            **{f"adjustment_{name}": gather(partial(_get_adjustment, name)) for name in grids[0].adjustments},
            "adjusted": gather(lambda grid: grid.adjusted_values),
        }
        keys = [*table.build_key_columns(series_indices), table.build_time_column(series_indices, periods)]
        names = deduplicate_names([column.name for column in keys], reserved=columns)
        return pl.DataFrame(dict(zip(names, keys, strict=True)) | columns)

    def to_dict(self) -> State:
        """Return the explanation as JSON-serializable data. Each list has one item for each future period."""
        table, forecast = self.model.series, self.model.compute_forecast(self.coverage)
        steps = np.arange(1, self.model.horizon + 1)

        def describe_series(index: int, grid: AnalogueGrid) -> State:
            starts, ends = (
                table.format_times(grid.series_indices, ends) for ends in (grid.window_starts, grid.origins)
            )
            arrays = {"weight": grid.weights, "value": grid.values, "adjusted": grid.adjusted_values}
            arrays |= {f"adjustment_{name}": amounts for name, amounts in grid.adjustments.items()}
            lists = {name: np.where(np.isnan(array), None, array).tolist() for name, array in arrays.items()}  # type: ignore[call-overload]
            return {
                "series": table.labels[index],
                "times": table.format_times(np.full(len(steps), index), table.panel.last_periods[index] + steps),
                **{name: values[index].tolist() for name, values in forecast._asdict().items()},
                "analogues": [
                    {"series": table.labels[analogue_index], "window_start": starts[row], "window_end": ends[row]}
                    | {name: values[row] for name, values in lists.items()}
                    for row, analogue_index in enumerate(grid.series_indices.tolist())
                ],
            }

        forecasts = map(describe_series, self.series_indices.tolist(), self._build_grids())
        return {"target": table.target_name, "coverage": self.coverage, "forecasts": list(forecasts)}

    def _iter_blocks(self, max_series: int) -> Iterator[str | TextTable]:
        forecast = self.model.compute_forecast(self.coverage)
        for index in self.series_indices[:max_series].tolist():
            layout = build_forecast_layout(self.model, index, forecast, self.coverage, self.step)
            yield from (layout.headline, layout.forecast_table)
            yield from layout.forecast_notes
            yield from (f"{layout.analogue_caption}:", layout.analogue_table)
            yield from (f"{layout.sum_caption}:", layout.sum_table)
            yield from layout.notes
        yield METHOD_NOTE
        if len(self) > max_series:
            yield f"Showing {max_series} of {len(self):,} series. Name others in explain(); to_frame() has them all."

    def _build_grids(self) -> list[AnalogueGrid]:
        analogue_count = max(cohort.analogues.shape[1] for cohort in self.model.cohorts)
        if len(self) > (max_count := MAX_EXPLAINED_VALUES // (analogue_count * self.model.horizon)):
            raise NearkinError(
                f"The analogues of {len(self):,} series do not fit in one table. Explain at most {max_count:,} at a "
                "time, by naming them in explain.",
                parameter="series",
            )
        return [AnalogueGrid.from_model(self.model, index) for index in self.series_indices.tolist()]


def _get_adjustment(name: str, grid: AnalogueGrid) -> np.ndarray:
    return grid.adjustments[name]

"""The report of `nearkin forecast` and of a forecaster's `report()`."""

from collections.abc import Iterator

import numpy as np

from nearkin._errors import Message, build_variant_message
from nearkin._forecasting.model import ForecastModel
from nearkin._inspection.forecast_explanation import ForecastExplanation
from nearkin._inspection.forecast_overlay import compute_overlay
from nearkin._inspection.forecast_summary import summarize_forecaster
from nearkin._inspection.rendering import forecast_layout
from nearkin._report.document import Report, ReportPlot, ReportSection, ReportTable
from nearkin._report.plot_method import define_plot_method
from nearkin._report.plots.forecast import draw_analogues, draw_backtest, draw_forecast
from nearkin._serialization import IntArray
from nearkin._text.formatting import format_count

DEFAULT_SERIES_COUNT = 6
MAX_SERIES_COUNT = 24


class ForecastReport(Report):
    """A forecaster's backtest, and some of its series with their forecasts and analogues.

    A forecaster's `report()` returns it.

    Attributes
    ----------
    facts : dict
        The forecaster's summary, with the explanations of the plotted series under "forecasts".
    title, subtitle : str
        The page's heading.

    Examples
    --------
    >>> from nearkin import NearkinForecaster, read_table
    >>> table = read_table("examples/census.csv")
    >>> report = NearkinForecaster(3, time="year").fit(table.select("year"), table["population"]).report()
    >>> report.subtitle
    '3 periods ahead, by analogues'
    >>> figure = report.plot_forecast()
    """

    def __init__(self, model: ForecastModel, series_indices: IntArray | None = None, coverage: float = 0.9) -> None:
        self._model, self._coverage, self._forecast = model, coverage, model.compute_forecast(coverage)
        self._has_default_series = series_indices is None
        if series_indices is None:
            sizes = np.abs(self._forecast.prediction).sum(axis=1)
            series_indices = np.argsort(-sizes, kind="stable")[:DEFAULT_SERIES_COUNT]
        self._requested_count, self._series_indices = len(series_indices), series_indices[:MAX_SERIES_COUNT]
        self.facts = summarize_forecaster(model) | ForecastExplanation(model, self._series_indices, coverage).to_dict()
        self.title = f"Forecast of {model.series.target_name}"
        self.subtitle = f"{format_count(model.horizon, 'period')} ahead, by analogues"

    plot_forecast = define_plot_method("forecast", "Plot each series' history and forecast.", requirement="a series")
    plot_analogues = define_plot_method(
        "analogues",
        "Plot each series' leading analogues, laid over its last window and its forecast.",
        requirement="a series",
    )
    plot_backtest = define_plot_method(
        "backtest",
        "Plot the backtest's error by horizon, beside the naive forecast's.",
        requirement="a history that is long enough for a backtest",
    )

    def iter_sections(self) -> Iterator[ReportSection]:
        facts = self.facts
        yield ReportSection(
            "Summary",
            conclusions=[facts["verdict"]] * facts["beats_naive"],
            warnings=[facts["verdict"]] * (not facts["beats_naive"]),
            definitions=forecast_layout.describe_series(facts),
            remarks=[*facts["notes"], *self._describe_selection()],
        )
        yield from self.iter_series_sections()
        yield self.build_backtest_section()
        yield ReportSection("The method", remarks=[forecast_layout.METHOD_NOTE])

    def iter_series_sections(self) -> Iterator[ReportSection]:
        """Yield a section for each plotted series."""
        return map(self._build_series_section, self._series_indices.tolist())

    def build_backtest_section(self) -> ReportSection:
        """Return the section on the error by horizon, which is empty without a backtest."""
        if not (table := forecast_layout.build_backtest_table(self.facts)):
            return ReportSection("Backtest")
        caption = "The error of forecasts that were made at earlier times, from the data known then."
        arguments = self.facts["errors_by_horizon"], forecast_layout.get_naive_name(self.facts)
        return ReportSection(
            "Backtest",
            plots=[ReportPlot("backtest", draw_backtest, arguments, caption, self.facts["verdict"], height=2.8)],
            tables=[ReportTable("Mean absolute error", table[0], table[1:], highlighted_rows=[len(table) - 2])],
        )

    def _describe_selection(self) -> Iterator[str]:
        count, total_count = len(self._series_indices), self.facts["series_count"]
        if count < self._requested_count:
            yield f"A report plots at most {count} series. These are the first of the {self._requested_count:,} named."
        elif count < total_count and self._has_default_series:
            advice = build_variant_message(python_text="report(series=[...])", cli_text="--explain SERIES")
            yield Message(
                f"Of {total_count:,} series, the {count} with the largest forecasts are shown. Choose others with ",
                advice,
                ".",
            )

    def _build_series_section(self, series_index: int) -> ReportSection:
        model, table = self._model, self._model.series
        layout = forecast_layout.build_forecast_layout(model, series_index, self._forecast, self._coverage)
        overlay = compute_overlay(model, series_index, self._forecast, layout.grid, layout.leading_rows)
        # Each row is: letter, [series,] window start, window end, outcome's time.
        labels = [f"{row[0]}: {row[1] if table.keys else 'window'} to {row[-2]}" for row in layout.analogue_table[1:]]
        span = f"The last {len(overlay['history']):,} periods" if overlay["is_truncated"] else "The history"
        history_caption = f"{span} and the forecast." + " Gaps are missing periods." * bool(
            np.isnan(overlay["history"]).any()
        )
        analogue_caption = (
            "The leading analogues over the series' last window (black) and forecast (blue). Their windows are given "
            "its mean, spread and season; what followed is shown as adjusted."
        )
        band_label = f"{100 * self._coverage:g}% interval"
        return ReportSection(
            f"{' / '.join(table.keys)}: {table.labels[series_index]}" if table.keys else table.target_name,
            plots=[
                ReportPlot("forecast", draw_forecast, (overlay, band_label), history_caption, layout.headline),
                ReportPlot("analogues", draw_analogues, (overlay, labels), analogue_caption, "; ".join(labels)),
            ],
            tables=[
                ReportTable(
                    f"The forecast, with its {band_label}",
                    layout.forecast_table[0],
                    layout.forecast_table[1:],
                    footnotes=layout.forecast_notes,
                ),
                ReportTable(layout.analogue_caption, layout.analogue_table[0], layout.analogue_table[1:], range(5)),
                ReportTable(
                    layout.sum_caption,
                    layout.sum_table[0],
                    layout.sum_table[1:],
                    highlighted_rows=[len(layout.sum_table) - 2],
                    muted_rows=range(1, len(layout.sum_table) - 4),
                    footnotes=layout.notes,
                ),
            ],
        )

"""`nearkin forecast`: forecast the series in a table, or open a saved forecast."""

from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nearkin._cli.option_parsing import parse_column_names, split_list
from nearkin._cli.options import CoverageOption, JsonOption, ReportOption, check_coverage, make_option
from nearkin._cli.output import check_output_path
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.terminal import print_json, print_labeled_lines, print_notes, print_paragraph, print_table
from nearkin._cli.unsupervised import OutputOption, check_table_output, to_json_records, write_result
from nearkin._errors import NearkinError, prepare_stored_note
from nearkin._runtime import progress
from nearkin._text.formatting import format_count

if TYPE_CHECKING:
    from nearkin._forecasting.model import ForecastModel

DEFAULT_HORIZON = 12


def run_forecast(
    path: Annotated[
        str, Argument(metavar="TABLE|MODEL", help="A table with a row for each series and time, or a saved forecaster.")
    ],
    *,
    target: Annotated[str | None, make_option(metavar="COL", help="The column to forecast.")] = None,
    time: Annotated[
        str | None, make_option(metavar="COL", help="Dates or evenly spaced numbers; by default, the only dates.")
    ] = None,
    series: Annotated[
        list[str] | None, make_option(metavar="A,B", help="The columns that tell the series apart.")
    ] = None,
    horizon: Annotated[
        int | None, make_option(metavar="N", help=f"The number of periods to forecast; {DEFAULT_HORIZON} by default.")
    ] = None,
    season_length: Annotated[
        str | None, make_option(metavar="N,M", help="The periods in each season, 1 for none; by default, inferred.")
    ] = None,
    coverage: CoverageOption = 0.9,
    output: OutputOption = None,
    report: ReportOption = None,
    save: Annotated[Path | None, make_option(metavar="MODEL", help="Save the forecaster here.")] = None,
    explain: Annotated[
        list[str] | None,
        make_option(metavar="SERIES", help="Show this series' analogues, in the report too. Repeat for several."),
    ] = None,
    step: Annotated[int, Option(metavar="N", help="With --explain: add up the forecast N periods ahead.")] = 1,
    as_json: JsonOption = False,
    jobs: Annotated[int | None, make_option(metavar="N", help="The number of threads; by default, all cores.")] = None,
    file_options: FileOptionGroup,
) -> None:
    """Forecast one or many time series, from what followed similar periods.

    Prints the backtest's error beside the naive forecast's. A table of one series is explained with --explain TARGET.
    """
    from nearkin._archive import is_model_file
    from nearkin._inspection.forecast_explanation import ForecastExplanation
    from nearkin._inspection.forecast_summary import summarize_forecaster
    from nearkin._persistence.model_file import save_model

    check_coverage(coverage)
    _check_outputs(path, output, report, save, has_printed_result=as_json or bool(explain))
    table_notes: list[str] = []
    if is_model_file(path):
        settings = {
            "target": target,
            "time": time,
            "series": series,
            "horizon": horizon,
            "season-length": season_length,
        }
        model = _load_forecaster(path, [f"--{name}" for name, value in settings.items() if value is not None])
    else:
        model, table_notes = _fit_table(path, file_options, target, time, series, horizon, season_length, jobs)
    series_indices = model.series.find_series_indices(explain) if explain else None
    explanation = None if series_indices is None else ForecastExplanation(model, series_indices, coverage, step)

    if save is not None:
        save_model(model, save)
    if output is not None:
        write_result(model.build_frame(coverage), output)
    if report is not None:
        from nearkin._report.forecast_report import ForecastReport

        ForecastReport(model, series_indices, coverage).with_cli_wording().save_report(report)

    summary, stored_notes = summarize_forecaster(model), set(map(prepare_stored_note, table_notes))
    other_notes = [note for note in summary["notes"] if note not in stored_notes]
    print_notes(table_notes)
    if str(output) == "-":
        print_notes(other_notes)
    elif as_json:
        summary |= {} if output else {"coverage": coverage, "forecast": to_json_records(model.build_frame(coverage))}
        print_json(summary | ({"explanation": explanation.to_dict()} if explanation else {}))
    else:
        if explanation:
            print(explanation.to_text(max_series=len(explanation)))
        else:
            print_forecast_summary(summary | {"notes": other_notes})
        if not explanation and output is None:
            _print_first_series(model, coverage)
        if written_paths := [str(written_path) for written_path in (output, report, save) if written_path]:
            print_paragraph()
            print_paragraph(f"Wrote {', '.join(written_paths)}")


def print_forecast_summary(summary: Any) -> None:
    """Print the result of `summarize_forecaster`."""
    from nearkin._inspection.rendering.forecast_layout import build_backtest_table, describe_series

    print_paragraph(f"Forecast of {summary['target']}, {format_count(summary['horizon'], 'period')} ahead")
    print_paragraph()
    print_labeled_lines([*describe_series(summary), *(("Note", note) for note in summary["notes"])])
    if backtest_table := build_backtest_table(summary):
        print_paragraph()
        print_paragraph("Mean absolute error in the backtest")
        print_table(backtest_table[0], backtest_table[1:], right_aligned=range(4))
    print_paragraph()
    print_paragraph(summary["verdict"])


def _print_first_series(model: "ForecastModel", coverage: float) -> None:
    from nearkin._inspection.rendering.forecast_layout import build_forecast_layout

    header, *rows = build_forecast_layout(model, 0, model.compute_forecast(coverage), coverage).forecast_table
    print_paragraph()
    print_paragraph(f"Forecast of {model.series.labels[0]}, with {100 * coverage:g}% intervals")
    print_table(header, rows, right_aligned=range(1, len(header)))
    if len(rows) < (forecast_count := len(model.series.panel) * model.horizon):
        print_paragraph(f"These are {len(rows)} of {forecast_count:,} forecasts. Give -o FILE to write them all.")


def _check_outputs(
    path: str, output: Path | None, report: Path | None, save: Path | None, *, has_printed_result: bool
) -> None:
    """Raise `NearkinError` if an output is invalid, or would replace the input or another output."""
    if output is not None and output.suffix == ".nearkin":
        raise NearkinError(f"-o writes the forecast as a table. To save the forecaster, give --save {output}.")
    if str(output) == "-" and has_printed_result:
        raise NearkinError("-o - prints the forecast as CSV, so it cannot be given with --json or --explain.")
    check_table_output(output, path)
    check_output_path(report, path)
    check_output_path(save, path)
    for first, second in combinations(filter(None, (output, report, save)), 2):
        if first.resolve() == second.resolve():
            raise NearkinError(f"Two outputs cannot both be written to {second}.")


def _load_forecaster(path: str, fit_flags: list[str]) -> "ForecastModel":
    """Open a saved forecaster. `fit_flags` are the given options that apply only to a table."""
    from nearkin._forecasting.model import ForecastModel
    from nearkin._persistence.model_file import load_any_model

    if not isinstance(model := load_any_model(path), ForecastModel):
        raise NearkinError(f"{path} is a model that predicts rows, not a forecaster. Use `nearkin predict`.")
    if fit_flags:
        raise NearkinError(f"{path} holds a finished forecast, which {fit_flags[0]} cannot change. Give the table.")
    return model


def _fit_table(
    path: str,
    file_options: FileOptionGroup,
    target: str | None,
    time: str | None,
    series: list[str] | None,
    horizon: int | None,
    season_length: str | None,
    jobs: int | None,
) -> "tuple[ForecastModel, list[str]]":
    """Forecast the table at `path`, and return the model and the notes on reading the table."""
    from nearkin._forecasting.fitting import ForecastSettings
    from nearkin._training.forecast import fit_forecaster_to_column

    if target is None:
        raise NearkinError("Name the column to forecast with --target.")
    if jobs is not None and jobs < 1 and jobs != -1:
        raise NearkinError(f"--jobs must be at least 1, not {jobs}.")
    try:
        season_lengths = None if season_length is None else list(map(int, split_list(season_length)))
    except ValueError:
        raise NearkinError(f"--season-length takes whole numbers, such as 24,168, not {season_length!r}.") from None
    table = file_options.read_table(path, expected_columns=[target, time])
    names = parse_column_names(series, table)
    settings = ForecastSettings(
        DEFAULT_HORIZON if horizon is None else horizon, time, names, season_lengths, n_jobs=jobs
    )
    with progress.report_progress("Forecasting"):
        return fit_forecaster_to_column(table, target, settings), table.notes

"""The arguments and single options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nearkin._errors import NearkinError


def make_option(*names: str, metavar: str, help: str, callback: Callable[..., Any] | None = None) -> Any:
    """Return a Typer option whose help does not show its default."""
    return Option(*names, metavar=metavar, help=help, show_default=False, callback=callback)


def _validate_report_path(report: Path | None) -> Path | None:
    """Return the `--report` path unchanged, or raise `NearkinError` if its suffix is not .html or .htm."""
    if report is not None and report.suffix.lower() not in (".html", ".htm"):
        raise NearkinError(f"A report is a web page, so it cannot be named {report}. End its name with .html.")
    return report


def _validate_grid_report_path(report: Path | None) -> Path | None:
    """Return the `--report` path unchanged, or raise `NearkinError` if its suffix is not .html, .htm or .xlsx."""
    if report is not None and report.suffix.lower() not in (".html", ".htm", ".xlsx"):
        raise NearkinError(f"A report cannot be named {report}. End its name with .html, or with .xlsx for a workbook.")
    return report


TableArgument = Annotated[
    str, Argument(metavar="TABLE", help="A CSV, Excel, Parquet, ARFF or JSON lines file; - reads standard input.")
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model file written by `nearkin fit`.")]
TargetOption = Annotated[str, make_option("--target", metavar="COL", help="The column to predict.")]
JsonOption = Annotated[bool, Option("--json", help="Print the facts as JSON.")]
ReportOption = Annotated[
    Path | None,
    make_option(
        "--report", metavar="PAGE.html", help="Also write a report with plots.", callback=_validate_report_path
    ),
]
GridReportOption = Annotated[
    Path | None,
    make_option(
        "--report",
        metavar="FILE",
        help="Also write PAGE.html with plots, or GRID.xlsx with live formulas.",
        callback=_validate_grid_report_path,
    ),
]
CoverageOption = Annotated[float, Option(metavar="SHARE", help="How often the interval should hold the true value.")]
SetOption = Annotated[
    list[str] | None,
    make_option("--set", metavar="COL=VALUE", help="One value of a single row. Repeat for each column."),
]


def check_coverage(coverage: float) -> None:
    """Raise `NearkinError` unless `0 < coverage < 1`."""
    if not 0 < coverage < 1:
        raise NearkinError(f"--coverage must lie between 0 and 1, such as 0.9, not {coverage:g}.")

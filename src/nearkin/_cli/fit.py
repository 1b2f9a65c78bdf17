"""`nearkin fit`: fit a model to a table."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin._cli import cluster
from nearkin._cli.class_options import ClassWeightOption, parse_class_weight
from nearkin._cli.classic_options import KNNOptionGroup
from nearkin._cli.comparables_options import ComparablesOptionGroup
from nearkin._cli.options import JsonOption, ReportOption, TableArgument, TargetOption
from nearkin._cli.output import check_output_path
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.summary import print_model_summary
from nearkin._cli.table_options import TableOptionGroup
from nearkin._cli.terminal import print_json, print_notes, print_paragraph
from nearkin._errors import NearkinError, prepare_stored_note

if TYPE_CHECKING:
    from nearkin._table.table import Table
    from nearkin._training.fit import Settings


def run_fit(
    path: TableArgument,
    target: TargetOption,
    *,
    output: Annotated[Path | None, Option("--output", "-o", metavar="MODEL", help="Save the model here.")] = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
    positive: Annotated[bool, Option("--positive", help="Learned: allow no negative neighbour weights.")] = False,
    no_adjust: Annotated[bool, Option("--no-adjust", help="Learned: do not adjust the neighbours' values.")] = False,
    keep_extremes: Annotated[
        bool, Option("--keep-extremes", help="Learned: let targets that look mistyped vote like the rest.")
    ] = False,
    class_weight: ClassWeightOption = None,
    scheduler: cluster.SchedulerOption = None,
    comparables_options: ComparablesOptionGroup,
    knn_options: KNNOptionGroup,
    table_options: TableOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Fit a model to a table, and say how good it is.

    The distance and the weights are learned from the table, unless a classic option asks for textbook kNN.
    """
    from nearkin._inspection.summary import summarize_model
    from nearkin._persistence.model_file import save_model
    from nearkin._training.fit import describe_sentinel_values, fit_model

    check_output_path(None if scheduler else output, path)
    check_output_path(report, path)
    if report is not None and output is not None and report.resolve() == output.resolve():
        raise NearkinError(f"The model and the report cannot both be written to {report}.")
    build_settings = partial(_build_settings, knn_options, comparables_options, positive, no_adjust, keep_extremes)
    table_notes: list[str] = []
    if scheduler:
        model, table, summary = cluster.fit_on_cluster(
            scheduler, path, target, output, report, build_settings, table_options, file_options, class_weight
        )
        table_notes = table.notes + describe_sentinel_values(model, table)
    else:
        table = file_options.read_table(path, expected_columns=[target])
        X, y, weights = table_options.split_table(table, target)
        parsed_class_weight = parse_class_weight(class_weight, y, table_options.task)
        model = fit_model(
            X,
            y,
            build_settings(X),
            table_options.to_table_options(X),
            task=table_options.task,
            sample_weight=weights,
            class_weight=parsed_class_weight,
            report_notes=table_notes.extend,
        )
        summary = summarize_model(model)
        if output is not None:
            save_model(model, output)
    if report is not None:
        from nearkin._report.model_report import ModelReport

        ModelReport(model, table.file_name).with_cli_wording().save_report(report)

    print_notes(table_notes)
    if as_json:
        print_json(summary)
    else:
        printed_notes = set(map(prepare_stored_note, table_notes))
        print_model_summary(summary | {"notes": [note for note in summary["notes"] if note not in printed_notes]})
        print_paragraph()
        print_paragraph("Not saved: give -o MODEL to keep it." if output is None else f"Saved to {output}")


def _build_settings(
    knn_options: KNNOptionGroup,
    comparables_options: ComparablesOptionGroup,
    positive: bool,
    no_adjust: bool,
    keep_extremes: bool,
    table: "Table",
) -> "Settings":
    """Return `KNNSettings` if any classic option was given, and otherwise `LearnedSettings`.

    Column names are resolved against `table`. Raises `NearkinError` if the options conflict.
    """
    from nearkin._core.settings import LearnedSettings

    if not (classic_flags := knn_options.list_given_flags()):
        if no_adjust and comparables_options.adjust:
            raise NearkinError("--adjust names columns to adjust for, but --no-adjust allows none. Leave out one.")
        settings = LearnedSettings(
            weights="positive" if positive else "auto", adjust=not no_adjust, keep_extremes=keep_extremes
        )
        return comparables_options.update_settings(settings, table)
    switches = {"--positive": positive, "--no-adjust": no_adjust, "--keep-extremes": keep_extremes}
    if learned_flags := [flag for flag, is_set in switches.items() if is_set] + comparables_options.list_given_flags():
        raise NearkinError(
            f"{learned_flags[0]} is for the learned model, "
            f"but {classic_flags[0]} asks for the classic one. Leave out one of them."
        )
    return knn_options.to_settings(table)

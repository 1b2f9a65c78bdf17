"""`nearkin evaluate`: score a model on a labelled table, or on its training rows."""

from typing import Annotated

from typer import Argument, Option

from nearkin._cli.filter_options import FilterOptionGroup
from nearkin._cli.option_parsing import split_list
from nearkin._cli.options import CoverageOption, JsonOption, ModelArgument, ReportOption, check_coverage
from nearkin._cli.output import check_output_path
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.stored_queries import InSampleOption, iter_stored_row_notes
from nearkin._cli.terminal import get_terminal_width, print_json, print_notes
from nearkin._errors import NearkinError
from nearkin._runtime import progress


def run_evaluate(
    model_path: ModelArgument,
    path: Annotated[
        str | None, Argument(metavar="[TABLE]", help="Rows with their true targets; - reads standard input.")
    ] = None,
    *,
    by: Annotated[str | None, Option(metavar="COL", help="Also score each value, or band, of this column.")] = None,
    report: ReportOption = None,
    as_json: JsonOption = False,
    coverage: CoverageOption = 0.9,
    sample_weight: Annotated[
        str | None, Option(metavar="COL", help="Each row's weight; by default the column that was given to fit.")
    ] = None,
    in_sample: InSampleOption = False,
    empty: Annotated[
        str | None, Option(metavar="COLS", help="Make these columns missing, to see the error for rows that lack them.")
    ] = None,
    filter_options: FilterOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Say how good a model is on a table, or on its own rows.

    Rows that the model holds are answered as unseen. Gives errors and coverage; for prices, a ratio study; for classes,
    lift and a table of thresholds.
    """
    from nearkin._evaluation.scored_rows import PredictedRows
    from nearkin._persistence.model_file import load_model
    from nearkin._report.evaluation import Evaluation

    if path is None and sample_weight is not None:
        raise NearkinError("--sample-weight names a column of a table. The model's own rows keep the weights they had.")
    check_coverage(coverage)
    check_output_path(report, model_path, path)
    model = filter_options.apply_filter(load_model(model_path))
    table = (
        None
        if path is None
        else file_options.read_table(path, expected_columns=[*model.schema.input_names, model.target.name])
    )
    empty_columns = None if empty is None else split_list(empty)
    with progress.report_progress("Evaluating"):
        if table is None:
            predicted_rows = PredictedRows.from_stored_rows(model, by, in_sample, empty_columns)
        else:
            weights = None if sample_weight is None else table.get_column(sample_weight)
            predicted_rows = PredictedRows.from_table(
                model, table, by=by, sample_weight=weights, in_sample=in_sample, empty=empty_columns
            )
        evaluation = Evaluation(predicted_rows, coverage, None if table is None else table.file_name)
    if report is not None:
        evaluation.with_cli_wording().save_report(report)
    if table is not None:
        print_notes(
            [
                *table.notes,
                *iter_stored_row_notes(model, 0 if in_sample else evaluation.facts["held_rows"], unconfirmed_count=0),
            ]
        )
    if as_json:
        print_json(evaluation.facts)
    else:
        print(evaluation.to_text(get_terminal_width()))

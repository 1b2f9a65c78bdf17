"""`nearkin explain`: show the neighbours, weights and adjustments of one prediction."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nearkin._cli.filter_options import FilterOptionGroup
from nearkin._cli.options import CoverageOption, GridReportOption, JsonOption, ModelArgument, SetOption, check_coverage
from nearkin._cli.output import check_output_path
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.stored_queries import InSampleOption, iter_stored_row_notes, match_stored_queries
from nearkin._cli.terminal import print_json, print_notes
from nearkin._errors import NearkinError
from nearkin._text.formatting import format_count

if TYPE_CHECKING:
    from nearkin._io.file_table import FileTable


def run_explain(
    model_path: ModelArgument,
    path: Annotated[str | None, Argument(metavar="[TABLE]", help="A table that holds the row to explain.")] = None,
    *,
    row: Annotated[int | None, Option(metavar="N", help="Which of the table's rows, counting from 0.")] = None,
    pairs: SetOption = None,
    reselect: Annotated[
        bool, Option("--reselect", help="Choose the comparables again for the row as --set changes it.")
    ] = False,
    coverage: CoverageOption = 0.9,
    in_sample: InSampleOption = False,
    report: GridReportOption = None,
    as_json: JsonOption = False,
    filter_options: FilterOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Show the real rows behind one prediction, and how each was adjusted.

    With a table, --set changes some cells of its row, to ask what the prediction would then be. A comparables model
    keeps the row's comparables and their weights, and adjusts them again.
    """
    import numpy as np

    from nearkin._inspection.explain import explain_predictions, identify_subjects
    from nearkin._inspection.what_if import apply_changes, explain_changes
    from nearkin._persistence.model_file import load_model

    if path is None and (not pairs or row is not None):
        raise NearkinError("Give either a table and --row N, or one row's values with --set COL=VALUE.")
    check_coverage(coverage)
    check_output_path(report, model_path, path)
    model = filter_options.apply_filter(load_model(model_path))
    if path is None:
        full_table = table = file_options.parse_row(pairs or (), model.schema)
    else:
        full_table = file_options.read_table(path, model.schema.input_names)
        table = _select_row(full_table, row)
    encoded = model.schema.encode(table)
    model, stored_queries = match_stored_queries(model, table, encoded, in_sample)
    # Whether this row is a stored row, or only has equal values, is decided from the matches of the whole table.
    if full_table.row_count > 1 and model.store.may_have_match(encoded.features):
        with suppress(NearkinError):  # An invalid cell in another row must not fail this one.
            model, all_stored_queries = match_stored_queries(
                model, full_table, model.schema.encode(full_table), in_sample
            )
            stored_queries = all_stored_queries.take(np.array([row]))
    if path is not None and pairs:
        changes = file_options.parse_row(pairs, replace(model.schema, columns=(), time_index=None))
        changed = apply_changes(encoded, changes, "--set")
        explanation = explain_changes(model, encoded, changed, coverage, stored_queries, changed if reselect else None)
    else:
        explanation = explain_predictions(model, encoded, coverage, stored_queries)
    default_label = path and f"row {row or 0} of {Path(full_table.file_name or path).name}"
    explanation = identify_subjects(explanation, model, table, encoded, default_label)
    if report is not None:
        from nearkin._report.prediction import PredictionReport

        named_explanation = explanation.with_model_name(Path(model_path).name)
        PredictionReport(model, named_explanation).with_cli_wording().save_report(report)
    print_notes(
        [
            *table.notes,
            *iter_stored_row_notes(
                model,
                left_out_count=int(stored_queries.left_out_row_ids[0] >= 0),
                unconfirmed_count=int(bool(path) and stored_queries.unconfirmed_row_ids[0] >= 0),
            ),
        ]
    )
    if as_json:
        result = explanation.to_dict()
        print_json({"target": result["target"]} | result["queries"][0] | {"query": row or 0})
    else:
        print(explanation)


def _select_row(table: "FileTable", row: int | None) -> "FileTable":
    """Return the row of `table` at index `row` as a one-row table. `row` may be None only if there is one row."""
    if row is None and table.row_count == 1:
        return table
    if row is None or not 0 <= row < table.row_count:
        advice = f" Choose one with --row, from 0 to {table.row_count - 1}." if table.row_count else ""
        raise NearkinError(f"{table.file_name} has {format_count(table.row_count, 'row')}.{advice}")
    chunk_at_row = next(islice(table.iter_chunks(row), 1, None)) if row else table
    return next(chunk_at_row.iter_chunks(1))

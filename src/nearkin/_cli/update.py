"""`nearkin update`: add rows to a saved model, or remove some."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin._cli.filter_options import parse_row_ids
from nearkin._cli.options import JsonOption, ModelArgument
from nearkin._cli.output import check_output_path
from nearkin._cli.quality import print_scores
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.summary import SummaryDict
from nearkin._cli.terminal import get_terminal_width, print_json, print_note, print_notes, print_paragraph, print_table
from nearkin._errors import NearkinError
from nearkin._runtime.atomic_files import lock_file
from nearkin._text.formatting import format_count, format_value

if TYPE_CHECKING:
    from nearkin._core.model import Model
    from nearkin._io.file_table import FileTable

MAX_PRINTED_ROWS = 20

SaveOption = Annotated[Path, Option("--output", "-o", metavar="MODEL", help="Save here; it may be MODEL itself.")]


def run_update(
    model_path: ModelArgument,
    *,
    add: Annotated[str | None, Option(metavar="TABLE", help="New rows, with their targets.")] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="ROWS", help="Row numbers from 0, such as 3,7,20-29, or ids.")
    ] = None,
    output: SaveOption,
    sample_weight: Annotated[
        str | None, Option(metavar="COL", help="The new rows' weights; by default the column used at fit.")
    ] = None,
    no_refit: Annotated[
        bool, Option("--no-refit", help="Keep what was fitted, even if added rows make it stale.")
    ] = False,
    as_json: JsonOption = False,
    file_options: FileOptionGroup,
) -> None:
    """Add rows to a model, or remove some. No row's number changes.

    The model is fitted again when added rows have made it stale or, unless it is condensed, when rows are removed.
    """
    from nearkin._inspection.serialization import describe_rows
    from nearkin._inspection.summary import describe_target_outliers
    from nearkin._persistence.model_file import load_model, save_model
    from nearkin._training.update import get_stored_row_mask, remove_rows

    if add is None and not remove:
        raise NearkinError("There is nothing to do. Give --add TABLE, --remove ROWS or both.")
    check_output_path(output, add)
    with lock_file(output):
        model = load_model(model_path)
        removed_ids = parse_row_ids(remove or (), "--remove", model.store)
        table = None if add is None else file_options.read_table(add, [*model.schema.input_names, model.target.name])
        summary: SummaryDict = {"rows_before": len(model.rows)}
        summary["removed"] = describe_rows(
            model.schema, model.target, model.rows.take(get_stored_row_mask(model, removed_ids))
        )
        summary["added"] = None
        if table is not None:
            model, summary["added"] = _add_table_rows(
                model, table, sample_weight, may_refit=not (no_refit or removed_ids)
            )
        model = remove_rows(model, removed_ids)
        save_model(model, output)
    summary["rows"] = len(model.rows)
    print_notes([*(table.notes if table else []), *describe_target_outliers(model)])
    if as_json:
        print_json(summary)
    else:
        _print_update_summary(summary, model.target.name)
        print_paragraph(
            f"The model had {format_count(summary['rows_before'], 'row')} and now has {summary['rows']:,}. "
            f"Saved to {output}"
        )


def _add_table_rows(
    model: "Model", table: "FileTable", weight_column: str | None, may_refit: bool
) -> tuple["Model", SummaryDict]:
    """Add the rows of `table` to `model`, and return the updated model with a summary of the addition.

    The summary includes the previous model's scores on the rows that it did not already store. `weight_column` defaults
    to the one used at fit. With `may_refit`, a model that has become stale is refitted.
    """
    from nearkin._store.overlap import find_stored_rows
    from nearkin._training.staleness import score_new_rows
    from nearkin._training.update import NewRows, add_rows

    weight_column = weight_column or model.metadata.weight_column
    y, weights = table.get_column(model.target.name), table.get_column(weight_column) if weight_column else None
    new_rows = NewRows.from_table(model, table, y, weights)
    summary: SummaryDict = {
        "rows": len(new_rows.rows),
        "first_number": model.next_row_id,
        "skipped_rows": new_rows.skipped_row_counts,
    }
    unseen_rows = new_rows.rows.take(find_stored_rows(model.store, new_rows.rows) < 0)
    summary["held_rows"] = len(new_rows.rows) - len(unseen_rows)
    if summary["held_rows"]:
        print_note(
            f"The model already held {summary['held_rows']:,} of the {format_count(len(new_rows.rows), 'added row')}. "
            "They are not scored as unseen, and it now holds them twice. "
            "To undo that, remove them by their new numbers."
        )
    summary["before_adding"] = score_new_rows(
        model, unseen_rows, model.predict(unseen_rows.features, unseen_rows.row_labels)
    )
    model, summary["refitted_because"] = add_rows(model, new_rows, allow_refit=may_refit)
    return model, summary


def _print_update_summary(summary: SummaryDict, target: str) -> None:
    """Print the removed rows, the number of added rows, the scores on them, and the reason for any refit."""
    if removed := summary["removed"]:
        print_paragraph(f"Removed {format_count(len(removed), 'row')}:")
        names = list(removed[0]["values"])[: get_terminal_width() // 13 - 2]
        lines = [
            [f"{row['row']} {row['id'] or ''}".strip(), row["target"], *(row["values"][name] for name in names)]
            for row in removed[:MAX_PRINTED_ROWS]
        ]
        print_table(["row", target, *names], [[format_value(value) for value in line] for line in lines])
        if len(removed) > MAX_PRINTED_ROWS:
            print_paragraph(f"... and {len(removed) - MAX_PRINTED_ROWS:,} more; --json lists them all.")
        print_paragraph()
    if added := summary["added"]:
        skipped = "".join(f"; {count:,} left out {cause}" for cause, count in added["skipped_rows"].items())
        print_paragraph(f"Added {format_count(added['rows'], 'row')}, numbered from {added['first_number']}{skipped}.")
        print_paragraph()
        if previous_scores := added["before_adding"]:
            scores = [("On the new rows", previous_scores["error"]), ("Its own estimate", previous_scores["estimate"])]
            print_scores("The model before it saw them", scores)
            print_paragraph()
            if previous_scores["refit_advised"]:
                print_paragraph("That is clearly worse than the estimate: the new rows differ from the old.")
                print_paragraph()
        if reason := added["refitted_because"]:
            print_paragraph(f"The model was fitted again, because {reason}.")

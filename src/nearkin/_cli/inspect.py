"""`nearkin inspect`: show how a table is parsed, or summarise a model file."""

from typing import Annotated, Any

from typer import Argument, Option

from nearkin._cli.forecast import print_forecast_summary
from nearkin._cli.options import JsonOption
from nearkin._cli.quality import print_influence
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.summary import SummaryDict, format_excluded_columns, print_column_summaries, print_model_summary
from nearkin._cli.table_options import TableOptionGroup
from nearkin._cli.terminal import print_json, print_labeled_lines, print_paragraph
from nearkin._text.formatting import format_count

_MAX_AUTO_INFLUENCE_ROWS = 200_000  # Larger models need --influence, since it predicts every row.
_FORMAT_NAMES = {"parquet": "Parquet", "arff": "ARFF", "json lines": "JSON lines"}
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", " ": "spaces"}


def run_inspect(
    path: Annotated[str, Argument(metavar="TABLE|MODEL", help="A table, or a model file.")],
    *,
    target: Annotated[str | None, Option(metavar="COL", help="Show this column as the target.")] = None,
    as_json: JsonOption = False,
    influence: Annotated[bool, Option("--influence", help="Rank the rows of a large model too.")] = False,
    table_options: TableOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Show how a table is read, or what a model holds.

    Takes the same table options as fit, so that you can see their effect first.
    """
    from nearkin._archive import is_model_file

    if is_model_file(path):
        summary, print_summary = _summarize_model_file(path, influence), _print_model_details
    else:
        summary, print_summary = _summarize_table_file(path, target, table_options, file_options), _print_table_summary
    (print_json if as_json else print_summary)(summary)


def _summarize_model_file(path: str, force_influence: bool) -> SummaryDict:
    """Load a model and return its summary, with column statistics ("details") and influential rows ("influence").

    "influence" is None for a model with more than `_MAX_AUTO_INFLUENCE_ROWS` rows, unless `force_influence` is true.
    """
    from nearkin._core.model import Model
    from nearkin._inspection.influence import rank_rows_by_influence
    from nearkin._inspection.summary import summarize_model
    from nearkin._persistence.model_file import load_any_model
    from nearkin._schema.describe import describe_column

    if not isinstance(model := load_any_model(path), Model):
        from nearkin._inspection.forecast_summary import summarize_forecaster

        return summarize_forecaster(model)
    return summarize_model(model) | {
        "details": [
            describe_column(model.schema.columns[index], model.rows.features[:, index])
            for index in model.schema.source_indices
        ],
        "influence": rank_rows_by_influence(model, max_rows_per_end=5)
        if force_influence or len(model.rows) <= _MAX_AUTO_INFLUENCE_ROWS
        else None,
    }


def _print_model_details(summary: Any) -> None:
    """Print the result of `_summarize_model_file`."""
    if summary.get("kind") == "forecast":
        print_forecast_summary(summary)
        return
    print_model_summary(summary)
    print_paragraph()
    print_column_summaries(summary["details"])
    if summary["influence"] is None:
        print_paragraph()
        print_paragraph(
            "To see the rows that hurt and help most, give --influence. It predicts every row, which takes a while."
        )
    else:
        print_influence(summary["influence"], summary["target"])


def _summarize_table_file(
    path: str, target: str | None, table_options: TableOptionGroup, file_options: FileOptionGroup
) -> SummaryDict:
    """Read a table and return its file format, row count, inferred column types, excluded columns and notes."""
    from nearkin._schema import types
    from nearkin._schema.describe import describe_column, describe_sentinels
    from nearkin._schema.inference import infer_column_types
    from nearkin._schema.target import fit_class_column

    table = file_options.read_table(path, [target])
    X, y, _ = table_options.split_table(table, target)
    typed_columns, excluded_columns = infer_column_types(X, table_options.to_table_options(X))
    if y is not None:
        typed_columns[y.name] = fit_class_column(y) if table_options.task == "classification" else types.infer_column(y)
    columns = [typed_columns[name] for name in table.names if name in typed_columns]
    return {
        "file": table.file_name,
        "dialect": table.dialect,
        "rows": table.row_count,
        "target": y and y.name,
        "columns": [describe_column(*typed_column) for typed_column in columns],
        "left_out": excluded_columns,
        "notes": table.notes + describe_sentinels(columns),
    }


def _print_table_summary(summary: Any) -> None:
    """Print the result of `_summarize_table_file`."""
    dialect, column_count = summary["dialect"], len(summary["columns"]) + len(summary["left_out"])
    print_paragraph(
        f"{summary['file']}: {format_count(summary['rows'], 'row')}, {format_count(column_count, 'column')}"
    )
    format_details = [_FORMAT_NAMES.get(dialect["format"], f"Excel, sheet {dialect.get('sheet')!r}")]
    if dialect["format"] == "text":
        delimiter = _DELIMITER_NAMES.get(dialect["delimiter"], repr(dialect["delimiter"]))
        format_details = [f"{dialect['encoding'].upper()} text, cells parted by {delimiter}"]
    if "header_line" in dialect:
        format_details.append(f"names on line {dialect['header_line']}" if dialect["header_line"] else "no header")
    print_paragraph(", ".join(format_details))
    print_paragraph()
    print_column_summaries(summary["columns"])
    pairs = ([("Target", summary["target"])] if summary["target"] else []) + format_excluded_columns(
        summary["left_out"]
    )
    if pairs := pairs + [("Note", note) for note in summary["notes"]]:
        print_paragraph()
        print_labeled_lines(pairs)

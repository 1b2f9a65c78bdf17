"""`nearkin outliers`: list the rows with the highest outlier scores, and their anomalous cells."""

from typing import Annotated

from typer import Option

from nearkin._cli.filter_options import FilterOptionGroup
from nearkin._cli.options import JsonOption, TableArgument
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.terminal import print_labeled_lines, print_paragraph
from nearkin._cli.unsupervised import (
    OutputOption,
    UnsupervisedOptionGroup,
    append_row_cells,
    build_output_cells,
    check_table_output,
    list_numeric_columns,
    print_excluded_columns,
    write_result,
)
from nearkin._errors import NearkinError
from nearkin._text.formatting import format_count

DEFAULT_PRINTED_ROWS = 10


def run_outliers(
    path: TableArgument,
    *,
    max_rows: Annotated[
        int | None, Option("--top", "-n", metavar="N", help="How many rows: 10 on the screen, and all in a file.")
    ] = None,
    output: OutputOption = None,
    as_json: JsonOption = False,
    filter_options: FilterOptionGroup,
    table_options: UnsupervisedOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Find the oddest rows, and the cells that make them odd.

    Each cell is compared with what the most similar rows suggest for it.
    """
    from nearkin._schema.schema import EncodedTable
    from nearkin._unsupervised.result_tables import build_outlier_table

    if max_rows is not None and max_rows < 1:
        raise NearkinError(f"--top must be 1 or more, not {max_rows}.")
    check_table_output(output, path, as_json=as_json)
    table = file_options.read_table(path)
    stored_table = table_options.build_stored_table(table, detect_text=False)
    print_excluded_columns(stored_table.schema)
    queries = stored_table.build_queries(None, filter_options.to_filter(stored_table.store))
    scores, is_screen_output = stored_table.outlier_scorer.score_queries(queries), output is None and not as_json
    outliers = build_outlier_table(
        EncodedTable(stored_table.schema, queries.features),
        scores,
        max_rows or (DEFAULT_PRINTED_ROWS if is_screen_output else None),
    )
    if not is_screen_output:
        write_result(
            append_row_cells(
                outliers,
                build_output_cells(output, table, list_numeric_columns(stored_table.schema), table.display_frame),
            ),
            output,
            as_json,
        )
        return
    row_labels, digit_count = stored_table.store.rows.row_labels, len(str(outliers["row"].max()))
    print_paragraph(f"The oddest {outliers.height:,} of {format_count(table.row_count, 'row')}:")
    print_paragraph()
    lines = [(f"{'row':>{digit_count}}  score", "odd cells")]
    for row, score, description in outliers.rows():
        label = "" if row_labels is None else f"{row_labels[row]}: "
        lines.append((f"{row:>{max(digit_count, 3)}}  {score:5.1f}", label + (description or "no one cell stands out")))
    print_labeled_lines(lines)
    print_paragraph()
    print_paragraph("Roughly one ordinary row in 100 scores 2 or more, and one in 1,000 scores 3 or more.")

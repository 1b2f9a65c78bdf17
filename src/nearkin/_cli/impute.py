"""`nearkin impute`: impute a table's missing values from similar rows."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin._cli.filter_options import FilterOptionGroup
from nearkin._cli.options import TableArgument
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.terminal import print_notes, print_paragraph, print_table
from nearkin._cli.unsupervised import (
    OutputOption,
    UnsupervisedOptionGroup,
    build_output_cells,
    check_table_output,
    list_numeric_columns,
    write_result,
)
from nearkin._errors import NearkinError
from nearkin._text.formatting import format_count

if TYPE_CHECKING:
    from nearkin._unsupervised.table_imputer import ImputedTable

MAX_LISTED_DONORS = 5  # per imputed value


def run_impute(
    path: TableArgument,
    *,
    output: OutputOption = None,
    sources: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the rows that each filled value came from.")
    ] = None,
    filter_options: FilterOptionGroup,
    table_options: UnsupervisedOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Fill a table's missing values from its most similar rows.

    Known cells are never changed. Without -o, the table goes to standard output as CSV.
    """
    from nearkin._schema.schema import EncodedTable
    from nearkin._unsupervised.table_imputer import TableImputer

    check_table_output(output, path)
    check_table_output(sources, path)
    if sources is not None and sources.resolve() == (output or Path("-")).resolve():
        raise NearkinError(f"The table and its sources cannot both be written to {sources}.")
    table = file_options.read_table(path)
    stored_table = table_options.build_stored_table(table, detect_text=False)
    encoded = EncodedTable(stored_table.schema, stored_table.store.rows.features)
    among = filter_options.to_filter(stored_table.store)
    imputer = TableImputer.fit(stored_table, table.display_frame)
    imputed = imputer.impute_table(
        table.display_frame, table, encoded, among, MAX_LISTED_DONORS, first_only=sources is None
    )
    write_result(build_output_cells(output, table, list_numeric_columns(stored_table.schema), imputed.table), output)
    if sources is not None:
        write_result(imputed.sources, sources)
    print_notes(imputed.notes)
    if output is not None and "-" not in (str(output), str(sources)):
        _print_imputation_summary(imputed, output, sources)


def _print_imputation_summary(result: "ImputedTable", output: Path, sources_path: Path | None) -> None:
    """Print the number of imputed values in each column, with its first imputed value and that value's donor rows."""
    imputed_count = sum(map(len, result.imputed_cells.values()))
    print_paragraph(f"Filled {format_count(imputed_count, 'missing value')}, and wrote {output}.")
    if not imputed_count:
        return
    rows = []
    for name, cells in result.imputed_cells.items():
        first_sources = result.sources.filter(column=name, row=next(iter(cells)))
        donors = ", ".join(map(str, first_sources["source_row"]))
        rows.append((name, f"{len(cells):,}", first_sources["row"][0], first_sources["value"][0], donors))
    print_paragraph()
    print_table(["column", "filled", "first row", "its value", "chiefly from rows"], rows, right_aligned=[1, 2])
    print_paragraph()
    print_paragraph(
        f"Each value's rows are in {sources_path}."
        if sources_path
        else "Give --sources FILE to trace every value to its rows."
    )

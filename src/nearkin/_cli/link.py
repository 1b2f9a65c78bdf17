"""`nearkin link`: record linkage between two tables."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nearkin._cli.filter_options import FilterOptionGroup
from nearkin._cli.options import JsonOption
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.terminal import print_note, print_notes, print_paragraph, print_table
from nearkin._cli.unsupervised import (
    MatchThresholdOption,
    OutputOption,
    UnsupervisedOptionGroup,
    build_output_cells,
    check_table_output,
    get_cell_texts,
    write_result,
)
from nearkin._text.formatting import format_count

if TYPE_CHECKING:
    import polars as pl

    from nearkin._io.file_table import FileTable

MAX_PRINTED_LINKS = 3
CONFIDENT_PROBABILITY = 0.9


def run_link(
    left_path: Annotated[str, Argument(metavar="LEFT", help="The table to search.")],
    right_path: Annotated[str, Argument(metavar="RIGHT", help="The table whose rows are looked up in LEFT.")],
    *,
    one_to_one: Annotated[bool, Option("--one-to-one", help="Link each row of LEFT at most once.")] = False,
    threshold: MatchThresholdOption = 0.5,
    output: OutputOption = None,
    as_json: JsonOption = False,
    filter_options: FilterOptionGroup,
    table_options: UnsupervisedOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Link the rows of two tables that are the same record.

    The output has each row of RIGHT (query) beside its match in LEFT (row), with the probability and the columns that
    agree. Columns are matched by name.
    """
    from nearkin._unsupervised.linkage.linker import check_threshold

    check_threshold(threshold)
    check_table_output(output, left_path, right_path, as_json=as_json)
    left, right = file_options.read_table(left_path), file_options.read_table(right_path)
    print_notes(right.notes)
    link_result = table_options.build_linker(left).find_links(
        right, table_options.build_constraints(left, filter_options, right)
    )
    links = link_result.list_links(threshold, one_to_one)
    linked = links.drop_nulls("row")
    summary = (
        f"Linked {linked.height:,} of {format_count(right.row_count, 'row')} in {right_path} to a row in {left_path}."
    )
    if uncertain_count := int((linked["probability"] < CONFIDENT_PROBABILITY).sum()):
        summary += f" The probability is below {CONFIDENT_PROBABILITY} for {uncertain_count:,} of them."
    if output is None and not as_json:
        print_paragraph(summary)
        _print_least_certain_links(linked, left, right)
        return
    write_result(_append_cells(links, left, right, link_result.list_numeric_columns(), output), output, as_json)
    print_note(summary)


def _align_columns(left: "FileTable", right: "FileTable") -> list[tuple[int | None, int | None]]:
    """Return `(left index, right index)` for each column of either table, matched by name; None if it is absent."""
    right_indices = [right.find_column_index(name) for name in left.names]
    return [
        *enumerate(right_indices),
        *((None, index) for index in range(len(right.names)) if index not in right_indices),
    ]


def _append_cells(
    links: "pl.DataFrame", left: "FileTable", right: "FileTable", numeric_columns: list[str], output: Path | None
) -> "pl.DataFrame":
    """Return `links` with the cells of both linked rows appended, in adjacent NAME_left and NAME_right columns.

    `numeric_columns` and `output` determine the cell types, as in `build_output_cells`.
    """
    import polars as pl

    from nearkin._table.table import deduplicate_names

    frames = [
        build_output_cells(
            output, table, [table.get_column(name).name for name in numeric_columns], table.display_frame
        )[links[key]]
        for table, key in ((left, "row"), (right, "query"))
    ]
    columns = links.get_columns()
    for index_pair in _align_columns(left, right):
        for frame, column_index, side in zip(frames, index_pair, ("left", "right"), strict=True):
            if column_index is not None:
                columns.append(frame.to_series(column_index).alias(f"{frame.columns[column_index]}_{side}"))
    return pl.DataFrame(dict(zip(deduplicate_names([column.name for column in columns]), columns, strict=True)))


def _print_least_certain_links(linked: "pl.DataFrame", left: "FileTable", right: "FileTable") -> None:
    """Print the two rows of each of the `MAX_PRINTED_LINKS` links with the lowest probability, side by side."""
    for query, row, probability in linked.sort("probability", "query")[:MAX_PRINTED_LINKS, :3].rows():
        left_cells, right_cells = (
            list(get_cell_texts(*source).values()) for source in ((left, [row]), (right, [query]))
        )
        lines = [
            (
                right.names[right_index or 0] if left_index is None else left.names[left_index],
                "" if left_index is None else left_cells[left_index][0],
                "" if right_index is None else right_cells[right_index][0],
            )
            for left_index, right_index in _align_columns(left, right)
        ]
        print_paragraph()
        print_table([f"probability {probability:.2f}", f"left row {row}", f"right row {query}"], lines)
    if linked.height > MAX_PRINTED_LINKS:
        print_paragraph()
        print_paragraph(f"These are the {MAX_PRINTED_LINKS} least certain links. Give -o FILE to write them all.")

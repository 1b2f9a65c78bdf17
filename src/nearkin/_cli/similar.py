"""`nearkin similar`: find the nearest rows of a query, or sets of duplicate records."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin._cli.filter_options import FilterOptionGroup, parse_row_ids
from nearkin._cli.options import JsonOption, SetOption, TableArgument
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.terminal import (
    format_metric,
    get_terminal_width,
    print_note,
    print_notes,
    print_paragraph,
    print_table,
)
from nearkin._cli.unsupervised import (
    MatchThresholdOption,
    OutputOption,
    UnsupervisedOptionGroup,
    append_row_cells,
    build_output_cells,
    check_table_output,
    get_cell_texts,
    list_numeric_columns,
    print_excluded_columns,
    write_result,
)
from nearkin._errors import NearkinError
from nearkin._text.formatting import format_count, format_value

if TYPE_CHECKING:
    import polars as pl

    from nearkin._io.file_table import FileTable
    from nearkin._store.constraints import Queries
    from nearkin._store.filtering.filter import Filter
    from nearkin._unsupervised.linkage.pairs import DuplicateResult
    from nearkin._unsupervised.stored_table import StoredTable

MAX_PRINTED_LINES = 30  # of a list of matches or duplicates
MAX_MATCHES = 50_000_000
_AGREEMENT_MARKERS = ("= ", "~ ", "  ", "  ")  # indexed by agreement level: same, close, differs, missing


def run_similar(
    path: TableArgument,
    *,
    row: Annotated[
        str | None, Option(metavar="N", help="Find rows like this one, counting from 0, or by --id.")
    ] = None,
    pairs: SetOption = None,
    to: Annotated[str | None, Option(metavar="TABLE", help="Find rows like each row of this other table.")] = None,
    k: Annotated[int, Option("-k", metavar="K", help="How many matches for each row.")] = 5,
    duplicates: Annotated[bool, Option("--duplicates", help="Find sets of rows that look like one record.")] = False,
    threshold: MatchThresholdOption = 0.5,
    output: OutputOption = None,
    as_json: JsonOption = False,
    metric: Annotated[str, Option(metavar="NAME", help="euclidean, manhattan or gower.")] = "euclidean",
    scale: Annotated[str, Option(metavar="NAME", help="standard, robust, range or none.")] = "standard",
    filter_options: FilterOptionGroup,
    table_options: UnsupervisedOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Find the most similar rows, or duplicates.

    With none of --row, --set and --to, every row is matched with the others. --set alone compares just the columns
    that it gives; with --row, it changes that row's cells.
    """
    import numpy as np
    import polars as pl

    from nearkin._unsupervised.result_tables import build_match_table

    is_single_query = row is not None or bool(pairs)
    if is_single_query + (to is not None) + duplicates > 1:
        raise NearkinError("Ask one thing at a time: --row or --set, --to, or --duplicates.")
    if threshold != 0.5 and not duplicates:
        raise NearkinError("--threshold applies only with --duplicates.")
    check_table_output(output, path, to, as_json=as_json)
    table = file_options.read_table(path)
    if duplicates:
        duplicate_result = table_options.build_linker(table).find_duplicates(
            threshold, table_options.build_constraints(table, filter_options)
        )
        _report_duplicates(table, duplicate_result, output, as_json)
        return
    stored_table = table_options.build_stored_table(table, metric=metric, scale=scale)
    among = filter_options.to_filter(stored_table.store)
    print_excluded_columns(stored_table.schema)
    query_labels = stored_table.store.rows.row_labels
    if is_single_query:
        stored_table, queries = _build_single_query(stored_table, row, pairs or [], file_options, among)
        query_labels = None
    elif to is not None:
        query_table = file_options.read_table(to, stored_table.schema.input_names)
        encoded = stored_table.schema.encode(query_table)
        stored_table = stored_table.with_schema(encoded.schema)
        query_labels = None if encoded.row_labels is None else np.array(encoded.row_labels, object)
        queries = stored_table.build_queries(encoded.features, among)
        print_notes(query_table.notes)
    else:
        queries = stored_table.build_queries(None, among)
    if len(queries.features) * (k := min(k, table.row_count)) > MAX_MATCHES:
        raise NearkinError(f"That is more than {MAX_MATCHES:,} matches, which is the limit. Give a smaller -k.")
    distances, row_ids = stored_table.find_neighbors(queries, k)
    if unmatched_count := int(np.count_nonzero(row_ids[:, 0] < 0)):
        print_note(
            f"No row may be a match for {format_count(unmatched_count, 'row')}. "
            "Loosen the filters, or check --time and --group."
        )
    matches = build_match_table(stored_table, queries.features, distances, row_ids)
    if (own_row_ids := queries.constraints.own_row_ids) is not None:
        matches = matches.with_columns(query=own_row_ids[matches["query"].to_numpy()])
    if output is not None or as_json:
        if query_labels is not None:
            matches.insert_column(1, pl.Series("query_id", query_labels.tolist(), pl.String).gather(matches["query"]))
        write_result(
            append_row_cells(
                matches,
                build_output_cells(output, table, list_numeric_columns(stored_table.schema), table.display_frame),
            ),
            output,
            as_json,
        )
    elif is_single_query:
        _print_side_by_side(table, stored_table, queries, matches)
    else:
        _print_match_list(stored_table, matches)


def _build_single_query(
    stored_table: "StoredTable",
    row: str | None,
    pairs: list[str],
    file_options: FileOptionGroup,
    among: "Filter | None",
) -> tuple["StoredTable", "Queries"]:
    """Build the query that `--row` and `--set` describe, and return the table to search with that query.

    `row` selects a stored row by ID or label, and the COL=VALUE `pairs` override its values. If `row` is None, the
    returned table compares only the columns in `pairs`.
    """
    import numpy as np

    schema, queries = stored_table.schema, stored_table.build_queries(None, among)
    if row is not None:
        if row.strip().isdecimal() and schema.id_column is None and int(row) >= stored_table.store.row_count:
            raise NearkinError(
                f"There is no row {row}. Choose one with --row, from 0 to {stored_table.store.row_count - 1}."
            )
        if len(row_ids := parse_row_ids([row], "--row", stored_table.store)) != 1:
            raise NearkinError(
                f"--row {row} names {format_count(len(row_ids), 'row')}. Name one, or give a table with --to."
            )
        queries = queries.take(np.array(row_ids))
    if not pairs:
        return stored_table, queries
    set_names = file_options.parse_row(pairs, replace(schema, columns=(), time_index=None)).names
    if unused := [name for name in set_names if name in schema.excluded_columns]:
        raise NearkinError(f"--set gives {unused[0]!r}, which is not compared ({schema.excluded_columns[unused[0]]}).")
    missing_pairs = [f"{name}=" for name in schema.input_names if name not in set_names]
    encoded = schema.encode(file_options.parse_row([*pairs, *missing_pairs], schema), read_metadata=False)
    is_set = np.zeros(len(schema.columns), np.bool_)
    for span in schema.spans:
        names = [schema.columns[index].name for index in span if not schema.columns[index].is_derived]
        is_set[span] = is_span_set = any(name in set_names for name in names)
        if is_span_set and not set(names) <= set(set_names):
            raise NearkinError(f"{' and '.join(map(repr, names))} are one place: give both with --set.")
    stored_table = stored_table.with_schema(encoded.schema)
    if row is None:
        return stored_table.with_compared_columns(is_set), stored_table.build_queries(encoded.features, among)
    return stored_table, queries._replace(features=np.where(is_set, encoded.features, queries.features))


def _print_side_by_side(
    table: "FileTable", stored_table: "StoredTable", queries: "Queries", matches: "pl.DataFrame"
) -> None:
    """Print a single query and its matches as adjacent columns, marking the values that are equal or close.

    The matches are split over several tables if they do not fit the terminal width.
    """
    from rich.cells import cell_len

    from nearkin._unsupervised.column_spans import get_span_name
    from nearkin._unsupervised.result_tables import classify_agreement

    if not (row_ids := matches["row"].to_list()):
        print_paragraph("No matches.")
        return
    schema, (query,), match_texts = stored_table.schema, queries.features, get_cell_texts(table, row_ids)
    agreement_by_span = classify_agreement(stored_table, queries.features, stored_table.store.rows.features[row_ids])
    own_row_ids = queries.constraints.own_row_ids
    query_texts = (
        dict.fromkeys(table.names, "")
        if own_row_ids is None
        else {name: texts[0] for name, texts in get_cell_texts(table, own_row_ids.tolist()).items()}
    )
    markers = {name: ["  "] * len(row_ids) for name in table.names}
    for span in schema.spans:
        for index in (index for index in span if not schema.columns[index].is_derived):
            column = schema.columns[index]
            if (levels := agreement_by_span.get(get_span_name(schema, span))) is not None:
                markers[column.name] = [_AGREEMENT_MARKERS[level] for level in levels]
            if own_row_ids is None or query[index] != stored_table.store.rows.features[own_row_ids[0], index]:
                query_texts[column.name] = (
                    "" if query[index] != query[index] else format_value(column.decode(query[[index]])[0])
                )
    header = [
        "",
        "given" if own_row_ids is None else f"row {own_row_ids[0]}",
        *(f"  row {row_id}" for row_id in row_ids),
    ]
    lines = [["distance", "", *(f"  {format_metric(distance)}" for distance in matches["distance"])]]
    lines += [[name, query_texts[name], *map(str.__add__, markers[name], match_texts[name])] for name in table.names]
    widths = [min(24, max(map(cell_len, column))) + 1 for column in zip(header, *lines, strict=True)]
    matches_per_table = max(1, (get_terminal_width() - widths[0] - widths[1]) // max(widths[2:]))
    for start in range(2, len(header), matches_per_table):
        print_table(
            header[:2] + header[start : start + matches_per_table],
            [line[:2] + line[start : start + matches_per_table] for line in lines],
        )
        print_paragraph()
    print_paragraph("= marks the same value, and ~ a close one.")


def _print_match_list(stored_table: "StoredTable", matches: "pl.DataFrame") -> None:
    """Print the first `MAX_PRINTED_LINES` matches, each with its distance and its differing and missing columns."""
    first_matches = (
        matches.head(MAX_PRINTED_LINES).select("query", "row", "distance", "differs", "missing").fill_null("")
    )
    lines = [
        (query, _format_row_label(stored_table, row), format_metric(distance), *column_lists)
        for query, row, distance, *column_lists in first_matches.rows()
    ]
    print_table(["query", "match", "distance", "differs in", "missing"], lines, right_aligned=[0, 2])
    if matches.height > MAX_PRINTED_LINES:
        print_paragraph()
        print_paragraph(
            f"These are the first {MAX_PRINTED_LINES} of {matches.height:,} matches. Give -o FILE to write them all."
        )


def _format_row_label(stored_table: "StoredTable", row_index: int) -> str:
    """Return `row_index` as text, followed by the row's label in parentheses if the table has an ID column."""
    row_labels = stored_table.store.rows.row_labels
    return str(row_index) if row_labels is None else f"{row_index} ({row_labels[row_index]})"


def _report_duplicates(table: "FileTable", duplicates: "DuplicateResult", output: Path | None, as_json: bool) -> None:
    """Write all sets of duplicates to `output` or as JSON; or, with neither, print the first few sets."""
    if repeat_count := duplicates.count_unlisted_repeats():
        print_note(
            f"Not listed: {format_count(repeat_count, 'row')} equal to another, with a probability below the threshold."
        )
    members = duplicates.list_members()
    set_count = members["set"].n_unique()
    summary = f"Found {format_count(set_count, 'set')} of duplicates, with {format_count(members.height, 'row')}."
    if output is not None or as_json:
        cells = build_output_cells(output, table, duplicates.list_numeric_columns(), table.display_frame)
        write_result(append_row_cells(members, cells), output, as_json)
        print_note(summary)
        return
    print_paragraph(summary if set_count else "No rows look like duplicates.")
    for set_number in range(1, min(set_count, MAX_PRINTED_LINES // 3) + 1):
        row_ids, probabilities = members.filter(set=set_number).select("row", "probability")
        cells_by_name = get_cell_texts(table, row_ids[:4].to_list())
        differing = {name: values for name, values in cells_by_name.items() if len(set(values)) > 1}
        shared_text = ", ".join(
            values[0] for name, values in cells_by_name.items() if name not in differing and values[0]
        )
        row_list = ", ".join(map(str, row_ids[:8])) + f" and {len(row_ids) - 8:,} more" * (len(row_ids) > 8)
        print_paragraph()
        print_paragraph(f"Set {set_number}: rows {row_list} (probability {min(probabilities):.2f})")
        print_table(
            ["  same", shared_text or "-"],
            [(f"  {name}", " | ".join(value or "(empty)" for value in values)) for name, values in differing.items()],
        )
    if set_count > MAX_PRINTED_LINES // 3:
        print_paragraph()
        print_paragraph(f"These are the first {MAX_PRINTED_LINES // 3} sets. Give -o FILE to write them all.")

"""The options and table output that `similar`, `link`, `outliers` and `impute` share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Option

from nearkin._cli.filter_options import FilterOptionGroup
from nearkin._cli.option_parsing import parse_column_values
from nearkin._cli.output import check_output_path, write_output
from nearkin._cli.table_options import TableOptionGroup
from nearkin._cli.terminal import print_json, print_notes
from nearkin._errors import NearkinError
from nearkin._runtime import progress

if TYPE_CHECKING:
    import polars as pl

    from nearkin._io.file_table import FileTable
    from nearkin._schema.schema import Schema
    from nearkin._unsupervised.linkage.constraints import LinkageConstraints
    from nearkin._unsupervised.linkage.linker import RecordLinker
    from nearkin._unsupervised.stored_table import StoredTable

OutputOption = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write .csv, .parquet or .xlsx here; - prints CSV.")
]
MatchThresholdOption = Annotated[float, Option(metavar="P", help="The least probability that two rows are one record.")]


@dataclass(frozen=True)
class UnsupervisedOptionGroup(TableOptionGroup):
    """The table options that apply without a target, and `--feature-weights`."""

    # As class variables, these two are not dataclass fields, and so are not options.
    task: ClassVar[None] = None  # type: ignore[misc]
    sample_weight: ClassVar[None] = None  # type: ignore[misc]
    group: Annotated[
        str | None, Option(metavar="COL", help="A row is not compared with its own group.", show_default=False)
    ] = None
    feature_weights: Annotated[
        list[str] | None,
        Option(metavar="COL=W,...", help="How much columns count, such as sqft=3,zip=0.", show_default=False),
    ] = None

    def build_stored_table(
        self, table: "FileTable", *, metric: str = "euclidean", scale: str = "standard", detect_text: bool = True
    ) -> "StoredTable":
        """Parse `table` into a searchable `StoredTable` with these options, and print the notes from parsing it.

        With `detect_text`, columns of free text are detected automatically.
        """
        from nearkin._schema.describe import describe_sentinels
        from nearkin._unsupervised.stored_table import StoredTable

        weights = parse_column_values(self.feature_weights, table, "--feature-weights")
        with progress.report_progress("Reading the columns"):
            stored_table = StoredTable.fit(
                table, self.to_table_options(table), weights, metric=metric, scale=scale, detect_text=detect_text
            )
        columns = list(zip(stored_table.schema.columns, stored_table.store.rows.features.T, strict=True))
        print_notes(table.notes + describe_sentinels(columns))
        return stored_table

    def build_linker(self, table: "FileTable") -> "RecordLinker":
        """Return a `RecordLinker` for `table`, with these column roles and feature weights."""
        from nearkin._unsupervised.linkage.linker import RecordLinker

        weights = parse_column_values(self.feature_weights, table, "--feature-weights")
        return RecordLinker.from_table(table, self.to_table_options(table), weights)

    def build_constraints(
        self, table: "FileTable", filter_options: FilterOptionGroup, queries: "FileTable | None" = None
    ) -> "LinkageConstraints | None":
        """Return the linkage constraints for `filter_options` (None if it is empty), and print the table's notes.

        `queries` is the table to link, or None for deduplication. Only a filter needs the columns to be parsed
        strictly, so only then can a malformed cell raise an error.
        """
        from nearkin._unsupervised.linkage.constraints import LinkageConstraints

        if filter_options.is_empty:
            print_notes(table.notes)
            return None
        stored_table = self.build_stored_table(table, detect_text=False)
        return LinkageConstraints.from_filter(filter_options.to_filter(stored_table.store), stored_table, queries)


def check_table_output(output: Path | None, *inputs: str | None, as_json: bool = False) -> None:
    """Raise `NearkinError` if `output` conflicts with `--json`, has an unknown suffix or fails `check_output_path`.

    Commands call this before any slow work. An `output` of "-" means standard output.
    """
    from nearkin._io.write import OUTPUT_SUFFIXES

    if output is not None and as_json:
        raise NearkinError("Give either --json or -o, not both.")
    if output is not None and output.suffix and not output.name.lower().endswith(OUTPUT_SUFFIXES):
        raise NearkinError(f"Cannot tell in what format to write {output}. End its name with .csv, .parquet or .xlsx.")
    check_output_path(None if str(output) == "-" else output, *inputs)


def print_excluded_columns(schema: "Schema") -> None:
    """Print a note that lists the automatically excluded columns with their reasons, if there are any."""
    excluded = [f"{name!r} ({reason})" for name, reason in schema.auto_excluded_columns.items()]
    print_notes([f"Not compared: {', '.join(excluded)}."] if excluded else [])


def list_numeric_columns(schema: "Schema") -> list[str]:
    """Return the names of the source columns in `schema` that have no categorical levels."""
    return [column.name for column in schema.source_columns if not column.has_levels]


def append_row_cells(results: "pl.DataFrame", cells: "pl.DataFrame") -> "pl.DataFrame":
    """Append to each row of `results` the row of `cells` whose index is in its "row" column.

    If a column name is in both frames, the column of `results` is renamed.
    """
    import polars as pl

    from nearkin._table.table import deduplicate_names

    names = deduplicate_names(results.columns, reserved=cells.columns) + cells.columns
    return pl.DataFrame(dict(zip(names, [*results, *cells[results["row"]]], strict=True)))


def build_output_cells(
    output: Path | None, table: "FileTable", numeric_columns: Sequence[str], frame: "pl.DataFrame"
) -> "pl.DataFrame":
    """Return `frame`, which has the columns of `table`, with the names and types to write to `output`.

    For Parquet and Excel output, string columns in `numeric_columns` are parsed; other formats keep the input text. In
    Excel output, cells that the input file typed as text stay text, and so do codes such as 12E3.
    """
    import polars as pl

    from nearkin._io.file_table import FileTable
    from nearkin._io.typed_series import to_typed_series
    from nearkin._table.table import deduplicate_names

    columns, suffix = dict(zip(table.names, frame, strict=True)), output and output.suffix.lower()
    if suffix in (".parquet", ".xlsx"):
        frame_table = FileTable.from_frame(pl.DataFrame(columns), parse_options=table.parse_options)
        for name in (name for name in numeric_columns if columns[name].dtype == pl.String):
            has_codes = suffix == ".xlsx" and columns[name].alias("").str.contains(r"^\s*[0-9]+[eE][0-9]+\s*$").any()
            if not (has_codes or (suffix == ".xlsx" and table.is_typed_text(table.get_column_index(name)))):
                columns[name] = to_typed_series(frame_table.get_column(name), categorical=False)
    if suffix == ".xlsx":
        return table.build_output_frame(pl.DataFrame(columns))
    return pl.DataFrame(dict(zip(deduplicate_names(table.original_names), columns.values(), strict=True)))


def write_result(frame: "pl.DataFrame", output: Path | None, as_json: bool = False) -> None:
    """Print `frame` as JSON records if `as_json`; otherwise write it to `output`, or print CSV if that is None."""
    if as_json:
        print_json(to_json_records(frame))
    else:
        write_output([frame], output)


def to_json_records(frame: "pl.DataFrame") -> list[dict[str, object]]:
    """Return the rows of `frame` as dicts of numbers and text."""
    from nearkin._table.value_formatting import to_text_series

    json_columns = [
        series if series.dtype.is_numeric() else to_text_series(series).alias(series.name) for series in frame
    ]
    return json.loads(frame.with_columns(json_columns).write_json())


def get_cell_texts(table: "FileTable", row_indices: Sequence[int]) -> dict[str, list[str]]:
    """Return the display text of the rows at `row_indices`, by column name. A missing value gives ""."""
    from nearkin._table.value_formatting import to_text_series

    return {
        name: to_text_series(series.alias("").gather(list(row_indices))).fill_null("").to_list()
        for name, series in zip(table.names, table.display_frame, strict=True)
    }

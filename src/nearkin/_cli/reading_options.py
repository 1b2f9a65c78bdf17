"""The options that describe the format of an input file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin._cli.option_parsing import split_pair
from nearkin._cli.options import make_option
from nearkin._errors import NearkinError
from nearkin._runtime import progress

if TYPE_CHECKING:
    from nearkin._io.file_options import FileOptions
    from nearkin._io.file_table import FileTable
    from nearkin._schema.schema import Schema


@dataclass(frozen=True)
class FileOptionGroup:
    """The options that override or supplement the automatic detection of an input file's format."""

    sheet: Annotated[str | None, make_option(metavar="NAME", help="The sheet of a workbook, by name or number.")] = None
    cells: Annotated[str | None, make_option(metavar="A5:F15", help="Where the table is, with its header.")] = None
    skip: Annotated[int | None, make_option(metavar="N", help="The number of lines above the header.")] = None
    encoding: Annotated[str | None, make_option(metavar="NAME", help="The encoding, if not UTF-8: cp1252, utf-16.")] = (
        None
    )
    delimiter: Annotated[
        str | None, make_option(metavar="CHAR", help="What parts the cells: a character, tab or space.")
    ] = None
    decimal: Annotated[str | None, make_option(metavar="MARK", help="The decimal mark: '.' or ','.")] = None
    date_order: Annotated[
        str | None, make_option(metavar="ORDER", help="dmy, mdy or ymd, for dates like 01/02/03.")
    ] = None
    missing: Annotated[
        list[str] | None,
        make_option(metavar="[COL=]VALUE", help="A value that means missing, in one column or in all."),
    ] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row holds names.", show_default=False)
    ] = None
    quotes: Annotated[
        bool | None, Option("--quotes/--no-quotes", help="Whether quotation marks enclose cells.", show_default=False)
    ] = None
    date_format: Annotated[
        list[str] | None, make_option(metavar="COL=FORMAT", help="How a column's dates are written: sold=%d%m%Y.")
    ] = None
    last_year: Annotated[int | None, make_option(metavar="YEAR", help="The latest year that two digits stand for.")] = (
        None
    )
    invalid: Annotated[
        str | None,
        make_option(metavar="ACTION", help="For a cell that does not parse: raise (the default) or missing."),
    ] = None

    def read_table(self, path: str | Path, expected_columns: Sequence[str | None] = ()) -> "FileTable":
        """Read the table at `path` with these options.

        `expected_columns` are names that the file should have, such as the target's: a first row that contains one is
        taken as the header.
        """
        from nearkin._io.read import open_table

        with progress.report_progress(f"Reading {path}"):
            return open_table(path, self.to_file_options(expected_columns))

    def read_chunks(self, path: str | Path, expected_columns: Sequence[str | None] = ()) -> Iterator["FileTable"]:
        """Return an iterator over the table at `path` in chunks of rows. `expected_columns` is as for `read_table`."""
        from nearkin._io.read import open_chunks

        return open_chunks(path, self.to_file_options(expected_columns))

    def parse_row(self, pairs: Sequence[str], schema: "Schema", flag: str = "--set") -> "FileTable":
        """Parse COL=VALUE `pairs` into a one-row table.

        Every source column of `schema` needs exactly one pair; "COL=" gives a missing value. `flag` is the option's
        name, for messages.
        """
        from nearkin._io.read import build_single_row_table

        header_table = build_single_row_table(
            dict.fromkeys(schema.input_names, ""), self.to_file_options(), "The model"
        )
        values: dict[str, str] = {}
        for pair in pairs:
            name, value = split_pair(pair, header_table, flag)
            if name in values:
                raise NearkinError(f"{flag} gives {name!r} twice.")
            values[name] = value
        if absent_names := [column.name for column in schema.source_columns if column.name not in values]:
            name_list = ", ".join(map(repr, absent_names[:12])) + (", ..." if len(absent_names) > 12 else "")
            raise NearkinError(
                f"{flag} gives no value for {name_list}. To leave one unknown, give {flag} '{absent_names[0]}='."
            )
        return build_single_row_table(values, self.to_file_options(), flag)

    def to_file_options(self, expected_columns: Sequence[str | None] = ()) -> "FileOptions":
        """Return these options as `FileOptions`. `expected_columns` is as for `read_table`."""
        from nearkin._io.file_options import FileOptions, parse_date_formats, parse_missing_values

        return FileOptions(
            sheet=self.sheet,
            encoding=self.encoding,
            delimiter=self.delimiter,
            decimal=self.decimal,
            date_order=self.date_order,
            missing=[value for text in self.missing or () for value in parse_missing_values(text)],
            header=self.header,
            cells=self.cells,
            skip=self.skip,
            quotes=self.quotes,
            date_format=parse_date_formats(self.date_format or ()),
            last_year=self.last_year,
            invalid=self.invalid,
            expected_columns=list(filter(None, expected_columns)),
        )

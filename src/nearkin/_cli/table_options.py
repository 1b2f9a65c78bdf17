"""The options that assign roles to a table's columns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from nearkin._cli.option_parsing import parse_column_names, parse_column_values
from nearkin._cli.options import make_option
from nearkin._errors import NearkinError

if TYPE_CHECKING:
    from nearkin._schema.schema import TableOptions
    from nearkin._table.table import RawColumn, Table


@dataclass(frozen=True)
class TableOptionGroup:
    """The options that set the task and the role of each column."""

    task: Annotated[str | None, make_option("--task", metavar="TASK", help="regression or classification.")] = None
    columns: Annotated[list[str] | None, make_option(metavar="A,B", help="Use only these columns.")] = None
    drop: Annotated[list[str] | None, make_option(metavar="A,B", help="Leave these columns out.")] = None
    id: Annotated[str | None, make_option(metavar="COL", help="Labels the neighbours; not a feature.")] = None
    categorical: Annotated[list[str] | None, make_option(metavar="A,B", help="Categories that look like numbers.")] = (
        None
    )
    text: Annotated[list[str] | None, make_option("--text", metavar="A,B", help="Compare these by their words.")] = None
    location: Annotated[
        str | None, make_option(metavar="LAT,LON", help="Two columns in degrees that are one place.")
    ] = None
    cyclic: Annotated[
        list[str] | None, make_option(metavar="COL=PERIOD", help="A column that wraps round: hour=24.")
    ] = None
    time: Annotated[str | None, make_option(metavar="COL", help="Only earlier rows may be a row's neighbours.")] = None
    group: Annotated[str | None, make_option(metavar="COL", help="Estimate the error for groups never seen.")] = None
    sample_weight: Annotated[str | None, make_option(metavar="COL", help="Each row's weight; not a feature.")] = None

    def split_table(self, table: "Table", target: str | None) -> tuple["Table", "RawColumn | None", "RawColumn | None"]:
        """Split `table` into `(X, y, sample weights)`. The last two are None if no such column is named.

        Raises `NearkinError` if the target or the weight column is also given another role.
        """
        y, weights = (None if name is None else table.get_column(name) for name in (target, self.sample_weight))
        non_feature_names = [raw_column.name for raw_column in (y, weights) if raw_column is not None]
        options = self.to_table_options(table)
        columns_by_flag: dict[str, Any] = {
            "--location": options.location,
            "--cyclic": options.cyclic,
            "--time": options.time,
            "--group": options.group,
            "--id": options.id,
            "--columns": options.columns,
            "--drop": options.drop,
            "--text": options.text,
        }
        for flag, value in columns_by_flag.items():
            names = [value] if isinstance(value, str) else value or ()
            if conflict := next((name for name in names if name in non_feature_names), None):
                role = "target" if y is not None and conflict == y.name else "sample weight"
                raise NearkinError(f"{conflict!r} is the {role}, so it cannot also be given to {flag}.")
        return table.drop_columns(*non_feature_names), y, weights

    def to_table_options(self, table: "Table") -> "TableOptions":
        """Return these options as `TableOptions`, with column names spelled as in `table`."""
        from nearkin._schema.schema import TableOptions

        time, group, id_column = (name and table.get_column(name).name for name in (self.time, self.group, self.id))
        return TableOptions(
            categorical=parse_column_names(self.categorical, table),
            location=parse_column_names(self.location and [self.location], table),
            cyclic=parse_column_values(self.cyclic, table, "--cyclic"),
            time=time,
            group=group,
            id=id_column,
            columns=parse_column_names(self.columns, table),
            drop=parse_column_names(self.drop, table),
            text=parse_column_names(self.text, table),
        )

"""A picklable copy of a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._errors import NearkinError
from nearkin._table.table import ParseOptions, Table
from nearkin._table.values import CellType, ColumnValues, TypedValues, VectorValues


@dataclass(frozen=True)
class TableSnapshot:
    """A copy of a table's unparsed columns. Unlike a `Table`, it can be pickled."""

    names: tuple[str, ...]
    values: dict[str, "ColumnValues | VectorValues"]  # By name; omits unreadable columns.
    row_count: int
    has_column_names: bool
    parse_options: ParseOptions

    @classmethod
    def from_table(cls, table: Table, required_names: Collection[str]) -> Self:
        """Copy the columns of `table`. An unreadable column is skipped, but raises if it is in `required_names`."""
        values = {}
        for column_index, name in enumerate(table.names):
            try:
                column = table.fetch_column(column_index)
            except (NearkinError, TypeError):
                if name in required_names:
                    raise
                continue
            values[name] = (
                replace(column, array=column.array.copy()) if isinstance(column, TypedValues | VectorValues) else column
            )
        return cls(
            names=table.names,
            values=values,
            row_count=table.row_count,
            has_column_names=table.has_column_names,
            parse_options=table.parse_options,
        )

    def to_table(self, names: Sequence[str]) -> Table:
        """Return a `Table` of the columns in `names`. A column that the snapshot lacks has only missing cells."""
        missing_column = TypedValues(CellType.NUMBER, np.full(self.row_count, np.nan))
        columns = [self.values.get(name, missing_column) for name in names]
        return Table(
            tuple(names), self.row_count, columns.__getitem__, self.has_column_names, parse_options=self.parse_options
        )

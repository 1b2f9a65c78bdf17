"""Extension of an ordered category with the new levels of added rows."""

from dataclasses import dataclass

import numpy as np

from nearkin._errors import Message, NearkinError
from nearkin._schema.column import Column
from nearkin._schema.types import Ordered
from nearkin._serialization import FloatArray
from nearkin._table.table import RawColumn
from nearkin._table.values import FactorizedValues


@dataclass(frozen=True)
class OrderExtension:
    """An ordered column with more levels, in which the existing levels may have new ranks."""

    column: Column
    new_ranks: FloatArray  # Indexed by old rank; NaN for a level whose label was erased.
    added_ranks: FloatArray  # Rank of each added row in the extended column.

    @classmethod
    def from_raw_column(cls, column: Column, raw_column: RawColumn, row_index: int) -> "OrderExtension":
        """Extend `column` with the level order that the dtype of `raw_column` declares.

        Raises NearkinError unless that order contains the existing levels in their current order. The error cites
        `row_index`, a row whose level `column` lacks.
        """
        if isinstance(raw_column.source, FactorizedValues) and raw_column.source.is_ordered:
            extended, added_ranks = Ordered(column.name).fit(raw_column)
            ranks = {level: float(rank) for rank, level in enumerate(extended.levels)}
            new_ranks = np.array([ranks.get(level, np.nan) for level in column.levels])
            named_ranks = new_ranks[[not level.startswith("\0") for level in column.levels]]
            if not np.isnan(named_ranks).any() and (np.diff(named_ranks) > 0).all():
                return cls(extended, new_ranks, added_ranks)
        problem = Message(
            "is a new level of an ordered category, so its rank is unknown. Give the column as an ordered categorical "
            "or an Enum that lists the model's levels in their order and the new one, or fit the model again."
        )
        raise NearkinError(raw_column.build_message(np.arange(len(raw_column.source)) == row_index, problem))

    def recode_ranks(self, ranks: FloatArray) -> FloatArray:
        """Map old `ranks` to ranks in the extended column. NaN stays NaN."""
        return np.append(self.new_ranks, np.nan)[np.nan_to_num(ranks, nan=-1).astype(np.int64)]

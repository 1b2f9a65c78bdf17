"""The rows that record linkage compares, merged into sorted unique records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import FloatArray, IntArray
from nearkin._unsupervised.linkage.fields import LinkageField


@dataclass(frozen=True)
class UniqueRecords:
    """Equal rows merged into records, sorted by their highest-entropy fields so that similar records are adjacent."""

    fields: list[LinkageField]  # With one code per record.
    offsets: IntArray  # Record i consists of row_indices[offsets[i] : offsets[i + 1]].
    row_indices: IntArray

    @classmethod
    def from_fields(cls, fields: Sequence[LinkageField], row_indices: IntArray, keys: FloatArray) -> Self:
        """Merge the rows in `row_indices` that are equal in all `fields` and in `keys`, shape (n_all_rows, n_keys)."""
        by_entropy = sorted(fields, key=lambda field: field.entropy, reverse=True)
        # Fields without repeats, such as a GUID, go last: sorting by them would not group similar rows.
        by_entropy.sort(key=lambda field: not field.has_repeats)
        columns = [*(field.codes[row_indices] for field in by_entropy), *keys[row_indices].T]
        frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)}).with_row_index("row")
        frame = frame.sort(pl.exclude("row"), maintain_order=True)
        is_first = frame.select(pl.any_horizontal(pl.exclude("row").ne_missing(pl.exclude("row").shift())))
        starts, row_indices = np.flatnonzero(is_first.to_series()), row_indices[frame["row"].to_numpy()]
        return cls(
            [field.take(row_indices[starts]) for field in fields], np.append(starts, len(row_indices)), row_indices
        )

    @cached_property
    def counts(self) -> IntArray:
        """The number of rows in each record."""
        return np.diff(self.offsets)

    @cached_property
    def first_rows(self) -> IntArray:
        """The index of each record's first row."""
        return self.row_indices[self.offsets[:-1]]

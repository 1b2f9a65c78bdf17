"""A partitioned table, in which each partition is a pandas or Polars frame that a worker computes on demand."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
from dask.delayed import Delayed

from nearkin._errors import NearkinError
from nearkin._io.formats.parquet import build_column_mismatch_error
from nearkin._serialization import IntArray
from nearkin._table.frames import to_table
from nearkin._table.table import ParseOptions, Table
from nearkin.distributed import _tasks as tasks

Frame: TypeAlias = pd.DataFrame | pl.DataFrame


@dataclass(frozen=True)
class PartitionSource:
    """The options for parsing a partition's values, and the file name that error messages cite."""

    parse_options: ParseOptions = ParseOptions()  # noqa: RUF009 (frozen)
    file_name: str | None = None

    def to_table(self, frame: Frame, first_row_id: int = 0) -> Table:
        """Return `frame` as a `Table` with these options, whose rows are numbered from `first_row_id`."""
        return replace(
            to_table(frame), parse_options=self.parse_options, file_name=self.file_name, row_offset=first_row_id
        )


@dataclass(frozen=True)
class PartitionedTable:
    """A table as one lazy frame for each partition, with known row counts."""

    frames: list[Delayed]
    row_counts: list[int]
    column_count: int
    source: PartitionSource = PartitionSource()

    @classmethod
    def from_dask_frame(cls, frame: dd.DataFrame) -> Self:
        """Wrap the partitions of `frame`, computing each one once to count its rows and check its columns."""
        frames = to_checked_partitions(frame)
        try:
            return cls(
                frames,
                tasks.compute_tasks([tasks.create_task(len, partition) for partition in frames]),
                len(frame.columns),
            )
        except ValueError as error:
            if "metadata" not in str(error).lower():  # Dask may notice the disagreement first.
                raise
            raise NearkinError(f"The table's partitions disagree in their columns. {error}") from error

    @property
    def row_offsets(self) -> list[int]:
        """The id of the first row of each partition."""
        return np.cumsum([0, *self.row_counts[:-1]]).tolist()

    def map_partitions(self, function: Callable[..., Any], *arguments: Any, name: str | None = None) -> list[Delayed]:
        """Return a task that calls `function(frame, first_row_id, *arguments)` for each non-empty partition."""
        partitions = zip(self.frames, self.row_offsets, self.row_counts, strict=True)
        return [
            tasks.create_task(function, frame, first_row_id, *arguments, name=name)
            for frame, first_row_id, row_count in partitions
            if row_count
        ]

    def sample_rows(self, row_ids: IntArray) -> "TableSample":
        """Fetch the rows with the sorted `row_ids` to the caller.

        A partition adds its first row with a value in any column that its sampled rows leave entirely missing.
        """
        samples = tasks.compute_tasks(self.map_partitions(_sample_partition, tasks.create_constant_task(row_ids)))
        frame = _concatenate_frames([frame for frame, _ in samples])
        row_ids = np.concatenate([sampled_ids for _, sampled_ids in samples])
        table = self.source.to_table(frame)
        return TableSample(
            **{name: getattr(table, name) for name in Table.__dataclass_fields__},
            row_ids=row_ids,
            source_row_count=sum(self.row_counts),
        )


@dataclass(eq=False)
class TableSample(Table):
    """A sample of a larger table. Messages cite the `row_ids` and the row count of the source table."""

    row_ids: IntArray = field(kw_only=True)
    source_row_count: int = field(kw_only=True)

    @property
    def total_row_count(self) -> int:
        return self.source_row_count

    def format_location(self, row_index: int) -> str:
        return super().format_location(int(self.row_ids[row_index]))


def to_checked_partitions(frame: dd.DataFrame) -> list[Delayed]:
    """Return one task for each partition of `frame`, which validates and orders the partition's columns."""
    if not isinstance(frame, dd.DataFrame):
        raise NearkinError(
            f"Expected a Dask DataFrame, not a {type(frame).__name__}. "
            "Make one with dask.dataframe.read_parquet or from_pandas."
        )
    column_names = tuple(frame.columns)
    return [
        tasks.create_task(_check_partition_columns, partition, column_names, partition_index)
        for partition_index, partition in enumerate(frame.to_delayed())
    ]


def _check_partition_columns(frame: pd.DataFrame, column_names: tuple[str, ...], partition_index: int) -> pd.DataFrame:
    """Return `frame` with its columns in the order `column_names`. Raise if it has rows and different columns."""
    if set(frame.columns) != set(column_names) and len(frame):
        raise build_column_mismatch_error(f"partition {partition_index}", frame.columns.tolist(), column_names)
    return frame if tuple(frame.columns) == column_names else frame.reindex(columns=column_names)


def _sample_partition(frame: Frame, first_row_id: int, row_ids: IntArray) -> tuple[Frame, IntArray]:
    """Return the partition's rows that are among the sorted `row_ids`, and their ids.

    For each column that is entirely missing in those rows, the first row that has a value is added.
    """
    row_indices = row_ids[slice(*np.searchsorted(row_ids, [first_row_id, first_row_id + len(frame)]))] - first_row_id
    is_present = frame.notna().to_numpy() if isinstance(frame, pd.DataFrame) else _compute_present_mask(frame)
    is_unrepresented = is_present.any(axis=0) & ~is_present[row_indices].any(axis=0)
    row_indices = np.union1d(row_indices, is_present[:, is_unrepresented].argmax(axis=0))
    return frame.iloc[row_indices] if isinstance(frame, pd.DataFrame) else frame[
        row_indices
    ], row_indices + first_row_id


def _compute_present_mask(frame: pl.DataFrame) -> np.ndarray:
    """Return a mask, shape (n_rows, n_columns), of the cells that are neither null nor NaN."""
    return frame.fill_nan(None).select(pl.all().is_not_null()).to_numpy()


def _concatenate_frames(frames: list[Any]) -> Frame:
    if isinstance(frames[0], pl.DataFrame):
        return pl.concat(frames, how="vertical_relaxed")
    return dd.dispatch.concat(frames, uniform=True, ignore_index=True)

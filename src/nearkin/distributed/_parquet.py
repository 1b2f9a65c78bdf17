"""Parquet data sets as partitioned tables. Workers read and write their own rows; the caller reads only footers."""

import io
import os
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from nearkin._io.file_table import FileTable
from nearkin._io.formats.parquet import ParquetDataset, ParquetSpan, read_spans
from nearkin._runtime.atomic_files import write_atomically
from nearkin._table.table import ParseOptions
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._model_directory import check_worker_path
from nearkin.distributed._partitions import PartitionedTable, PartitionSource

PART_FILE_PATTERN = r"predictions-\d+\.parquet"
MIN_PARTITION_ROWS = 1000  # the minimum when partitions are added only to occupy threads


def is_parquet(path: str) -> bool:
    """Return whether `path` is a directory, or a file that starts with the Parquet magic bytes."""
    if not os.path.isfile(path):
        return os.path.isdir(path)
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def open_parquet(
    path: str, parse_options: ParseOptions, max_partition_cells: int, added_column_count: int = 0
) -> PartitionedTable:
    """Return the Parquet file or directory `path` as lazy partitions of equal size, regardless of file boundaries.

    A partition has at most about `max_partition_cells` cells, counting `added_column_count` columns that the caller
    will append.
    """
    dataset, thread_count = ParquetDataset(path, path), tasks.count_cluster_threads()
    parse_options = FileTable.from_frame(
        pl.DataFrame(schema=dataset.schema), file_name=path, parse_options=parse_options
    ).parse_options
    min_partition_count = 1 + dataset.row_count * (len(dataset.schema) + added_column_count) // max_partition_cells
    # Round up to a multiple of the thread count, unless the partitions would be too small.
    partition_count = max(
        min_partition_count,
        min(-(-min_partition_count // thread_count) * thread_count, dataset.row_count // MIN_PARTITION_ROWS),
    )
    boundaries = [
        dataset.row_count * partition_index // partition_count for partition_index in range(partition_count + 1)
    ]
    frames = [
        tasks.create_task(_read_partition, dataset.get_spans(start, stop), dataset.schema)
        for start, stop in pairwise(boundaries)
    ]
    return PartitionedTable(
        frames, np.diff(boundaries).tolist(), len(dataset.schema), PartitionSource(parse_options, path)
    )


def write_partition(frame: pl.DataFrame, directory: Path, partition_index: int) -> pl.DataFrame:
    """Write `frame` atomically as one Parquet file in `directory`, and return its last column (the flags)."""
    check_worker_path(directory)
    buffer = io.BytesIO()  # If Polars wrote the file itself, it would wrap a disk-full OSError in its own error.
    frame.write_parquet(buffer)
    with write_atomically(directory / f"predictions-{partition_index:06}.parquet") as file:
        file.write(buffer.getbuffer())
    return frame[:, -1:]


def _read_partition(spans: list[ParquetSpan], schema: pl.Schema) -> pl.DataFrame:
    for span in spans:
        check_worker_path(Path(str(span.part.source)))
    return read_spans(spans, schema)

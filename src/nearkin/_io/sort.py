"""External sorting of a table that arrives in chunks. Only the sort keys of all its rows are held in memory."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from nearkin._runtime.atomic_files import create_temporary_directory
from nearkin._serialization import FloatArray

ROW_GROUP_SIZE = 4096  # Reading a slice of a temporary file decodes whole row groups.


def sort_chunks(chunks: Iterable[tuple[pl.DataFrame, FloatArray]]) -> Iterator[pl.DataFrame]:
    """Yield the rows of `chunks`, which are (frame, keys) pairs, by descending key. There must be at least one.

    The sort is stable, and NaN keys come last. No result has more rows than the largest of the frames.
    """
    with create_temporary_directory() as directory:
        sorted_keys = []
        for chunk_index, (frame, keys) in enumerate(chunks):
            order = np.argsort(-keys, kind="stable")
            frame[order].write_parquet(directory / str(chunk_index), compression="lz4", row_group_size=ROW_GROUP_SIZE)
            sorted_keys.append(keys[order])
        row_counts = list(map(len, sorted_keys))
        order, offsets = np.argsort(-np.concatenate(sorted_keys), kind="stable"), np.cumsum([0, *row_counts])
        if not len(order):
            yield frame
        for start in range(0, len(order), block_size := max(1, *row_counts)):
            # Every file is sorted, so each one's rows in a block of the output are consecutive.
            row_indices, inverse = np.unique(order[start : start + block_size], return_inverse=True)
            bounds = np.searchsorted(row_indices, offsets)
            slices = [
                pl.scan_parquet(directory / str(index), glob=False)
                .slice(int(row_indices[bounds[index]] - offsets[index]), row_count)
                .collect()
                for index, row_count in enumerate(np.diff(bounds).tolist())
                if row_count
            ]
            yield pl.concat(slices)[inverse]

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import NearkinError
from nearkin._io.read import open_table
from nearkin._table.table import ParseOptions
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._parquet import open_parquet

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")


def test_workers_read_partition_columns_like_the_local_reader(tmp_path):
    pd.DataFrame({"x": np.arange(30.0), "town": ["a", "b", "c"] * 10}).to_parquet(tmp_path, partition_cols=["town"])
    partitions = open_parquet(str(tmp_path), ParseOptions(), max_partition_cells=16)
    frame = pl.concat(tasks.compute_tasks(partitions.frames))
    assert len(partitions.frames) > 3
    assert frame["town"].to_list() == sorted("abc" * 10)
    assert frame.equals(open_table(tmp_path).display_frame)


def test_workers_verify_checksums(tmp_path):
    path = tmp_path / "a.parquet"
    pd.DataFrame({"x": np.arange(30.0)}).to_parquet(path, write_page_checksum=True, compression=None)
    path.write_bytes(path.read_bytes().replace(np.float64(17).tobytes(), np.float64(7).tobytes()))
    with pytest.raises(NearkinError, match="checksum"):
        tasks.compute_tasks(open_parquet(str(path), ParseOptions(), max_partition_cells=16).frames)

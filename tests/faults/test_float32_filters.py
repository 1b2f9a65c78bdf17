"""A filter compares float32 and float64 values as Polars, pandas and NumPy compare a column with a literal."""

import numpy as np
import polars as pl
import pytest

from nearkin import Filter, KNeighborsRegressor


def find_neighbors(stored, query, among):
    model = KNeighborsRegressor(1).fit(pl.DataFrame({"size": stored}), np.arange(len(stored)))
    row_ids = model.kneighbors({"size": np.array([query])}, 5, return_distance=False, among=among)[0]
    return sorted(row_ids[row_ids >= 0].tolist())


@pytest.mark.parametrize("query_type", [np.float32, np.float64])
@pytest.mark.parametrize("stored_type", [np.float32, np.float64])
def test_filters_match_at_either_precision(stored_type, query_type):
    stored = (np.arange(40) / 10).astype(stored_type)
    for row_id in range(1, 39):
        query = query_type(row_id / 10)
        assert find_neighbors(stored, query, Filter(values={"size": [query]})) == [row_id]
        assert find_neighbors(stored, query, Filter(same=["size"])) == [row_id]
        if stored_type is np.float32:
            assert find_neighbors(stored, query, Filter(within={"size": 0.1})) == [row_id - 1, row_id, row_id + 1]


@pytest.mark.parametrize(
    ("stored", "query"),
    [([2.3, 2.5, 1, 4, 5], 2.30000001), ([2**24, 1, 2, 3, 4], 2**24 + 1), (np.float32([2.3, 1, 2, 3, 4]), 2.300001)],
    ids=["float64", "integers", "float32"],
)
def test_filters_distinguish_close_values(stored, query):
    for among in Filter(values={"size": [query]}), Filter(same=["size"]), Filter(within={"size": 0}):
        assert find_neighbors(stored, query, among) == []

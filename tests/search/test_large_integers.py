"""Integers above 2**53, checked against Python's arbitrary-precision arithmetic."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import NearkinError, NeighborIndex

CONVERTERS = {
    "array": np.array,
    "objects": lambda rows: np.array(rows, object),
    "lists": list,
    "lists with floats": lambda rows: [[time, float(size)] for time, size in rows],
    "pandas": lambda rows: pd.DataFrame(rows, columns=["time", "size"]),
    "polars": lambda rows: pl.DataFrame(rows, ["time", "size"], orient="row"),
}


@pytest.mark.parametrize("offset", [2**53 - 50, 1_800_000_000 * 10**9, -(2**62)])
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_large_offset_changes_no_distance(convert, offset, algorithm):
    points = [[offset + time, size] for time, size in np.random.default_rng(0).integers(300, size=(70, 2)).tolist()]
    rows, queries = points[10:], points[:10]
    index = pickle.loads(pickle.dumps(NeighborIndex(convert(rows), "manhattan", algorithm=algorithm)))
    for query, distances, indices in zip(queries, *index.query(convert(queries), 4), strict=True):
        expected = sorted((abs(a - query[0]) + abs(b - query[1]), row_index) for row_index, (a, b) in enumerate(rows))
        assert list(zip(distances, indices, strict=True)) == expected[:4]


def test_largest_uint64_values_stay_distinct():
    rows = np.array([[2**64 - 1], [2**64 - 2], [2**64 - 9]], np.uint64)
    assert NeighborIndex(rows).query(None, 1)[0].tolist() == [[1], [1], [7]]


def test_query_may_be_a_float_or_far_from_the_rows():
    index = NeighborIndex([[2**60 + 1], [2**60 + 4]])
    assert index.query(np.array([[2.0**60]]), 2)[0].tolist() == [[1, 4]]
    assert index.query([[5], [2**62 + 1]], 1)[0].tolist() == [[2.0**60], [3 * 2.0**60]]
    assert NeighborIndex([[1], [2]]).query([[2**60 + 1]], 1)[0].item() == 2.0**60


def test_dtw_is_invariant_to_a_large_offset():
    rows = np.random.default_rng(0).integers(50, size=(20, 6)) + 100 * np.arange(6)
    np.testing.assert_array_equal(*(NeighborIndex(series, "dtw").query(series, 3) for series in (rows, rows + 2**60)))


def test_exactly_representable_integers_are_accepted_at_any_range():
    assert NeighborIndex([[1], [2], [2**60]]).query(None, 1)[0].tolist() == [[1], [1], [2.0**60]]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: NeighborIndex(pl.DataFrame({"id": [0, 2**60, 2**60 + 1]})), "X .* row 2, column 'id', with more"),
        (lambda: NeighborIndex([[10**40], [10**40 + 1]]), "more digits"),
        (lambda: NeighborIndex([[0], [2**60]]).query([[2**60 + 1]], 1), "Q .* row 0, column 0, with more"),
        (lambda: NeighborIndex([[2**60 + 1], [None]]), "missing value"),
    ],
)
def test_integers_that_would_be_rounded_are_rejected(invalid_call, message):
    with pytest.raises(NearkinError, match=message):
        invalid_call()

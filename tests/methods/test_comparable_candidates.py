"""The vectorised steps that choose comparables agree with their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sales import get_sales_model, make_sales

from nearkin._methods.comparables import candidates
from nearkin._methods.comparables.selection import compute_margins


@pytest.mark.parametrize("width", [1, 2, 16, 70])
def test_first_ranks_match_a_linear_search_when_keys_collide(width):
    # Multiples of 2**20 share a slot in the hash table.
    keys = np.random.default_rng(width).integers(-9, 9, (50, width)) * np.resize([1, 2**20], (50, 1))
    expected = [
        [rank if key == candidates.NO_LABEL else row.index(key) for rank, key in enumerate(row)]
        for row in keys.tolist()
    ]
    assert_array_equal(candidates._find_first_ranks(keys), expected)


def test_margins_do_not_depend_on_duplicates_of_other_queries():
    scores = np.sort(np.random.default_rng(0).random((20, 8)), axis=1)
    scores[:5, 3:], scores[5:10, 4] = np.inf, scores[5:10, 3]
    with_duplicates = np.vstack([scores, np.ones(8)])
    assert_array_equal(compute_margins(scores, 3, scores), compute_margins(with_duplicates, 3, with_duplicates)[:-1])


def test_cached_label_hashes_give_the_same_predictions(monkeypatch):
    model, queries = get_sales_model(), make_sales()[100:].drop("price")
    expected = model.predict(queries)
    assert candidates._LABEL_HASHES
    monkeypatch.setattr(candidates, "_LABEL_HASHES", {})
    monkeypatch.setattr(candidates, "MAX_HASHED_ROWS_PER_NEIGHBOR", 0)
    assert_array_equal(model.predict(queries), expected)
    assert not candidates._LABEL_HASHES

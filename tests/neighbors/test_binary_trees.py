"""`KDTree` and `BallTree`, with scikit-learn's as the oracle."""

import pickle

import numpy as np
import pytest
import sklearn.neighbors

import nearkin.neighbors

ROWS, QUERIES = np.random.default_rng(0).random((2, 200, 2))


def test_every_public_name_of_scikit_learn_is_exported():
    assert all(hasattr(nearkin.neighbors, name) for name in sklearn.neighbors.__all__)
    assert set(sklearn.neighbors.__all__) <= set(nearkin.neighbors.__all__)


@pytest.mark.parametrize(
    ("name", "options", "uses_search"),
    [
        ("KDTree", {}, True),
        ("KDTree", {"metric": "minkowski", "p": 3}, True),
        ("KDTree", {"metric": "chebyshev"}, True),
        ("BallTree", {"metric": "haversine"}, True),
        ("BallTree", {"metric": "seuclidean", "V": np.array([1.0, 4.0])}, True),
        ("BallTree", {"metric": "canberra"}, False),
    ],
)
def test_queries_match_scikit_learn(name, options, uses_search):
    tree, expected = (getattr(library, name)(ROWS, **options) for library in (nearkin.neighbors, sklearn.neighbors))
    tree = pickle.loads(pickle.dumps(tree))
    np.testing.assert_allclose(tree.query(QUERIES, 4), expected.query(QUERIES, 4))
    arguments = QUERIES, np.linspace(0, 0.3, len(QUERIES)), True, False, True
    for arrays, expected_arrays in zip(tree.query_radius(*arguments), expected.query_radius(*arguments), strict=True):
        assert list(map(len, arrays)) == list(map(len, expected_arrays))
        np.testing.assert_allclose(np.concatenate(arrays), np.concatenate(expected_arrays))
    assert ("_sklearn_tree" not in vars(tree)) == uses_search
    np.testing.assert_array_equal(
        tree.two_point_correlation(QUERIES, 0.1), expected.two_point_correlation(QUERIES, 0.1)
    )
    np.testing.assert_array_equal(tree.data, ROWS)


def test_every_public_attribute_is_readable_and_errors_are_scikit_learns():
    tree = nearkin.neighbors.KDTree(ROWS, sample_weight=np.full(200, 2.0))
    assert all(hasattr(tree, name) for name in dir(sklearn.neighbors.KDTree) if name[0] != "_")
    assert tree.sum_weight == 400
    with pytest.raises(ValueError, match="not valid for KDTree"):
        nearkin.neighbors.KDTree(ROWS, metric="haversine")
    with pytest.raises(ValueError, match="less than or equal"):
        tree.query(QUERIES, 201)
    with pytest.raises(ValueError, match="dimension"):
        tree.query(QUERIES[:, :1])

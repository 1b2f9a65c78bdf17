import numpy as np
import oracle
import pytest

from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import TermType
from nearkin._search.searcher import create_searcher

COLUMN_GENERATORS = {
    "number": lambda rng, row_count: rng.normal(5, 2, row_count),
    "category": lambda rng, row_count: rng.zipf(1.5, row_count) % rng.choice([1, 2, 3, 12, 500]),
    "cycle": lambda rng, row_count: rng.uniform(-24, 48, row_count),
    "latitude": lambda rng, row_count: rng.uniform(30, 90, row_count),
    "longitude": lambda rng, row_count: rng.uniform(-180, 180, row_count),
}
COLUMN_LAYOUTS = [
    ["number"] * 3,
    ["number"] * 11,
    ["category"] * 3,
    ["cycle"],
    ["latitude", "longitude"],
    ["number", "category", "latitude", "longitude", "cycle", "category", "number"],
]


def make_search_problem(rng, column_types, p, missing_fraction, row_count=600):
    """Return rows, queries with missing values and unseen levels, a Distance, and the oracle's scaled differences."""
    features = np.column_stack(
        [COLUMN_GENERATORS[column_type](rng, row_count + 30) for column_type in column_types]
    ).astype(float)
    centers, periods = features.mean(axis=0), np.full(len(column_types), 24.0)
    scales = np.array([3000 if column_type == "latitude" else 1 for column_type in column_types])
    factors, spreads = rng.uniform(0.2, 2, len(column_types)) / scales, rng.uniform(0, 2, len(column_types)) * scales
    factors[1:] *= rng.random(len(column_types) - 1) > 0.1
    rows, queries = features[:row_count], features[row_count:]
    rows[rng.random(rows.shape) < missing_fraction] = np.nan
    queries[rng.random(queries.shape) < 0.15] = np.nan
    queries[:6] += 700 * (np.array(column_types) == "category")
    terms = np.array([TermType[column_type.upper()] for column_type in column_types], np.int8)
    differences = factors * oracle.compute_table_differences(queries, rows, column_types, centers, spreads, periods)
    return rows, queries, Distance("minkowski", p, terms, factors, centers, spreads, periods), differences


@pytest.mark.parametrize(
    "p", [1, 1.5, 2, pytest.param(3, marks=pytest.mark.slow), pytest.param(np.inf, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("column_types", COLUMN_LAYOUTS, ids=" ".join)
def test_mixed_column_types_match_the_oracle(column_types, p, algorithm):
    for seed, missing_fraction in enumerate([0, 0.003, 0.2]):
        rows, queries, distance, differences = make_search_problem(
            np.random.default_rng([seed, len(column_types)]), column_types, p, missing_fraction
        )
        searcher = create_searcher(rows, distance, algorithm=algorithm)
        for k in 1, 25:
            oracle.assert_nearest(searcher.find_nearest(queries, k), oracle.compute_norm(differences, p), atol=1e-13)


def test_compute_differences_matches_the_oracle():
    rows, queries, distance, expected = make_search_problem(
        np.random.default_rng(0), COLUMN_LAYOUTS[-1], 2, 0.2, row_count=50
    )
    for query, expected_differences in zip(queries, expected, strict=True):
        np.testing.assert_allclose(distance.compute_differences(query, rows), expected_differences, atol=1e-12)


@pytest.mark.parametrize("k", [1, 9, 300, 1000])
def test_only_eligible_rows_are_returned(k, algorithm):
    rng = np.random.default_rng(k)
    rows, times, groups = rng.integers(30, size=(800, 3)).astype(float), rng.random(800), rng.integers(3, size=800)
    queries, before_times, excluded_groups, radius = rows[:40], times[:40] ** 4, groups[:40], rng.integers(40, size=40)
    searcher = create_searcher(
        rows, Distance.from_metric("euclidean", 3), algorithm=algorithm, times=times, groups=groups
    )
    distance_matrix = oracle.compute_distances(queries, rows)
    constraints = {
        "before_times": (before_times, times < before_times[:, None]),
        "excluded_groups": (excluded_groups, groups != excluded_groups[:, None]),
        "radius": (radius, distance_matrix <= radius[:, None]),
    }
    for names in ["before_times"], ["excluded_groups"], ["radius"], list(constraints):
        actual = searcher.find_nearest(queries, k, **{name: constraints[name][0] for name in names})
        oracle.assert_nearest(actual, distance_matrix, np.all([constraints[name][1] for name in names], axis=0), rtol=0)


def test_cosine_uses_scaled_and_centered_features(algorithm):
    rows, queries, minkowski, _ = make_search_problem(np.random.default_rng(1), COLUMN_LAYOUTS[1], 2, 0.1)
    distance = Distance(
        "cosine", 2, minkowski.terms, minkowski.factors, minkowski.centers, minkowski.spreads, minkowski.periods
    )
    scaled = [np.nan_to_num(minkowski.factors * (features - minkowski.centers)) for features in (queries, rows)]
    oracle.assert_nearest(
        create_searcher(rows, distance, algorithm=algorithm).find_nearest(queries, 5),
        oracle.compute_cosine_distances(*scaled),
    )


def test_empty_searcher_returns_only_padding():
    distances, indices = create_searcher(np.empty((0, 2)), Distance.from_metric("euclidean", 2)).find_nearest(
        np.ones((1, 2)), 2
    )
    assert (distances.tolist(), indices.tolist()) == ([[np.inf] * 2], [[-1] * 2])


def test_invalid_arrays_are_rejected_before_reaching_a_kernel():
    searcher = create_searcher(np.eye(3), Distance.from_metric("euclidean", 3))
    with pytest.raises(ValueError, match="shape"):
        searcher.find_nearest(np.ones((1, 2)), 1)
    with pytest.raises(ValueError, match="shape"):
        searcher.find_nearest(np.eye(3), 1, radius=np.ones(2))
    with pytest.raises(ValueError, match="times"):
        searcher.find_nearest(np.eye(3), 1, before_times=np.ones(3))


def test_small_query_batches_keep_their_constraints(algorithm):
    rng = np.random.default_rng(0)
    rows, times = rng.normal(size=(5000, 6)), rng.random(5000)
    searcher = create_searcher(rows, Distance.from_metric("euclidean", 6), algorithm=algorithm, times=times)
    for query_count in 1, 3, 40, 2:
        queries, before_times = rng.normal(size=(query_count, 6)), rng.random(query_count)
        actual = searcher.find_nearest(queries, 4, before_times=before_times)
        oracle.assert_nearest(actual, oracle.compute_distances(queries, rows), times < before_times[:, None])

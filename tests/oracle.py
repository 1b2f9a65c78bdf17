"""Reference distances and neighbour search in plain NumPy. It imports nothing from nearkin."""

import numpy as np

EARTH_RADIUS_KM = 6371.0088
MINKOWSKI_POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}


def compute_norm(differences, p):
    """Return the p-norm along the last axis, rescaling where the powers would overflow or underflow."""
    magnitudes = np.abs(differences)
    largest = magnitudes.max(axis=-1)
    if p == np.inf:
        return largest
    scale = np.where((largest > 0) & ((largest > 1e30) | (largest < 1e-30) | (p > 8)), largest, 1.0)
    return scale * ((magnitudes / scale[..., None]) ** p).sum(axis=-1) ** (1 / p)


def compute_great_circle_distances(a, b):
    """Return the great-circle distance in km. The last axis of `a` and `b` is (latitude, longitude) in degrees."""
    latitude_term, longitude_term = np.moveaxis(np.sin(np.radians(a - b) / 2) ** 2, -1, 0)
    haversine = latitude_term + np.cos(np.radians(a[..., 0])) * np.cos(np.radians(b[..., 0])) * longitude_term
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.clip(haversine, 0, 1)))


def compute_cosine_distances(queries, rows):
    def normalize_rows(vectors):
        norms = compute_norm(vectors, 2)[:, None]
        return vectors / np.where(norms > 0, norms, np.nan)

    # 1 - cos, in a form that keeps its precision at small angles. A zero vector's distances are all 1.
    return np.nan_to_num(((normalize_rows(queries)[:, None] - normalize_rows(rows)) ** 2).sum(axis=-1) / 2, nan=1.0)


def compute_dtw_distances(queries, rows, window=None):
    length = rows.shape[1]
    cost = np.full((length + 1, length + 1, len(queries), len(rows)), np.inf)
    cost[0, 0] = 0
    for i in range(length):
        for j in range(length):
            if window is None or abs(i - j) <= window:
                min_previous_cost = np.minimum(cost[i, j], np.minimum(cost[i, j + 1], cost[i + 1, j]))
                cost[i + 1, j + 1] = (queries[:, i, None] - rows[:, j]) ** 2 + min_previous_cost
    return np.sqrt(cost[-1, -1])


def compute_distances(queries, rows, metric="euclidean", p=2, window=None):
    """Return the distance from each query to each row, shape (n_queries, n_rows)."""
    queries, rows = np.asarray(queries, np.float64), np.asarray(rows, np.float64)
    if metric == "cosine":
        return compute_cosine_distances(queries, rows)
    if metric == "dtw":
        return compute_dtw_distances(queries, rows, window)
    if metric == "haversine":
        return compute_great_circle_distances(queries[:, None], rows[None])
    return compute_norm(queries[:, None] - rows, MINKOWSKI_POWERS.get(metric, p))


def compute_table_differences(queries, rows, column_types, centers, spreads, periods):
    """Return unscaled per-column differences, shape (n_queries, n_rows, n_columns).

    Each of `column_types` is "number", "category", "cycle", "latitude" or "longitude". A missing number or location
    is replaced by its column's entry in `centers`, and adds the square of that in `spreads` to the squared difference.
    """
    differences = np.zeros((len(queries), len(rows), len(column_types)))
    for j, column_type in enumerate(column_types):
        if column_type == "category":
            differences[..., j] = queries[:, j, None] != rows[:, j]
        elif column_type != "longitude":
            columns = slice(j, j + 2 if column_type == "latitude" else j + 1)
            a, b = queries[:, None, columns], rows[None, :, columns]
            a_missing, b_missing = np.isnan(a).any(axis=-1, keepdims=True), np.isnan(b).any(axis=-1, keepdims=True)
            a, b = np.where(a_missing, centers[columns], a), np.where(b_missing, centers[columns], b)
            difference = compute_great_circle_distances(a, b) if column_type == "latitude" else np.abs(a - b)[..., 0]
            if column_type == "cycle":
                difference = np.minimum(difference % periods[j], periods[j] - difference % periods[j])
            missing_counts = (a_missing.astype(int) + b_missing)[..., 0]
            differences[..., j] = np.hypot(difference, np.sqrt(missing_counts) * spreads[j])
    return differences


def find_nearest(matrix, k, eligible=True):
    """Return (distances, indices) of the `k` smallest eligible entries in each row of the distance `matrix`.

    They are sorted by (distance, index), and padded with (inf, -1).
    """
    matrix = np.pad(np.where(eligible, matrix, np.nan), ((0, 0), (0, k)), constant_values=np.nan)
    indices = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    nearest_distances = np.take_along_axis(matrix, indices, axis=1)
    return np.where(np.isnan(nearest_distances), np.inf, nearest_distances), np.where(
        np.isnan(nearest_distances), -1, indices
    )


def assert_nearest(actual, matrix, eligible=True, rtol=1e-12, atol=0.0):
    """Assert that `actual`, a (distances, indices) pair, holds the nearest neighbours for the distance `matrix`.

    Neighbours may be swapped only if their distances agree within `rtol` and `atol`.
    """
    actual_distances, actual_indices = actual
    expected_distances, expected_indices = find_nearest(matrix, actual_indices.shape[1], eligible)
    is_valid = expected_indices >= 0
    assert (actual_distances.dtype, actual_indices.dtype) == (np.float64, np.int64)
    np.testing.assert_array_equal(actual_indices >= 0, is_valid)
    np.testing.assert_allclose(actual_distances, expected_distances, rtol, atol)
    distances_at_indices = np.take_along_axis(np.where(eligible, matrix, np.nan), actual_indices, axis=1)
    np.testing.assert_allclose(distances_at_indices[is_valid], expected_distances[is_valid], rtol, atol)
    is_increasing = actual_distances[:, 1:] > actual_distances[:, :-1]
    is_ordered_tie = (actual_distances[:, 1:] == actual_distances[:, :-1]) & (
        actual_indices[:, 1:] > actual_indices[:, :-1]
    )
    assert (is_increasing | is_ordered_tie)[is_valid[:, 1:]].all()
    if not rtol and not atol:
        np.testing.assert_array_equal(actual_indices, expected_indices)

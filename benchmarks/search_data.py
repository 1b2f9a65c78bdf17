"""Rows and queries for the search benchmarks, and checks of the search results."""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from embeddings import load_embeddings

ROOT = Path(__file__).parent.parent
TABLES_DIRECTORY = ROOT.parent / "shared" / "data" / "tables"
sys.path.append(str(ROOT / "tests"))

import oracle  # noqa: E402


def generate_rows(distribution: str, row_count: int, column_count: int) -> np.ndarray:
    """Return a reproducible float64 array of shape (row_count, column_count) from the named `distribution`."""
    rng = np.random.default_rng([row_count, column_count])
    match distribution:
        case "uniform" | "sorted":
            return rng.random((row_count, column_count))
        case "gaussian":
            return rng.standard_normal((row_count, column_count))
        case "heavy":
            return rng.standard_t(2, (row_count, column_count))
        case "duplicates":
            return rng.standard_normal((row_count // 100, column_count))[rng.integers(row_count // 100, size=row_count)]
        case "survey":  # Binary values, with a count in every fourth column.
            binary_values = rng.random((row_count, column_count)) < rng.uniform(0.05, 0.5, column_count)
            return np.where(
                np.arange(column_count) % 4 == 3, rng.poisson(1.5, (row_count, column_count)), binary_values
            ).astype(float)
        case "clustered":
            rank = max(2, column_count // 4)
            offsets = rng.standard_normal((row_count, rank)) @ rng.standard_normal((rank, column_count)) / np.sqrt(rank)
            centers = 2 * rng.standard_normal((32, column_count))
            return (
                centers[rng.integers(32, size=row_count)]
                + offsets
                + 0.05 * rng.standard_normal((row_count, column_count))
            )
        case "factors":  # Six latent factors of decreasing strength, plus noise.
            loadings = rng.standard_normal((6, column_count)) / np.arange(1, 7)[:, None] ** 0.5
            noise = 0.15 * rng.standard_normal((row_count, column_count))
            return rng.standard_normal((row_count, 6)) @ loadings + noise
        case "walks":  # Each row is a random walk, as a spectrum or a price history nearly is.
            return rng.standard_normal((row_count, column_count)).cumsum(axis=1)
        case "equicorrelated":  # Every two columns have a correlation of 0.9.
            return 3 * rng.standard_normal((row_count, 1)) + rng.standard_normal((row_count, column_count))
    raise KeyError(distribution)


def load_table_rows(name: str) -> np.ndarray:
    """Return the public table `name`, shuffled, with numeric columns standardised and categories one-hot encoded."""
    entry = next(
        candidate
        for candidate in json.loads((TABLES_DIRECTORY / "manifest.json").read_text())
        if candidate["name"] == name
    )
    table = pl.read_csv(TABLES_DIRECTORY / entry["file"], infer_schema_length=None).drop(
        entry["target"], *entry["drop"]
    )
    numeric_values = table.select(pl.selectors.numeric()).to_numpy().astype(float)
    standard_deviations = np.nanstd(numeric_values, axis=0)
    blocks = [
        np.nan_to_num(
            (numeric_values - np.nanmean(numeric_values, axis=0))
            / np.where(standard_deviations > 0, standard_deviations, 1)
        )
    ]
    if (text := table.select(pl.selectors.string())).width:
        blocks.append(text.to_dummies().to_numpy())
    return np.random.default_rng(0).permutation(np.hstack(blocks))


def load_workload(
    data_name: str, row_count: int, query_count: int, column_count: int, dtype: str, metric: str = "euclidean"
):
    """Return (rows, queries), or None for a public table that is absent.

    `data_name` is a distribution of `generate_rows`, or, if `row_count` is 0, a public table or "sentences".
    """
    if data_name == "sentences":
        data = load_embeddings()
        return data[query_count:].astype(dtype), data[:query_count].astype(dtype)
    if not row_count and not TABLES_DIRECTORY.exists():
        print(f"Left out {data_name}, which needs {TABLES_DIRECTORY}.", file=sys.stderr)
        return None
    data = generate_rows(data_name, row_count + query_count, column_count) if row_count else load_table_rows(data_name)
    if metric == "haversine":
        data = (data - data.min(axis=0)) / np.ptp(data, axis=0) * [140, 360] - [70, 180]
    rows = data[query_count:][np.argsort(data[query_count:, 0])] if data_name == "sorted" else data[query_count:]
    return np.ascontiguousarray(rows, dtype), np.ascontiguousarray(data[:query_count], dtype)


def check_neighbors(neighbors, rows: np.ndarray, queries: np.ndarray, metric: str, radius: float | None = None) -> None:
    """Assert that `neighbors`, a (distances, indices) pair, matches the NumPy oracle for up to 16 of `queries`."""
    for query_index in np.unique(np.linspace(0, len(queries) - 1, min(16, 1 + 10_000_000 // rows.size)).astype(int)):
        chunks = np.array_split(rows, 1 + rows.size // 100_000)
        expected_distances = np.hstack(
            [oracle.compute_distances(queries[query_index, None], chunk, metric) for chunk in chunks]
        )
        distances, indices = (array[query_index] for array in neighbors)
        candidates = np.flatnonzero(expected_distances <= (radius or distances[-1] * (1 + 1e-6) + 1e-12))
        assert len(candidates) >= len(indices)
        assert not radius or len(candidates) == len(indices)
        assert np.isin(indices, candidates).all()
        oracle.assert_nearest(
            (distances[None], candidates.searchsorted(indices)[None]), expected_distances[:, candidates], atol=1e-11
        )


def compute_agreement(distances: np.ndarray, peer_indices: np.ndarray, rows: np.ndarray, queries: np.ndarray) -> float:
    """Return the fraction of queries whose Euclidean k-th neighbour distance is the same for a peer as for nearkin.

    `distances` is nearkin's result. Raises AssertionError if a peer's k-th neighbour is nearer.
    """
    peer_distances = np.max(
        [oracle.compute_norm(rows[column].astype(float) - queries, 2) for column in peer_indices.T], axis=0
    )
    assert (distances[:, -1] <= peer_distances * (1 + 1e-12)).all()
    return float(np.mean(peer_distances <= distances[:, -1] * (1 + 1e-12)))

"""Extraction of each prediction's highest-weighted neighbors from the votes, batch by batch."""

from functools import partial

import numpy as np
import polars as pl

from nearkin._core.predictions import VoteReducer
from nearkin._core.predictor import Vote
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.unique_rows import ROW_COUNT, TOTAL_WEIGHT, UniqueRows


def create_top_neighbors_reducer(n_neighbors: int, *, has_labels: bool) -> VoteReducer:
    """Return a reducer to a structured array (n_queries, `n_neighbors`) of the rows with the largest absolute weights.

    They are the first rows of the explanation, with the same weights. The fields are "row_id" (-1 for no row), "weight"
    (NaN for no row) and, with `has_labels`, "label".
    """
    dtype = np.dtype([("row_id", np.int64), ("weight", np.float64), *([("label", object)] if has_labels else [])])
    return VoteReducer(partial(_find_top_neighbors, n_neighbors, dtype), np.dtype((dtype, (n_neighbors,))))


def build_neighbor_columns(top_neighbors: np.ndarray) -> dict[str, pl.Series]:
    """Return the output columns for the reducer's result, with nulls where a prediction has fewer neighbors."""
    columns = {}
    for rank, neighbors in enumerate(top_neighbors.T, 1):
        name = f"neighbour_{rank}"
        columns[name] = pl.Series(neighbors["row_id"]).replace(-1, None)
        if "label" in neighbors.dtype.names:
            columns[f"{name}_id"] = pl.Series(neighbors["label"].tolist(), dtype=pl.String)
        columns[f"{name}_weight"] = pl.Series(neighbors["weight"], nan_to_null=True)
    return columns


def _find_top_neighbors(n_neighbors: int, dtype: np.dtype[np.void], batch: NeighborBatch, vote: Vote) -> np.ndarray:
    """Return each query's `n_neighbors` stored rows of largest absolute weight, as a structured array of `dtype`.

    See `create_top_neighbors_reducer` for the fields.
    """
    rows, neighbors, query_count = batch.unique_rows.rows, vote.neighbors, len(vote.weights)
    # One extra member, because one may be the query's own row.
    members = _find_top_weighted_members(batch.unique_rows, neighbors.indices, n_neighbors + 1)
    unique_weights = (
        _sum_weights_over_spaces(neighbors.indices, vote.weights) if len(batch.neighbors) > 1 else vote.weights
    )
    total_weights = np.where(neighbors.indices < 0, 1, neighbors.stats[:, :, TOTAL_WEIGHT])[:, :, None]
    weights = np.where(members < 0, 0, unique_weights[:, :, None] * (rows.weights[members] / total_weights)).reshape(
        query_count, -1
    )
    members = members.reshape(query_count, -1)
    if (own_row_ids := batch.queries.constraints.own_row_ids) is not None:
        weights[rows.row_ids[members] == own_row_ids[:, None]] = 0
    # This perturbation breaks ties as a stable sort would, but is faster.
    tie_breaker = 1 - 1e-14 * np.arange(weights.shape[1])
    order = np.argsort(np.abs(weights) * -tie_breaker, axis=1)[:, :n_neighbors]
    weights, members = np.take_along_axis(weights, order, 1), np.take_along_axis(members, order, 1)
    top_neighbors = np.empty((query_count, n_neighbors), dtype)  # An object field starts as None.
    top_neighbors["row_id"], top_neighbors["weight"] = -1, np.nan
    filled_view, has_weight = top_neighbors[:, : order.shape[1]], weights != 0
    filled_view["row_id"] = np.where(has_weight, rows.row_ids[members], -1)
    filled_view["weight"] = np.where(has_weight, weights, np.nan)
    if "label" in (dtype.names or ()) and rows.row_labels is not None:
        filled_view["label"] = np.where(has_weight, rows.row_labels[members], np.array(None))
    return top_neighbors


def _sum_weights_over_spaces(indices: IntArray, weights: FloatArray) -> FloatArray:
    """Return `weights` with each unique row's total at one of its occurrences in `indices`, and 0 at the others.

    Both have shape (n_queries, n_neighbors). A unique row occurs once for each metric space that found it.
    """
    order = np.argsort(indices, axis=1) + indices.shape[1] * np.arange(len(indices))[:, None]
    starts = np.flatnonzero(np.diff(indices.take(order), axis=1, prepend=-2))
    summed = np.zeros(weights.size)
    summed[order.take(starts)] = np.add.reduceat(weights.take(order.ravel()), starts)
    return summed.reshape(weights.shape)


def _find_top_weighted_members(unique: UniqueRows, indices: IntArray, max_members: int) -> IntArray:
    """Return the row indices of the highest-weighted members of each unique row in `indices`, padded with -1.

    `indices` has shape (n_queries, n_neighbors), and the result a third axis of length at most `max_members`.
    """
    is_merged = (indices >= 0) & (unique.stats[indices, ROW_COUNT] > 1)
    merged_indices, inverse = np.unique(indices[is_merged], return_inverse=True)
    row_indices, member_owners = unique.get_members(merged_indices)
    row_indices = row_indices[
        np.lexsort((unique.rows.row_ids[row_indices], -unique.rows.weights[row_indices], member_owners))
    ]
    ranks = np.arange(len(member_owners)) - np.searchsorted(member_owners, member_owners)
    table, is_kept = np.full((len(merged_indices), min(max_members, ranks.max(initial=0) + 1)), -1), ranks < max_members
    table[member_owners[is_kept], ranks[is_kept]] = row_indices[is_kept]
    members = np.full((*indices.shape, table.shape[1]), -1)
    members[:, :, 0] = np.where(indices < 0, -1, unique.first_row_indices[indices])
    members[is_merged] = table[inverse]
    return members

"""The neighbors that `kneighbors` reports."""

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import VoteReducer
from nearkin._core.predictor import Vote
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.neighbor_index import NeighborBatch

NEIGHBOR_DTYPE = np.dtype([("distance", np.float64), ("row_id", np.int64)])


def find_neighbors(model: Model, queries: Queries, k: int) -> tuple[FloatArray, IntArray]:
    """Return the ascending distances and the IDs `(n_queries, k)` of the `k` nearest rows, padded with inf and -1.

    If the model's vote selects `k` neighbors, as with comparables, the rows are those that it selects.
    """
    if not model.predictor.traits.selects_neighbors or k != model.n_neighbors:
        return model.store.find_nearest_rows(model.predictor.embedding, model.fill_missing_times(queries), k)

    def list_neighbors(batch: NeighborBatch, vote: Vote) -> np.ndarray:
        (distances, indices, _), unique_rows = vote.neighbors, batch.unique_rows
        neighbors = np.full((len(indices), k), np.array((np.inf, -1), NEIGHBOR_DTYPE))
        found = neighbors[:, : indices.shape[1]]
        found["distance"] = distances
        found["row_id"] = np.where(indices < 0, -1, unique_rows.rows.row_ids[unique_rows.first_row_indices[indices]])
        return neighbors

    reducer = VoteReducer(list_neighbors, np.dtype((NEIGHBOR_DTYPE, (k,))))
    neighbors = model.predict_queries(queries, reducer).reduced_votes
    assert neighbors is not None
    return neighbors["distance"].copy(), neighbors["row_id"].copy()

"""The rows that a query's comparables are chosen from.

An entity, such as a property, is the set of rows that share a label in the `id` column. A row without a label is an
entity of its own. The comparables are distinct entities, and none is the query's own.
"""

from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from nearkin._runtime.jit import kernel
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.unique_rows import Neighbors, UniqueRows

NO_LABEL = hash("")
# A row is tapered once another row of its entity is farther by less than this fraction of the distance between them.
ENTITY_TAPER_MARGIN = 0.1
MAX_HASHED_ROWS_PER_NEIGHBOR = 100  # so that one query of a large table does not hash every label

# Not an attribute of the rows, because they may be pickled, and another process has other hashes.
_LABEL_HASHES: WeakKeyDictionary[UniqueRows, IntArray] = WeakKeyDictionary()


class Candidates(NamedTuple):
    """Each query's nearest rows of entities other than its own, by ascending distance."""

    neighbors: Neighbors
    entity_keys: IntArray | None  # (n_queries, n_neighbors): hashes of the labels; None without an `id` column

    @classmethod
    def from_batch(cls, batch: NeighborBatch, space: int) -> Self:
        """Return the neighbours in `batch.neighbors[space]`, without those that have their query's label."""
        neighbors, row_labels = batch.neighbors[space], batch.unique_rows.rows.row_labels
        if row_labels is None:
            return cls(neighbors, None)
        keys = _get_label_hashes(batch.unique_rows, neighbors.indices)
        keys[neighbors.indices < 0] = NO_LABEL
        if (subject_labels := batch.queries.constraints.subject_labels) is None:
            return cls(neighbors, keys)
        if (is_kept := (keys != _hash_labels(subject_labels)[:, None]) | (keys == NO_LABEL)).all():
            return cls(neighbors, keys)
        ranks = _find_kept_ranks(is_kept)
        return cls(take_ranks(neighbors, ranks), np.where(ranks < 0, NO_LABEL, np.take_along_axis(keys, ranks, 1)))

    def select_entities(self, count: int, stored_points: np.ndarray) -> tuple[Neighbors, FloatArray]:
        """Return the nearest row of each of the `count` nearest entities, and a taper in (0, 1] for each.

        `neighbors.indices` refers to the coordinates `stored_points`.
        """
        all_ranks = np.arange(self.neighbors.indices.shape[1])
        first_ranks = all_ranks if self.entity_keys is None else _find_first_ranks(self.entity_keys)
        if (is_first := first_ranks == all_ranks).all():
            entities = self.neighbors.take_nearest(count)
            return entities, np.ones(entities.indices.shape)
        ranks = _find_kept_ranks(is_first)[:, :count]
        # An entity's nearest row is tapered to 0 as another of its rows replaces it.
        (distances, indices, _), tapers = self.neighbors, np.ones(is_first.shape)
        other = np.nonzero(~is_first)
        own = other[0], first_ranks[other]
        gaps = distances[other] - distances[own]
        widths = ENTITY_TAPER_MARGIN * np.linalg.norm(
            stored_points[indices[other]] - stored_points[indices[own]], axis=1
        )
        np.minimum.at(tapers, own, np.divide(gaps, widths, out=np.ones(len(gaps)), where=gaps > 0))
        return take_ranks(self.neighbors, ranks), np.take_along_axis(tapers, ranks, 1)


def _hash_labels(labels: np.ndarray) -> IntArray:
    """Return the hash of each string in `labels`. Hashes are comparable only within one process."""
    return np.fromiter(map(hash, labels.ravel().tolist()), np.int64, labels.size).reshape(labels.shape)


def _get_label_hashes(unique_rows: UniqueRows, indices: IntArray) -> IntArray:
    """Return the label hashes of the unique rows at `indices`. A large batch hashes every row once, and caches that."""
    labels, row_indices = unique_rows.rows.row_labels, unique_rows.first_row_indices
    assert labels is not None
    if (hashes := _LABEL_HASHES.get(unique_rows)) is None:
        if indices.size * MAX_HASHED_ROWS_PER_NEIGHBOR < len(row_indices):
            return _hash_labels(labels[row_indices[indices]])
        hashes = _LABEL_HASHES[unique_rows] = _hash_labels(labels[row_indices])
    return hashes.take(indices)


@kernel
def _find_first_ranks(keys: IntArray) -> IntArray:
    """Return the column index of each key's first occurrence in its row of `keys`; its own for `NO_LABEL`."""
    slot_count = 1
    while slot_count < 4 * keys.shape[1]:
        slot_count *= 2
    first_ranks, table = np.empty(keys.shape, np.int64), np.empty(slot_count, np.int64)  # open addressing
    for query in range(len(keys)):
        table.fill(-1)
        for rank in range(keys.shape[1]):
            key = keys[query, rank]
            slot = key & (slot_count - 1)
            while table[slot] >= 0 and keys[query, table[slot]] != key:
                slot = (slot + 1) & (slot_count - 1)
            if table[slot] < 0 or key == NO_LABEL:
                table[slot] = rank
            first_ranks[query, rank] = table[slot]
    return first_ranks


def _find_kept_ranks(is_kept: BoolArray) -> IntArray:
    """Return the column indices where each row of `is_kept` is True, padded with -1 to the same shape."""
    ranks, columns = np.full(is_kept.shape, -1), np.arange(is_kept.shape[1])
    ranks[columns < is_kept.sum(axis=1, keepdims=True)] = np.broadcast_to(columns, is_kept.shape)[is_kept]
    return ranks


def take_ranks(neighbors: Neighbors, ranks: IntArray) -> Neighbors:
    """Return each query's neighbours at `ranks` `(n_queries, n_ranks)`, with padding where a rank is -1."""
    flat_indices, is_padding = np.arange(len(ranks))[:, None] * neighbors.indices.shape[1] + ranks, ranks < 0
    distances, indices, stats = (
        values.reshape(neighbors.indices.size, *values.shape[2:]).take(flat_indices, axis=0) for values in neighbors
    )
    distances[is_padding], indices[is_padding], stats[is_padding] = np.inf, -1, 0
    return Neighbors(distances, indices, stats)

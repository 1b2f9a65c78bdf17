"""Prediction of one column from the others by a weighted vote of donors, the nearest rows that have a value in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np

from nearkin._methods.knn.voting import compute_votes
from nearkin._search.duplicates import find_duplicates
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.conditions import Conditions, RowIdCondition
from nearkin._store.constraints import Queries
from nearkin._store.embedding import Embedding
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.row_store import RowStore
from nearkin._store.unique_rows import TARGET_MEAN
from nearkin._unsupervised.column_relations import ColumnCoordinates, ColumnEmbedding, sample_indices
from nearkin._unsupervised.standardization import Standardizer

DONOR_COUNT = 40
_MAX_TIED_NEIGHBORS = 150  # The search for tied neighbors stops once it has more unique rows than this.


def get_filtered_columns(conditions: Conditions) -> list[int]:
    """Return the indices of the columns that `conditions` read."""
    return [condition.column_index for condition in conditions if not isinstance(condition, RowIdCondition)]


@dataclass(frozen=True)
class ColumnDonors:
    """The rows that have a value in the target column, in a store whose targets are those values.

    The column is set to NaN in the stored features, unless a filter reads it, so that otherwise equal rows merge.
    """

    standardizer: Standardizer
    store: RowStore
    values: FloatArray  # (n_donors, span length) encoded values of the target column
    # For a cyclic column or location, the distinct standardized values, which the store's targets index; else None.
    target_points: FloatArray | None

    @classmethod
    def from_store(
        cls, store: RowStore, standardizer: Standardizer, max_rows: int, conditions: Conditions = ()
    ) -> Self:
        """Build the donors for the column of `standardizer` from a random sample of at most `max_rows` rows.

        With `conditions`, all rows are used, since a filter may leave few for each query.
        """
        has_value = ~np.isnan(store.rows.features[:, standardizer.span]).any(axis=1)
        rows = store.rows.take(sample_indices(np.flatnonzero(has_value), store.row_count if conditions else max_rows))
        values, target_points = rows.features[:, standardizer.span].copy(), None
        if not any(
            standardizer.span.start <= column_index < standardizer.span.stop
            for column_index in get_filtered_columns(conditions)
        ):
            rows.features[:, standardizer.span] = np.nan
        if standardizer.is_categorical:
            targets = values[:, 0]
        elif standardizer.output_count == 1:
            targets = standardizer(values)[:, 0]
        else:
            targets, first_rows = find_duplicates(values)
            target_points = standardizer(values[first_rows])
        schema = (
            replace(store.schema, time_index=None)
            if store.schema.time_index == standardizer.span.start
            else store.schema
        )
        class_count = int(targets.max()) + 1 if standardizer.is_categorical or target_points is not None else 0
        rows = replace(rows, targets=targets.astype(np.float64))
        return cls(standardizer, store.with_rows(rows, schema=schema, class_count=class_count), values, target_points)

    def get_outputs(self, targets: FloatArray) -> FloatArray:
        """Map the store's `targets` to level codes or standardized values, adding a last axis of outputs."""
        return targets[..., None] if self.target_points is None else self.target_points[targets.astype(np.int64)]


@dataclass(frozen=True)
class DonorVotes:
    """The nearest donors of a batch of queries, and their vote weights."""

    batch: NeighborBatch
    weights: FloatArray  # (n_queries, n_neighbors); each row sums to 1, or to 0 if the query has no donor
    outputs: FloatArray  # (n_queries, n_neighbors, n_outputs) level code or standardized value
    adjustments: FloatArray  # (n_queries, n_neighbors, n_outputs) query's linear prediction minus the donor's

    @property
    def has_donor(self) -> BoolArray:
        """Whether each query has at least one donor, shape (n_queries,)."""
        return self.batch.neighbors[0].indices[:, 0] >= 0

    @property
    def row_indices(self) -> IntArray:
        """Each donor's index in the donor store (the first of equal rows), shape (n_queries, n_neighbors)."""
        return self.batch.unique_rows.first_row_indices[self.batch.neighbors[0].indices]

    @property
    def linear_predictions(self) -> FloatArray:
        """The standardized linear prediction of each query, shape (n_queries, n_outputs)."""
        return cast(ColumnCoordinates, self.batch.embedded_queries).linear_predictions

    def get_adjusted_outputs(self, adjustment_fraction: float) -> FloatArray:
        """Return the donors' outputs, shifted by `adjustment_fraction` of the difference in linear prediction."""
        return self.outputs + adjustment_fraction * self.adjustments

    def compute_weighted_mean(self, values: FloatArray) -> FloatArray:
        """Average `values`, shape (n_queries, n_neighbors, n_outputs), over the neighbors with the vote weights."""
        return np.einsum("qs,qso->qo", self.weights, values)

    def compute_level_weights(self) -> FloatArray:
        """Return, for each donor, the total weight of its query's donors with the same level, shaped like `weights`."""
        levels = self.outputs[:, :, 0].astype(np.int64)
        keys = levels + (levels.max() + 1) * np.arange(len(levels))[:, None]
        group_indices = np.unique(keys.ravel(), return_inverse=True)[1]
        return np.bincount(group_indices, self.weights.ravel()).astype(np.float64)[group_indices].reshape(levels.shape)


@dataclass(frozen=True)
class ColumnModel:
    """A nearest-neighbor model of one column, in which a donor at distance d has weight (1 + d²) ** -decay_exponent.

    A donor's value is shifted by `adjustment_fraction` of the difference between the query's linear prediction and its
    own.
    """

    embedding: ColumnEmbedding
    decay_exponent: float = 2.0
    adjustment_fraction: float = 0.0

    def query_donors(
        self,
        donors: ColumnDonors,
        queries: Queries,
        callback: Callable[[IntArray, DonorVotes], None],
        embedding: Embedding | None = None,
    ) -> None:
        """Find each query's nearest donors, and call `callback(query_indices, votes)` for each batch.

        The callback may run in several threads. A query may be passed again with more neighbors, and the later votes
        replace the earlier ones. `embedding` overrides `self.embedding`.
        """

        def handle_batch(query_indices: IntArray, batch: NeighborBatch) -> BoolArray:
            neighbors = batch.neighbors[0]
            inverse_weights = np.minimum(1 + neighbors.distances**2, 1e20) ** self.decay_exponent
            _, weights, is_complete = compute_votes(
                neighbors._replace(distances=inverse_weights),
                [DONOR_COUNT],
                weighting="distance",
                share_ties=True,
                class_count=0,
            )
            query_predictions = cast(ColumnCoordinates, batch.embedded_queries).linear_predictions
            donor_predictions = cast(ColumnCoordinates, batch.embedded_rows).linear_predictions[neighbors.indices]
            callback(
                query_indices,
                DonorVotes(
                    batch,
                    weights,
                    donors.get_outputs(neighbors.stats[..., TARGET_MEAN]),
                    query_predictions[:, None] - donor_predictions,
                ),
            )
            return is_complete | (neighbors.indices.shape[1] > _MAX_TIED_NEIGHBORS)

        donors.store.get_index(embedding or self.embedding).search_until_enough(
            queries, handle_batch, [DONOR_COUNT + 2]
        )

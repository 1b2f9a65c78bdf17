"""The interface of the prediction methods: an embedding to search, and a rule that weights the neighbors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from nearkin._core.backtest import ForecastErrors
from nearkin._serialization import BoolArray, FloatArray, IntArray, State
from nearkin._store.embedding import Embedding
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.records import StoredRows
from nearkin._store.unique_rows import TARGET_MEAN, Neighbors


class NearMatches(NamedTuple):
    """The neighbors that partly count as exact matches, so that a prediction has no step at a stored row."""

    degrees: FloatArray  # (n_queries, n_neighbors): 1 for an exact match, falling to 0 with distance
    adjusted_targets: FloatArray  # (n_queries, n_neighbors, n_outputs)


@dataclass
class Vote:
    """The neighbor weights and predictions for a batch of queries.

    values = sum(weights * (targets + target_adjustments)) + sum(shared_adjustments.values())
    """

    neighbors: Neighbors  # concatenated over the metric spaces, so a unique row may appear more than once
    weights: FloatArray  # (n_queries, n_neighbors); each row sums to 1, or is all 0 without a neighbor
    values: FloatArray  # (n_queries, 1) predictions or (n_queries, n_classes) probabilities; NaN without a neighbor
    has_enough_neighbors: BoolArray  # (n_queries,); False where the search must be repeated with more neighbors
    # (n_queries, n_neighbors), for regression: each neighbor's adjustments, summed over the columns
    target_adjustments: FloatArray | None = None
    # (n_queries, n_neighbors), for regression by comparables: each neighbor's gross adjustment, in the target's units
    gross_adjustments: FloatArray | None = None
    # (n_queries, n_outputs) by name: the adjustments that apply equally to all of a query's neighbors
    shared_adjustments: dict[str, FloatArray] = field(default_factory=dict)
    # (n_queries,), for regression by comparables: the mean absolute deviation of all the candidates' adjusted targets
    candidate_deviations: FloatArray | None = None
    near_matches: NearMatches | None = None  # if None, only exact matches get extra weight


class PredictorTraits(NamedTuple):
    """The properties of a predictor that do not depend on a query."""

    kind: str  # its name in a model file and a summary
    adjusts_targets: bool  # whether adjustments may be added to the neighbors' targets
    merges_duplicates: bool  # whether rows with equal features may be merged into one unique row
    is_bounded_by_targets: bool = False  # whether a prediction is always within the range of the targets
    space_weights: Sequence[float] = (1.0,)  # of the embedding's first metric spaces, in the distance; they sum to 1
    grid_columns: IntArray | None = None  # for comparables: the first column of each adjusted feature group
    # Whether the vote selects a few of the rows found, no two with the same label and none with the query's.
    selects_neighbors: bool = False


class NeighborPredictor(Protocol):
    """An embedding to search, and the rule that turns the neighbors into a prediction."""

    @property
    def traits(self) -> PredictorTraits: ...

    @property
    def embedding(self) -> Embedding: ...

    @property
    def neighbor_counts(self) -> Sequence[int]:
        """The number of unique rows to search for at first, for each metric space.

        The search is repeated with more wherever `Vote.has_enough_neighbors` is False.
        """

    @property
    def importances(self) -> FloatArray:
        """The importance of each column, of shape (n_columns,), summing to 1."""

    def compute_vote(self, batch: NeighborBatch) -> Vote:
        """Return the neighbor weights and the prediction for each query of `batch`.

        It must be thread-safe, and a query's result must not depend on the other queries of the batch.
        """

    def compute_distance_contributions(self, query_features: FloatArray, row_features: FloatArray) -> FloatArray:
        """Return each column's contribution to the distance from one query to each row, as (n_rows, n_columns).

        `query_features` has shape (n_columns,). Contributions are non-negative, and only their ratios within a row are
        meaningful.
        """

    def compute_adjustments(self, query_features: FloatArray, rows: StoredRows) -> FloatArray | None:
        """Return what each column adds to each row's target for one query, as (n_rows, n_columns, n_outputs).

        Return None if the predictor makes no adjustments by column.
        """

    def find_unlearned_levels(self, features: FloatArray) -> BoolArray:
        """Return a mask (n_rows, n_columns) of the category levels in `features` that have no fitted parameters."""

    def estimate_forecast_errors(self, rows: StoredRows, time_column: int) -> ForecastErrors:
        """Estimate how a regressor's error grows with the forecast horizon after `rows`."""

    def describe_settings(self) -> State:
        """Return the settings as a JSON-serializable dict, for the model summary."""

    def to_state(self) -> State:
        """Return the state that the class's `from_state(state, schema, class_count)` reads."""


def average_targets(neighbors: Neighbors, weights: FloatArray, class_count: int) -> FloatArray:
    """Return the weighted mean of the neighbors' targets, or the total weight of each class.

    `weights` has shape (n_queries, n_neighbors), and each row sums to 1. The result has shape (n_queries, max(1,
    class_count)), and is NaN for a query without a neighbor.
    """
    targets, query_count = neighbors.stats[:, :, TARGET_MEAN], len(weights)
    if class_count:
        bins = targets.astype(np.int64) + class_count * np.arange(query_count)[:, None]
        values = np.bincount(bins.ravel(), weights.ravel(), query_count * class_count).reshape(query_count, class_count)
    else:
        values = np.einsum("qn,qn->q", weights, targets)[:, None]
    return np.where(neighbors.indices[:, :1] < 0, np.nan, values)

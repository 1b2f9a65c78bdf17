"""The classic kNN predictor: a fixed distance on the encoded features, and a vote of the `k` nearest rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._core.backtest import ForecastErrors, LevelSeries
from nearkin._core.predictor import PredictorTraits, Vote
from nearkin._methods.knn.tie_breaking import resolve_class_ties
from nearkin._methods.knn.voting import TIE_BREAKS, WEIGHTINGS, compute_votes
from nearkin._schema.schema import Schema
from nearkin._search.metrics.exact_distance import TermType
from nearkin._serialization import BoolArray, FloatArray, State, require_valid_entry
from nearkin._store.metric import ColumnMetric
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.records import StoredRows

DISTANCE_TIE_RULES = ("share", "first")


@dataclass(frozen=True)
class KNNPredictor:
    """A `NeighborPredictor` with a user-specified metric, `k` and weighting. It never adjusts targets."""

    metric: ColumnMetric
    k: int
    weighting: str = "uniform"  # one of WEIGHTINGS
    ties: str = "share"  # for rows tied at the k-th distance: one of DISTANCE_TIE_RULES
    tie_break: str = "nearest"  # for classes tied in the vote: one of TIE_BREAKS

    @property
    def traits(self) -> PredictorTraits:
        return PredictorTraits(
            kind="classic", adjusts_targets=False, merges_duplicates=self.ties == "share", is_bounded_by_targets=True
        )

    @property
    def embedding(self) -> ColumnMetric:
        return self.metric

    @property
    def neighbor_counts(self) -> list[int]:
        # One extra neighbour shows where a tie ends; a few more avoid most repeated searches.
        return [self.k + 2 + self.k // 8]

    @property
    def importances(self) -> FloatArray:
        """Each column's fraction of the total scaled and weighted variance, of shape `(n_columns,)`."""
        distance = self.metric.distance
        scaled_spreads = distance.factors * np.where(distance.terms == TermType.CATEGORY, 0.5, distance.spreads)
        scaled_spreads[distance.terms == TermType.LONGITUDE] = 0
        variances = (scaled_spreads / (scaled_spreads.max() or 1)) ** 2
        return variances / (variances.sum() or 1)

    def compute_vote(self, batch: NeighborBatch) -> Vote:
        (predictions,), weights, has_enough_neighbors = self.compute_votes_by_k(batch, [self.k])
        if not len(batch.class_sizes):
            return Vote(batch.neighbors[0], weights, predictions, has_enough_neighbors)
        probabilities = self.resolve_class_ties(batch, predictions, has_enough_neighbors)
        return Vote(
            batch.neighbors[0],
            weights,
            probabilities,
            has_enough_neighbors,
            shared_adjustments={"tie-break": probabilities - predictions},
        )

    def compute_votes_by_k(self, batch: NeighborBatch, k_values: list[int]) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Return `compute_votes` of `batch` for each k in the ascending `k_values`, with class ties unresolved."""
        return compute_votes(
            batch.neighbors[0],
            k_values,
            weighting=self.weighting,
            share_ties=self.ties == "share",
            class_count=len(batch.class_sizes),
        )

    def resolve_class_ties(
        self, batch: NeighborBatch, probabilities: FloatArray, has_enough_neighbors: BoolArray
    ) -> FloatArray:
        """Return `probabilities` with class ties broken by `self.tie_break`. May clear `has_enough_neighbors`."""
        return resolve_class_ties(
            batch.neighbors[0],
            probabilities,
            k=self.k,
            share_ties=self.ties == "share",
            tie_break=self.tie_break,
            class_sizes=batch.class_sizes,
            has_enough_neighbors=has_enough_neighbors,
        )

    def compute_distance_contributions(self, query_features: FloatArray, row_features: FloatArray) -> FloatArray:
        differences = np.abs(self.metric.distance.compute_differences(query_features, row_features))
        largest = differences.max(axis=1, keepdims=True)
        return np.divide(differences, largest, out=differences, where=largest > 0) ** self.metric.distance.p

    def compute_adjustments(self, query_features: FloatArray, rows: StoredRows) -> None:
        return None

    def find_unlearned_levels(self, features: FloatArray) -> BoolArray:
        return np.zeros(features.shape, np.bool_)

    def estimate_forecast_errors(self, rows: StoredRows, time_column: int) -> ForecastErrors:
        history = LevelSeries.from_observations(
            rows.features[:, time_column],
            rows.targets,
            rows.weights,
            baseline_predictions=None,
            is_multiplicative=False,
        )
        return history.run_backtest(allow_extrapolation=False).errors

    def describe_settings(self) -> State:
        return {"n_neighbors": self.k, "weights": self.weighting, **self.metric.describe_settings(), "ties": self.ties}

    def to_state(self) -> State:
        return {
            "space": self.metric.to_state(),
            "k": self.k,
            "weighting": self.weighting,
            "ties": self.ties,
            "tie_break": self.tie_break,
        }

    @classmethod
    def from_state(cls, state: State, schema: Schema, class_count: int) -> Self:
        metric = ColumnMetric.from_state(state["space"], schema)
        predictor = cls(
            metric=metric, k=state["k"], weighting=state["weighting"], ties=state["ties"], tie_break=state["tie_break"]
        )
        require_valid_entry(type(predictor.k) is int and 0 < predictor.k < 2**31, "k")
        require_valid_entry(
            predictor.weighting in WEIGHTINGS
            and predictor.ties in DISTANCE_TIE_RULES
            and predictor.tie_break in TIE_BREAKS,
            "vote",
        )
        return predictor

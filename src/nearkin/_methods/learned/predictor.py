"""The learned predictor: a stack of learned metrics, with neighbour targets adjusted by GAMs and boosted trees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar, cast

import numpy as np

from nearkin._core.backtest import ForecastErrors
from nearkin._core.predictor import PredictorTraits, Vote, average_targets
from nearkin._methods.learned.boosting.trees import ObliviousTreeEnsemble
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.lookup_tables import KnotPositions, Knots
from nearkin._methods.learned.metric.learned_metric import LearnedMetric, compute_weighted_sums
from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.parallel import map_in_pool
from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._serialization import BoolArray, FloatArray, State, read_state_array, require_valid_entry
from nearkin._store.embedding import EmbeddedRows
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.records import StoredRows
from nearkin._store.unique_rows import TARGET_MEAN, Neighbors

PROBABILITY_SMOOTHING = 0.02  # multiple of the class frequencies that is added before temperature scaling
MIN_PROBABILITY = 1e-6
ADJUSTMENT_LABEL_BY_LINK = {"identity": "added", "log": "multiplied", "softmax": "on the odds"}
EMBED_CHUNK_ROWS = 2048  # so that a fit's threads can share the rows of a narrow table
EMBED_CHUNK_VALUES = 1 << 20  # rows x columns per chunk

EmbeddedT = TypeVar("EmbeddedT", bound=EmbeddedRows)


class StackingWeights(NamedTuple):
    """The ensemble members' weights, which are non-negative and sum to 1."""

    metrics: FloatArray  # (n_metrics,)
    trees: FloatArray  # (0,) or (1,). The trees and the GAM predict without neighbours.
    gam: float
    baseline: float

    @classmethod
    def from_array(cls, weights: FloatArray, metric_count: int) -> Self:
        """Split `weights`, in the order of `to_array`, whose first `metric_count` entries belong to the metrics."""
        return cls(weights[:metric_count], weights[metric_count:-2], *weights[-2:])

    def to_array(self) -> FloatArray:
        """Return the weights `(n_members,)` in the order: metrics, trees, GAM, baseline."""
        return np.r_[self.metrics, self.trees, self.gam, self.baseline]


@dataclass(frozen=True)
class LearnedEmbeddedRows(EmbeddedRows):
    """Rows' coordinates in each metric, with the predictions `(n_rows, n_outputs)` of the mean models."""

    member_means: list[FloatArray]  # of each metric's GAM, then of any trees, then of the main GAM
    stacked_means: FloatArray  # `member_means` summed with the stacking weights; adjustments are its differences
    extrapolation_distances: FloatArray  # (n_rows,): see `compute_extrapolation_distances`


@dataclass(frozen=True, eq=False)
class LearnedPredictor:
    """A `NeighborPredictor` with fitted distances, weights and adjustments. It is its own `Embedding`.

    Metric m predicts `gam_m(query) + sum_j weight_j * (target_j - gam_m(row_j))`. The prediction is the stack of the
    metrics, the trees, the GAM and the baseline. `compute_vote` restates it as one weighted sum of adjusted targets,
    plus a shrinkage term.
    """

    knots: Knots
    gam: AdditiveModel
    metrics: tuple[LearnedMetric, ...]
    trees: tuple[ObliviousTreeEnsemble, ...]  # one ensemble, or none if it did not help in validation
    adjusts_targets: bool  # If False, the GAM only contributes coordinates, and there is no shrinkage.
    weight_unit: float  # the sample weight of a typical row
    baseline_prediction: FloatArray  # (n_outputs,): the mean target, or the class frequencies
    stacking_weights: StackingWeights
    inverse_temperature: float  # the exponent that calibrates probabilities
    class_multipliers: FloatArray  # (n_outputs,): per-class factors, applied after that exponent
    importances: FloatArray  # (n_columns,), summing to 1

    @property
    def traits(self) -> PredictorTraits:
        return PredictorTraits(
            kind="learned",
            adjusts_targets=self.adjusts_targets,
            merges_duplicates=True,
            space_weights=self.metric_weights,
        )

    @property
    def embedding(self) -> Self:
        return self

    @cached_property
    def distances(self) -> list[Distance]:
        return [Distance.from_metric("euclidean", metric.coordinate_table.shape[1]) for metric in self.metrics]

    @property
    def neighbor_counts(self) -> list[int]:
        return [metric.n_neighbors for metric in self.metrics]

    @cached_property
    def metric_weights(self) -> list[float]:
        """The metrics' stacking weights, normalised to sum to 1."""
        return list(self.stacking_weights.metrics / self.stacking_weights.metrics.sum())

    @cached_property
    def _weighted_mean_models(self) -> list[tuple[float, AdditiveModel | ObliviousTreeEnsemble]]:
        """`(stacking weight, mean model)` for each member except the baseline. A metric's mean model is its GAM."""
        return [
            *zip(self.stacking_weights.metrics, (metric.gam for metric in self.metrics), strict=True),
            *zip(self.stacking_weights.trees, self.trees, strict=True),
            (self.stacking_weights.gam, self.gam),
        ]

    def embed_rows(self, features: FloatArray) -> LearnedEmbeddedRows:
        return embed_in_chunks(self._embed_chunk, features)

    def _embed_chunk(self, features: FloatArray) -> LearnedEmbeddedRows:
        knot_positions = self.knots.locate_rows(features)
        coordinates = [knot_positions.sum_terms(metric.coordinate_table) for metric in self.metrics]
        member_means = [mean_model.predict_mean(knot_positions) for _, mean_model in self._weighted_mean_models]
        stacked_means = np.sum(
            [weight * means for (weight, _), means in zip(self._weighted_mean_models, member_means, strict=True)],
            axis=0,
        )
        return LearnedEmbeddedRows(
            coordinates,
            member_means,
            stacked_means,
            compute_extrapolation_distances(knot_positions, self.metrics[0].coordinate_table),
        )

    def predict_members(self, batch: NeighborBatch) -> tuple[list[FloatArray], list[FloatArray]]:
        """Return each member's predictions `(n_queries, n_outputs)`, and each metric's neighbour weights.

        Members are in the order of `StackingWeights.to_array`. The returned weights `(n_queries, n_neighbors)` sum to
        1: any deficit is distributed in proportion to their absolute values.
        """
        class_count, (embedded_queries, embedded_rows) = len(batch.class_sizes), _get_embedded_rows(batch)
        member_predictions, normalized_weights = [], []
        for metric_index, (metric, neighbors) in enumerate(zip(self.metrics, batch.neighbors, strict=True)):
            weights = metric.compute_weights(
                embedded_queries.coordinates[metric_index],
                embedded_rows.coordinates[metric_index],
                neighbors,
                self.weight_unit,
            )
            deficit, magnitudes = 1 - weights.sum(axis=1, keepdims=True), np.abs(weights)
            normalized_weights.append(
                weights + magnitudes / np.maximum(magnitudes.sum(axis=1, keepdims=True), 1e-300) * deficit
            )
            member_predictions.append(
                average_targets(neighbors, weights if self.adjusts_targets else normalized_weights[-1], class_count)
            )
            if self.adjusts_targets:
                member_predictions[-1] += embedded_queries.member_means[metric_index] - compute_weighted_sums(
                    weights, neighbors.indices, embedded_rows.member_means[metric_index]
                )
        standalone_predictions = embedded_queries.member_means[len(self.metrics) :]
        return [
            *member_predictions,
            *standalone_predictions,
            np.broadcast_to(self.baseline_prediction, member_predictions[0].shape),
        ], normalized_weights

    def compute_vote(self, batch: NeighborBatch) -> Vote:
        class_count, (embedded_queries, embedded_rows) = len(batch.class_sizes), _get_embedded_rows(batch)
        member_predictions, weights_by_metric = self.predict_members(batch)
        neighbors, *other_neighbors = batch.neighbors
        if other_neighbors:
            neighbors = Neighbors(
                *(np.concatenate(arrays, axis=1) for arrays in zip(neighbors, *other_neighbors, strict=True))
            )
        neighbors = neighbors._replace(
            distances=neighbors.distances + embedded_queries.extrapolation_distances[:, None]
        )
        weights = np.concatenate(
            [weight * arrays for weight, arrays in zip(self.metric_weights, weights_by_metric, strict=True)], axis=1
        )
        vote = Vote(
            neighbors, weights, average_targets(neighbors, weights, class_count), np.ones(len(weights), np.bool_)
        )

        def record_adjustment(values: FloatArray, name: str) -> None:
            """Set `vote.values` to `values`, and record the difference as the shared adjustment `name`."""
            vote.shared_adjustments[name], vote.values = values - vote.values, values

        if self.adjusts_targets:
            vote.values += embedded_queries.stacked_means - compute_weighted_sums(
                weights, neighbors.indices, embedded_rows.stacked_means
            )
            record_adjustment(
                np.sum(self.stacking_weights.to_array()[:, None, None] * member_predictions, axis=0), "shrinkage"
            )
        if class_count:
            record_adjustment(self.calibrate_probabilities(vote.values), "calibration")
        elif self.adjusts_targets:
            vote.target_adjustments = (
                embedded_queries.stacked_means - embedded_rows.stacked_means[:, 0][neighbors.indices]
            )
            record_adjustment(self._clip_predictions(vote.values, neighbors), "limit")
        return vote

    def calibrate_probabilities(self, probabilities: FloatArray) -> FloatArray:
        """Smooth, temperature-scale, reweight and renormalise `probabilities` `(n_queries, n_classes)`.

        Each probability is floored at about `MIN_PROBABILITY`.
        """
        odds = (
            self.class_multipliers
            * (np.maximum(probabilities, 0) + PROBABILITY_SMOOTHING * self.baseline_prediction)
            ** self.inverse_temperature
        )
        odds = np.maximum(odds, MIN_PROBABILITY * odds.sum(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def _clip_predictions(self, predictions: FloatArray, neighbors: Neighbors) -> FloatArray:
        """Clip `predictions` to the GAM's bounds, widened to cover each query's neighbours' targets.

        Rows added after the fit may have targets outside those bounds.
        """
        targets, is_present = neighbors.stats[:, :, TARGET_MEAN], neighbors.indices >= 0
        lower_bound, upper_bound = self.gam.prediction_bounds
        return np.clip(
            predictions,
            targets.min(axis=1, keepdims=True, where=is_present, initial=lower_bound),
            targets.max(axis=1, keepdims=True, where=is_present, initial=upper_bound),
        )

    def compute_distance_contributions(self, query_features: FloatArray, row_features: FloatArray) -> FloatArray:
        query_positions = self.knots.locate_rows(query_features[None]).extrapolate_linearly()
        row_positions = self.knots.locate_rows(row_features).extrapolate_linearly()
        contributions = np.zeros(row_features.shape)
        for weight, metric in zip(self.metric_weights, self.metrics, strict=True):
            term_differences = query_positions.evaluate_terms(metric.coordinate_table) - row_positions.evaluate_terms(
                metric.coordinate_table
            )
            columns, column_differences = self.knots.sum_by_used_column(term_differences, merge_locations=True)
            squared_differences = (column_differences**2).sum(axis=2)
            contributions[:, columns] += (
                weight * squared_differences / np.maximum(squared_differences.sum(axis=1, keepdims=True), 1e-300)
            )
        return contributions

    def compute_adjustments(self, query_features: FloatArray, rows: StoredRows) -> FloatArray | None:
        if not self.adjusts_targets:
            return None
        query_positions = self.knots.locate_rows(query_features[None])
        row_positions = self.knots.locate_rows(rows.features)
        contributions = [
            weight * mean_model.compute_term_contributions(query_positions, row_positions)
            for weight, mean_model in self._weighted_mean_models
        ]
        return self.knots.sum_by_column(np.sum(contributions, axis=0), len(query_features))

    def find_unlearned_levels(self, features: FloatArray) -> BoolArray:
        return self.knots.find_unknown_levels(features)

    def estimate_forecast_errors(self, rows: StoredRows, time_column: int) -> ForecastErrors:
        history = self.gam.build_history(self.knots, self.knots.locate_rows(rows.features), rows, time_column)
        return history.run_backtest(allow_extrapolation=self.adjusts_targets).errors

    def describe_settings(self) -> State:
        return {
            "weights": " and ".join(metric.weighting for metric in self.metrics),
            "adjustments": ADJUSTMENT_LABEL_BY_LINK[self.gam.link] if self.adjusts_targets else "none",
        }

    def to_state(self) -> State:
        state: State = {"knots": self.knots.to_state(), "trend": self.gam.to_state()}
        state["views"] = [metric.to_state() for metric in self.metrics]
        state["trees"] = [trees.to_state() for trees in self.trees]
        state |= {
            "adjusts": self.adjusts_targets,
            "unit": self.weight_unit,
            "guess": self.baseline_prediction,
            "blend": self.stacking_weights.to_array(),
        }
        return state | {
            "sharpness": self.inverse_temperature,
            "leanings": self.class_multipliers,
            "importances": self.importances,
        }

    @classmethod
    def from_state(cls, state: State, schema: Schema, class_count: int) -> Self:
        knots = Knots.from_state(state["knots"], schema)
        gam = AdditiveModel.from_state(state["trend"], len(knots.values), class_count)
        metrics = tuple(
            LearnedMetric.from_state(member_state, len(knots.values), class_count) for member_state in state["views"]
        )
        # Files before format 3 have no "trees" entry.
        trees = tuple(
            ObliviousTreeEnsemble.from_state(member_state, knots, class_count)
            for member_state in state.get("trees", ())
        )
        stacking_weights = StackingWeights.from_array(
            read_state_array(state, "blend", (len(metrics) + len(trees) + 2,)), len(metrics)
        )
        require_valid_entry(
            metrics and (stacking_weights.to_array() >= 0).all() and stacking_weights.metrics.sum() > 0, "blend"
        )
        require_valid_entry(0 < state["unit"] < np.inf and 0 < state["sharpness"] < 100, "scales")
        baseline_prediction, class_multipliers = (
            read_state_array(state, name, gam.intercept.shape) for name in ("guess", "leanings")
        )
        require_valid_entry((class_multipliers > 0).all(), "leanings")
        return cls(
            knots=knots,
            gam=gam,
            metrics=metrics,
            trees=trees,
            adjusts_targets=bool(state["adjusts"]),
            weight_unit=state["unit"],
            baseline_prediction=baseline_prediction,
            stacking_weights=stacking_weights,
            inverse_temperature=state["sharpness"],
            class_multipliers=class_multipliers,
            importances=read_state_array(state, "importances", (len(schema.columns),)),
        )


def embed_in_chunks(embed: Callable[[FloatArray], EmbeddedT], features: FloatArray) -> EmbeddedT:
    """Apply `embed` to chunks of rows of `features` and concatenate the results, to bound temporary memory."""
    chunk_size = max(1, min(EMBED_CHUNK_ROWS, EMBED_CHUNK_VALUES // features.shape[1]))
    first, *rest = map_in_pool(
        lambda start: embed(features[start : start + chunk_size]), range(0, max(len(features), 1), chunk_size)
    )
    return first.map_arrays(lambda *chunks: np.concatenate(chunks), *rest) if rest else first


def compute_extrapolation_distances(knot_positions: KnotPositions, coordinate_table: np.ndarray) -> FloatArray:
    """Return each row's distance `(n_rows,)` between its coordinates and their linear extrapolation.

    Coordinates saturate just outside the training range, so they understate how remote such a row is. The result is 0
    for rows within the range.
    """
    distances = np.zeros(len(knot_positions.table_rows))
    outside_indices = np.flatnonzero((np.abs(knot_positions.fractions - 0.5) > 0.5).any(axis=1))
    if len(outside_indices):
        outside_positions = knot_positions.take(outside_indices)
        distances[outside_indices] = np.linalg.norm(
            outside_positions.extrapolate_linearly().sum_terms(coordinate_table)
            - outside_positions.sum_terms(coordinate_table),
            axis=1,
        )
    return distances


def _get_embedded_rows(batch: NeighborBatch) -> tuple[LearnedEmbeddedRows, LearnedEmbeddedRows]:
    """Return the embedded queries and the embedded stored rows of `batch`, cast to `LearnedEmbeddedRows`."""
    return cast(LearnedEmbeddedRows, batch.embedded_queries), cast(LearnedEmbeddedRows, batch.embedded_rows)

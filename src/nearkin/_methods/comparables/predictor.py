"""The comparables predictor: the weighted mean of the adjusted targets of the `k` nearest rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from nearkin._core.backtest import ForecastErrors
from nearkin._core.predictor import PredictorTraits, Vote
from nearkin._methods.comparables.adjustment import (
    build_group_effect_table,
    compute_adjustment_factors,
    compute_vote_transfers,
)
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.lookup_tables import Knots
from nearkin._methods.learned.predictor import (
    ADJUSTMENT_LABEL_BY_LINK,
    compute_extrapolation_distances,
    embed_in_chunks,
)
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._serialization import BoolArray, FloatArray, IntArray, State, read_state_array, require_valid_entry
from nearkin._store.embedding import EmbeddedRows
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.records import StoredRows
from nearkin._store.unique_rows import TARGET_MEAN, Neighbors

MAX_COMPARABLES = 100


@dataclass(frozen=True)
class ComparablesEmbeddedRows(EmbeddedRows):
    """Rows' coordinates, with the per-row values that their adjustments need."""

    gam_predictions: FloatArray  # (n_rows, n_outputs)
    rate_effects: FloatArray  # (n_rows, n_fixed_rate_columns): feature value x rate
    extrapolation_distances: FloatArray  # (n_rows,): see `compute_extrapolation_distances`
    group_effects: FloatArray  # (n_rows, n_groups): see `build_group_effect_table`


@dataclass(frozen=True, eq=False)
class ComparablesPredictor(ABC):
    """A `NeighborPredictor` and its own `Embedding`. The distance uses all columns, adjustments only a few.

    This class adjusts the comparables. A subclass chooses and weights them.
    """

    k: int
    knots: Knots
    coordinate_table: np.ndarray  # (n_table_rows, n_dimensions) float32 lookup table
    gam: AdditiveModel  # has zero effects outside `grid_columns`
    grid_columns: IntArray  # the first column of each adjusted feature group
    rates: FloatArray  # (n_columns,): the fixed adjustment per unit, or 0
    importances: FloatArray

    @property
    def traits(self) -> PredictorTraits:
        return PredictorTraits(
            kind="comparables",
            adjusts_targets=bool(len(self.grid_columns)),
            merges_duplicates=False,  # Each duplicate is one of the k rows.
            grid_columns=self.grid_columns,
        )

    @property
    def embedding(self) -> Self:
        return self

    @property
    def coordinate_tables(self) -> list[tuple[Knots, np.ndarray]]:
        """The lookup tables, with their knots, whose coordinates are concatenated for the search."""
        return [(self.knots, self.coordinate_table)]

    @property
    def distances(self) -> list[Distance]:
        return [Distance.from_metric("euclidean", sum(table.shape[1] for _, table in self.coordinate_tables))]

    @property
    @abstractmethod
    def neighbor_counts(self) -> list[int]:
        """The number of rows to search for at first, as a list of one."""

    def embed_rows(self, features: FloatArray) -> ComparablesEmbeddedRows:
        return embed_in_chunks(self._embed_chunk, features)

    def _embed_chunk(self, features: FloatArray) -> ComparablesEmbeddedRows:
        knot_positions, rate_columns = self.knots.locate_rows(features), np.flatnonzero(self.rates)
        rate_effects = features[:, rate_columns] * self.rates[rate_columns]
        located_tables = [
            (knot_positions if knots is self.knots else knots.locate_rows(features), table)
            for knots, table in self.coordinate_tables
        ]
        return ComparablesEmbeddedRows(
            [np.hstack([positions.sum_terms(table) for positions, table in located_tables])],
            self.gam.predict_mean(knot_positions),
            rate_effects,
            np.linalg.norm([compute_extrapolation_distances(*located) for located in located_tables], axis=0),
            knot_positions.sum_terms(self._group_effect_table),
        )

    @cached_property
    def _group_effect_table(self) -> FloatArray:
        return build_group_effect_table(self.gam, self.knots)

    def compute_adjusted_targets(self, batch: NeighborBatch, neighbors: Neighbors) -> FloatArray:
        """Return the adjusted target or class vote of each of `neighbors`, of shape `(n_queries, k, n_outputs)`."""
        return self.adjust_targets(
            cast(ComparablesEmbeddedRows, batch.embedded_queries),
            cast(ComparablesEmbeddedRows, batch.embedded_rows),
            neighbors.indices,
            neighbors.stats[:, :, TARGET_MEAN, None],
        )

    def adjust_targets(
        self,
        embedded_queries: ComparablesEmbeddedRows,
        embedded_rows: ComparablesEmbeddedRows,
        indices: IntArray,
        targets: FloatArray,
    ) -> FloatArray:
        """Return `compute_adjusted_targets` for the rows at `indices` `(n_queries, k)`, with `targets` `(..., 1)`."""
        query_means = embedded_queries.gam_predictions[:, None]
        neighbor_means = embedded_rows.gam_predictions.take(indices, axis=0)
        if self.gam.link == "softmax":
            probability_drops = np.take_along_axis(neighbor_means - query_means, targets.astype(np.int64), axis=2)
            votes = (targets == np.arange(query_means.shape[2])) + probability_drops * compute_vote_transfers(
                targets[:, :, 0], query_means, neighbor_means
            )
            return votes.clip(0, 1)  # Only rounding errors are clipped.
        adjusted_targets = targets + self._compute_adjustment_factors(targets, query_means, neighbor_means) * (
            query_means - neighbor_means
        )
        if embedded_queries.rate_effects.size:
            adjusted_targets += np.nansum(
                embedded_queries.rate_effects[:, None] - embedded_rows.rate_effects[indices],
                axis=2,
                keepdims=True,
            )
        return adjusted_targets

    @abstractmethod
    def compute_vote(self, batch: NeighborBatch) -> Vote:
        """Return the comparables among the neighbours in `batch`, with their weights and the predictions."""

    def _build_vote(
        self, batch: NeighborBatch, neighbors: Neighbors, weights: FloatArray, adjusted_targets: FloatArray
    ) -> Vote:
        """Return the vote whose predictions are the means of the `adjusted_targets` of `neighbors` under `weights`."""
        extrapolation_distances = cast(ComparablesEmbeddedRows, batch.embedded_queries).extrapolation_distances
        return Vote(
            neighbors._replace(distances=neighbors.distances + extrapolation_distances[:, None]),
            weights,
            np.where(neighbors.indices[:, :1] < 0, np.nan, np.einsum("qn,qno->qo", weights, adjusted_targets)),
            has_enough_neighbors=np.ones(len(weights), np.bool_),
            target_adjustments=(
                None if len(batch.class_sizes) else adjusted_targets[:, :, 0] - neighbors.stats[:, :, TARGET_MEAN]
            ),
            gross_adjustments=None if len(batch.class_sizes) else self._compute_gross_adjustments(batch, neighbors),
        )

    def _compute_gross_adjustments(self, batch: NeighborBatch, neighbors: Neighbors) -> FloatArray:
        """Return a regressor's sum of absolute adjustments over the feature groups, of shape `(n_queries, k)`."""
        queries = cast(ComparablesEmbeddedRows, batch.embedded_queries)
        rows, indices = cast(ComparablesEmbeddedRows, batch.embedded_rows), neighbors.indices
        query_means = np.repeat(queries.gam_predictions, indices.shape[1], axis=0)
        neighbor_means = rows.gam_predictions[indices.ravel()]
        differences = queries.group_effects[:, None] - rows.group_effects[indices]
        contributions = self.gam.rescale_link_contributions(
            differences.reshape(indices.size, differences.shape[2], 1), query_means, neighbor_means
        )
        targets = neighbors.stats[:, :, TARGET_MEAN].reshape(-1, 1)
        factors = self._compute_adjustment_factors(targets, query_means, neighbor_means)
        rate_sums = np.nansum(np.abs(queries.rate_effects[:, None] - rows.rate_effects[indices]), axis=2)
        return (factors * np.abs(contributions).sum(axis=1)).reshape(indices.shape) + rate_sums

    def _compute_adjustment_factors(
        self, targets: FloatArray, query_means: FloatArray, neighbor_means: FloatArray
    ) -> FloatArray:
        """Return `compute_adjustment_factors`, or ones if there are fixed rates.

        With fixed rates the GAM models only part of the target, so its bounds do not apply to the whole.
        """
        return (
            np.ones(targets.shape)
            if self.rates.any()
            else compute_adjustment_factors(self.gam, targets, query_means, neighbor_means)
        )

    def compute_distance_contributions(self, query_features: FloatArray, row_features: FloatArray) -> FloatArray:
        contributions = np.zeros(row_features.shape)
        for knots, table in self.coordinate_tables:
            query_terms, row_terms = (
                knots.locate_rows(features).extrapolate_linearly().evaluate_terms(table)
                for features in (query_features[None], row_features)
            )
            columns, differences = knots.sum_by_used_column(query_terms - row_terms, merge_locations=True)
            contributions[:, columns] += (differences**2).sum(axis=2)
        return contributions

    def compute_adjustments(self, query_features: FloatArray, rows: StoredRows) -> FloatArray | None:
        if not len(self.grid_columns):
            return None
        query_positions = self.knots.locate_rows(query_features[None])
        row_positions = self.knots.locate_rows(rows.features)
        contributions = self.knots.sum_by_column(
            self.gam.compute_term_contributions(query_positions, row_positions), len(query_features)
        )
        query_means, row_means = self.gam.predict_mean(query_positions), self.gam.predict_mean(row_positions)
        if self.gam.link == "softmax":
            probability_drops = -np.take_along_axis(contributions, rows.targets.astype(np.int64)[:, None, None], axis=2)
            return probability_drops * compute_vote_transfers(rows.targets, query_means, row_means)[:, None]
        gam_adjustments = (
            self._compute_adjustment_factors(rows.targets, query_means[:, 0], row_means[:, 0])[:, None, None]
            * contributions
        )
        return gam_adjustments + np.nan_to_num(query_features * self.rates - rows.features * self.rates)[:, :, None]

    def find_unlearned_levels(self, features: FloatArray) -> BoolArray:
        return self.knots.find_unknown_levels(features)

    def estimate_forecast_errors(self, rows: StoredRows, time_column: int) -> ForecastErrors:
        non_time_rates = np.where(np.arange(len(self.rates)) == time_column, 0, self.rates)
        rows = replace(rows, targets=rows.targets - compute_rate_effects(rows.features, non_time_rates))
        history = self.gam.build_history(self.knots, self.knots.locate_rows(rows.features), rows, time_column)
        return history.run_backtest(allow_extrapolation=time_column in self.grid_columns).errors

    def describe_settings(self) -> State:
        adjustments = ADJUSTMENT_LABEL_BY_LINK[self.gam.link] if len(self.grid_columns) else "none"
        return {"comparables": self.k, "adjustments": adjustments}

    def to_state(self) -> State:
        return {
            "k": self.k,
            "table": self.coordinate_table,
            "grid_columns": self.grid_columns,
            "rates": self.rates,
            "importances": self.importances,
            "knots": self.knots.to_state(),
            "trend": self.gam.to_state(),
        }

    @classmethod
    def from_state(cls, state: State, schema: Schema, class_count: int, **fields: Any) -> Self:
        """Read the output of `to_state`. `fields` has the values of the fields that a subclass adds."""
        knots, column_count = Knots.from_state(state["knots"], schema), len(schema.columns)
        coordinate_table = read_state_array(state, "table", (len(knots.values), None), np.float32)
        grid_columns = read_state_array(state, "grid_columns", (None,), np.int64)
        require_valid_entry(type(state["k"]) is int and 0 < state["k"] <= MAX_COMPARABLES, "k")
        require_valid_entry(np.isin(grid_columns, [span.start for span in schema.spans]).all(), "grid_columns")
        gam = AdditiveModel.from_state(state["trend"], len(knots.values), class_count)
        rates, importances = (read_state_array(state, name, (column_count,)) for name in ("rates", "importances"))
        return cls(
            k=state["k"],
            knots=knots,
            coordinate_table=coordinate_table,
            gam=gam,
            grid_columns=grid_columns,
            rates=rates,
            importances=importances,
            **fields,
        )


def compute_rate_effects(features: FloatArray, rates: FloatArray) -> FloatArray:
    """Return each row's sum of `rate * (value - column mean)`, of shape `(n_rows,)`. A missing value adds 0."""
    rate_columns = np.flatnonzero(rates)
    effects = np.ma.masked_invalid(features[:, rate_columns] * rates[rate_columns])
    return (effects - effects.mean(axis=0)).filled(0).sum(axis=1)

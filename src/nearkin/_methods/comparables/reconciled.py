"""The comparables predictor that a fit makes: tapered weights, reconciled with the full learned model."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from nearkin._core.predictor import NearMatches, PredictorTraits, Vote
from nearkin._methods.comparables.candidates import Candidates, take_ranks
from nearkin._methods.comparables.predictor import ComparablesEmbeddedRows, ComparablesPredictor
from nearkin._methods.comparables.reference import predict_reference
from nearkin._methods.comparables.released import ReleasedComparablesPredictor
from nearkin._methods.comparables.selection import (
    compute_bracketing_scores,
    compute_mean_deviations,
    select_lowest_scores,
)
from nearkin._methods.comparables.weighting import (
    CLASS_TILT_LIMIT,
    MIN_TILT_LIMIT,
    compute_smoothing,
    compute_tie_smoothing,
    compute_tilt_limits,
    compute_tilted_weights,
)
from nearkin._methods.learned.gam.lookup_tables import Knots
from nearkin._methods.learned.predictor import LearnedEmbeddedRows, LearnedPredictor
from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._serialization import BoolArray, FloatArray, State, require_valid_entry
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.unique_rows import TOTAL_WEIGHT

EXTRA_CANDIDATE_COUNT = 56  # entities beyond the k nearest, which may be needed to bracket the reference
SPARE_NEIGHBOR_COUNT = 8  # further rows to search for, so that a few repeated labels need no second search
MATCH_RADIUS = 0.15  # fraction of the next entity's distance within which a comparable partly counts as an exact match
SMOOTHING_ADJUSTMENT_NAME = "smoothing"


@dataclass(frozen=True)
class ReconciledEmbeddedRows(ComparablesEmbeddedRows):
    """Embedded rows that also have their embedding under the full model."""

    full_model_rows: LearnedEmbeddedRows


@dataclass(frozen=True, eq=False)
class ReconciledComparablesPredictor(ComparablesPredictor):
    """A comparables predictor whose prediction is continuous in the query's features.

    A row's coordinates are those of one of the full model's metrics, followed by those of `coordinate_table`. The
    latter are the adjusted columns' effects, so that the nearest rows need little adjustment. The reference estimate
    has its neighbours from a second space, without them.
    """

    full_model: LearnedPredictor
    floor_fraction: float  # for classification: the least probability of a class, as a fraction of the reference's

    @property
    def traits(self) -> PredictorTraits:
        return super().traits._replace(selects_neighbors=True)

    @property
    def distances(self) -> list[Distance]:
        return [*super().distances, *self.full_model.distances[-1:]][: len(self.neighbor_counts)]

    @property
    def neighbor_counts(self) -> list[int]:
        """The counts for the comparables' space and the reference's, which are one if `coordinate_table` is empty."""
        counts = [self.k + EXTRA_CANDIDATE_COUNT, max(self.full_model.neighbor_counts)]
        return [count + SPARE_NEIGHBOR_COUNT for count in (counts if self.coordinate_table.size else [max(counts)])]

    @property
    def coordinate_tables(self) -> list[tuple[Knots, np.ndarray]]:
        tables = [(self.full_model.knots, self.full_model.metrics[-1].coordinate_table), *super().coordinate_tables]
        return tables[: len(self.neighbor_counts)]

    def _embed_chunk(self, features: FloatArray) -> ReconciledEmbeddedRows:
        embedded, full_model_rows = super()._embed_chunk(features), self.full_model.embed_rows(features)
        coordinates = [*embedded.coordinates, full_model_rows.coordinates[-1]][: len(self.neighbor_counts)]
        return ReconciledEmbeddedRows(
            **vars(replace(embedded, coordinates=coordinates)), full_model_rows=full_model_rows
        )

    def compute_vote(self, batch: NeighborBatch) -> Vote:
        reference, has_reference = self._predict_reference(batch)
        entities, entity_tapers = Candidates.from_batch(batch, space=0).select_entities(
            self.k + EXTRA_CANDIDATE_COUNT, batch.embedded_rows.coordinates[0]
        )
        scores = entities.distances
        if not (is_classifier := bool(len(batch.class_sizes))):
            deviations = self.compute_adjusted_targets(batch, entities)[:, :, 0] - reference
            scores = compute_bracketing_scores(scores, deviations, self.k)
        ranks, tapers = select_lowest_scores(scores, entities.distances, self.k)
        comparables = take_ranks(entities, ranks)
        adjusted_targets = self.compute_adjusted_targets(batch, comparables)
        limits = (
            CLASS_TILT_LIMIT if is_classifier else compute_tilt_limits(tapers, adjusted_targets[:, :, 0] - reference)
        )
        # If every eligible row is used, as when the user has chosen them, each should count.
        has_choice = np.count_nonzero(entities.indices >= 0, axis=1) > self.k
        limits = np.where(has_choice, limits, MIN_TILT_LIMIT)
        prior_weights = tapers * np.take_along_axis(entity_tapers, ranks, 1) * comparables.stats[:, :, TOTAL_WEIGHT]
        weights = compute_tilted_weights(prior_weights, adjusted_targets, reference, limits[:, None])
        vote = self._build_vote(batch, comparables, weights, adjusted_targets)
        if is_classifier:
            smoothing = compute_smoothing(vote.values, reference, self.floor_fraction)
        else:
            mean_deviations = compute_mean_deviations(entities.distances, deviations)
            vote.candidate_deviations = mean_deviations[:, 0]
            smoothing = compute_tie_smoothing(vote.values, reference, tapers, mean_deviations) * has_choice[:, None]
        if is_classifier or smoothing.any():
            vote.values, vote.shared_adjustments = vote.values + smoothing, {SMOOTHING_ADJUSTMENT_NAME: smoothing}
        has_entities = (entities.indices[:, -1] >= 0) | (batch.neighbors[0].indices[:, -1] < 0)
        vote.has_enough_neighbors = has_reference & has_entities
        nearest = entities.distances[:, : self.k + 1]
        match_radii = MATCH_RADIUS * nearest.max(axis=1, keepdims=True, where=np.isfinite(nearest), initial=1e-30)
        vote.near_matches = NearMatches(np.maximum(1 - comparables.distances / match_radii, 0), adjusted_targets)
        return vote

    def _predict_reference(self, batch: NeighborBatch) -> tuple[FloatArray, BoolArray]:
        """Return the reference estimates `(n_queries, n_outputs)`, and a mask of those with enough neighbours."""
        neighbors = Candidates.from_batch(batch, space=-1).neighbors
        full_model_batch = batch._replace(
            neighbors=[neighbors],
            embedded_queries=cast(ReconciledEmbeddedRows, batch.embedded_queries).full_model_rows,
            embedded_rows=cast(ReconciledEmbeddedRows, batch.embedded_rows).full_model_rows,
        )
        # The tapers need one row beyond the neighbours.
        has_enough = np.count_nonzero(neighbors.indices >= 0, axis=1) > max(self.full_model.neighbor_counts)
        return predict_reference(self.full_model, full_model_batch), has_enough | (
            batch.neighbors[-1].indices[:, -1] < 0
        )

    def to_state(self) -> State:
        return super().to_state() | {"full_model": self.full_model.to_state(), "floor_fraction": self.floor_fraction}


def read_comparables_predictor(state: State, schema: Schema, class_count: int) -> ComparablesPredictor:
    """Return the predictor that `state` describes. Before format 4, it has no full model."""
    if "full_model" not in state:
        return ReleasedComparablesPredictor.from_state(state, schema, class_count)
    require_valid_entry(0 <= state["floor_fraction"] <= 1, "floor_fraction")
    return ReconciledComparablesPredictor.from_state(
        state,
        schema,
        class_count,
        full_model=LearnedPredictor.from_state(state["full_model"], schema, class_count),
        floor_fraction=float(state["floor_fraction"]),
    )

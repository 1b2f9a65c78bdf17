"""The comparables predictor of model files of formats 2 and 3, which must keep their predictions. No fit makes one."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from nearkin._core.predictor import Vote
from nearkin._methods.comparables.predictor import ComparablesEmbeddedRows, ComparablesPredictor
from nearkin._methods.learned.metric.kriging import compute_kriging_weights
from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray, State, read_state_array, require_valid_entry
from nearkin._store.neighbor_index import NeighborBatch
from nearkin._store.unique_rows import TARGET_MEAN, TOTAL_WEIGHT

MIN_RELATIVE_WEIGHT = 0.1  # floor on a weight before discounts, as a fraction of the uniform weight
MAX_ROBUST_DISCOUNT = 10.0
KERNEL_PARAMS = (5.0, 0.9, 0.02, 10.0)  # all but the nugget; see `kriging`


@dataclass(frozen=True, eq=False)
class ReleasedComparablesPredictor(ComparablesPredictor):
    """The k nearest rows, with kriging weights that are floored at a positive value and discounted for outliers."""

    nugget: float  # noise variance of one target; a larger one makes the weights more uniform
    robustness: float  # A weight is divided by `1 + (robustness * (residual - residual_center))**2`.
    residual_center: float

    @property
    def neighbor_counts(self) -> list[int]:
        return [self.k]

    def compute_vote(self, batch: NeighborBatch) -> Vote:
        neighbors = batch.neighbors[0]
        is_present, sample_weights = neighbors.indices >= 0, neighbors.stats[:, :, TOTAL_WEIGHT]
        neighbor_counts = np.maximum(is_present.sum(axis=1, keepdims=True), 1)
        sample_weights = (
            sample_weights * neighbor_counts / np.maximum(sample_weights.sum(axis=1, keepdims=True), 1e-300)
        )
        weights = compute_kriging_weights(
            batch.embedded_queries.coordinates[0],
            batch.embedded_rows.coordinates[0],
            neighbors.indices,
            sample_weights=sample_weights,
            kernel_params=np.array([*KERNEL_PARAMS, self.nugget]),
        )
        weights = np.fmax(weights, MIN_RELATIVE_WEIGHT * np.clip(sample_weights, 1e-30, 1) / neighbor_counts)
        weights *= is_present / self._compute_discounts(batch)
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        return self._build_vote(batch, neighbors, weights, self.compute_adjusted_targets(batch, neighbors))

    def _compute_discounts(self, batch: NeighborBatch) -> FloatArray:
        """Return the Cauchy divisors `(n_queries, k)` for the neighbours' scaled Pearson residuals under the GAM."""
        neighbors = batch.neighbors[0]
        means = cast(ComparablesEmbeddedRows, batch.embedded_rows).gam_predictions[neighbors.indices, 0]
        residuals = (neighbors.stats[:, :, TARGET_MEAN] - means) / self.gam.target_scale
        if self.gam.link == "log":  # Poisson variance: proportional to the mean
            residuals /= np.sqrt(np.maximum(means / self.gam.target_scale, 1e-3))
        deviations = np.minimum(self.robustness * np.abs(residuals - self.residual_center), 1e3)
        return np.minimum(1 + deviations**2, MAX_ROBUST_DISCOUNT)

    def to_state(self) -> State:
        parameters = np.array([self.nugget, self.robustness, self.residual_center])
        return super().to_state() | {"weighting": {"parameters": parameters}}

    @classmethod
    def from_state(cls, state: State, schema: Schema, class_count: int, **fields: Any) -> Self:
        nugget, robustness, center = read_state_array(state["weighting"], "parameters", (3,)).tolist()
        require_valid_entry(nugget > 0 and robustness >= 0, "weighting")
        require_valid_entry(np.size(state["table"]), "table")
        return super().from_state(
            state, schema, class_count, nugget=nugget, robustness=robustness, residual_center=center
        )

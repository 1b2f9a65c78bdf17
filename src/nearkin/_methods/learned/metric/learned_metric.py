"""A learned metric: coordinates in which to search, and a rule for weighting the neighbours found."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.metric.kriging import compute_kriging_weights
from nearkin._runtime.jit import noalloc_kernel
from nearkin._runtime.simd import convert, load, splat, store
from nearkin._search.matrix import to_unsigned
from nearkin._serialization import FloatArray, IntArray, State, read_state_array, require_valid_entry
from nearkin._store.unique_rows import TOTAL_WEIGHT, Neighbors

KERNEL_PARAM_COUNTS = {"kriging": 5, "kernel": 1}
MAX_NEIGHBORS = 256
LANE_COUNT = 4


@dataclass(frozen=True)
class LearnedMetric:
    """One member of the ensemble: a Euclidean embedding, a neighbour weighting, and a GAM for adjustments."""

    weighting: str  # "kriging", or the positive "kernel
    coordinate_table: np.ndarray  # (n_table_rows, n_dimensions) float32 lookup table
    kernel_params: FloatArray  # kriging: see the `kriging` module; kernel: the GAM's pseudo-count, in rows
    gam: AdditiveModel  # adjusts the neighbours' targets
    n_neighbors: int  # counted in unique rows

    def compute_weights(
        self, query_points: np.ndarray, stored_points: np.ndarray, neighbors: Neighbors, weight_unit: float
    ) -> FloatArray:
        """Return the neighbours' weights `(n_queries, n_neighbors)`; one minus their sum is the weight of the GAM.

        `weight_unit` is the sample weight of a typical row.
        """
        sample_weights = neighbors.stats[:, :, TOTAL_WEIGHT] / weight_unit
        if self.weighting == "kriging":
            return compute_kriging_weights(
                query_points,
                stored_points,
                neighbors.indices,
                sample_weights=sample_weights,
                kernel_params=self.kernel_params,
            )
        weights, inverse_effective_size = compute_softmax_weights(neighbors.distances, sample_weights)
        return weights / (1 + self.kernel_params[0] * inverse_effective_size)

    def to_state(self) -> State:
        state = {
            "table": self.coordinate_table,
            "shape": self.kernel_params,
            "trend": self.gam.to_state(),
            "width": self.n_neighbors,
        }
        return {"weighting": self.weighting} | state

    @classmethod
    def from_state(cls, state: State, table_row_count: int, class_count: int) -> Self:
        kernel_params = read_state_array(state, "shape", (KERNEL_PARAM_COUNTS[state["weighting"]],))
        coordinate_table = read_state_array(state, "table", (table_row_count, None), np.float32)
        require_valid_entry(type(state["width"]) is int and 0 < state["width"] <= MAX_NEIGHBORS, "width")
        require_valid_entry(coordinate_table.shape[1] > 0 and (kernel_params >= 0).all(), "view")
        return cls(
            weighting=state["weighting"],
            coordinate_table=coordinate_table,
            kernel_params=kernel_params,
            gam=AdditiveModel.from_state(state["trend"], table_row_count, class_count),
            n_neighbors=state["width"],
        )


def compute_softmax_weights(distances: FloatArray, sample_weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return weights proportional to `sample_weights * exp(-distances)`, and the inverse effective sample size.

    The weights `(n_queries, n_neighbors)` sum to 1 per query. The second array, `(n_queries, 1)`, is `sum(weights**2 /
    sample_weights)`.
    """
    similarities = np.exp(np.minimum(distances.min(axis=1, keepdims=True), 1e300) - distances)
    weights = sample_weights * similarities
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    weights /= totals
    return weights, (weights * similarities).sum(axis=1, keepdims=True) / totals


def compute_weighted_sums(weights: FloatArray, indices: IntArray, values: FloatArray) -> FloatArray:
    """Return `sum_j weights[q, j] * values[indices[q, j]]` as `(n_queries, n_outputs)`, skipping indices of -1."""
    sums = np.empty((len(indices), values.shape[1]))
    _compute_weighted_sums(weights, indices, np.ascontiguousarray(values), sums)
    return sums


@noalloc_kernel
def _compute_weighted_sums(weights: FloatArray, indices: IntArray, values: FloatArray, sums: FloatArray) -> None:
    """Fill `sums`; see `compute_weighted_sums`."""
    output_count = values.shape[1]
    for query in range(len(indices)):
        for first_output in range(0, output_count - output_count % LANE_COUNT, LANE_COUNT):
            totals = splat(0.0, LANE_COUNT)
            for rank in range(indices.shape[1]):
                index = indices[query, rank]
                if index >= 0:
                    totals += (
                        convert(load(values, index * output_count + first_output, LANE_COUNT), np.float64)
                        * weights[query, rank]
                    )
            store(sums, query * output_count + first_output, totals)
        for output in range(output_count - output_count % LANE_COUNT, output_count):
            total = 0.0
            for rank in range(indices.shape[1]):
                index = indices[query, rank]
                if index >= 0:
                    total += weights[query, rank] * values[to_unsigned(index), output]
            sums[query, output] = total

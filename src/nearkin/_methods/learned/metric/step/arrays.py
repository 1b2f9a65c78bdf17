"""The arrays that the tasks of a training step read and write.

A step evaluates one float32 *step table* for its rows. The table's columns are the metric's coordinates and then the
GAM's linear predictors, each padded to a multiple of `LANE_COUNT`. A *pair* is a query with one of its neighbours or,
last, with itself. `grad_x` is the gradient of the loss with respect to `x`.
"""

from typing import NamedTuple

import numpy as np

from nearkin._methods.learned.gam.fitting import find_high_cardinality_terms
from nearkin._methods.learned.gam.lookup_tables import FIRST_KNOT_OFFSET
from nearkin._methods.learned.metric.parameterization import AxisLayout
from nearkin._serialization import BoolArray, FloatArray, IntArray

IDENTITY, LOG, SOFTMAX = range(3)  # indices into `LINKS`
PAIR_RANK_BITS = 6  # A pair is numbered `query << PAIR_RANK_BITS | rank`, so a query has at most 64 pairs.
BLOCK_ROWS = 6  # rows of a matrix product that are computed at once


class TableLayout(NamedTuple):
    """The rows of the step table, which are a subset of the lookup table's. See `AxisLayout` for the per-row arrays.

    The levels of high-cardinality terms come first, as far as they occur in the sample. The *shared* rows follow, which
    every chunk of a minibatch may use: the other terms' knots and levels, and then the *dense* rows, for the intercept
    and for each component of a text or vector column. A component is linear and centred, so its value is a multiple of
    its upper knot's row, and all components are evaluated by one matrix product.
    """

    source_rows: IntArray  # (n_rows,): the row of the lookup table
    term_bounds: IntArray  # (n_terms, 2): the start and stop of each term's rows
    row_axes: IntArray
    level_coordinates: FloatArray
    knot_increments: FloatArray
    knot_indicator: FloatArray
    knot_weights: FloatArray
    warp_basis: FloatArray
    first_shared_row: int
    intercept_row: int


class EncodedRows(NamedTuple):
    """Rows of the data, as weights on the rows of the step table."""

    table_rows: np.ndarray  # (n_rows, n_sparse_terms) int32, as in `KnotPositions`
    fractions: np.ndarray  # (n_rows, n_sparse_terms) float32
    dense_values: np.ndarray  # flattened (n_rows, dense_count) float32: the multiple of each dense row
    dense_count: int
    high_cardinality_count: int  # the first this many columns of `table_rows` are high-cardinality terms

    def take(self, row_indices: IntArray) -> "EncodedRows":
        dense_values = self.dense_values.reshape(-1, self.dense_count)[row_indices].ravel()
        return self._replace(
            table_rows=self.table_rows[row_indices], fractions=self.fractions[row_indices], dense_values=dense_values
        )


def build_table_layout(layout: AxisLayout) -> tuple[TableLayout, EncodedRows]:
    """Return the layout of the step table for `layout`, and the rows of its basis encoded for that table."""
    basis, terms = layout.basis, layout.table_row_terms
    is_dense = np.array([term.is_component for term in basis.terms])
    table_rows, fractions = basis.knot_positions
    is_shared = ~is_dense
    is_shared[high_cardinality_terms := find_high_cardinality_terms(basis, ~is_dense)] = False
    sparse_terms = np.r_[high_cardinality_terms, np.flatnonzero(is_shared)].astype(np.int64)
    is_kept = layout.knot_indicator > 0
    is_kept[table_rows[:, sparse_terms]] = True
    level_rows = np.flatnonzero(is_kept & ~(is_shared | is_dense)[terms])
    sparse_rows = np.r_[level_rows, np.flatnonzero(is_kept & is_shared[terms])]
    lower_knots = layout.term_offsets[is_dense] + FIRST_KNOT_OFFSET
    source_rows = np.r_[sparse_rows, len(terms) - 1, lower_knots + 1]

    term_bounds = np.empty((len(is_dense), 2), np.int64)
    row_counts = np.bincount(terms[sparse_rows], minlength=len(is_dense))[sparse_terms]
    term_bounds[sparse_terms] = np.cumsum(row_counts)[:, None] - row_counts[:, None] * [1, 0]
    term_bounds[is_dense] = len(sparse_rows) + np.arange(len(lower_knots))[:, None] + [1, 2]
    dense_values = np.ones((len(table_rows), 1 + len(lower_knots)), np.float32)
    mean_fractions = layout.knot_weights[lower_knots + 1].astype(np.float32)
    dense_values[:, 1:] = np.where(
        table_rows[:, is_dense] == lower_knots, (fractions[:, is_dense] - mean_fractions) / (1 - mean_fractions), 0
    )
    table_layout = TableLayout(
        source_rows=source_rows,
        term_bounds=term_bounds,
        row_axes=layout.table_row_axes[source_rows],
        level_coordinates=layout.level_coordinates[source_rows],
        knot_increments=layout.knot_increments[source_rows],
        knot_indicator=layout.knot_indicator[source_rows],
        knot_weights=layout.knot_weights[source_rows],
        warp_basis=layout.warp_basis[source_rows],
        first_shared_row=len(level_rows),
        intercept_row=len(sparse_rows),
    )
    step_rows = np.zeros(len(terms), np.int32)
    step_rows[sparse_rows] = np.arange(len(sparse_rows))
    return table_layout, EncodedRows(
        table_rows=step_rows[table_rows.take(sparse_terms, axis=1)],
        fractions=fractions.take(sparse_terms, axis=1),
        dense_values=dense_values.ravel(),
        dense_count=dense_values.shape[1],
        high_cardinality_count=len(high_cardinality_terms),
    )


class Parameters(NamedTuple):
    """The trained parameters, or their gradients, as views of Adam's flat array; see `RATES_AND_PRECISIONS`."""

    log_global_scale: FloatArray
    log_term_scales: FloatArray
    warp_coefficients: FloatArray
    projection_offset: FloatArray
    log_kernel_params: FloatArray
    adjustment_strength: FloatArray
    term_strength_offsets: FloatArray
    intercept_offset: FloatArray


class TableConstants(NamedTuple):
    """What the step table depends on besides the parameters and the split; see `MetricParameterization`."""

    initial_scales: FloatArray
    axis_terms: IntArray
    initial_projection: FloatArray
    is_strength_trainable: BoolArray  # (n_terms,)
    null_intercept: FloatArray  # (n_outputs,): the GAM's intercept at strength 0


class SplitGAM(NamedTuple):
    """The GAM of the split whose validation rows are the queries, for the rows of the step table."""

    axes: np.ndarray  # (n_table_rows, n_gam_axes) float32: standardised effects
    effects: np.ndarray  # (n_table_rows, padded n_outputs) float32
    intercept: FloatArray
    predictions: FloatArray  # (n_rows,), at full strength; empty for classification
    prediction_bounds: FloatArray
    target_scale: float
    link: int


class QueryBlock(NamedTuple):
    """The queries of one neighbour search, which serve a few consecutive steps."""

    pair_rows: IntArray  # (n_queries, n_neighbors + 1). Padding repeats the query's row.
    pair_targets: FloatArray  # same shape
    neighbor_weights: FloatArray  # (n_queries, n_neighbors): sample weights, in typical rows; 0 for padding
    query_weights: FloatArray  # (n_queries,): sample weights


class TableBuffers(NamedTuple):
    """The step table, the intermediate values from which it is built, and their gradients."""

    table: np.ndarray  # (n_table_rows, n_columns) float32
    grad_table: np.ndarray
    partial_sums: np.ndarray  # (n_chunks, padded n_shared_rows, n_columns) float32: parts of `grad_table`
    projection: np.ndarray  # (n_axes, padded n_dimensions) float32, multiplied by `axis_scales`
    grad_projection: np.ndarray
    axis_scales: FloatArray
    increments: FloatArray  # (n_table_rows,): warped `knot_increments`
    positions: FloatArray  # (n_table_rows,): on the row's axis
    intercept: FloatArray  # (n_outputs,), at the current strength
    kernel_params: np.ndarray  # float32


class RowBuffers(NamedTuple):
    """Per-row values of a minibatch. A *slot* is an index among the distinct rows that the minibatch uses."""

    slot_count: IntArray  # (1,)
    slot_rows: IntArray  # (n_rows + BLOCK_ROWS,)
    row_slots: IntArray  # (n_rows,): meaningful only for rows in use
    first_pairs: np.ndarray  # (n_rows,) int32: for each row, the head of the linked list of its pairs, or -1
    values: np.ndarray  # (n_slots, n_columns) float32: coordinates, then linear predictors or class probabilities
    grad_values: np.ndarray
    means: FloatArray  # (n_slots,): a regression GAM's predictions
    dense_indices: IntArray  # arange(n_dense_rows + BLOCK_ROWS), capped at the last dense row


class PairBuffers(NamedTuple):
    """Per-query values of a minibatch. Gradients are those of half the query's own squared error, until weighted."""

    slots: IntArray  # (n_queries, n_neighbors + 1)
    next_pairs: np.ndarray  # same shape, int32: the next pair of the same row, or -1; see `PAIR_RANK_BITS`
    weights: FloatArray  # same shape: the neighbours' weights, then -1
    grad_weights: FloatArray
    distances: FloatArray
    grad_points: np.ndarray  # (n_queries * (n_neighbors + 1), padded n_dimensions) float32
    grad_kernel_params: np.ndarray  # (n_query_groups, n_kernel_params, LANE_COUNT) float32
    errors: np.ndarray  # (n_queries, padded n_outputs) float32, in units of `StepSettings.error_scale`
    squared_errors: FloatArray  # (n_queries,)
    loss_factors: FloatArray  # (n_queries,): twice the query's weight in the loss
    query_points: np.ndarray  # (n_queries, n_columns) float32
    noise_variances: np.ndarray  # (n_queries, n_neighbors) float32


class StepSettings(NamedTuple):
    """The constants of a training run."""

    uses_kriging: bool
    error_scale: float  # the unit of errors
    # Pseudo-Huber loss: a squared error this many times the mean starts to count linearly. inf for the squared loss.
    huber_threshold: float
    step_count: int
    max_log_params: FloatArray

"""The schedule of a training step, the kernel that runs its tasks, and the buffers that they share.

| phase | tasks | work |
| --- | --- | --- |
| BUILD | 2 | the step table from the parameters; the slots of the minibatch's rows |
| EMBED | one per chunk of slots | coordinates and GAM predictions |
| CALIBRATE | 1 | a regression GAM's intercept |
| DIFFERENTIATE | one per `LANE_COUNT` queries | weights, errors, and the gradient for each pair |
| WEIGH | 1 | the loss, and each query's weight in it |
| SCATTER | one per chunk of slots | a partial sum of the table's gradient |
| REDUCE | a few, and one per high-cardinality term | the partial sums added in order; the gradient for each level |
| UPDATE | 1 | the parameters' gradients, and Adam |

The chunks depend only on the data, and no two tasks of a phase write to the same element. The results therefore have
the same bits for any number of threads.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nearkin._methods.learned.metric.adam import BETA_1, BETA_2, Adam, ParameterDict, split_flat_array, update_values
from nearkin._methods.learned.metric.kriging import LANE_COUNT, UNROLL_FACTOR, KrigingWorkspace
from nearkin._methods.learned.metric.step.arrays import (
    BLOCK_ROWS,
    SOFTMAX,
    EncodedRows,
    PairBuffers,
    Parameters,
    QueryBlock,
    RowBuffers,
    SplitGAM,
    StepSettings,
    TableBuffers,
    TableConstants,
    TableLayout,
)
from nearkin._methods.learned.metric.step.query_tasks import differentiate_queries, weigh_queries
from nearkin._methods.learned.metric.step.row_tasks import (
    assign_slots,
    calibrate_means,
    embed_rows,
    get_chunk_bounds,
    scatter_levels,
    scatter_rows,
)
from nearkin._methods.learned.metric.step.table_tasks import add_partial_sums, backpropagate_table, build_table
from nearkin._runtime.jit import jit_inline, monomorphic_kernel
from nearkin._runtime.task_schedule import TaskSchedule, claim_task, finish_task, run_schedule
from nearkin._search.matrix import allocate_aligned_zeros, round_up
from nearkin._serialization import FloatArray, IntArray

BUILD, EMBED, CALIBRATE, DIFFERENTIATE, WEIGH, SCATTER, REDUCE, UPDATE = range(8)
BATCH_SIZE = 256  # A block is divided into minibatches of about this many queries, and at most half as many again.
MAX_CHUNKS, MIN_CHUNK_ROWS = 16, 64
MIN_WORK_PER_PARTIAL_ROW = 8  # terms scattered per row of a partial sum, which must be zeroed and added up
LOSS, SMOOTHED_LOSS, STEP_NUMBER = range(3)  # indices into `StepState.progress`

_update_values = jit_inline(update_values)


class StepState(NamedTuple):
    """Everything that stays in use from the first step to the last."""

    settings: StepSettings
    layout: TableLayout
    encoded: EncodedRows
    constants: TableConstants
    adam: Adam
    parameters: Parameters
    gradients: Parameters
    tables: TableBuffers
    rows: RowBuffers
    pairs: PairBuffers
    progress: FloatArray


class StepRunner:
    """Runs the training steps of one metric on up to `n_jobs` threads. Each step updates `parameters` in place."""

    def __init__(
        self,
        settings: StepSettings,
        layout: TableLayout,
        encoded: EncodedRows,
        constants: TableConstants,
        adam: Adam,
        parameters: ParameterDict,
        n_neighbors: int,
        n_jobs: int | None,
    ) -> None:
        """Allocate the buffers. `parameters` must hold views of `adam.values`."""
        row_count, table_row_count, dense_count = len(encoded.table_rows), len(layout.source_rows), encoded.dense_count
        (axis_count, dimension_count), output_count = constants.initial_projection.shape, len(constants.null_intercept)
        point_width, output_width = round_up(dimension_count, LANE_COUNT), round_up(output_count, LANE_COUNT)
        width, param_count = point_width + output_width, len(settings.max_log_params)
        query_count, pair_shape = 3 * BATCH_SIZE // 2, (3 * BATCH_SIZE // 2, n_neighbors + 1)
        typical_slot_count = min(row_count, BATCH_SIZE * n_neighbors)
        self._chunk_count = min(MAX_CHUNKS, max(1, typical_slot_count // MIN_CHUNK_ROWS))
        shared_row_count = table_row_count - layout.first_shared_row
        scatter_work = typical_slot_count * (encoded.table_rows.shape[1] + dense_count)
        partial_count = min(self._chunk_count, max(1, scatter_work // (MIN_WORK_PER_PARTIAL_ROW * shared_row_count)))
        padded_row_count = shared_row_count - dense_count + round_up(dense_count, BLOCK_ROWS)
        tables = TableBuffers(
            table=_allocate_floats(table_row_count, width),
            grad_table=_allocate_floats(table_row_count, width),
            partial_sums=_allocate_floats(partial_count, padded_row_count, width),
            projection=_allocate_floats(axis_count, point_width),
            grad_projection=_allocate_floats(axis_count, point_width),
            axis_scales=np.zeros(axis_count),
            increments=np.zeros(table_row_count),
            positions=np.zeros(table_row_count),
            intercept=np.zeros(output_count),
            kernel_params=np.zeros(param_count, np.float32),
        )
        rows = RowBuffers(
            slot_count=np.zeros(1, np.int64),
            slot_rows=np.zeros(row_count + BLOCK_ROWS, np.int64),
            row_slots=np.zeros(row_count, np.int64),
            first_pairs=np.zeros(row_count, np.int32),
            values=_allocate_floats(row_count + BLOCK_ROWS, width),
            grad_values=_allocate_floats(min(row_count, query_count * (n_neighbors + 1)), width),
            means=np.zeros(row_count),
            dense_indices=np.minimum(np.arange(dense_count + BLOCK_ROWS), dense_count - 1),
        )
        pairs = PairBuffers(
            slots=np.zeros(pair_shape, np.int64),
            next_pairs=np.zeros(pair_shape, np.int32),
            weights=np.zeros(pair_shape),
            grad_weights=np.zeros(pair_shape),
            distances=np.zeros(pair_shape),
            grad_points=_allocate_floats(query_count * (n_neighbors + 1), point_width),
            grad_kernel_params=_allocate_floats(query_count // LANE_COUNT, param_count, LANE_COUNT),
            errors=_allocate_floats(query_count, output_width),
            squared_errors=np.zeros(query_count),
            loss_factors=np.zeros(query_count),
            query_points=_allocate_floats(query_count, width),
            noise_variances=_allocate_floats(query_count, n_neighbors),
        )
        gradients = Parameters(**split_flat_array(adam.gradient, parameters))
        self.state = StepState(
            settings,
            layout,
            encoded,
            constants,
            adam,
            Parameters(**parameters),
            gradients,
            tables,
            rows,
            pairs,
            np.zeros(3),
        )
        self._n_neighbors, self._dimension_count, self._n_jobs = n_neighbors, dimension_count, n_jobs
        self._idle_workspaces: list[tuple[KrigingWorkspace, np.ndarray]] = []

    @property
    def remaining_step_count(self) -> int:
        return self.state.settings.step_count - int(self.state.progress[STEP_NUMBER])

    def compute_points(self, gam: SplitGAM) -> np.ndarray:
        """Return the float32 coordinates `(n_rows, n_dimensions)` of all rows, under the current parameters."""
        rows, row_count = self.state.rows, len(self.state.encoded.table_rows)
        rows.slot_rows[:row_count], rows.slot_count[0] = np.arange(row_count), row_count
        no_queries = QueryBlock(np.empty((0, 0), np.int64), np.empty((0, 0)), np.empty((0, 0)), np.empty(0))
        self._run_phases([(BUILD, 1, 0, 0), (EMBED, self._chunk_count, 0, 0)], gam, no_queries)
        return rows.values[:row_count, : self._dimension_count].copy()

    def run_steps(self, gam: SplitGAM, block: QueryBlock) -> None:
        """Take a step on each minibatch of `block`, which must not be empty, or as many steps as remain."""
        query_count, phases = len(block.query_weights), []
        batch_count = max(1, round(query_count / BATCH_SIZE))
        bounds = [-(-query_count * batch // batch_count) for batch in range(batch_count + 1)]
        for start, stop in pairwise(bounds[: self.remaining_step_count + 1]):
            group_count, partial_count = -(-(stop - start) // LANE_COUNT), len(self.state.tables.partial_sums)
            reduce_count = self.state.encoded.high_cardinality_count + -(-partial_count // 4)
            task_counts = 2, self._chunk_count, 1, group_count, 1, partial_count, reduce_count, 1
            phases += [(phase, task_count, start, stop) for phase, task_count in enumerate(task_counts)]
        self._run_phases(phases, gam, block)

    def _run_phases(self, phases: Sequence[tuple[int, int, int, int]], gam: SplitGAM, block: QueryBlock) -> None:
        """Run `phases`, each given as (phase, task count, start of its minibatch in `block`, stop)."""
        task_counts = [task_count for _, task_count, _, _ in phases]
        tasks = np.repeat(phases, task_counts, axis=0)

        def run_tasks(schedule: TaskSchedule) -> None:
            try:
                workspace, scratch = self._idle_workspaces.pop()
            except IndexError:
                workspace = KrigingWorkspace.allocate(self._n_neighbors, self._dimension_count)
                scratch = _allocate_floats(2, max(self._n_neighbors, self._dimension_count) + UNROLL_FACTOR, LANE_COUNT)
            _run_tasks(schedule, tasks, self.state, gam, block, workspace, scratch)
            self._idle_workspaces.append((workspace, scratch))

        run_schedule(run_tasks, TaskSchedule.from_phase_sizes(task_counts), self._n_jobs)


def _allocate_floats(*shape: int) -> np.ndarray:
    return allocate_aligned_zeros(shape, np.float32)


@monomorphic_kernel
def _run_tasks(
    schedule: TaskSchedule,
    tasks: IntArray,
    state: StepState,
    gam: SplitGAM,
    block: QueryBlock,
    workspace: KrigingWorkspace,
    scratch: np.ndarray,
) -> None:
    """Run tasks of `schedule` while any can be claimed. Each row of `tasks` is its phase's entry in `_run_phases`."""
    settings, layout, encoded, constants, adam, parameters, gradients, tables, rows, pairs, progress = state
    while True:
        task = claim_task(schedule)
        if task < 0:
            return
        phase, task_count, start, stop = tasks[task, 0], tasks[task, 1], tasks[task, 2], tasks[task, 3]
        chunk = task - schedule.phase_starts[task]
        if phase == BUILD and chunk == 0:
            build_table(parameters, constants, layout, gam, tables)
        elif phase == BUILD:
            assign_slots(block.pair_rows[start:stop], rows, pairs)
        elif phase == EMBED:
            first_slot, end_slot = get_chunk_bounds(rows.slot_count[0], chunk, task_count)
            embed_rows(encoded, tables.table, tables.projection.shape[1], gam.link, first_slot, end_slot, rows)
        elif phase == CALIBRATE and gam.link != SOFTMAX:
            calibrate_means(gam, tables.intercept[0], rows)
        elif phase == DIFFERENTIATE:
            batch = QueryBlock(
                block.pair_rows[start:stop],
                block.pair_targets[start:stop],
                block.neighbor_weights[start:stop],
                block.query_weights,
            )
            differentiate_queries(
                batch, chunk, settings, gam.link != SOFTMAX, tables.kernel_params, rows, pairs, workspace, scratch
            )
        elif phase == WEIGH:
            for index in range(len(adam.gradient)):
                adam.gradient[index] = 0
            progress[LOSS] = weigh_queries(
                block.query_weights[start:stop],
                settings.huber_threshold,
                tables.kernel_params,
                pairs,
                gradients.log_kernel_params,
            )
        elif phase == SCATTER:
            first_slot, end_slot = get_chunk_bounds(rows.slot_count[0], chunk, task_count)
            scatter_rows(
                encoded,
                gam,
                layout.first_shared_row,
                settings.error_scale,
                first_slot,
                end_slot,
                rows,
                pairs,
                tables.partial_sums[chunk],
            )
        elif phase == REDUCE and chunk < encoded.high_cardinality_count:
            scatter_levels(encoded, chunk, rows, tables.grad_table)
        elif phase == REDUCE:
            skipped_count = encoded.high_cardinality_count
            add_partial_sums(layout.first_shared_row, chunk - skipped_count, task_count - skipped_count, tables)
        elif phase == UPDATE:
            backpropagate_table(constants, layout, gam, tables, gradients)
            _update_parameters(adam, settings, parameters.log_kernel_params, progress)
        finish_task(schedule)


@jit_inline
def _update_parameters(adam: Adam, settings: StepSettings, log_kernel_params: FloatArray, progress: FloatArray) -> None:
    """Take an Adam step, with a learning rate that warms up for three steps and decays over the second half."""
    step = progress[STEP_NUMBER] + 1
    smoothed_loss = 0.8 * progress[SMOOTHED_LOSS] + 0.2 * progress[LOSS] if step > 1 else progress[LOSS]
    progress[STEP_NUMBER], progress[SMOOTHED_LOSS] = step, smoothed_loss
    learning_rate_factor = min(min(1.0, step / 3), 2 * (1 - step / settings.step_count) + 0.02)
    # Dividing by the loss gives the gradient of log(loss), a log-likelihood on the same scale as the priors.
    for index in range(len(adam.values)):
        _update_values(adam, index, 1 / (smoothed_loss + 1e-9), learning_rate_factor)
    adam.decays[0] *= BETA_1
    adam.decays[1] *= BETA_2
    for index in range(len(log_kernel_params)):
        log_kernel_params[index] = min(log_kernel_params[index], settings.max_log_params[index])

"""JIT warm-up for a learned fit: two kernels in the fitting process, and the others in a second one."""

import numpy as np

from nearkin._methods.learned.boosting.tree_growth import TreeRandomInputs, build_trees
from nearkin._methods.learned.boosting.trees import TREE_DEPTH, ObliviousTreeEnsemble
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.lookup_tables import KnotPositions
from nearkin._methods.learned.metric.adam import Adam
from nearkin._methods.learned.metric.fitting import choose_search_algorithm
from nearkin._methods.learned.metric.kriging import LANE_COUNT, compute_kriging_weights
from nearkin._methods.learned.metric.learned_metric import compute_weighted_sums
from nearkin._methods.learned.metric.step.arrays import (
    EncodedRows,
    Parameters,
    SplitGAM,
    StepSettings,
    TableConstants,
    TableLayout,
)
from nearkin._methods.learned.metric.step.runner import StepRunner
from nearkin._search.duplicates import find_duplicates
from nearkin._search.index import NeighborIndex
from nearkin._search.searcher import compile_reranker


def compile_kernels(row_count: int) -> None:
    """Compile the kernels for a fit on `row_count` rows, in order of first use, by calling them on tiny arrays.

    The arrays must have the same types as those of a real fit.
    """
    points = np.ones((2, 2), np.float32)
    indices = np.eye(2, dtype=np.int64)
    ones = np.ones((2, 2))
    knot_positions = KnotPositions(np.zeros((2, 2), np.int32), points)
    sample = np.random.default_rng(0).random((400, 3), np.float32)
    NeighborIndex(sample, algorithm="brute").query(sample, 25)
    find_duplicates(ones)
    compute_kriging_weights(points, points, indices, sample_weights=ones, kernel_params=np.ones(5))
    compute_weighted_sums(ones, indices, ones)
    if choose_search_algorithm(row_count) == "auto":
        NeighborIndex(np.random.default_rng(0).random((100, 2)), algorithm="kd_tree").query(ones, 1)

    candidates = np.zeros((2, TREE_DEPTH, 2), np.int64)
    random_inputs = TreeRandomInputs(ones > 0, ones, candidates, np.zeros(candidates.shape))
    boosting_round = build_trees(
        np.eye(2, dtype=np.uint8),
        bin_counts=np.full(2, 2),
        gradients=np.ones((2, 2)),
        hessians=np.ones(2),
        l2_penalty=1.0,
        learning_rate=0.1,
        random_inputs=random_inputs,
    )
    split_terms = np.zeros((2, TREE_DEPTH), np.int64)
    base_model = AdditiveModel(
        link="identity", intercept=np.zeros(1), effects=ones[:0], target_scale=1.0, prediction_bounds=np.zeros(2)
    )
    ObliviousTreeEnsemble(
        base_model=base_model,
        rank_table=np.ones((2, 1), np.float32),
        split_terms=split_terms,
        thresholds=split_terms.astype(np.float32),
        leaf_values=boosting_round.leaf_values,
    ).predict_mean(knot_positions)
    NeighborIndex(ones).query(ones, 1)  # for the first few predictions


def compile_largest_kernels() -> None:
    """Compile the search's reranking and the training step, which take about as long as `compile_kernels` does.

    The reranking comes first, so that the other process finds it cached once it has compiled the scan.
    """
    compile_reranker()
    _compile_training_step()


def _compile_training_step() -> None:
    """Compile the kernel of `StepRunner`, by embedding one row with a table that has only the intercept's row."""
    vector, matrix, indices = np.ones(1), np.ones((1, 1)), np.zeros(1, np.int64)
    parameters = dict.fromkeys(Parameters._fields, vector) | {"warp_coefficients": matrix, "projection_offset": matrix}
    runner = StepRunner(
        StepSettings(uses_kriging=True, error_scale=1.0, huber_threshold=1.0, step_count=1, max_log_params=vector),
        TableLayout(indices, np.empty((0, 2), np.int64), indices, vector, vector, vector, vector, matrix, 0, 0),
        EncodedRows(np.empty((1, 0), np.int32), np.empty((1, 0), np.float32), np.ones(1, np.float32), 1, 0),
        TableConstants(vector, indices, matrix, vector > 0, vector),
        adam=Adam.from_parameters(parameters, dict.fromkeys(parameters, (0.0, 0.0)), prior_weight=1.0),
        parameters=parameters,
        n_neighbors=1,
        n_jobs=1,
    )
    effects = np.zeros((1, LANE_COUNT), np.float32)
    runner.compute_points(SplitGAM(np.ones((1, 1), np.float32), effects, vector, vector, np.ones(2), 1.0, link=0))

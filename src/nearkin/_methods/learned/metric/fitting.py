"""Metric learning: Adam minimises the error of rows predicted from their neighbours, as new rows will be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from nearkin._core.scores import compute_baseline_prediction
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.link_functions import LINKS, compute_null_intercept
from nearkin._methods.learned.metric.adam import Adam
from nearkin._methods.learned.metric.kriging import LANE_COUNT, SMOOTHNESS
from nearkin._methods.learned.metric.learned_metric import LearnedMetric
from nearkin._methods.learned.metric.parameterization import AxisLayout, MetricParameterization
from nearkin._methods.learned.metric.step.arrays import (
    EncodedRows,
    QueryBlock,
    SplitGAM,
    StepSettings,
    TableConstants,
    TableLayout,
    build_table_layout,
)
from nearkin._methods.learned.metric.step.runner import StepRunner
from nearkin._methods.learned.splits import Split
from nearkin._runtime.cached_property import cached_property
from nearkin._search.matrix import round_up
from nearkin._search.metrics.distance import Distance
from nearkin._search.protocol import NeighborSearch
from nearkin._search.searcher import create_searcher
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import NeighborConstraints
from nearkin._store.records import StoredRows
from nearkin._store.unique_rows import TARGET_MEAN, TOTAL_WEIGHT, Neighbors, UniqueRows

MAX_BRUTE_FORCE_ROWS = 3000
UNCACHED_SEARCH_EPOCHS = 2  # initial passes through all the splits in which every visit searches afresh
QUERIES_PER_SEARCH = 1024  # One search serves a few steps, since neighbours change slowly.
MIN_STEPS, MAX_STEPS, ROWS_PER_STEP = 32, 160, 40

# The trained parameters: name -> (learning rate, precision of the Gaussian prior around the initial value).
# "projection_offset", which is added to the initial projection, gets its entry in `MetricTrainer.create_runner`.
RATES_AND_PRECISIONS = {
    "log_global_scale": (0.2, 0.1),  # scales all coordinates
    "log_term_scales": (0.2, 3.0),  # one per term, then one for the GAM's axes
    "warp_coefficients": (0.1, 3.0),  # per term, cosine coefficients of the log-slope of its monotonic warp
    "log_kernel_params": (0.35, 0.1),  # see `MetricHyperparameters.initial_log_params`
    "adjustment_strength": (0.1, 1.0),  # multiplies all of the GAM's effects
    "term_strength_offsets": (0.05, 2.0),  # per term, added to "adjustment_strength
    "intercept_offset": (0.02, 1.0),  # per class; classification only
}
PROJECTION_LEARNING_RATE = 0.1
HUBER_THRESHOLD = 2.0  # for regression; see `StepSettings`


class MetricHyperparameters(NamedTuple):
    """The fixed settings for training one `LearnedMetric`."""

    weighting: str  # "kriging" or "kernel
    n_neighbors: int  # at prediction time
    training_n_neighbors: int
    initial_neighbor_distance: float  # the initial mean distance from a row to its tenth neighbour
    initial_log_params: tuple[float, ...]  # logs of the initial `kernel_params`; a logit for the smoothness
    max_log_params: tuple[float, ...]  # upper bounds on those
    relevance_exponent: float  # a term's initial scale is its relevance in the GAM to this power
    projection_precision: float  # precision of the prior that keeps the projection near its initial value


KRIGING_HYPERPARAMETERS = MetricHyperparameters(
    weighting="kriging",
    n_neighbors=64,
    training_n_neighbors=24,
    initial_neighbor_distance=0.5,
    initial_log_params=(-1, 1, -3, 2.5, -0.5),
    max_log_params=(2, 9, 1, 6, 6),
    relevance_exponent=0.35,
    projection_precision=150,
)
KERNEL_HYPERPARAMETERS = MetricHyperparameters(
    weighting="kernel",
    n_neighbors=64,
    training_n_neighbors=48,
    initial_neighbor_distance=3.0,
    initial_log_params=(-1.5,),
    max_log_params=(8,),
    relevance_exponent=0.25,
    projection_precision=80,
)
# Keyed by the estimator's `weights` parameter.
HYPERPARAMETERS_BY_WEIGHTS = {
    "auto": [KRIGING_HYPERPARAMETERS, KERNEL_HYPERPARAMETERS],
    "positive": [KERNEL_HYPERPARAMETERS],
}


@dataclass(frozen=True)
class MetricTrainingData:
    """The sampled rows, splits and GAMs that all metric trainers of a fit share."""

    rows: StoredRows
    class_count: int
    time_column: int | None
    layout: AxisLayout
    splits: list[Split]
    gams: list[AdditiveModel]  # one per split, fitted on its training rows
    adjusts_targets: bool
    weight_unit: float  # the mean sample weight of `rows`
    extrapolated_term: int | None  # index of the time term, if its trend is extrapolated
    # The terms that a metric may use, by split index; None is the key for all rows.
    term_masks: dict[int | None, BoolArray]
    n_jobs: int | None

    @cached_property
    def step_table(self) -> tuple[TableLayout, EncodedRows]:
        """The layout of the table that a training step evaluates, and `rows` encoded for it."""
        return build_table_layout(self.layout)

    @cached_property
    def split_gams(self) -> list[SplitGAM]:
        """`gams` in the form that a training step takes, with predictions for all of `rows`."""
        source_rows, knot_positions = self.step_table[0].source_rows, self.layout.basis.knot_positions
        output_count = max(self.class_count, 1)
        padding = (0, 0), (0, round_up(output_count, LANE_COUNT) - output_count)
        return [
            SplitGAM(
                axes=self.compute_gam_axes(gam)[source_rows].astype(np.float32, order="C"),
                effects=np.pad(gam.effects[source_rows].astype(np.float32, order="C"), padding),
                intercept=gam.intercept.astype(np.float64),
                predictions=np.empty(0) if self.class_count else gam.predict_mean(knot_positions)[:, 0],
                prediction_bounds=gam.prediction_bounds.astype(np.float64),
                target_scale=float(gam.target_scale),
                link=LINKS.index(gam.link),
            )
            for gam in self.gams
        ]

    def compute_gam_axes(self, gam: AdditiveModel) -> FloatArray:
        """Return the standardised effects of `gam`, as a lookup table of extra axes for the metric.

        An extrapolated time term is zeroed, because it would move a forecast query away from every stored row.
        """
        return self.layout.standardize_effects(
            gam.effects * (self.layout.table_row_terms != self.extrapolated_term)[:, None]
        )


class _SplitQueries(NamedTuple):
    """One split's validation rows among a trainer's rows, with that split's GAM, which was fitted without them."""

    query_indices: IntArray
    split: Split
    gam: SplitGAM


class MetricTrainer:
    """A trainer of one metric, on all rows or on one split, whose validation rows it never uses, even as neighbours."""

    def __init__(
        self,
        metric_data: MetricTrainingData,
        split_index: int | None,
        gam: AdditiveModel,
        hyperparameters: MetricHyperparameters,
        seed: Sequence[int],
    ) -> None:
        """Initialise the parameters from `gam`, scaled to the hyperparameters' `initial_neighbor_distance`."""
        self.metric_data = metric_data
        self.split_index = split_index
        self.hyperparameters = hyperparameters
        self.rng = np.random.default_rng(seed)
        self.row_indices = (
            np.arange(len(metric_data.rows))
            if split_index is None
            else np.flatnonzero(metric_data.splits[split_index].train_mask)
        )
        self.rows = metric_data.rows.take(self.row_indices)
        self.unique_rows = UniqueRows(self.rows, by_class=metric_data.class_count > 0, n_jobs=1)
        self.unique_row_indices = self.row_indices[self.unique_rows.first_row_indices]  # into `metric_data.rows`
        baseline_prediction = (
            compute_baseline_prediction(self.rows.targets, self.rows.weights, metric_data.class_count)
            / gam.target_scale
        )
        self.null_intercept = compute_null_intercept(baseline_prediction, gam.link, len(self.rows))
        self.error_scale = 1.0 if metric_data.class_count else np.ptp(self.rows.targets) or 1.0
        self.parameterization = MetricParameterization(
            metric_data.layout,
            effects=gam.effects,
            relevance_exponent=hyperparameters.relevance_exponent,
            rng=self.rng,
            term_mask=metric_data.term_masks[split_index],
        )
        self.parameters = self.parameterization.init_parameters()
        self.parameters |= {
            "log_kernel_params": np.array(hyperparameters.initial_log_params, np.float64),
            "adjustment_strength": np.array([0.7 * metric_data.adjusts_targets]),
        }
        self.parameters["term_strength_offsets"] = np.zeros(len(metric_data.layout.term_offsets))
        self.parameters["intercept_offset"] = np.zeros(metric_data.class_count)
        # Shrinking an extrapolated time trend would flatten its slope, so that term keeps strength 1.
        self.is_strength_trainable = np.arange(len(metric_data.layout.term_offsets)) != (
            metric_data.extrapolated_term if metric_data.adjusts_targets else None
        )
        points = self._sum_terms(
            self.parameterization.build_coordinate_table(self.parameters, metric_data.compute_gam_axes(gam))
        )
        distances, _ = self._build_searcher(points).find_nearest(points[:200].astype(np.float64), min(11, len(points)))
        self.parameters["log_global_scale"] += np.log(
            hyperparameters.initial_neighbor_distance / (distances[:, -1].mean() + 0.01)
        )

    def build_metric(self, gam: AdditiveModel) -> LearnedMetric:
        """Return the `LearnedMetric` for the current parameters, with `gam` supplying its adjustments and GAM axes.

        The GAM's effects are multiplied by the adjustment strengths. For regression, the intercept is recalibrated to
        the mean target of the training rows.
        """
        metric_data, parameters = self.metric_data, self.parameters
        coordinate_table = self.parameterization.build_coordinate_table(parameters, metric_data.compute_gam_axes(gam))
        kernel_params = np.exp(parameters["log_kernel_params"])
        if self.hyperparameters.weighting == "kriging":
            kernel_params[SMOOTHNESS] /= 1 + kernel_params[SMOOTHNESS]
        # At strength 0 the GAM is constant, and adjusts nothing.
        strength = parameters["adjustment_strength"]
        term_strengths = np.where(self.is_strength_trainable, strength + parameters["term_strength_offsets"], 1)
        gam = replace(
            gam,
            intercept=strength * gam.intercept + (1 - strength) * self.null_intercept,
            effects=gam.effects * term_strengths[metric_data.layout.table_row_terms, None],
        )
        if metric_data.class_count:
            gam = replace(gam, intercept=gam.intercept + parameters["intercept_offset"])
        else:
            target_mean = np.average(self.rows.targets, weights=self.rows.weights)
            gam = gam.calibrate_intercept(
                self._sum_terms(gam.effects), self.unique_rows.stats[:, TOTAL_WEIGHT], target_mean
            )
        return LearnedMetric(
            weighting=self.hyperparameters.weighting,
            coordinate_table=coordinate_table,
            kernel_params=kernel_params,
            gam=gam,
            n_neighbors=self.hyperparameters.n_neighbors,
        )

    def fit(self, step_fraction: float = 1.0) -> None:
        """Update `self.parameters` by Adam, for `step_fraction` of a step count that grows with the number of rows."""
        runner = self.create_runner(int(step_fraction * np.clip(len(self.rows) // ROWS_PER_STEP, MIN_STEPS, MAX_STEPS)))
        for gam, block in self.iter_blocks(runner):
            runner.run_steps(gam, block)

    def create_runner(self, step_count: int) -> StepRunner:
        """Return a runner of `step_count` steps, whose priors are centred on the current parameters."""
        metric_data, parameterization, hyperparameters = self.metric_data, self.parameterization, self.hyperparameters
        projection_rate = PROJECTION_LEARNING_RATE / np.sqrt(parameterization.initial_projection.shape[1])
        rates_and_precisions = RATES_AND_PRECISIONS | {
            "projection_offset": (projection_rate, hyperparameters.projection_precision)
        }
        if not metric_data.adjusts_targets:
            rates_and_precisions |= dict.fromkeys(("adjustment_strength", "term_strength_offsets"), (0.0, 0.0))
        settings = StepSettings(
            uses_kriging=hyperparameters.weighting == "kriging",
            error_scale=float(self.error_scale),
            huber_threshold=np.inf if metric_data.class_count else HUBER_THRESHOLD,
            step_count=step_count,
            max_log_params=np.array(hyperparameters.max_log_params, np.float64),
        )
        constants = TableConstants(
            initial_scales=parameterization.initial_scales,
            axis_terms=parameterization.axis_terms,
            initial_projection=parameterization.initial_projection,
            is_strength_trainable=self.is_strength_trainable,
            null_intercept=self.null_intercept,
        )
        layout, encoded = metric_data.step_table
        return StepRunner(
            settings,
            layout,
            encoded.take(self.unique_row_indices),
            constants,
            adam=Adam.from_parameters(self.parameters, rates_and_precisions, prior_weight=2 / len(self.rows)),
            parameters=self.parameters,
            n_neighbors=min(hyperparameters.training_n_neighbors, len(self.unique_rows)),
            n_jobs=metric_data.n_jobs,
        )

    def iter_blocks(self, runner: StepRunner) -> Iterator[tuple[SplitGAM, QueryBlock]]:
        """Yield a split's GAM and queries, cycling through the splits until `runner` has no steps left.

        Stops early if no query has a neighbour.
        """
        metric_data = self.metric_data
        splits = [
            _SplitQueries(
                query_indices,
                split,
                gam if metric_data.class_count else gam._replace(predictions=gam.predictions[self.unique_row_indices]),
            )
            for split, gam in zip(metric_data.splits, metric_data.split_gams, strict=True)
            if len(query_indices := np.flatnonzero(split.validation_mask[self.row_indices]))
        ]
        empty_split_count, blocks = 0, dict[int, QueryBlock]()
        for iteration, (split_index, (query_indices, split, gam)) in enumerate(cycle(enumerate(splits))):
            if not runner.remaining_step_count or empty_split_count == len(splits):
                return
            epoch = iteration // len(splits)
            # Once the metric has stabilised, each search serves two epochs.
            if epoch < UNCACHED_SEARCH_EPOCHS or (epoch - UNCACHED_SEARCH_EPOCHS) % 2:
                query_indices = self.rng.permutation(query_indices)[:QUERIES_PER_SEARCH]
                neighbors = self._find_neighbors(query_indices, split, runner.compute_points(gam))
                blocks[split_index] = self._build_block(query_indices, neighbors)
            empty_split_count = 0 if len(blocks[split_index].query_weights) else empty_split_count + 1
            if not empty_split_count:
                yield gam, blocks[split_index]

    def _build_block(self, query_indices: IntArray, neighbors: Neighbors) -> QueryBlock:
        """Return the block of those rows `query_indices` that have at least one of `neighbors`."""
        indices, stats = neighbors.indices, neighbors.stats
        if not (has_neighbor := indices[:, 0] >= 0).all():
            query_indices, indices, stats = query_indices[has_neighbor], indices[has_neighbor], stats[has_neighbor]
        query_rows = self.unique_rows.inverse_indices[query_indices, None]
        return QueryBlock(
            pair_rows=np.concatenate([np.where(indices < 0, query_rows, indices), query_rows], axis=1),
            pair_targets=np.concatenate([stats[:, :, TARGET_MEAN], self.rows.targets[query_indices, None]], axis=1),
            neighbor_weights=stats[:, :, TOTAL_WEIGHT] / self.metric_data.weight_unit,
            query_weights=self.rows.weights[query_indices],
        )

    def _find_neighbors(self, query_indices: IntArray, split: Split, points: np.ndarray) -> Neighbors:
        """Return the neighbours of the rows `query_indices` among the other training rows, which lie at `points`.

        A query's own group is excluded and, with a time column, so are rows after the forecast origin of `split`.
        """
        unique_rows, time_column = self.unique_rows, self.metric_data.time_column
        unique_query_indices = unique_rows.inverse_indices[query_indices]
        n_neighbors = min(self.hyperparameters.training_n_neighbors, len(unique_rows))
        times, forecast_origins = None, None
        if time_column is not None:
            times = unique_rows.features[:, time_column].copy()
            origin = self.metric_data.rows.features[split.train_mask, time_column].max()
            forecast_origins = np.full(len(query_indices), origin)
        constraints = NeighborConstraints(
            excluded_groups=None if unique_rows.groups is None else unique_rows.groups[unique_query_indices],
            forecast_origins=forecast_origins,
        )
        before_times, excluded_groups = constraints.get_search_limits(
            unique_rows.features[unique_query_indices], time_column
        )
        search_result = self._build_searcher(points, times, unique_rows.groups).find_nearest(
            points[unique_query_indices].astype(np.float64),
            n_neighbors + 1,
            before_times=before_times,
            excluded_groups=excluded_groups,
        )
        return unique_rows.gather_neighbors(*search_result, n_neighbors, query_indices)

    def _sum_terms(self, table: np.ndarray) -> np.ndarray:
        """Return the lookup `table` evaluated at the unique rows."""
        return self.metric_data.layout.basis.knot_positions.sum_terms(table)[self.unique_row_indices]

    def _build_searcher(
        self, points: np.ndarray, times: FloatArray | None = None, groups: IntArray | None = None
    ) -> NeighborSearch:
        """Return a Euclidean search over `points`, with optional per-point `times` and `groups`."""
        distance, algorithm = Distance.from_metric("euclidean", points.shape[1]), choose_search_algorithm(len(points))
        return create_searcher(
            points, distance, algorithm=algorithm, n_jobs=self.metric_data.n_jobs, times=times, groups=groups
        )


def choose_search_algorithm(row_count: int) -> str:
    """Return "brute" for a small table, where a tree is not worth its compilation time, and "auto" otherwise."""
    return "brute" if row_count <= MAX_BRUTE_FORCE_ROWS else "auto"

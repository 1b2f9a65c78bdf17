"""Split conformal calibration of prediction intervals and sets, on out-of-sample predictions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import NormalDist
from typing import Self

import numpy as np

from nearkin._core.backtest import ForecastErrors
from nearkin._core.predictions import (
    FORECAST_HORIZON,
    IMPUTATION_STD,
    MATCH_COUNT,
    MIN_DISTANCE,
    UNKNOWN_IMPORTANCE,
    Holdout,
    Prediction,
)
from nearkin._core.scores import assign_periods, compute_baseline_prediction, compute_ranking_z_score, compute_scores
from nearkin._core.uncertainty.error_scale import ErrorScale
from nearkin._errors import NearkinError, warn_notes
from nearkin._schema.schema import Schema
from nearkin._serialization import BoolArray, FloatArray, IntArray, State, read_state_array, require_valid_entry

MAX_COVERAGE_MARGIN = 0.0125  # as a fraction of the coverage
FORECAST_COVERAGE_MARGIN = 0.25  # Errors after one forecast origin are correlated, so 90% intervals aim at 92.5%.
HORIZON_BAND_QUANTILES = (0.1, 0.4, 1.0)  # the quantiles of the held-out horizons at which their bands end
# A query is flagged as distant beyond this multiple of the holdout's 99th percentile nearest-neighbor distance.
DISTANCE_THRESHOLD_FACTOR = 1.5


def check_coverage(coverage: float) -> None:
    """Raise `NearkinError` unless 0 < `coverage` < 1."""
    if not isinstance(coverage, Real) or not 0 < coverage < 1:
        raise NearkinError(f"coverage must lie between 0 and 1, such as 0.9 for 90%, not {coverage!r}.")


@dataclass(frozen=True)
class NonconformityScores:
    """Weighted holdout nonconformity scores: absolute error / error scale, or 1 - the true class's probability."""

    values: FloatArray  # (n_rows,), ascending
    weights: FloatArray
    max_margin: float = MAX_COVERAGE_MARGIN  # caps the standard-error margin, as a fraction of the coverage
    min_margin: float = 0.0  # as a fraction of min(coverage, 1 - coverage), for strongly dependent rows

    @classmethod
    def from_unsorted(cls, values: FloatArray, weights: FloatArray, min_margin: float = 0.0) -> Self:
        """Sort the scores `values` with their `weights`, and scale the weights to a maximum of 1."""
        order = np.argsort(values, kind="stable")
        return cls(values[order], weights[order] / (weights.max(initial=0) or 1), min_margin=min_margin)

    def __len__(self) -> int:
        return len(self.values)

    def has_enough_rows(self, coverage: float) -> bool:
        """Return whether there are at least coverage / (1 - coverage) scores, as a finite conformal quantile needs."""
        return (len(self) + 1) * coverage <= len(self) + 1e-9 and len(self) > 0

    def compute_threshold(self, coverage: float) -> float:
        """Return the weighted conformal quantile of the scores for `coverage`, counting one new row above them all.

        At the nominal level, half of all fitted models would undercover because of sampling noise in the holdout. So
        the level is raised by one standard error, limited by `max_margin` and `min_margin`.
        """
        margin = min(self.max_margin * coverage, math.sqrt(coverage * (1 - coverage) / len(self)))
        coverage += max(margin, self.min_margin * min(coverage, 1 - coverage))
        cumulative_weights = np.cumsum(self.weights)
        new_row_weight = self.weights @ self.weights / cumulative_weights[-1]
        return float(
            self.values.take(
                np.searchsorted(cumulative_weights, (cumulative_weights[-1] + new_row_weight) * coverage - 1e-9),
                mode="clip",
            )
        )

    def compute_p_values(self, values: FloatArray) -> FloatArray:
        """Return the unweighted conformal p-value of each new score in `values`; a high score gives a low p-value."""
        return (len(self) + 1 - np.searchsorted(self.values, values - 1e-9)) / (len(self) + 1)

    def to_state(self) -> State:
        return {
            "values": self.values,
            "weights": self.weights,
            "most_margin": self.max_margin,
            "min_margin": self.min_margin,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        values = read_state_array(state, "values", (None,))
        weights = read_state_array(state, "weights", values.shape)
        require_valid_entry((weights >= 0).all() and weights.any() == bool(len(weights)), "weights")
        return cls(values, weights, float(state["most_margin"]), float(state.get("min_margin", 0)))  # new in format 4


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The conformal scores, error scale and error estimates of a model, all fitted on its holdout."""

    scores: NonconformityScores
    scale: ErrorScale
    lower_bound: float  # 0 if no target is negative; else -inf
    distance_threshold: float  # the nearest-neighbor distance beyond which a query is flagged
    errors: dict[str, float]  # the model's holdout scores, by name
    baseline_errors: dict[str, float]  # the same for a constant prediction of the mean or the class frequencies
    class_scores: tuple[NonconformityScores, ...] = ()  # by class; if empty, all the classes use `scores`
    ranking_z_score: float = 0.0
    forecast_errors: ForecastErrors = field(default_factory=ForecastErrors.create_empty)
    errors_by_horizon: tuple[State, ...] = ()  # with a time column: each band's largest "horizon", "rows" and "error"
    # If stored rows repeat: separate calibrations for queries whose features are "new" and "repeated".
    cases: dict[str, "Calibration"] = field(default_factory=dict)

    @classmethod
    def fit(cls, holdout: Holdout, schema: Schema, class_count: int, rare_class_holdout: Holdout | None = None) -> Self:
        """Fit a calibration on `holdout`. An empty holdout gives one without scores.

        `rare_class_holdout` has additional rows of rare classes, and affects only `class_scores`.
        """
        rows, values, diagnostics = holdout
        if not len(rows):
            no_scores = NonconformityScores(np.empty(0), np.empty(0))
            return cls(
                scores=no_scores,
                scale=ErrorScale(),
                lower_bound=-math.inf,
                distance_threshold=math.inf,
                errors={},
                baseline_errors={},
            )
        scale = ErrorScale.from_holdout(holdout)
        periods = None if schema.time_index is None else assign_periods(rows.features[:, schema.time_index])
        if class_count:
            scores = _compute_class_nonconformity(values, rows.targets)
        else:
            columns = [column for column in schema.source_indices if column != schema.time_index]
            scale, scores = scale.fit(holdout, rows.compute_group_indices(), columns, periods)
        return cls(
            scores=NonconformityScores.from_unsorted(
                scores, rows.weights, 0.0 if periods is None else FORECAST_COVERAGE_MARGIN
            ),
            scale=scale,
            lower_bound=0.0 if rows.targets.min() >= 0 else -math.inf,
            distance_threshold=DISTANCE_THRESHOLD_FACTOR
            * float(np.quantile(diagnostics[:, MIN_DISTANCE], 0.99, method="higher")),
            errors=compute_scores(values, rows.targets, rows.weights, class_count, periods),
            baseline_errors=compute_scores(
                compute_baseline_prediction(rows.targets, rows.weights, class_count),
                rows.targets,
                rows.weights,
                class_count,
                periods,
            ),
            class_scores=_compute_scores_by_class(
                [holdout, *([rare_class_holdout] if rare_class_holdout else [])], class_count
            ),
            ranking_z_score=compute_ranking_z_score(values, rows.targets, class_count, periods),
            errors_by_horizon=_score_horizons(holdout, schema, class_count),
        )

    def refit_for_filter(self, holdout: Holdout, schema: Schema, class_count: int) -> Self:
        """Return a calibration fitted on `holdout`, which was predicted under a filter.

        The lower bound, distance threshold and forecast errors do not depend on the filter, and are kept.
        """
        calibration = self.fit(holdout, schema, class_count)
        return replace(
            calibration,
            lower_bound=self.lower_bound,
            distance_threshold=self.distance_threshold,
            forecast_errors=self.forecast_errors,
        )

    def describe_insufficient_rows(self, coverage: float) -> str | None:
        """Return a message if there are too few calibration rows for `coverage`, or None if there are enough.

        Raise `NearkinError` unless 0 < `coverage` < 1.
        """
        check_coverage(coverage)
        if self.scores.has_enough_rows(coverage):
            return None
        return (
            f"Too few rows for {coverage * 100:g}% coverage: it takes {math.ceil(coverage / (1 - coverage) - 1e-9)} "
            f"rows to calibrate on, and there are {len(self.scores)}. Add rows or ask for less coverage."
        )

    def _check_coverage(self, coverage: float) -> bool:
        """Return whether there are enough calibration rows for `coverage`, and warn if not."""
        if reason := self.describe_insufficient_rows(coverage):
            warn_notes([f"{reason} Until then nothing is ruled out."])
        return not reason

    def _split_by_case(
        self, prediction: Prediction, coverage: float
    ) -> Iterator[tuple[IntArray | slice, "Calibration"]]:
        """Yield (query selection, calibration) for the new and the repeated queries, or once for all without `cases`.

        A case with too few rows for `coverage` falls back to `self`.
        """
        if not self.cases:
            yield slice(None), self
        for name, case in self.cases.items():
            is_in_case = (prediction.diagnostics[:, MATCH_COUNT] > 0) == (name == "repeated")
            yield np.flatnonzero(is_in_case), case if case.scores.has_enough_rows(coverage) else self

    def compute_intervals(self, prediction: Prediction, coverage: float) -> FloatArray:
        """Return the lower and upper bounds of a regressor's prediction intervals, as (n_queries, 2).

        With too few calibration rows for `coverage`, warn and return infinite bounds.
        """
        is_bounded, half_widths = self._check_coverage(coverage), np.full(len(prediction.values), np.inf)
        with np.errstate(over="ignore", invalid="ignore"):
            for selection, case in self._split_by_case(prediction, coverage) if is_bounded else ():
                half_widths[selection] = case.scale.predict(prediction.take(selection)) * case.scores.compute_threshold(
                    coverage
                )
            unvalidated_widths = NormalDist().inv_cdf((1 + coverage) / 2) * self._estimate_unvalidated_errors(
                prediction
            )
            half_widths = np.hypot(half_widths, unvalidated_widths)
        bounds = prediction.values + np.outer(np.where(np.isnan(half_widths), np.inf, half_widths), [-1, 1])
        return np.where(
            (prediction.values >= self.lower_bound) & is_bounded, np.maximum(bounds, self.lower_bound), bounds
        )

    def _estimate_unvalidated_errors(self, prediction: Prediction) -> FloatArray:
        """Return each query's standard deviation of the error that the holdout does not cover.

        That error comes from unknown values and from longer forecast horizons.
        """
        diagnostics, values = prediction.diagnostics, prediction.values[:, 0]
        unknown_value_errors = np.hypot(
            self.baseline_errors.get("rmse", 0.0) * np.sqrt(diagnostics[:, UNKNOWN_IMPORTANCE]),
            self.scale.attenuation * diagnostics[:, IMPUTATION_STD],
        )
        # Three forecast origins underestimate drift, so the backtest's errors apply beyond the median horizon.
        horizons = (
            diagnostics[:, FORECAST_HORIZON],
            np.minimum(diagnostics[:, FORECAST_HORIZON], self.scale.median_horizon),
        )
        total_errors, validated_errors = (
            self.forecast_errors.interpolate_errors(horizon, values) for horizon in horizons
        )
        return np.hypot(unknown_value_errors, np.sqrt(np.maximum(total_errors**2 - validated_errors**2, 0)))

    def compute_p_values(self, prediction: Prediction, targets: FloatArray) -> FloatArray:
        """Return each query's conformal p-value, given its true target: the fraction of holdout scores as high."""
        p_values = np.empty(len(targets))
        for selection, case in self._split_by_case(prediction, 0.9):
            case_prediction = prediction.take(selection)
            if "brier" in self.errors:
                scores = _compute_class_nonconformity(case_prediction.values, targets[selection])
            else:
                errors = np.abs(case_prediction.values[:, 0] - targets[selection])
                with np.errstate(over="ignore", invalid="ignore"):
                    scores = np.maximum(
                        errors - case_prediction.diagnostics[:, IMPUTATION_STD], 0
                    ) / case.scale.predict(case_prediction)
            p_values[selection] = case.scores.compute_p_values(scores)
        return p_values

    def compute_prediction_sets(self, prediction: Prediction, coverage: float) -> BoolArray:
        """Return a mask (n_queries, n_classes) of the classes in each query's conformal prediction set.

        A set always has the most probable class. It has every class if the query has no neighbor, or if there are too
        few calibration rows for `coverage`, which also issues a warning.
        """
        values, thresholds = prediction.values, np.full(prediction.values.shape, np.inf)
        for selection, case in self._split_by_case(prediction, coverage) if self._check_coverage(coverage) else ():
            thresholds[selection] = case._get_class_thresholds(coverage)
        probabilities, stds = values.copy(), prediction.diagnostics[:, IMPUTATION_STD]
        probabilities[stds > 0] = _correct_for_imputation(values[stds > 0], stds[stds > 0], coverage)
        is_in_set = ~(1 - probabilities > thresholds + 1e-9)
        is_in_set[np.arange(len(values)), values.argmax(axis=1)] = True
        return is_in_set

    def _get_class_thresholds(self, coverage: float) -> FloatArray:
        """Return the nonconformity threshold of each class, or one shared threshold if `class_scores` is empty."""
        shared_threshold = self.scores.compute_threshold(coverage)
        # A class with too few rows for `coverage` uses the shared threshold, raised to cover all its own rows.
        thresholds = [
            scores.compute_threshold(coverage)
            if scores.has_enough_rows(coverage)
            else scores.values.max(initial=shared_threshold)
            for scores in self.class_scores
        ]
        return np.array(thresholds or [shared_threshold])

    def to_state(self) -> State:
        return {
            "scores": self.scores.to_state(),
            "scale": self.scale.to_state(),
            "floor": self.lower_bound,
            "far": self.distance_threshold,
            "errors": self.errors,
            "baseline": self.baseline_errors,
            "class_scores": [scores.to_state() for scores in self.class_scores],
            "ranking_lead": self.ranking_z_score,
            "forecast_errors": self.forecast_errors.to_state(),
            "errors_by_horizon": list(self.errors_by_horizon),
            "cases": {name: case.to_state() for name, case in self.cases.items()},
        }

    @classmethod
    def from_state(cls, state: State, column_count: int, class_count: int) -> Self:
        require_valid_entry(len(state["class_scores"]) in (0, class_count), "class_scores")
        require_valid_entry(set(state["cases"]) in (set(), {"new", "repeated"}), "cases")
        return cls(
            scores=NonconformityScores.from_state(state["scores"]),
            scale=ErrorScale.from_state(state["scale"], column_count),
            lower_bound=float(state["floor"]),
            distance_threshold=float(state["far"]),
            errors=_read_scores(state["errors"]),
            baseline_errors=_read_scores(state["baseline"]),
            class_scores=tuple(map(NonconformityScores.from_state, state["class_scores"])),
            ranking_z_score=float(state["ranking_lead"]),
            forecast_errors=ForecastErrors.from_state(state["forecast_errors"]),
            errors_by_horizon=tuple(
                {"horizon": float(band["horizon"]), "rows": int(band["rows"]), "error": _read_scores(band["error"])}
                for band in state["errors_by_horizon"]
            ),
            cases={name: cls.from_state(case, column_count, class_count) for name, case in state["cases"].items()},
        )


def _correct_for_imputation(probabilities: FloatArray, imputation_stds: FloatArray, coverage: float) -> FloatArray:
    """Return the probability that each class would have had without unknown values, if it is the true class.

    That is E[p^2] / E[p] over the query's imputed versions, so the conformal thresholds of complete rows apply to it.
    `probabilities` and the result have shape (n_queries, n_classes). `imputation_stds` (n_queries,) is the root of the
    variance over the imputed versions, summed over the classes; each class gets a part proportional to p * (1 - p).
    Only the most probable classes, up to the first that brings their total to `coverage`, are increased.
    """
    impurities = np.maximum((probabilities * (1 - probabilities)).sum(axis=1), 1e-12)
    corrected = probabilities + (1 - probabilities) * np.minimum(imputation_stds**2 / impurities, 1)[:, None]
    descending = -np.sort(-probabilities, axis=1)
    last_ranks = np.count_nonzero(np.cumsum(descending, axis=1)[:, :-1] < coverage, axis=1)
    return np.where(probabilities >= np.take_along_axis(descending, last_ranks[:, None], 1), corrected, probabilities)


def _read_scores(state: State) -> dict[str, float]:
    """Return a model file's dict of scores, coerced to string keys and float values."""
    return {str(name): float(value) for name, value in state.items()}


def _score_horizons(holdout: Holdout, schema: Schema, class_count: int) -> tuple[State, ...]:
    """Return the largest "horizon", the "rows" count and the "error" scores of each band of forecast horizons.

    Return () without a time column or a positive horizon.
    """
    horizons = holdout.diagnostics[:, FORECAST_HORIZON]
    if schema.time_index is None or not horizons.any():
        return ()
    band_edges, bands = np.unique(np.quantile(horizons[horizons > 0], HORIZON_BAND_QUANTILES, method="higher")), []
    for index, edge in enumerate(band_edges.tolist()):
        rows, values, _ = holdout.take(np.searchsorted(band_edges, horizons) == index)
        scores = compute_scores(
            values, rows.targets, rows.weights, class_count, assign_periods(rows.features[:, schema.time_index])
        )
        bands.append({"horizon": edge, "rows": len(rows), "error": scores})
    return tuple(bands)


def _compute_class_nonconformity(probabilities: FloatArray, targets: FloatArray) -> FloatArray:
    """Return 1 minus the probability of each row's true class."""
    return 1 - probabilities[np.arange(len(targets)), targets.astype(np.int64)]


def _compute_scores_by_class(holdouts: list[Holdout], class_count: int) -> tuple[NonconformityScores, ...]:
    """Return each class's nonconformity scores, pooled over `holdouts`; () for a regressor."""
    if not class_count:
        return ()
    scores = np.concatenate(
        [_compute_class_nonconformity(holdout.values, holdout.rows.targets) for holdout in holdouts]
    )
    targets = np.concatenate([holdout.rows.targets for holdout in holdouts])
    weights = np.concatenate([holdout.rows.weights for holdout in holdouts])
    return tuple(
        NonconformityScores.from_unsorted(scores[targets == label], weights[targets == label])
        for label in range(class_count)
    )

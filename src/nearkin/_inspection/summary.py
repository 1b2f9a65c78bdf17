"""The model summary: contents, settings, error estimates and notes, as JSON-serializable data."""

import numpy as np

from nearkin._core.entities import EntityError, get_new_entity_error
from nearkin._core.model import Model
from nearkin._core.scores import compute_baseline_prediction, compute_scores
from nearkin._core.target_outliers import describe_nominal_targets
from nearkin._core.validation import PrecomputedValidation
from nearkin._errors import Message, format_option
from nearkin._schema.feature_groups import get_feature_group_name
from nearkin._serialization import FloatArray, State
from nearkin._store.duplicate_records import merge_duplicate_records
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._text.formatting import SCORE_NAMES, format_value

IMBALANCE_THRESHOLD = 0.8  # the majority class's fraction of the weight
MIN_REPORTED_REPEAT_RATE = 0.05
MIN_RANKING_Z_SCORE = 2.5  # standard errors
MAX_LISTED_ROWS = 20
LEAKAGE_SAMPLE_SIZE = 4000
MIN_LEAKAGE_ROWS = 50
# A column leaks the target if it leaves less than this fraction of the target's variation unexplained.
MAX_LEAKAGE_RESIDUAL_FRACTION = {"regression": 0.02, "classification": 0.15}


def summarize_model(model: Model) -> State:
    """Return the model's contents, settings, error estimates and notes as a JSON-serializable dict."""
    schema, calibration = model.schema, model.calibration
    inlier_rows = model.store.inlier_rows
    baseline_prediction = compute_baseline_prediction(inlier_rows.targets, inlier_rows.weights, model.class_count)
    classes = None if model.target.classes is None else model.target.classes.tolist()
    entity_error = get_new_entity_error(model)
    return {
        "model": model.predictor.traits.kind,
        "task": _get_task_name(model),
        "target": model.target.name,
        "classes": classes,
        "rows": model.store.row_count,
        "copied_rows": _count_duplicate_records(model),
        "suspect_rows": model.target_outliers.row_ids.tolist(),
        "skipped_rows": model.metadata.skipped_row_counts,
        "columns": {column.name: str(column.type_name) for column in schema.source_columns},
        "holds_text": [column.name for column in schema.columns if column.is_text],
        "left_out": schema.excluded_columns,
        "time": None if schema.time_index is None else schema.columns[schema.time_index].name,
        "group": schema.group_column,
        "settings": model.predictor.describe_settings(),
        "tuned": list(model.metadata.tuned_parameters),
        "chief_score": _choose_primary_score(model, baseline_prediction),
        "error": calibration.errors,
        **_describe_comparables(model),
        **_describe_repeats(model),
        **_describe_horizons(model),
        "new_entity_error": entity_error and {"column": entity_error.column, "error": entity_error.errors},
        "error_rows": len(calibration.scores),
        "baseline": calibration.baseline_errors,
        "baseline_guess": float(baseline_prediction[0])
        if classes is None
        else classes[int(baseline_prediction.argmax())],
        "notes": [
            *model.metadata.notes,
            *describe_target_outliers(model),
            *([] if model.class_count else describe_nominal_targets(model.target.name, inlier_rows.targets)),
            *([_describe_entity_error(model, entity_error)] if entity_error else []),
            *_check_baseline_improvement(model),
            *_detect_target_leakage(model, inlier_rows),
        ],
    }


def describe_fit_problems(model: Model) -> list[str]:
    """Return the summary's notes on leaking columns and on a model that learned nothing, for a fit to issue.

    A classic model has none, because the checks would cost a large part of its fit time. A learned model is calibrated
    early only if the fit's own held-out predictions do not beat the baseline.
    """
    if not isinstance(model.validation, PrecomputedValidation):
        return []
    leak_notes = _detect_target_leakage(model, model.store.inlier_rows)
    rows, predictions, _ = model.validation.fit_holdout
    if len(rows):
        errors, baseline = (
            compute_scores(values, rows.targets, rows.weights, model.class_count)
            for values in (predictions, compute_baseline_prediction(rows.targets, rows.weights, model.class_count))
        )
        if _is_better_than_baseline(model, errors, baseline, len(rows)):
            return leak_notes
    return [*_check_baseline_improvement(model), *leak_notes]


def _describe_comparables(model: Model) -> State:
    """Return the adjusted feature groups and the full learned model's holdout scores; {} for other predictors."""
    if (columns := model.predictor.traits.grid_columns) is None:
        return {}
    group_names = [get_feature_group_name(model.schema, column_index) for column_index in columns.tolist()]
    return {"adjusted_columns": group_names, "full_model_error": model.metadata.full_model_errors}


def _describe_repeats(model: Model) -> State:
    """Return the fraction of repeated rows and, if they are common, the scores for new and repeated queries."""
    cases, repeat_rate = model.calibration.cases, float(model.store.is_repeated.mean())
    errors = {name: case.errors for name, case in cases.items() if case.errors}
    return {"repeat_rate": repeat_rate, "error_by_repeat": errors if repeat_rate >= MIN_REPORTED_REPEAT_RATE else {}}


def _describe_horizons(model: Model) -> State:
    """Return the longest validated forecast horizon, its unit, and the scores by band of horizons."""
    time_index, bands = model.schema.time_index, model.calibration.errors_by_horizon
    unit = "days" if time_index is not None and model.schema.columns[time_index].encoded_unit else None
    return {"horizon": bands[-1]["horizon"] if bands else None, "horizon_unit": unit, "error_by_horizon": list(bands)}


def _describe_entity_error(model: Model, entity_error: EntityError) -> Message:
    """Return the note that reports the error for a new entity, and advises the `group` option."""
    column, score = entity_error.column, "brier" if model.class_count else "rmse"
    return Message(
        f"Rows with the same {column!r} predict each other, so the error is for a value of it that the model has seen. "
        f"For a new one the {SCORE_NAMES[score]} is about "
        f"{format_value(float(f'{entity_error.errors[score]:.3g}'))}. "
        "To tune and calibrate for new ones, give ",
        format_option("group", column),
        ".",
        column=column,
    )


def _get_task_name(model: Model) -> str:
    return "classification" if model.class_count else "regression"


def _count_duplicate_records(model: Model) -> int:
    """Return the number of rows that duplicate another record; 0 with groups. On a cluster, count in the sample."""
    if model.rows.groups is not None:
        return 0
    return len(model.rows) - len(np.unique(model.store.with_duplicates_grouped().rows.compute_group_indices()))


def _choose_primary_score(model: Model, class_fractions: FloatArray) -> str:
    """Return the name of the score to report first: "rmse", "accuracy" or, for imbalanced classes, "auc".

    With a dominant class in `class_fractions`, a constant prediction has nearly the same accuracy as any model.
    """
    if not model.class_count:
        return "rmse"
    return "auc" if class_fractions.max() >= IMBALANCE_THRESHOLD and "auc" in model.calibration.errors else "accuracy"


def describe_target_outliers(model: Model) -> list[str]:
    """Return one note that lists the rows whose targets look mistyped, or [] if there are none."""
    if not len(rows := model.target_outliers):
        return []
    label_prefixes = (
        [""] * len(rows) if rows.row_labels is None else [f"{label}: " * bool(label) for label in rows.row_labels]
    )
    entries = [
        f"{row_id} ({label}{format_value(target)})"
        for row_id, label, target in zip(rows.row_ids, label_prefixes, rows.targets.tolist(), strict=True)
    ]
    listing = ", ".join(entries[:MAX_LISTED_ROWS]) + (
        f" and {len(entries) - MAX_LISTED_ROWS:,} more" if entries[MAX_LISTED_ROWS:] else ""
    )
    inlier_targets = model.rows.targets[~np.isin(model.rows.row_ids, rows.row_ids)]
    can_vote = model.store.inlier_mask is None
    treatment = "still vote, and predictions that rest on them are flagged" if can_vote else "were given no vote"
    return [
        f"{model.target.name!r} looks mistyped in row{'s' * (len(rows) > 1)} {listing}: all the others lie between "
        f"{format_value(float(inlier_targets.min()))} and {format_value(float(inlier_targets.max()))}. "
        f"Such rows {treatment}. Correct or remove them."
    ]


def _check_baseline_improvement(model: Model) -> list[str]:
    """Return one note unless the holdout scores or ranking beat a constant prediction by more than chance.

    Without any holdout scores, the note says that there are too few rows.
    """
    calibration = model.calibration
    if not calibration.errors:
        return ["There are too few rows to estimate the error."]
    if _is_better_than_baseline(model, calibration.errors, calibration.baseline_errors, len(calibration.scores)):
        return []
    if calibration.ranking_z_score > MIN_RANKING_Z_SCORE:
        return []
    baseline_text = "the commonest class" if model.class_count else "the mean"
    return [f"Nothing was learned: on held-out rows this model does no better than always guessing {baseline_text}."]


def _is_better_than_baseline(model: Model, errors: State, baseline: State, row_count: int) -> bool:
    """Return whether some score on `row_count` held-out rows is below the baseline's by more than chance."""
    margin = max(0.01, min(0.2, 6 / row_count))
    powers = {"brier": 1, "log_loss": 1} if model.class_count else {"rmse": 2}
    return any(errors[name] ** power < (1 - margin) * baseline[name] ** power for name, power in powers.items())


def _detect_target_leakage(model: Model, rows: StoredRows) -> list[str]:
    """Return a note for each column that nearly determines the target.

    Such a column, when `rows` are sorted by it, gives adjacent rows far more similar targets than a random order does.
    """
    rows = merge_duplicate_records(rows)[0]
    rows = rows.take(sample_evenly(rows.compute_canonical_order(model.schema), LEAKAGE_SAMPLE_SIZE))
    if len(rows) < MIN_LEAKAGE_ROWS or len(model.schema.source_columns) == 1:
        return []

    def compute_successive_difference(order: np.ndarray) -> float:
        """Return the mean squared difference, or the class disagreement rate, between adjacent targets in `order`."""
        steps = np.diff(rows.targets[order])
        return float(np.mean(steps != 0 if model.class_count else steps**2))

    random_order = np.random.default_rng(0).permutation(len(rows))
    threshold = MAX_LEAKAGE_RESIDUAL_FRACTION[_get_task_name(model)] * compute_successive_difference(random_order)
    advice = Message("If it is not known yet when you predict, leave it out (", format_option("drop"), ").")
    return [
        Message(f"Column {column.name!r} alone all but gives {model.target.name!r} away. ", advice)
        for column_index, (column, feature_values) in enumerate(
            zip(model.schema.columns, rows.features[random_order].T, strict=True)
        )
        if not column.is_derived
        if column_index != model.schema.time_index
        if compute_successive_difference(random_order[np.argsort(feature_values, kind="stable")]) < threshold
    ]

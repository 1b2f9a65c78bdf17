"""The results of a fitted model's report: holdout scores, feature importances, tuning and row influence."""

from collections.abc import Iterator

import numpy as np

from nearkin._core.model import Model
from nearkin._core.scores import compute_baseline_prediction
from nearkin._evaluation import diagnostics, plot_points
from nearkin._evaluation.columns import (
    MAX_SAMPLE_ROWS,
    compute_explained_variance_ratios,
    sample_rows,
    summarize_columns,
)
from nearkin._evaluation.formatting import (
    format_estimate,
    format_hyperparameters,
    format_list,
    format_score,
    format_significant,
)
from nearkin._evaluation.scorecard import Scorecard
from nearkin._inspection.influence import rank_rows_by_influence
from nearkin._inspection.summary import summarize_model
from nearkin._methods.knn.tuning import expand_param_grid, resolve_score_name
from nearkin._serialization import State
from nearkin._text.formatting import SCORE_NAMES, format_count

MAX_LISTED_INFLUENCES = 8
MAX_INFLUENCE_ROWS = 50_000  # Ranking predicts every row, which above this would take far longer than the fit.
MAX_MODEL_PANELS = 6


def compute_model_report(model: Model) -> tuple[State, State]:
    """Return `(results, plot_data)` for the report of `model`.

    A model loaded from a file has no holdout predictions, so it gets no standard errors, confusion matrix or holdout
    plots.
    """
    results, schema, rows, holdout = summarize_model(model), model.schema, model.rows, model.holdout
    explained_variance_ratios = compute_explained_variance_ratios(schema, rows, model.class_count)
    importance = diagnostics.compute_feature_importances(model)
    ranking = [
        column_index
        for column_index in diagnostics.rank_columns(model)
        if not (schema.columns[column_index].is_derived or schema.columns[column_index].span_length > 2)
    ]
    plot_data: State = {
        "columns": plot_points.build_column_panels(
            schema, model.target, sample_rows(rows, MAX_SAMPLE_ROWS), ranking[:MAX_MODEL_PANELS]
        )
    }
    plot_data["importance"] = importance if len(importance["shares"]) > 1 else None
    scores, baseline = (
        {name: {"value": value, "standard_error": None} for name, value in results[key].items()}
        for key in ("error", "baseline")
    )
    confusion = None
    if holdout is not None and len(holdout.rows):
        holdout_rows, values = holdout.rows, holdout.values
        scorecard = Scorecard(values, holdout_rows, model.class_count)
        baseline_values = np.broadcast_to(
            compute_baseline_prediction(holdout_rows.targets, holdout_rows.weights, model.class_count), values.shape
        )
        scores = scorecard.summarize_scores()
        baseline = Scorecard(baseline_values, holdout_rows, model.class_count).summarize_scores()
        confusion = scorecard.compute_confusion_matrix()
        if model.class_count:
            plot_data["calibration"] = diagnostics.compute_calibration_curve(values, holdout_rows)
        else:
            plot_data["predicted"] = diagnostics.sample_predicted_vs_actual(values, holdout_rows, model.target.name)
            plot_data["coverage"] = diagnostics.compute_holdout_coverage(model)
    results |= {
        "scores": scores,
        "baseline_scores": baseline,
        "confusion": confusion,
        "importance": importance,
        "column_facts": summarize_columns(schema, rows, model.class_count, explained_variance_ratios),
        "tuning": _summarize_tuning(model),
        "influence": _summarize_influence(model, results["error"]),
    }
    return results | {"findings": list(_iter_findings(results, plot_data.get("coverage")))}, plot_data


def _summarize_influence(model: Model, errors: dict[str, float]) -> State | None:
    """Return the most harmful and most helpful rows, with each influence as a fraction of the total loss ("share").

    `errors` maps score names to the model's holdout scores. Return None above `MAX_INFLUENCE_ROWS` rows, or if the loss
    is 0 or unknown.
    """
    total_loss = errors.get("brier", errors.get("rmse", 0) ** 2) * len(model.rows)
    if len(model.rows) > MAX_INFLUENCE_ROWS or not total_loss:
        return None
    ranking = rank_rows_by_influence(model, MAX_LISTED_INFLUENCES)
    return ranking | {"share": [influence / total_loss for influence in ranking["influence"]]}


def _summarize_tuning(model: Model) -> State | None:
    """Return the kNN grid search in the format of a comparison's "models" entry, or None if k was not tuned."""
    tuning = model.metadata.tuning
    if tuning is None or "n_neighbors" not in tuning.best_parameters:
        return None
    return {
        "name": "kNN",
        "score": resolve_score_name(model.class_count, model.metadata.parameters.get("scoring")),
        "setting": tuning.best_parameters,
        "tried": [
            candidate | {"error": error}
            for candidate, error in zip(expand_param_grid(tuning.grid), tuning.scores, strict=True)
        ],
    }


def _iter_findings(results: State, coverage: State | None) -> Iterator[str]:
    """Yield the report's sentences on the score, notes, interval `coverage`, top features and tuned settings."""
    scores, baseline, target = results["scores"], results["baseline_scores"], results["target"]
    if scores:
        score_name = results["chief_score"]
        baseline_name = results["baseline_guess"] if results["classes"] else "the mean"
        yield (
            f"On {format_count(results['error_rows'], 'row')} that it had not seen, the model predicts {target} with "
            f"{SCORE_NAMES[score_name]} {format_estimate(score_name, scores[score_name])}, "
            f"against {format_score(score_name, baseline[score_name]['value'])} for always guessing {baseline_name}."
        )
    yield from results["notes"]
    if coverage:
        yield (
            f"Its {coverage['promised']:.0%} intervals are typically {format_significant(coverage['width'], 3)} wide, "
            f"from end to end. They were sized on those same rows, and hold {coverage['held']:.0%} of them."
        )
    importances = results["importance"]["shares"]
    if len(importances) > 1 and (
        top_features := [
            f"{name} ({importance:.0%})" for name, importance in importances.items() if importance > 0.005
        ][:3]
    ):
        prefix = "It leans most on" if results["importance"]["learned"] else "Its distance is made mostly of"
        yield f"{prefix} {format_list(top_features)}."
    if tuning := results["tuning"]:
        yield (
            f"Leave-one-out chose {format_hyperparameters(tuning['setting'])}, "
            f"of {format_count(len(tuning['tried']), 'setting')} tried."
        )

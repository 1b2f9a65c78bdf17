"""The sentences of an evaluation report: findings, warnings and methodology.

`results` is the dict from `compute_evaluation`.
"""

from collections.abc import Iterator

from scipy.special import bdtr

from nearkin._evaluation.formatting import (
    format_estimate,
    format_list,
    format_score,
    format_significant,
    format_trimmed,
)
from nearkin._evaluation.scored_rows import PredictedRows
from nearkin._inspection.summary import IMBALANCE_THRESHOLD
from nearkin._report.evaluation_blocks import (
    MIN_THRESHOLD_TABLE_ROWS,
    RATIO_NAMES,
    format_baseline_name,
    format_nominal_coverage,
    format_percent,
    format_ratio_statistic,
)
from nearkin._serialization import State
from nearkin._text.formatting import SCORE_NAMES, format_count, format_value

SIGNIFICANCE_LEVEL = 0.025  # of the one-sided binomial test for undercoverage
DOMINANT_ERROR_FRACTION = 0.75  # Warn if at most three rows account for more of the squared error.
MIN_UNDERCOVERAGE = 0.02  # A smaller coverage deficit is not reported, even if it is significant.


def iter_findings(results: State) -> Iterator[str]:
    """Yield sentences on the primary score and, where they apply, bias, coverage, the ratio study and the best F1."""
    scores, score_name = results["scores"], _select_primary_score(results)
    yield (
        f"On {format_count(results['rows'], 'row')}, the model predicts {results['target']} "
        f"with {SCORE_NAMES[score_name]} {format_estimate(score_name, scores[score_name])}, "
        f"against {format_score(score_name, results['baseline_scores'][score_name]['value'])} for "
        f"always guessing {format_baseline_name(results)}."
    )
    if "bias" in results and float(
        (bias := format_significant(abs(results["bias"]), reference=scores["mae"]["value"])).replace(",", "")
    ):
        yield f"Its predictions are {bias} too {'high' if results['bias'] > 0 else 'low'} on average."
    if coverage := results["coverage"]:
        size_text = (
            f"hold {coverage['mean_size']:.2f} classes on average"
            if "mean_size" in coverage
            else f"are typically {format_significant(coverage['median_width'], 3)} wide"
        )
        yield (
            f"Its {format_nominal_coverage(results)} held the truth for {format_percent(coverage['share'])} "
            f"of the rows, and {size_text}."
        )
    if ratio_study := results.get("ratio_study"):
        yield (
            f"The median of predicted / actual is {format_ratio_statistic(ratio_study, 'median_ratio')}. "
            f"{_describe_iaao_compliance(ratio_study)}"
        )
    if len(results.get("classes", ())) == 2 and results["curves"] and results["rows"] >= MIN_THRESHOLD_TABLE_ROWS:
        curve = results["curves"][0]
        best_metrics = next(metrics for metrics in curve["thresholds"] if metrics["best_f1"])
        yield (
            f"The likeliest tenth of the rows holds {curve['lift'][0]['cumulative_recall']:.0%} of all that are "
            f"{format_value(curve['class'])}. A threshold of {best_metrics['threshold']:g} gives the best F1, "
            f"with precision {format_percent(best_metrics['precision'])} "
            f"and recall {format_percent(best_metrics['recall'])}."
        )


def iter_warnings(results: State, predicted_rows: PredictedRows) -> Iterator[str]:
    """Yield a sentence for each caveat that applies, such as in-sample scoring, outliers or undercoverage."""
    model = predicted_rows.model
    if results["in_sample"] and results["held_rows"]:
        yield (
            f"The model holds {format_count(results['held_rows'], 'row')} that answered for themselves, "
            "which flatters it."
        )
    if names := results["empty_columns"]:
        yield f"Every row was predicted with {format_list(list(map(repr, names)))} empty."
    if model.schema.time_index is not None and results["held_rows"] and not results["in_sample"]:
        yield "The model's own rows were forecast from a few origins in time, as far ahead as `fit` validates."
    if outliers := results["set_aside"]:
        labels = [f"{record['row']} ({format_trimmed(record['target'])})" for record in outliers["rows"]]
        rmse_with_outliers = format_significant(outliers["scores_with_them"]["rmse"]["value"])
        yield (
            f"{results['target']!r} looks mistyped in row{'s' * (len(labels) > 1)} {format_list(labels, 10)}. "
            f"Such rows are left out of every figure here; with them, the RMSE is {rmse_with_outliers}."
        )
    largest_errors = results.get("largest_errors", [])[: min(3, results["rows"] // 20)]
    if (error_fraction := sum(record["share_of_squared_error"] for record in largest_errors)) > DOMINANT_ERROR_FRACTION:
        labels = [
            f"{record['row']} ({format_trimmed(record['target'])})"
            for record in largest_errors
            if record["share_of_squared_error"] > 0.01
        ]
        yield (
            f"About {error_fraction:.0%} of the squared error comes from row{'s' * (len(labels) > 1)} "
            f"{format_list(labels)}. So the RMSE is unsteady, and the MAE is the safer guide."
        )
    if len(model.target_outliers) and model.store.inlier_mask is None:
        yield (
            f"The model lets {format_count(len(model.target_outliers), 'row')} with an extreme target vote "
            f"({format_list([f'row {row_id}' for row_id in model.target_outliers.row_ids])}), "
            "which may account for much of its error."
        )
    if unknown_classes := results.get("unknown_classes"):
        yield (
            f"The model has never met {format_list([repr(label) for label in unknown_classes])}, "
            "so it gets all such rows wrong."
        )
    if model.metadata.is_condensed:
        yield "A condensed model cannot recognise the rows that it dropped. If they are in this table, they flatter it."
    if predicted_rows.is_weight_column_missing:
        yield f"The table has no column {model.metadata.weight_column!r}, so all its rows count alike."
    if reason := model.calibration.describe_insufficient_rows(results["promised_coverage"]):
        yield reason
    else:
        yield from _describe_undercoverage(results)
    yield from (f"Left out {format_count(count, 'row')} {reason}." for reason, count in results["skipped_rows"].items())


def describe_methodology(results: State, predicted_rows: PredictedRows) -> Iterator[str]:
    """Yield the sentences of the Method section: how stored rows, time, weights and ratios were handled."""
    schema = predicted_rows.model.schema
    if not results["held_rows"]:
        yield "The model holds none of these rows."
    elif not results["in_sample"]:
        stored_rows_text = (
            "these rows" if results["own_rows"] else f"{format_count(results['held_rows'], 'row')} of this table"
        )
        yield (
            f"The model holds {stored_rows_text}. Each was predicted as a new row would be: "
            "without itself, its copies or its group. Such rows also sized the intervals and sets, "
            "so only new rows test those in full."
        )
    if schema.time_index is not None:
        yield f"Each row is predicted from rows strictly earlier by {schema.columns[schema.time_index].name}."
    if results["weighted"]:
        yield "Every figure heeds the sample weights. Counts of rows do not."
    if predicted_rows.model.class_weights is not None:
        yield "The model's class weights tilt its probabilities on purpose. The figures here do not use them."
    if results.get("ratio_study"):
        yield "The ratio study takes every row whose target is above 0. No outlying ratio is trimmed."


def _select_primary_score(results: State) -> str:
    """Return "rmse" for regression, "auc" for imbalanced classes if it is defined, and otherwise "accuracy"."""
    if "classes" not in results:
        return "rmse"
    is_imbalanced = max(metrics["share"] for metrics in results["by_class"]) >= IMBALANCE_THRESHOLD
    return "auc" if is_imbalanced and results["scores"]["auc"]["value"] is not None else "accuracy"


def _describe_iaao_compliance(study: State) -> str:
    """Return a sentence that names the statistics of the ratio `study` outside their IAAO ranges, or says none is."""
    out_of_range_names = [RATIO_NAMES[name] for name, verdict in study["iaao"].items() if verdict in ("below", "above")]
    verdict = (
        f"miss the IAAO range for {format_list(out_of_range_names)}" if out_of_range_names else "meet the IAAO ranges"
    )
    return f"If these are prices of homes, the ratios {verdict}."


def _describe_undercoverage(results: State) -> Iterator[str]:
    """Yield a warning if overall coverage is significantly below nominal, or else for such classes and groups.

    The test is a one-sided binomial test on the effective sample size, Bonferroni-corrected over the classes or groups.
    """
    nominal_coverage = results["promised_coverage"]

    def is_undercovered(coverage: State | None, test_count: int) -> bool:
        if coverage is None or coverage["share"] > nominal_coverage - MIN_UNDERCOVERAGE:
            return False
        effective_size = max(1, round(coverage["effective_rows"]))
        return bool(
            bdtr(round(coverage["share"] * effective_size), effective_size, nominal_coverage)
            < SIGNIFICANCE_LEVEL / test_count
        )

    if is_undercovered(results["coverage"], test_count=1):
        yield (
            f"The {format_nominal_coverage(results)} held the truth for only "
            f"{format_percent(results['coverage']['share'])} of these rows."
        )
        return
    groupings = {results["target"]: (results.get("by_class", []), "class")}
    if results["by"]:
        groupings[results["by"]["column"]] = results["by"]["groups"], "group"
    for column, (groups, key) in groupings.items():
        undercovered_groups = [group for group in groups if is_undercovered(group["coverage"], len(groups))]
        if labels := [
            f"{format_value(group[key])} ({group['coverage']['share']:.0%})" for group in undercovered_groups
        ]:
            yield f"The {format_nominal_coverage(results)} fall short where {column} is {format_list(labels, 6)}."

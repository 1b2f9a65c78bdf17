"""Builders of an evaluation report's tables and plots.

`results` is the dict from `compute_evaluation`, `study` is its "ratio_study", and `curve` is one of its "curves".
"""

from collections.abc import Iterator

from nearkin._evaluation.formatting import (
    compute_median_magnitude,
    format_estimate,
    format_list,
    format_score,
    format_significant,
    format_trimmed,
)
from nearkin._evaluation.ratio_study import IAAO_RANGES
from nearkin._report.document import ReportPlot, ReportTable
from nearkin._report.plots.curves import (
    draw_group_scores,
    draw_lift_chart,
    draw_precision_recall_curves,
    draw_roc_curves,
)
from nearkin._serialization import State
from nearkin._text.formatting import SCORE_NAMES, format_count, format_value

MIN_THRESHOLD_TABLE_ROWS = 20  # With fewer rows, most deciles and thresholds give identical results.
MAX_TABLE_CLASSES = 40
MAX_PLOTTED_GROUPS = 20
RATIO_NAMES = {"median_ratio": "median ratio", "cod": "COD", "prd": "PRD", "prb": "PRB"}
_RATIO_FORMATS = {"median_ratio": ".3f", "cod": ".1f", "prd": ".3f", "prb": "z.3f"}
_REGRESSIVE_MESSAGE, _PROGRESSIVE_MESSAGE = "dear ones are valued low", "dear ones are valued high"
_RATIO_INTERPRETATIONS = {
    "median_ratio": {"below": "values are too low", "above": "values are too high"},
    "cod": {"below": "suspiciously uniform", "above": "ratios vary too much"},
    "prd": {"below": _PROGRESSIVE_MESSAGE, "above": _REGRESSIVE_MESSAGE},
    "prb": {"below": _REGRESSIVE_MESSAGE, "above": _PROGRESSIVE_MESSAGE},
}


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal; None gives "n/a"."""
    return "n/a" if fraction is None else f"{fraction:z.1%}"


def format_ratio_statistic(study: State | None, name: str) -> str:
    """Format the statistic `name` of a ratio study, such as "cod"; "n/a" if it or `study` is None."""
    return "n/a" if study is None or study[name] is None else format(study[name], _RATIO_FORMATS[name])


def format_nominal_coverage(results: State) -> str:
    """Return a phrase such as "90% intervals", or "90% sets" for classification."""
    return f"{results['promised_coverage'] * 100:g}% {'sets' if 'classes' in results else 'intervals'}"


def format_baseline_name(results: State) -> str:
    """Return what the baseline predicts: the most frequent class's label, or "the mean"."""
    return format_value(results["baseline_guess"]) if "classes" in results else "the mean"


def build_baseline_scores_table(results: State) -> ReportTable:
    """Return a table of the model's and the baseline's scores, with one row per score to fit a narrow screen."""
    scores, baseline = results["scores"], results["baseline_scores"]
    rows = [
        [
            SCORE_NAMES[name],
            format_estimate(name, scores[name]),
            format_score(name, baseline[name]["value"], reference=estimate["value"]),
        ]
        for name, estimate in scores.items()
    ]
    caption = f"Scores on {format_count(results['rows'], 'row')}, ± one standard error"
    return ReportTable(caption, ["score", "this model", f"always {format_baseline_name(results)}"], rows)


def build_ratio_table(study: State) -> ReportTable:
    """Return a table of each ratio study statistic with its IAAO range and verdict."""
    rows = []
    for name, (low, high) in IAAO_RANGES.items():
        verdict = study["iaao"][name] or ""
        interpretation = _RATIO_INTERPRETATIONS[name].get(verdict)
        verdict_text = f"{verdict}: {interpretation}" if interpretation else verdict
        rows.append([RATIO_NAMES[name], format_ratio_statistic(study, name), f"{low:g} to {high:g}", verdict_text])
    footnote = (
        "A ratio is predicted / actual. COD is the ratios' mean distance from their median, in percent. PRD and PRB "
        "show whether dear and cheap are valued alike. The ranges are the IAAO's for the prices of homes; for other "
        "property and for land, it allows a higher COD."
    )
    header = ["figure", "value", "IAAO range", "verdict"]
    return ReportTable(
        f"Ratio study of {format_count(study['rows'], 'row')}", header, rows, text_columns=(0, 3), footnotes=[footnote]
    )


def build_largest_errors_table(results: State) -> ReportTable:
    """Return a table of the target, prediction and signed error of the rows with the largest absolute errors."""
    records = results["largest_errors"]
    reference = compute_median_magnitude(record["predicted"] for record in records)
    rows = [
        [
            f"{record['row']} {record['id'] or ''}".strip(),
            format_trimmed(record["target"]),
            format_significant(record["predicted"], reference=reference),
            format_significant(record["predicted"] - record["target"], reference=reference),
        ]
        for record in records
    ]
    return ReportTable("The largest errors", ["row", results["target"], "predicted", "error"], rows)


def build_groups_table(results: State) -> ReportTable:
    """Return a table of the row count, scores, regression bias and coverage of each `by` group."""
    groups = results["by"]["groups"]
    columns = {"rows": [f"{group['rows']:,}" for group in groups]}
    for name in ("accuracy", "auc", "brier") if "classes" in results else ("rmse", "mae"):
        reference = results["scores"][name]["value"]
        columns[SCORE_NAMES[name]] = [
            format_score(name, group["scores"][name]["value"], reference=reference) for group in groups
        ]
    footnotes = []
    if "bias" in results:
        columns["bias"] = [
            format_significant(group["bias"], reference=results["scores"]["mae"]["value"]) for group in groups
        ]
        footnotes.append("Bias is the mean of predicted less actual.")
    if results["coverage"]:
        columns["covered"] = [format_percent(group["coverage"]["share"]) for group in groups]
        footnotes.append(f"Covered is how often the {format_nominal_coverage(results)} held the truth.")
    caption = f"Scores by {results['by']['column']}"
    row_names = [group["group"] for group in groups]
    return _build_table_from_columns(caption, results["by"]["column"], row_names, columns, footnotes)


def build_group_ratios_table(results: State) -> ReportTable:
    """Return a table of the ratio study of each `by` group that has one. "*" marks values outside the IAAO range."""
    groups = [group for group in results["by"]["groups"] if group["ratio_study"]]

    def format_marked_statistic(study: State, name: str) -> str:
        return "*" * (study["iaao"][name] in ("below", "above")) + format_ratio_statistic(study, name)

    columns = {"rows": [f"{group['ratio_study']['rows']:,}" for group in groups]}
    columns |= {
        label: [format_marked_statistic(group["ratio_study"], name) for group in groups]
        for name, label in RATIO_NAMES.items()
    }
    footnotes = ["* Outside the IAAO range."]
    if omitted_count := len(results["by"]["groups"]) - len(groups):
        footnotes.append(f"Not shown: {format_count(omitted_count, 'group')} with too few rows.")
    caption = f"Ratio study by {results['by']['column']}"
    row_names = [group["group"] for group in groups]
    return _build_table_from_columns(caption, results["by"]["column"], row_names, columns, footnotes)


def build_classes_table(results: State) -> ReportTable:
    """Return a table of per-class metrics and coverage, for the `MAX_TABLE_CLASSES` most frequent classes."""
    class_metrics = _select_largest_groups(results["by_class"], MAX_TABLE_CLASSES)
    columns = {"rows": [f"{metrics['rows']:,}" for metrics in class_metrics]}
    columns |= {name: [format_percent(metrics[name]) for metrics in class_metrics] for name in ("precision", "recall")}
    for name, label in {"auc": SCORE_NAMES["auc"], "average_precision": "AP"}.items():
        columns[label] = [format_score(name, metrics[name]) for metrics in class_metrics]
    footnotes = ["Precision and recall are those of predicting the likeliest class. AP is average precision."]
    if results["coverage"]:
        columns["covered"] = [
            format_percent(metrics["coverage"] and metrics["coverage"]["share"]) for metrics in class_metrics
        ]
        footnotes.append(
            f"Covered is how often the {format_nominal_coverage(results)} held the class, among its own rows."
        )
    if omitted_count := len(results["by_class"]) - len(class_metrics):
        footnotes.append(f"Not shown: {format_count(omitted_count, 'rarer class')}.")
    return _build_table_from_columns(
        "Each class",
        first_header="class",
        row_names=[format_value(metrics["class"]) for metrics in class_metrics],
        columns=columns,
        footnotes=footnotes,
    )


def build_thresholds_table(curve: State) -> ReportTable:
    """Return a table of one class's metrics at each probability threshold, with the best F1 highlighted."""
    names = ("predicted_share", "precision", "recall", "false_positive_rate")
    rows = [
        [
            "*" * metrics["best_f1"] + f"{metrics['threshold']:g}",
            *(format_percent(metrics[name]) for name in names),
            f"{metrics['f1']:.3f}",
        ]
        for metrics in curve["thresholds"]
    ]
    return ReportTable(
        f"Predicting {format_value(curve['class'])} wherever its probability reaches a threshold",
        ["threshold", "rows chosen", "precision", "recall", "false positive rate", "F1"],
        rows,
        text_columns=(),
        highlighted_rows=[index for index, metrics in enumerate(curve["thresholds"]) if metrics["best_f1"]],
        footnotes=["* The best F1. It was picked on these rows, so expect a little less on others."],
    )


def build_lift_table(curve: State) -> ReportTable:
    """Return a table of one class's positive rate, lift and cumulative recall by decile."""
    label = format_value(curve["class"])
    rows = [
        [
            str(decile["decile"]),
            format_percent(decile["share"]),
            f"{decile['lift']:z.2f}",
            format_percent(decile["cumulative_recall"]),
        ]
        for decile in curve["lift"]
    ]
    footnote = (
        "Decile 1 is the likeliest tenth of the rows. "
        f"Lift is its share over that of all, {format_percent(curve['share'])}."
    )
    header = ["decile", f"share {label}", "lift", "found so far"]
    return ReportTable(f"Lift by decile for {label}", header, rows, text_columns=(), footnotes=[footnote])


def build_curve_plots(curves: list[State]) -> Iterator[ReportPlot]:
    """Yield the ROC, precision-recall and lift plots, each with one line per class in `curves`."""
    height = 3.3 + 0.16 * (len(curves) // 2)
    for name, draw_function, score_name, caption in (
        ("roc", draw_roc_curves, "auc", "The ROC curve, with the area under it. Chance lies on the diagonal."),
        (
            "precision_recall",
            draw_precision_recall_curves,
            "average_precision",
            "Precision against recall, with the average precision.",
        ),
    ):
        scores_text = format_list([f"{format_value(curve['class'])} {curve[score_name]:.3f}" for curve in curves], 10)
        yield ReportPlot(
            name,
            draw_function,
            arguments=(curves,),
            caption=caption,
            alt_text=f"{caption} It is: {scores_text}.",
            height=height,
        )
    caption = "How much commoner a class is in each tenth of the rows than in all of them."
    lifts_text = format_list([f"{format_value(curve['class'])} {curve['lift'][0]['lift']:.1f}" for curve in curves], 10)
    yield ReportPlot(
        "lift",
        draw_lift_chart,
        arguments=(curves,),
        caption=caption,
        alt_text=f"Lift by decile. In the first it is: {lifts_text}.",
        height=height,
    )


def build_group_plots(results: State) -> Iterator[ReportPlot]:
    """Yield plots of accuracy or MAE, and of any coverage, for the `MAX_PLOTTED_GROUPS` largest `by` groups."""
    groups, column = _select_largest_groups(results["by"]["groups"], MAX_PLOTTED_GROUPS), results["by"]["column"]
    grouping_text = f"by {column}" + f", for the {len(groups)} largest groups" * (
        len(groups) < len(results["by"]["groups"])
    )
    score_name = "accuracy" if "classes" in results else "mae"

    def build_plot(bars: list[State], reference_line: tuple[str, float], name: str, caption: str) -> ReportPlot:
        bars = [bar | {"group": group["group"]} for bar, group in zip(bars, groups, strict=True)]
        height, alt_text = 1.3 + 0.22 * len(bars), f"{caption} The table below has the figures."
        return ReportPlot(
            "by",
            draw_group_scores,
            arguments=(bars, reference_line, name, name != SCORE_NAMES["mae"]),
            caption=caption,
            alt_text=alt_text,
            height=height,
        )

    def to_error_bar(result: State) -> State:
        value, standard_error = result["value"], result["standard_error"] or 0
        return {"value": value, "low": value - standard_error, "high": value + standard_error}

    bars = [to_error_bar(group["scores"][score_name]) for group in groups]
    caption = f"The {SCORE_NAMES[score_name]} {grouping_text}. Bars are one standard error."
    yield build_plot(bars, ("all rows", results["scores"][score_name]["value"]), SCORE_NAMES[score_name], caption)
    if results["coverage"]:
        bars = [group["coverage"] | {"value": group["coverage"]["share"]} for group in groups]
        caption = (
            f"How often the {format_nominal_coverage(results)} held the truth, {grouping_text}. Bars are 95% intervals."
        )
        yield build_plot(bars, ("promised", results["promised_coverage"]), "covered", caption)


def _select_largest_groups(groups: list[State], max_groups: int) -> list[State]:
    """Return the `max_groups` entries of `groups` with the most rows, in their original order."""
    by_size = sorted(range(len(groups)), key=lambda index: -groups[index]["rows"])
    return [groups[index] for index in sorted(by_size[:max_groups])]


def _build_table_from_columns(
    caption: str, first_header: str, row_names: list[str], columns: dict[str, list[str]], footnotes: list[str]
) -> ReportTable:
    """Return a table of `row_names` under `first_header`, followed by `columns`, which maps headers to cells."""
    return ReportTable(
        caption, [first_header, *columns], list(zip(row_names, *columns.values(), strict=True)), footnotes=footnotes
    )

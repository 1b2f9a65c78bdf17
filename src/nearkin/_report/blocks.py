"""Builders of the tables and plots that several report types share."""

from collections.abc import Iterator, Sequence

from nearkin._evaluation.formatting import (
    compute_median_magnitude,
    format_estimate,
    format_list,
    format_significant,
    format_trimmed,
)
from nearkin._report.document import ReportPlot, ReportTable
from nearkin._report.plots import data, performance, shapes
from nearkin._serialization import State
from nearkin._text.formatting import SCORE_NAMES, format_count

MAX_CONFUSION_TABLE_CLASSES = 12


def build_scores_table(
    caption: str, models: dict[str, State], score_names: Sequence[str], highlighted_rows: Sequence[int] = ()
) -> ReportTable:
    """Return a table with a row per model and a "value ± standard error" column for each of `score_names`.

    `models` maps model names to results of `Scorecard.summarize_scores`.
    """
    references = {
        score_name: compute_median_magnitude(scores[score_name]["value"] for scores in models.values())
        for score_name in score_names
    }
    rows = [
        [
            name,
            *(
                format_estimate(score_name, scores[score_name], digits=4, reference=references[score_name])
                for score_name in score_names
            ),
        ]
        for name, scores in models.items()
    ]
    return ReportTable(
        caption,
        ["model", *(SCORE_NAMES[score_name] for score_name in score_names)],
        rows,
        highlighted_rows=highlighted_rows,
    )


def build_columns_table(columns: list[State], target_name: str, max_rows: int = 30) -> ReportTable:
    """Return a table of the first `max_rows` results of `summarize_columns`, omitting table columns that are blank."""
    cells_by_header = {
        "column": [column["name"] for column in columns],
        "kind": [column["kind"] for column in columns],
        "correlation": ["" if column["correlation"] is None else f"{column['correlation']:z.4f}" for column in columns],
        "explains alone": [f"{column['strength']:.0%}" for column in columns],
        "missing": [f"{column['missing']:,}" * bool(column["missing"]) for column in columns],
    }
    cells_by_header = {name: values[:max_rows] for name, values in cells_by_header.items() if any(values[:max_rows])}
    footnotes = ["Explains alone: the share of the target's variation that lies between the column's bins."]
    footnotes += [f"{format_count(len(columns) - max_rows, 'weaker column')} not shown."] * (len(columns) > max_rows)
    return ReportTable(
        caption=f"Each column against {target_name}",
        header=list(cells_by_header),
        rows=list(zip(*cells_by_header.values(), strict=True)),
        text_columns=(0, 1),
        footnotes=footnotes,
    )


def describe_excluded_columns(exclusion_reasons: dict[str, str]) -> Iterator[str]:
    """Yield one sentence per reason in `exclusion_reasons` (keyed by column name), listing its columns."""
    for reason in dict.fromkeys(exclusion_reasons.values()):
        names = [name for name in exclusion_reasons if exclusion_reasons[name] == reason]
        yield f"Not used to predict: {format_list(names, max_items=12)} ({reason})."


def build_confusion_tables(
    counts: list[list[int]] | None, classes: list[object] | None, model_name: str
) -> list[ReportTable]:
    """Return the confusion matrix `counts` as a list of one table.

    The list is empty if `counts` or `classes` is None, or with more than `MAX_CONFUSION_TABLE_CLASSES` classes.
    """
    if counts is None or classes is None or len(classes) > MAX_CONFUSION_TABLE_CLASSES:
        return []
    rows = [
        [str(label), *(f"{count:,}" for count in row_counts)] for label, row_counts in zip(classes, counts, strict=True)
    ]
    return [
        ReportTable(f"True class (down) and predicted class (across): {model_name}", ["", *map(str, classes)], rows)
    ]


def build_column_plots(panels: list[State]) -> Iterator[ReportPlot]:
    """Yield a plot of a column against the target for each of `panels`, from `build_column_panels`."""
    for panel in panels:
        caption = f"{panel['y']['name']} against {panel['x']['name']}."
        plot_type = (
            "Stacked bars"
            if "shares" in panel
            else f"A scatter plot of {format_count(len(panel['x']['values']), 'row')}"
        )
        yield ReportPlot(
            "columns",
            data.draw_column_against_target,
            arguments=(panel,),
            caption=caption,
            alt_text=f"{plot_type}: {caption}",
            height=2.9,
        )


def build_error_by_k_plots(models: dict[str, State], score_label: str) -> Iterator[ReportPlot]:
    """Yield one plot of score against k for the `models` that tried several values of k, or nothing if none did.

    `models` maps legend labels to entries in the format of a comparison's "models".
    """
    if models := {
        name: model
        for name, model in models.items()
        if len({candidate["n_neighbors"] for candidate in model["tried"]}) > 1
    }:
        best_k_text = "; ".join(f"{name}, {model['setting']['n_neighbors']}" for name, model in models.items())
        caption = f"The {score_label} for each k. A ring marks the best."
        height = 3.1 + 0.16 * min(len(models), 7)
        yield ReportPlot(
            "error_by_k",
            performance.draw_error_by_k,
            arguments=(models, score_label),
            caption=caption,
            alt_text=f"Lines of {score_label} against k. Best k: {best_k_text}.",
            height=height,
        )


def build_diagnostic_plots(
    plot_data: State, confusion: list[list[int]] | None, classes: list[object] | None, model_name: str
) -> Iterator[ReportPlot]:
    """Yield the diagnostic plots for which `plot_data` or `confusion` has data.

    They are predicted against actual, confusion matrix, calibration curve, interval coverage and feature importances.
    """
    if series := plot_data.get("predicted"):
        caption = f"Predicted against actual {series['target']}, for {model_name}. Points on the line are exact."
        yield ReportPlot(
            "predicted",
            performance.draw_predicted_vs_actual,
            arguments=(series,),
            caption=caption,
            alt_text=f"A scatter plot of {format_count(len(series['actual']), 'row')}. {caption}",
        )
    if confusion and classes:
        correct_count = sum(row[class_index] for class_index, row in enumerate(confusion))
        alt_text = f"A confusion matrix: {correct_count:,} of {sum(map(sum, confusion)):,} rows lie on the diagonal."
        yield ReportPlot(
            "predicted",
            performance.draw_confusion_matrix,
            arguments=(confusion, classes),
            caption=f"Predicted against true class, for {model_name}.",
            alt_text=alt_text,
        )
    if bins := plot_data.get("calibration"):
        caption = "Honest probabilities lie on the diagonal. Bars are 95% intervals."
        bins_text = "; ".join(f"said {entry['stated']:.0%}, right {entry['share']:.0%}" for entry in bins)
        yield ReportPlot(
            "calibration",
            performance.draw_calibration_curve,
            arguments=(bins,),
            caption=caption,
            alt_text=f"Calibration of {model_name}: {bins_text}.",
        )
    if series := plot_data.get("coverage"):
        caption = (
            f"The {series['promised']:.0%} intervals of {series.get('model', model_name)} held the truth for "
            f"{series['held']:.0%} of {'the rows that sized them' if series['sized_on_these'] else 'the test rows'}. "
            "Bars are 95% intervals."
        )
        fractions_text = ", ".join(f"{entry['share']:.0%}" for entry in series["bins"])
        yield ReportPlot(
            "calibration",
            performance.draw_interval_coverage,
            arguments=(series,),
            caption=caption,
            alt_text=f"Coverage, from low predictions to high: {fractions_text}.",
        )
    if series := plot_data.get("importance"):
        caption = (
            "How much the learned model leans on each column."
            if series["learned"]
            else "Each column's share of the distance between two rows."
        )
        height = min(3.3, 0.9 + 0.35 * len(series["shares"]))
        fractions_text = format_list([f"{name} {importance:.0%}" for name, importance in series["shares"].items()], 6)
        yield ReportPlot(
            "importance",
            performance.draw_feature_importances,
            arguments=(series,),
            caption=caption,
            alt_text=f"Bars: {fractions_text}.",
            height=height,
        )


def build_neighbor_plots(prediction: State) -> Iterator[ReportPlot]:
    """Yield the plots of a query and its neighbors. `prediction` is a result of `summarize_prediction`."""
    for name, plot_data in prediction["plots"].items():
        axes_text = "on the map" if plot_data["map"] else f"by {plot_data['x']['name']} and {plot_data['y']['name']}"
        caption = f"The query and its chief neighbours, {axes_text}."
        neighbors_text = format_list([f"{label} ({target})" for label, target in plot_data["labels"]], 6)
        yield ReportPlot(
            name,
            shapes.draw_neighbors,
            arguments=(plot_data,),
            caption=caption,
            alt_text=f"{caption} They are {neighbors_text}.",
        )


def build_neighbor_tables(prediction: State) -> list[ReportTable]:
    """Return the table of the neighbors' weighted sum, then the tables that compare them with the query.

    `prediction` is a result of `summarize_prediction`. The list is empty if it has no sum.
    """
    if prediction["sum"] is None:
        return []
    header, *sum_rows = prediction["sum"]
    grids = [prediction["side_by_side"], *prediction["further_side_by_side"]]
    neighbors_label = "chief neighbours" if prediction["chief_count"] < prediction["neighbour_count"] else "neighbours"
    footnote = "Each neighbour adds its weight times its " + (
        "adjusted value." if prediction["sum_is_adjusted"] else "value."
    )
    return [
        ReportTable(
            "How the neighbours add up to the prediction",
            header,
            sum_rows,
            highlighted_rows=[len(sum_rows) - 1],
            footnotes=[footnote],
        ),
        *(
            ReportTable(
                f"The {neighbors_label} side by side",
                grid[0],
                grid[1:],
                highlighted_rows=prediction["strong_lines"],
                muted_rows=prediction["adjustment_lines"],
                footnotes=prediction["footnotes"] if grid is grids[-1] else (),
            )
            for grid in grids
        ),
    ]


def build_all_neighbors_table(prediction: State, target_name: str) -> ReportTable:
    """Return a table of the distance, weight, target and any adjusted target of the neighbors in `prediction`."""
    neighbors = prediction["neighbours"]
    max_adjusted, max_distance = (max(abs(neighbor[key]) for neighbor in neighbors) for key in ("adjusted", "distance"))
    rows = [
        [
            neighbor["label"],
            format_significant(neighbor["distance"], 5, reference=max_distance),
            f"{neighbor['weight']:z.1%}",
            format_trimmed(neighbor["target"]) if isinstance(neighbor["target"], float) else str(neighbor["target"]),
            *[format_significant(neighbor["adjusted"], 5, reference=max_adjusted)] * prediction["adjusts"],
        ]
        for neighbor in neighbors
    ]
    caption = f"The {len(rows):,} weightiest of" if len(rows) < prediction["neighbour_count"] else "All"
    header = ["neighbour", "distance", "weight", target_name, *["adjusted"] * prediction["adjusts"]]
    return ReportTable(f"{caption} {format_count(prediction['neighbour_count'], 'neighbour')}", header, rows)

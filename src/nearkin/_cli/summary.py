"""Terminal output for the summary of a model and for the statistics of a table's columns."""

from itertools import pairwise
from typing import Any

from nearkin._cli.quality import print_scores
from nearkin._cli.terminal import format_metric, print_labeled_lines, print_paragraph, print_table
from nearkin._text.formatting import SCORE_NAMES, format_count, format_value

SummaryDict = dict[str, Any]

_MAX_LISTED_NAMES = 12


def print_model_summary(summary: SummaryDict) -> None:
    """Print the result of `summarize_model`: the rows, columns, settings, estimated errors and notes."""
    class_suffix = "" if summary["classes"] is None else f" ({format_count(len(summary['classes']), 'class')})"
    print_paragraph(
        f"{summary['model'].capitalize()} model for {summary['task']}: predicts {summary['target']}{class_suffix}"
    )
    print_paragraph()
    skipped_counts = summary["skipped_rows"]
    pairs = [
        (
            "Rows",
            f"{summary['rows']:,}"
            + "".join(f"; {count:,} left out {reason}" for reason, count in skipped_counts.items() if count),
        )
    ]
    if copy_count := summary["copied_rows"]:
        pairs.append(
            (
                "Copies",
                f"{format_count(copy_count, 'row')} repeating another; the first error below is without their help",
            )
        )
    names_by_type: dict[str, list[str]] = {}
    for name, column_type in summary["columns"].items():
        names_by_type.setdefault("place" if column_type in ("latitude", "longitude") else column_type, []).append(name)
    pairs += _format_name_groups("Columns", names_by_type) + format_excluded_columns(summary["left_out"])
    if text_columns := summary["holds_text"]:
        pairs.append(("Text", f"a model file holds every row's {_format_name_list(text_columns)} in full"))
    if summary["time"]:
        pairs.append(("Time", f"neighbours are strictly earlier by {summary['time']}"))
    pairs.append(("Settings", ", ".join(_format_settings(summary))))
    if adjusted_columns := summary.get("adjusted_columns"):
        pairs.append(("Adjusts", ", ".join(adjusted_columns)))
    if summary["tuned"]:
        pairs.append(("Tuned", f"{', '.join(map(_get_display_name, summary['tuned']))}, by leave-one-out"))
    print_labeled_lines(pairs)
    if summary["error"]:
        print_paragraph()
        _print_error_estimates(summary)
    for note in summary["notes"]:
        print_paragraph()
        print_paragraph(note)


def format_excluded_columns(reasons_by_column: dict[str, str]) -> list[tuple[str, str]]:
    """Return `(label, text)` lines that list the excluded columns, with one line for each reason."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in reasons_by_column.items():
        names_by_reason.setdefault(reason, []).append(name)
    return _format_name_groups("Left out", names_by_reason)


def print_column_summaries(columns: list[SummaryDict]) -> None:
    """Print a table with one row for each result of `describe_column` in `columns`."""
    rows = [
        (column["name"], column["kind"], f"{column['missing']:,}", _format_column_values(column)) for column in columns
    ]
    print_table(("Column", "Kind", "Missing", "Values"), rows, right_aligned=[2])


def _format_name_groups(label: str, groups: dict[str, list[str]]) -> list[tuple[str, str]]:
    """Return a `(label, "names (group)")` line for each of `groups`. The label is empty after the first line."""
    lines = [f"{_format_name_list(names)} ({group})" for group, names in groups.items()]
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _format_name_list(names: list[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` names with commas, and append the number of any others."""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        f" and {len(names) - _MAX_LISTED_NAMES} more" if names[_MAX_LISTED_NAMES:] else ""
    )


def _get_display_name(name: str) -> str:
    """Return the name under which a model setting is printed."""
    return "k" if name == "n_neighbors" else name


def _format_settings(summary: SummaryDict) -> list[str]:
    """Return "name=value" for each of the model's settings that is not None."""

    def format_setting(value: object) -> str:
        return format_metric(value) if isinstance(value, float) else str(value)

    return [
        f"{_get_display_name(name)}={format_setting(value)}"
        for name, value in summary["settings"].items()
        if value is not None
    ]


def _print_error_estimates(summary: SummaryDict) -> None:
    """Print the model's held-out scores with the baseline's and, for comparables, with the full learned model's."""
    baseline_prediction = summary["baseline_guess"]
    baseline_label = (
        f"Always the mean ({format_metric(baseline_prediction)})"
        if summary["classes"] is None
        else f"Always the commonest ({baseline_prediction})"
    )
    title = f"On {format_count(summary['error_rows'], 'held-out row')}"
    full_model_scores = summary.get("full_model_error")
    if summary["horizon"] is not None:
        title = f"{format_count(summary['error_rows'], 'row')}, to {_format_horizon(summary['horizon'], summary)} ahead"
    labeled_scores = [
        ("This model", summary["error"]),
        *_get_partial_errors(summary),
        ("The full model", full_model_scores),
        (baseline_label, summary["baseline"]),
    ]
    print_scores(title, [(label, scores) for label, scores in labeled_scores if scores], summary["chief_score"])
    score_name = "rmse" if summary["classes"] is None else "brier"
    if full_model_scores and full_model_scores[score_name]:
        relative_increase = summary["error"][score_name] / full_model_scores[score_name] - 1
        comparables_text = format_count(summary["settings"]["comparables"], "comparable")
        print_paragraph()
        comparison = f"{abs(relative_increase):.1%} {'lower' if relative_increase < 0 else 'higher'} than"
        print_paragraph(f"With {comparables_text}, the {SCORE_NAMES[score_name]} is {comparison} the full model's.")


def _get_partial_errors(summary: SummaryDict) -> list[tuple[str, SummaryDict]]:
    """Return `(indented label, scores)` for subsets of queries: by repeated features, horizon and new entity."""
    labels = {"new": "new features", "repeated": "a stored row's features"}
    lines = [(f"  for {labels[case]}", errors) for case, errors in summary["error_by_repeat"].items()]
    if len(bands := summary["error_by_horizon"]) > 1:
        boundaries = ["0", *(_format_horizon(band["horizon"], summary) for band in bands)]
        lines += [
            (f"  {start} to {end} ahead", band["error"])
            for (start, end), band in zip(pairwise(boundaries), bands, strict=True)
        ]
    if entity := summary["new_entity_error"]:
        lines.append((f"  for a new {entity['column']}", entity["error"]))
    return lines


def _format_horizon(horizon: float, summary: SummaryDict) -> str:
    """Format a forecast horizon to 3 significant digits with its unit, using hours if it is under 2 days."""
    unit = summary["horizon_unit"]
    if unit == "days" and horizon < 2:
        horizon, unit = 24 * horizon, "hours"
    return f"{format_value(float(f'{horizon:.3g}'))} {unit or ''}".strip()


def _format_column_values(column: SummaryDict) -> str:
    """Format the values in a column summary: its levels, its range and period, or its vector length."""
    if "levels" in column:
        separator = " < " if column["kind"] == "ordered" else ", "
        ellipsis = f"{separator}..." if column["level_count"] > len(column["levels"]) else ""
        noun = "text" if column["kind"] == "text" else "level"
        return f"{format_count(column['level_count'], noun)}: {separator.join(column['levels'])}{ellipsis}"
    if "min" not in column:
        return f"{format_count(column['size'], 'number')} each" if "size" in column else ""
    low, high = (
        f"{bound:.7g}" if isinstance(bound, float) else str(bound).lower() for bound in (column["min"], column["max"])
    )
    range_text = f"{column['min']} to {column['max']}" if column["kind"] == "date" else f"{low} to {high}"
    return range_text + (f", period {column['period']:g}" if "period" in column else "")

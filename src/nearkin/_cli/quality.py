"""Terminal output for a model's scores and for the influence of its training rows."""

from collections.abc import Sequence
from typing import Any

from nearkin._cli.terminal import format_metric, print_paragraph, print_table
from nearkin._text.formatting import SCORE_NAMES, capitalize_first, format_value

_SCORES = ("rmse", "mae", "accuracy", "brier", "log_loss")
_RANKING_SCORES = ("auc", "average_precision", "brier")


def print_scores(
    title: str, labeled_scores: Sequence[tuple[str, dict[str, float]]], primary_score: str | None = None
) -> None:
    """Print a table with one row for each `(label, scores)` pair, and `title` as the header of the label column.

    The columns are the ranking scores if `primary_score` is "auc", and otherwise the usual error scores.
    """
    candidate_names = _RANKING_SCORES if primary_score == "auc" else _SCORES
    names = [name for name in candidate_names if any(name in scores for _, scores in labeled_scores)]

    def format_cell(name: str, value: float | None) -> str:
        return f"{value:.1%}" if name == "accuracy" and value is not None else format_metric(value)

    rows = [(label, *(format_cell(name, scores.get(name)) for name in names)) for label, scores in labeled_scores]
    print_table(
        (title, *(capitalize_first(SCORE_NAMES[name]) for name in names)), rows, right_aligned=range(1, len(names) + 1)
    )


def print_influence(ranking: dict[str, list[Any]], target: str) -> None:
    """Print the rows with negative influence, and then those with positive influence.

    `ranking` is the result of `rank_rows_by_influence`, and `target` is the name of the target column.
    """
    rows = [dict(zip(ranking, values, strict=True)) for values in zip(*ranking.values(), strict=True)]
    harmful = [row for row in rows if row["influence"] < 0]
    helpful = [row for row in reversed(rows) if row["influence"] > 0]
    for title, section_rows in (("Rows that hurt most; check them first:", harmful), ("Rows that help most:", helpful)):
        if section_rows:
            print_paragraph()
            print_paragraph(title)
            lines = [
                (
                    f"{row['row']} {row.get('id', '')}".strip(),
                    format_value(row["target"]),
                    format_metric(row["predicted"])
                    if isinstance(row["predicted"], float)
                    else format_value(row["predicted"]),
                    f"{row['influence']:+.3g}",
                )
                for row in section_rows
            ]
            print_table(("row", target, "the others predict", "influence"), lines, right_aligned=range(1, 4))

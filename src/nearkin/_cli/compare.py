"""`nearkin compare`: compare kNN with other models on one table."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin._cli.classic_options import KNNOptionGroup
from nearkin._cli.option_parsing import parse_column_names, parse_integer_ranges
from nearkin._cli.options import JsonOption, ReportOption, TableArgument, TargetOption
from nearkin._cli.output import check_output_path
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.table_options import TableOptionGroup
from nearkin._cli.terminal import (
    get_terminal_width,
    print_json,
    print_labeled_lines,
    print_notes,
    print_paragraph,
    print_table,
)
from nearkin._errors import NearkinError

if TYPE_CHECKING:
    from nearkin._report import document
    from nearkin._report.study import Study
    from nearkin._table.table import Table

_SPLIT_HELP = (
    "Data, validation and test rows: 120,40,40 in file order, or 0.6,0.2,0.2 shuffled. Two sizes: data and test."
)
_SCORING_HELP = "Choose by rmse or mae; or by brier, accuracy, balanced_accuracy or log_loss."
_AT_HELP = "Predict for this value. Repeat for each column; a column named again starts a new row."


def run_compare(
    path: TableArgument,
    target: TargetOption,
    *,
    validation: Annotated[Path | None, Option(metavar="TABLE", help="Make every choice on these rows.")] = None,
    test: Annotated[Path | None, Option(metavar="TABLE", help="Score the chosen models on these rows.")] = None,
    split: Annotated[str | None, Option(metavar="SIZES", help=_SPLIT_HELP)] = None,
    folds: Annotated[int | None, Option(metavar="N", help="Choose by N-fold, not by leave-one-out.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the shuffle, the folds and the learned model.")] = 0,
    scoring: Annotated[str | None, Option(metavar="NAME", help=_SCORING_HELP)] = None,
    degree: Annotated[str | None, Option(metavar="D", help="Fit polynomials to single columns: 2, 1-4 or 1,3.")] = None,
    at: Annotated[list[str] | None, Option(metavar="COL=VALUE", help=_AT_HELP)] = None,
    no_learned: Annotated[bool, Option("--no-learned", help="Leave out the learned model.")] = False,
    report: ReportOption = None,
    as_json: JsonOption = False,
    knn_options: KNNOptionGroup,
    table_options: TableOptionGroup,
    file_options: FileOptionGroup,
) -> None:
    """Compare kNN, for each k and set of columns, with other models.

    Each --columns is one set to try; without any, each promising column is tried alone, and then all of them. Beside
    kNN stand the learned model, polynomial or linear fits, and a plain guess.
    """
    from nearkin._core.settings import LearnedSettings
    from nearkin._evaluation.comparison.plan import LabeledTable, StudySettings
    from nearkin._report.study import Study

    check_output_path(report, path, validation, test)
    table = file_options.read_table(path, expected_columns=[target])
    holdout_paths = {"validation": validation, "test": test}
    holdout_tables = {
        name: file_options.read_table(holdout_path, expected_columns=[target])
        for name, holdout_path in holdout_paths.items()
        if holdout_path is not None
    }
    labeled_table = LabeledTable(*table_options.split_table(table, target))
    weight_options = TableOptionGroup(sample_weight=table_options.sample_weight)
    settings = StudySettings(
        table=labeled_table,
        holdout_tables={
            name: LabeledTable(*weight_options.split_table(holdout, target)) for name, holdout in holdout_tables.items()
        },
        options=table_options.to_table_options(labeled_table.X),
        task=table_options.task,
        column_sets=[parse_column_names([text], labeled_table.X) or [] for text in table_options.columns]
        if table_options.columns
        else None,
        split=None if split is None else _parse_split_sizes(split),
        fold_count=folds,
        seed=seed,
        classic=replace(replace(knn_options, k=knn_options.k or "auto").to_settings(labeled_table.X), scoring=scoring),
        learned=None if no_learned else LearnedSettings(random_state=seed),
        degrees=None if degree is None else parse_integer_ranges(degree, "--degree"),
        queries=_parse_query_rows(at, labeled_table.X, file_options) if at else None,
    )
    study = Study(settings)
    if report is not None:
        study.with_cli_wording().save_report(report)
    print_notes(
        [
            *(note for input_table in (table, *holdout_tables.values()) for note in input_table.notes),
            *study.facts["notes"],
        ]
    )
    if as_json:
        print_json(study.facts)
    else:
        _print_study(study, show_all_k=knn_options.k not in (None, "auto"))


def _parse_split_sizes(split: str) -> list[float]:
    """Parse `--split` as numbers separated by ",", "/" or ":". A percentage is converted to a fraction."""
    try:
        return [float(size[:-1]) / 100 if size.endswith("%") else float(size) for size in re.split("[,/:]", split)]
    except ValueError:
        raise NearkinError(f"--split cannot be {split!r}. Give row counts, 120,40,40, or shares, 0.8,0.2.") from None


def _parse_query_rows(pairs: list[str], X: "Table", file_options: FileOptionGroup) -> list["Table"]:
    """Parse the `--at` COL=VALUE pairs into one-row study_tables. A repeated column starts a new row."""
    from nearkin._schema.schema import Schema

    rows: list[dict[object, str]] = [{}]
    for pair in pairs:
        column_index = X.find_column_index(pair.partition("=")[0])
        if column_index in rows[-1]:
            rows.append({})
        rows[-1][pair if column_index is None else column_index] = pair
    return [file_options.parse_row(list(row.values()), Schema((), X.names), "--at") for row in rows]


def _print_study(study: "Study", show_all_k: bool) -> None:
    """Print the study's tables, and then its findings, which come last so that they stay on the screen.

    The tables of error by k have up to 100 rows if `show_all_k` is true, and otherwise up to 12.
    """
    from nearkin._report import blocks, study_tables

    results = study.facts
    best_model = next(model for model in results["models"] if model["name"] == results["best"])
    print_paragraph(study.title)
    print_paragraph(study.subtitle)
    for table in (
        blocks.build_columns_table(results["columns"], results["target"], max_rows=10),
        *study_tables.build_error_by_k_tables(results, max_rows=100 if show_all_k else 12, max_models=4),
        *(
            coefficients
            for coefficients in study_tables.build_coefficient_tables(results, digits=7)
            if len(coefficients.rows) <= 12
        ),
        study_tables.build_leaderboard_table(results),
        *study_tables.build_secondary_score_tables(results, max_scores=2),
        *blocks.build_confusion_tables(best_model["confusion"], results["classes"], best_model["name"]),
        *(study_tables.build_predictions_table(results, query) for query in results["at"]),
    ):
        print_paragraph()
        print_paragraph(table.caption)
        print_table(
            table.header, _wrap_table_rows(table), right_aligned=set(range(len(table.header))) - set(table.text_columns)
        )
        for footnote in table.footnotes:
            print_paragraph(footnote)
    sections = {"Decision boundaries": list(study_tables.describe_boundaries(results)), "Findings": results["findings"]}
    for title, sentences in sections.items():
        if sentences:
            print_paragraph()
            print_paragraph(title)
            print_labeled_lines([("-", sentence) for sentence in sentences])


def _wrap_table_rows(table: "document.ReportTable") -> Iterator[Sequence[str]]:
    """Yield the lines of `table`, with cells wrapped onto continuation lines so that it fits the terminal width."""
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    while (
        sum(widths) + 2 * len(widths) - 2 > get_terminal_width()
        and widths[widest_index := max(table.text_columns, key=widths.__getitem__)] > 12
    ):
        widths[widest_index] = min(widths[widest_index] - 1, get_terminal_width())
    for row in table.rows:
        wrapped_cells = (
            textwrap.wrap(cell, max(width, 3), subsequent_indent=" ") for cell, width in zip(row, widths, strict=True)
        )
        yield from zip_longest(*wrapped_cells, fillvalue="")

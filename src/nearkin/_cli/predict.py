"""`nearkin predict`: write each input row unchanged with its prediction. Files are read in chunks."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nearkin._cli import cluster
from nearkin._cli.class_options import ClassThresholdOption, parse_class_label, parse_thresholds
from nearkin._cli.filter_options import FilterOptionGroup
from nearkin._cli.options import CoverageOption, ModelArgument, SetOption, check_coverage
from nearkin._cli.output import check_output_path, write_output
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.stored_queries import InSampleOption, ensure_folds, get_stored_row_policy, iter_stored_row_notes
from nearkin._cli.terminal import print_note, print_notes
from nearkin._errors import NearkinError
from nearkin._text.formatting import format_count

if TYPE_CHECKING:
    import polars as pl

    from nearkin._core.model import Model
    from nearkin._inspection.prediction_columns import PredictionTable

MAX_LISTED_NEIGHBORS = 100


def run_predict(
    model_path: ModelArgument,
    path: Annotated[
        str | None, Argument(metavar="[TABLE]", help="The rows to predict; - reads standard input.")
    ] = None,
    *,
    pairs: SetOption = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write .csv, .parquet or .xlsx here.")
    ] = None,
    coverage: CoverageOption = 0.9,
    threshold: ClassThresholdOption = None,
    n_neighbors: Annotated[
        int,
        Option(
            "--neighbours",
            "--neighbors",
            metavar="N",
            min=0,
            max=MAX_LISTED_NEIGHBORS,
            help="Add the N rows that weigh most in each prediction, and their weights.",
            show_default=False,
        ),
    ] = 0,
    reason_count: Annotated[
        int,
        Option(
            "--reasons",
            metavar="N",
            min=0,
            help="Add the N columns that move each prediction most from the average, with their contributions.",
            show_default=False,
        ),
    ] = 0,
    sort: Annotated[
        bool, Option("--sort", help="Sort by prediction, or by the rarest class's probability, highest first.")
    ] = False,
    class_name: Annotated[
        str | None, Option("--class", metavar="CLASS", help="The class whose probability --reasons and --sort use.")
    ] = None,
    in_sample: InSampleOption = False,
    filter_options: FilterOptionGroup,
    scheduler: cluster.SchedulerOption = None,
    file_options: FileOptionGroup,
) -> None:
    """Predict each row of a table, or one row given by --set.

    Writes CSV to standard output: the input columns, the prediction, its interval or each class's probability, and any
    flags that cast doubt on it.
    """
    from nearkin._inspection.batch_prediction import predict_batches, sort_predictions
    from nearkin._inspection.reasons import get_class_index
    from nearkin._persistence.model_file import load_model

    if (path is None) == (not pairs):
        raise NearkinError("Give either a table to predict, or one row's values with --set COL=VALUE.")
    check_coverage(coverage)
    parquet_path, output_directory = cluster.resolve_parquet_paths(path, output) if scheduler else (None, None)
    if reason_count or sort:
        if output_directory:
            raise NearkinError(f"With --reasons or --sort, -o must name one file, such as {output_directory}.parquet.")
        parquet_path = None  # The client reads the table.
    elif class_name is not None:
        raise NearkinError("--class chooses the class for --reasons and --sort. Give one of those too.")
    check_output_path(None if output_directory else output, model_path, path)
    with cluster.connect_to_cluster(scheduler):
        model = filter_options.apply_filter(cluster.open_model(model_path) if scheduler else load_model(model_path))
        thresholds = parse_thresholds(threshold, model.target)
        label = parse_class_label(class_name, model.target) if class_name and model.class_count else None
        class_index = get_class_index(model.target, class_name if label is None else label)
        if parquet_path:
            batches = cluster.predict_on_cluster(
                model, parquet_path, file_options, coverage, output_directory, in_sample, thresholds, n_neighbors
            )
        else:
            tables = (
                file_options.read_chunks(path, model.schema.input_names)
                if path is not None
                else [file_options.parse_row(pairs or (), model.schema)]
            )
            batches = predict_batches(
                model,
                tables,
                coverage=coverage,
                policy=get_stored_row_policy(in_sample),
                report_notes=print_notes,
                n_neighbors=n_neighbors,
                reason_count=reason_count,
                class_index=class_index,
                thresholds=thresholds,
                ensure_folds=ensure_folds,
            )
        if sort:
            batches = sort_predictions(model, batches, class_index)
        frames = _iter_frames_with_notes(model, batches, coverage, is_from_options=path is None)
        if output_directory:
            deque(frames, maxlen=0)  # Only exhaust the iterator: the workers write the files.
        else:
            write_output(frames, output)


def _iter_frames_with_notes(
    model: "Model", batches: Iterable["PredictionTable"], coverage: float, is_from_options: bool
) -> Iterator["pl.DataFrame"]:
    """Yield each batch's frame, and then print notes about stored rows, missing intervals and flagged predictions.

    `is_from_options` means that the row was given with `--set`. Such a row is hypothetical, so no note is printed if it
    only has the same features as a stored row.
    """
    from nearkin._inspection.batch_prediction import PredictionCounts

    counts = PredictionCounts()
    yield from counts.iter_frames(batches)
    print_notes(iter_stored_row_notes(model, counts.left_out_count, 0 if is_from_options else counts.unconfirmed_count))
    if not model.class_count and (reason := model.calibration.describe_insufficient_rows(coverage)):
        print_note(f"lower and upper are empty. {reason}")
    if counts.flagged_count and counts.row_count > 1:
        total = format_count(counts.row_count, "prediction")
        print_note(f"Flagged as doubtful: {counts.flagged_count:,} of {total}. The flags column says why.")

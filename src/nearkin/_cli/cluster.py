"""The `--scheduler` option: fitting and predicting on a Dask cluster, with tables in Parquet files or directories."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nearkin._cli.class_options import parse_class_weight
from nearkin._cli.reading_options import FileOptionGroup
from nearkin._cli.stored_queries import get_stored_row_policy
from nearkin._cli.table_options import TableOptionGroup
from nearkin._errors import NearkinError
from nearkin._runtime import progress

if TYPE_CHECKING:
    from nearkin._core.model import Model
    from nearkin._inspection.prediction_columns import PredictionTable
    from nearkin._inspection.thresholds import DecisionThresholds
    from nearkin._table.table import Table
    from nearkin._training.fit import Settings

SchedulerOption = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Work on a Dask cluster, or on one started here with 'local'. Takes Parquet."),
]

CONNECT_TIMEOUT_SECONDS, WORKER_TIMEOUT_SECONDS = 5, 60
MAX_SHARD_VALUES, MAX_QUERY_PARTITION_VALUES = 16_000_000, 2_000_000  # cells (rows * columns) per partition


@contextmanager
def connect_to_cluster(scheduler: str | None) -> Iterator[None]:
    """Connect to the Dask scheduler for the duration of the block, or do nothing if `scheduler` is empty.

    `scheduler` is an address, or "local" to start a cluster on this machine. Connection failures and killed workers are
    raised as `NearkinError`.
    """
    if not scheduler:
        yield
        return
    from nearkin.distributed import _tasks as tasks  # First, since it raises a clear error if Dask is not installed.

    # isort: split
    from concurrent.futures import CancelledError

    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    with ExitStack() as stack:
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        with progress.report_progress("Joining the cluster"):
            try:
                client = stack.enter_context(
                    tasks.start_local_cluster()
                    if scheduler == "local"
                    else tasks.connect_to_cluster(scheduler, CONNECT_TIMEOUT_SECONDS)
                )
            except NearkinError:
                raise
            except (OSError, ValueError) as error:
                raise NearkinError(
                    f"Cannot reach a Dask scheduler at {scheduler!r}. "
                    "Give the address that `dask scheduler` prints, such as tcp://HOST:8786, or give 'local'."
                ) from error
            try:
                client.wait_for_workers(1, WORKER_TIMEOUT_SECONDS)
            except TimeoutError as error:
                raise NearkinError(f"The cluster has no workers. Start some with: dask worker {scheduler}") from error
        try:
            tasks.prepare_cluster()
            yield
        except KilledWorker as error:
            raise NearkinError(
                "Workers keep dying, most likely for lack of memory. Add workers, or give them more."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise NearkinError(f"The connection to the cluster at {scheduler!r} was lost.") from error


def fit_on_cluster(
    scheduler: str,
    path: str,
    target: str,
    output: Path | None,
    report: Path | None,
    build_settings: Callable[["Table"], "Settings"],
    table_options: TableOptionGroup,
    file_options: FileOptionGroup,
    class_weight: list[str] | None,
) -> tuple["Model", "Table", dict[str, Any]]:
    """Fit a sharded model to the Parquet data at `path`, and save it to the directory `output` if that is given.

    Return the model, the sample of rows from which the column types were inferred, and the model's summary.
    `build_settings` receives the sample's feature columns. `report` must be None, since a report needs all rows.
    """
    from nearkin.distributed._fitting import TargetSpec, draw_sample, fit_sharded
    from nearkin.distributed._model_directory import MODEL_FILE_PATTERN, check_replaceable, save_sharded
    from nearkin.distributed._parquet import is_parquet, open_parquet
    from nearkin.distributed._sharded_store import summarize_sharded_model

    if report is not None:
        raise NearkinError("--report needs all the rows on one machine. Leave out --report or --scheduler.")
    if not is_parquet(path):
        problem = "is not Parquet" if os.path.exists(path) else "does not exist"
        raise NearkinError(f"{path} {problem}. With --scheduler, the table is a Parquet file or a folder of them.")
    if output is not None:
        check_replaceable(output, MODEL_FILE_PATTERN)
    with connect_to_cluster(scheduler):
        partitions = open_parquet(path, file_options.to_file_options().to_parse_options(), MAX_SHARD_VALUES)
        sample = draw_sample(partitions)
        X, y, _ = table_options.split_table(sample, target)
        target_spec = TargetSpec(target, table_options.task, table_options.sample_weight)
        model = fit_sharded(
            partitions,
            sample,
            target_spec,
            build_settings(X),
            table_options.to_table_options(X),
            parse_class_weight(class_weight, y, table_options.task),
        )
        if output is not None:
            with progress.report_progress(f"Writing {output}"):
                save_sharded(model, output)
    return model, sample, summarize_sharded_model(model)


def open_model(path: Path) -> "Model":
    """Load the model file or sharded model directory at `path`."""
    from nearkin._persistence.model_file import is_sharded, load_model
    from nearkin.distributed._model_directory import load_sharded

    with progress.report_progress(f"Reading {path}"):
        return load_sharded(path) if is_sharded(path) else load_model(path)


def resolve_parquet_paths(path: str | None, output: Path | None) -> tuple[str | None, Path | None]:
    """Return the `(input path, output directory)` that the workers read and write directly; either may be None.

    The input is None unless `path` is Parquet. The output is None unless, in addition, `output` is a directory or a new
    path without a suffix. Raises `NearkinError` if one path contains the other.
    """
    from nearkin.distributed._model_directory import check_replaceable
    from nearkin.distributed._parquet import PART_FILE_PATTERN, is_parquet

    if path is None or not is_parquet(path):
        return None, None
    if output is None or str(output) == "-" or (not output.is_dir() and (output.suffix or output.exists())):
        return path, None
    if Path(path).resolve().is_relative_to(output.resolve()):
        raise NearkinError(f"Writing {output} would replace the input {path}. Choose another name.")
    if output.resolve().is_relative_to(Path(path).resolve()):
        raise NearkinError(f"Writing {output} would change the input folder {path}. Choose a place outside it.")
    check_replaceable(output, PART_FILE_PATTERN)
    return path, output


def predict_on_cluster(
    model: "Model",
    path: str,
    file_options: FileOptionGroup,
    coverage: float,
    output_directory: Path | None,
    in_sample: bool,
    thresholds: "DecisionThresholds | None",
    n_neighbors: int,
) -> Iterator["PredictionTable"]:
    """Predict the Parquet data at `path` on the cluster, and yield each partition's result in input order.

    A result's frame has the input and prediction columns. If `output_directory` is given, the workers write those
    columns there, and the frame has only the flags column.
    """
    from nearkin._inspection.batch_prediction import estimate_output_column_count
    from nearkin.distributed import _tasks as tasks
    from nearkin.distributed._model_directory import write_directory_atomically
    from nearkin.distributed._parquet import PART_FILE_PATTERN, open_parquet
    from nearkin.distributed._prediction import PartitionPredictor

    partitions = open_parquet(
        path,
        file_options.to_file_options().to_parse_options(),
        MAX_QUERY_PARTITION_VALUES,
        added_column_count=estimate_output_column_count(model, n_neighbors),
    )
    predictor = PartitionPredictor(model, coverage, partitions.source, get_stored_row_policy(in_sample), n_neighbors)
    partition_specs = zip(partitions.frames, partitions.row_offsets, partitions.row_counts, strict=True)
    with (
        write_directory_atomically(output_directory, PART_FILE_PATTERN)
        if output_directory
        else nullcontext() as temp_directory,
        progress.report_progress("Predicting", sum(partitions.row_counts)) as advance_progress,
    ):
        partition_tasks = (
            tasks.create_task(
                _finalize_partition,
                frame,
                predictor.create_prediction_task(frame, row_offset, row_count),
                temp_directory,
                partition_index,
                thresholds,
            )
            for partition_index, (frame, row_offset, row_count) in enumerate(partition_specs)
        )
        for _, result in tasks.iter_prefetched_results(
            enumerate(partition_tasks), prefetch_count=2 * tasks.count_cluster_threads()
        ):
            advance_progress(result.frame.height)
            yield result


def _finalize_partition(
    frame: Any,
    predictions: "PredictionTable",
    output_directory: Path | None,
    partition_index: int,
    thresholds: "DecisionThresholds | None",
) -> "PredictionTable":
    """Apply `thresholds` to one partition's predictions, and append them to its input `frame`. Runs on a worker.

    If `output_directory` is given, write the combined table there, and keep only its flags column in the result.
    """
    from nearkin._table.append import append_columns
    from nearkin.distributed._parquet import write_partition

    predictions = thresholds.apply_to_predictions(predictions) if thresholds else predictions
    output_frame = append_columns(frame, predictions.frame)
    return replace(
        predictions,
        frame=write_partition(output_frame, output_directory, partition_index) if output_directory else output_frame,
    )

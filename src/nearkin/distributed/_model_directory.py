"""Persistence of a sharded model as a directory: a model file for each shard, one for the sample, and a manifest."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nearkin._core.fit_metadata import FitMetadata
from nearkin._core.model import Model
from nearkin._errors import NearkinError
from nearkin._persistence.model_file import SHARD_MANIFEST_FILENAME, load_model, save_model
from nearkin._runtime.atomic_files import ensure_cleanup, reserve_temporary_path
from nearkin._store.records import StoredRows
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._pooled_statistics import PooledColumnStatistics
from nearkin.distributed._shard import Shard
from nearkin.distributed._sharded_store import ShardedStore, ShardTotals, finalize_sharded_model, get_sharded_store

SAMPLE_FILE_NAME, SHARD_FILE_FORMAT = "sample.nearkin", "shard-{:05}.nearkin"
MODEL_FILE_PATTERN = r"shards\.json|sample\.nearkin|shard-\d+\.nearkin"

StrPath = str | os.PathLike[str]


def save_sharded(model: Model, path: StrPath) -> None:
    """Write `model` to the directory `path` atomically.

    Each worker writes its own shards, so the workers and the caller must share the file system.
    """
    model_id = secrets.token_hex(8)
    template_model = tasks.broadcast_value(
        replace(model, store=get_sharded_store(model).create_template_store(), cross_fit=None)
    )
    with write_directory_atomically(path, MODEL_FILE_PATTERN) as directory:
        shards = enumerate(get_sharded_store(model).get_shards(model.predictor).persisted_shards)
        tasks.compute_tasks(
            [
                tasks.create_shard_task(
                    _save_shard, shard, template_model, model_id, directory / SHARD_FILE_FORMAT.format(shard_index)
                )
                for shard_index, shard in shards
            ]
        )
        save_model(model, directory / SAMPLE_FILE_NAME)
        (directory / SHARD_MANIFEST_FILENAME).write_text(
            json.dumps({"stamp": model_id, "rows": get_sharded_store(model).totals.row_counts})
        )


def load_sharded(path: StrPath) -> Model:
    """Load the sharded model in the directory `path`, balancing its shards across the current workers."""
    directory = Path(os.path.abspath(path))
    try:
        manifest = json.loads((directory / SHARD_MANIFEST_FILENAME).read_bytes())
        model_id, row_counts = str(manifest["stamp"]), [int(row_count) for row_count in manifest["rows"]]
        if not row_counts:
            raise ValueError("no shards")
    except (OSError, ValueError, TypeError, LookupError, OverflowError) as error:
        raise NearkinError(
            f"{path} is not the folder of a sharded model: its {SHARD_MANIFEST_FILENAME} is missing or damaged."
        ) from error
    sample = load_model(directory / SAMPLE_FILE_NAME)
    tasks.prepare_cluster()
    load_tasks = [
        tasks.create_task(_load_shard_rows, directory, shard_index, model_id, name=tasks.SHARD_TASK_PREFIX)
        for shard_index in range(len(row_counts))
    ]
    shard_rows = tasks.persist_balanced(load_tasks, row_counts)
    statistics = PooledColumnStatistics(sample.schema, shard_rows)
    totals = ShardTotals.from_shard_rows(shard_rows, sample.class_count)
    store = ShardedStore(
        sample.schema,
        sample.rows,
        class_count=sample.class_count,
        algorithm=sample.store.algorithm,
        n_jobs=sample.store.n_jobs,
        target_bounds=sample.store.target_bounds,
        shard_rows=shard_rows,
        totals=totals,
        global_statistics=statistics,
    )
    return finalize_sharded_model(replace(sample, store=store), statistics)


def check_replaceable(path: StrPath, file_pattern: str) -> None:
    """Raise NearkinError unless `path` has an existing parent, and is absent or is an earlier output directory.

    An output directory has only entries that match the regular expression `file_pattern`. Anything else may be the
    user's data, and must not be replaced.
    """
    if not Path(path).absolute().parent.is_dir():
        raise NearkinError(f"Cannot write {path}: no such folder.")
    if os.path.lexists(path) and not (
        os.path.isdir(path) and all(re.fullmatch(file_pattern, name) for name in os.listdir(path))
    ):
        raise NearkinError(
            f"Cannot write the folder {path}: something else is there. Remove it, or choose another name."
        )


@contextmanager
def write_directory_atomically(path: StrPath, file_pattern: str) -> Iterator[Path]:
    """Yield a temporary directory that replaces `path` only if the `with` block exits without an error.

    An existing `path` must pass `check_replaceable` with `file_pattern`.
    """
    check_replaceable(path, file_pattern)
    target = Path(os.path.realpath(path))

    def restore_target() -> None:
        if old_directory.exists() and not target.exists():  # The write was interrupted between the two renames.
            old_directory.rename(target)

    try:
        with reserve_temporary_path(target) as temporary_directory:
            new_directory, old_directory = temporary_directory / "new.partial", temporary_directory / "old"
            with ensure_cleanup(restore_target):
                new_directory.mkdir(parents=True)
                yield new_directory
                for temporary_file in new_directory.glob(".*"):  # from a worker that died while writing
                    temporary_file.unlink()
                if target.exists():
                    shutil.copymode(target, new_directory)
                    target.rename(old_directory)
                new_directory.rename(target)
    except OSError as error:
        raise NearkinError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_worker_path(path: Path) -> None:
    """Raise NearkinError if `path` does not exist on the worker that calls this."""
    if not path.exists():
        raise NearkinError(f"A worker cannot see {path}. Use a folder that every machine has under the same name.")


def _save_shard(shard: Shard, template_model: Model, model_id: str, path: Path) -> None:
    """Write the shard's rows to `path` as a model file, tagged with `model_id` and its own file name."""
    check_worker_path(path.parent)
    metadata = FitMetadata(parameters={"stamp": model_id, "name": path.name})
    save_model(replace(template_model, store=template_model.store.with_rows(shard.get_rows()), metadata=metadata), path)


def _load_shard_rows(directory: Path, shard_index: int, model_id: str) -> StoredRows:
    """Return the rows of one shard file, raising NearkinError if its tag has another `model_id` or file name."""
    check_worker_path(directory)
    shard = load_model(path := directory / SHARD_FILE_FORMAT.format(shard_index))
    if shard.metadata.parameters != {"stamp": model_id, "name": path.name}:
        raise NearkinError(f"{path} belongs to another model. Restore the folder from a copy, or fit the model again.")
    return shard.rows

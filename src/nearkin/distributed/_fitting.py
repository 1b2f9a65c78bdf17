"""Fitting on a partitioned table, using a seeded sample where possible and aggregates over all rows otherwise."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import polars as pl
from dask.delayed import Delayed

from nearkin._core.model import Model
from nearkin._core.settings import KNNSettings
from nearkin._core.training_data import (
    ClassWeight,
    TrainingData,
    compute_class_weights,
    select_usable_rows,
    sum_weights_by_class,
)
from nearkin._errors import Message, NearkinError, format_option
from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.progress import report_progress
from nearkin._schema.levels import erase_unused_labels
from nearkin._schema.schema import Schema, TableOptions
from nearkin._schema.target import Target, infer_target
from nearkin._serialization import FloatArray
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._store.repeats import RepeatedLabels
from nearkin._store.row_store import RowStore
from nearkin._table.frames import from_polars
from nearkin._table.table import RawColumn, Table
from nearkin._training.fit import Settings, encode_training_table, fit_rows
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._partitions import Frame, PartitionedTable, PartitionSource, TableSample
from nearkin.distributed._pooled_statistics import PooledColumnStatistics
from nearkin.distributed._sharded_store import ShardedStore, ShardTotals, finalize_sharded_model

MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 100_000, 8_000_000  # The sample determines column types and the learned metric.
MAX_TUNING_ROWS = 20_000  # sample rows used as leave-one-out queries against the whole table


@dataclass(frozen=True)
class TargetSpec:
    """The target and sample weight columns of a table, and how to interpret the target."""

    target_column: str
    task: str | None
    weight_column: str | None = None
    has_exact_labels: bool = False  # Use class labels as given, as an estimator does, instead of parsing them.

    def select_features(self, table: Table) -> Table:
        """Return `table` without the target and weight columns."""
        return table.drop_columns(self.target_column, *([] if self.weight_column is None else [self.weight_column]))

    def get_target_values(self, raw_column: RawColumn) -> Any:
        """Return the target column for `Target` to encode: its bare values if class labels are exact, else itself."""
        return raw_column.values if self.has_exact_labels and self.task == "classification" else raw_column


def draw_sample(partitions: PartitionedTable) -> TableSample:
    """Return a seeded random sample of the rows, whose drawn row ids do not depend on the partitioning."""
    if not (row_count := sum(partitions.row_counts)):
        raise NearkinError(f"{partitions.source.file_name or 'The table'} has no rows.")
    sample_size = min(
        row_count, MAX_SAMPLE_ROWS, max(MAX_TUNING_ROWS // 2, MAX_SAMPLE_CELLS // max(1, partitions.column_count))
    )
    with report_progress("Sampling"):
        return partitions.sample_rows(np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False)))


def fit_sharded(
    partitions: PartitionedTable,
    sample: TableSample,
    target_spec: TargetSpec,
    settings: Settings,
    options: TableOptions,
    class_weight: ClassWeight = None,
    n_jobs: int | None = None,
) -> Model:
    """Fit and return a model whose store is a `ShardedStore`, with one shard for each usable partition.

    `sample`, from `draw_sample`, determines the column types and supplies the rows for tuning and learning. Category
    levels, classes and column statistics come from all the rows.
    """
    with report_progress("Reading the table"):
        encoder = _PartitionEncoder.fit(partitions, sample, target_spec, settings, options, class_weight)
        shard_rows, skipped_counts = _persist_usable_rows(partitions, encoder)
    schema, target, table_row_count = encoder.schema, encoder.target, sum(partitions.row_counts)
    rows, _ = encoder.encode_rows(sample)
    rows = replace(rows, row_ids=sample.row_ids[rows.row_ids])
    if not len(rows):
        raise NearkinError(f"Too few usable rows: none of a sample of {sample.row_count:,} has a target and a weight.")
    class_count = 0 if target.classes is None else len(target.classes)
    totals = ShardTotals.from_shard_rows(shard_rows, class_count)
    pooled_statistics = PooledColumnStatistics(schema, shard_rows)
    if (
        skipped_counts
    ):  # The shards already store level codes, so unused levels keep their codes and lose only their labels.
        used_codes = {index: np.flatnonzero(is_seen) for index, is_seen in pooled_statistics.seen_level_masks.items()}
        schema = erase_unused_labels(schema, used_codes)
    # If the sample is the whole table, compute the statistics locally, to be bit-identical to a one-machine fit.
    statistics = ColumnStatistics(schema, rows.features) if sample.row_count == table_row_count else pooled_statistics
    if isinstance(settings, KNNSettings):
        rows = rows.take(sample_evenly(np.arange(len(rows)), MAX_TUNING_ROWS))
    training = _ShardedTrainingSet(
        schema,
        target,
        rows,
        input_row_count=table_row_count,
        skipped_row_counts=skipped_counts,
        class_weights=encoder.class_weights,
        n_jobs=n_jobs,
        shard_rows=shard_rows,
        totals=totals,
        statistics=statistics,
    )
    model = fit_rows(training, settings)
    parameters = vars(settings) | vars(options) | {"class_weight": class_weight}
    return finalize_sharded_model(
        replace(model, metadata=replace(model.metadata, parameters=parameters)), pooled_statistics
    )


@dataclass(frozen=True, kw_only=True)
class _ShardedTrainingSet(TrainingData):
    """Training data in which `rows` is a sample, while the statistics and every search cover the whole table."""

    shard_rows: list[Delayed]
    totals: ShardTotals
    statistics: ColumnStatistics

    def with_groups(self, rule: RepeatedLabels) -> Self:
        """Return a copy in which `rule` assigns the groups of the sample and of every shard."""
        store = cast(ShardedStore, self.store.group_by_rule(rule))
        return replace(self, rows=store.rows, shard_rows=store.shard_rows, totals=store.totals)

    @cached_property
    def store(self) -> RowStore:
        store_arguments = self.schema, self.rows, self.class_count
        return ShardedStore(
            *store_arguments,
            n_jobs=self.n_jobs,
            shard_rows=self.shard_rows,
            totals=self.totals,
            global_statistics=self.statistics,
        )


@dataclass(frozen=True)
class _PartitionEncoder:
    """An encoder of any partition of the table into `StoredRows`, with codes that are consistent across partitions."""

    source: PartitionSource
    target_spec: TargetSpec
    schema: Schema
    target: Target
    class_weights: FloatArray | None = None

    @classmethod
    def fit(
        cls,
        partitions: PartitionedTable,
        sample: TableSample,
        target_spec: TargetSpec,
        settings: Settings,
        options: TableOptions,
        class_weight: ClassWeight,
    ) -> "_PartitionEncoder":
        """Infer the schema and the target from `sample`, then add the levels and classes of all `partitions`.

        Class weights are computed from the whole table.
        """
        if options.text is not None:
            raise NearkinError(
                Message(
                    "A cluster takes no text columns. Leave out ", format_option("text"), ", or fit on one machine."
                )
            )
        schema = encode_training_table(target_spec.select_features(sample), settings, options).schema
        y = sample.get_column(target_spec.target_column)
        encoder = cls(
            partitions.source,
            target_spec,
            schema,
            infer_target(target_spec.get_target_values(y), target_spec.task, y.name)[0],
        )
        if encoder.target.classes is None and not any(column.accepts_new_levels for column in schema.columns):
            return encoder
        level_tasks = partitions.map_partitions(
            _collect_levels_and_classes, tasks.broadcast_value(encoder), class_weight is not None
        )
        levels, labels, partition_totals = zip(*tasks.compute_tasks(level_tasks), strict=True)
        columns = list(schema.columns)
        for column_index, new_levels in enumerate(map(set().union, *levels)):
            if new_levels:
                raw_column = from_polars(pl.DataFrame({"new": sorted(new_levels)})).get_column("new")
                columns[column_index] = columns[column_index].encode(raw_column)[0]
        encoder = replace(encoder, schema=replace(schema, columns=tuple(columns)))
        if encoder.target.classes is None:
            return encoder
        classes, codes = np.unique(np.concatenate(labels), return_inverse=True)
        target = replace(encoder.target, classes=classes)
        class_totals = np.bincount(codes, np.concatenate(partition_totals)).astype(float)
        class_weights = (
            None if class_weight is None else compute_class_weights(class_weight, classes.tolist(), class_totals)
        )
        return replace(encoder, target=target, class_weights=class_weights)

    def encode_targets(self, table: Table) -> tuple[Target, FloatArray]:
        """Return the `Target`, extended by any new classes in `table`, and the encoded targets of `table`."""
        return self.target.encode(self.target_spec.get_target_values(table.get_column(self.target_spec.target_column)))

    def encode_rows(self, table: Table) -> tuple[StoredRows, dict[str, int]]:
        """Return the usable rows of `table`, encoded, and the counts of skipped rows by reason."""
        encoded, (_, targets) = self.schema.encode(self.target_spec.select_features(table)), self.encode_targets(table)
        weights = None if self.target_spec.weight_column is None else table.get_column(self.target_spec.weight_column)
        # All-zero weights are an error in a whole table, but are valid in one partition.
        if weights is not None and not weights.is_text and not weights.values.any():
            rows, _ = select_usable_rows(encoded, targets, sample_weight=None, class_weights=None)
            return rows.take(np.empty(0, np.int64)), {"with a weight of zero": table.row_count}
        return select_usable_rows(
            encoded, targets, sample_weight=weights, class_weights=self.class_weights, first_row_id=table.row_offset
        )


def _collect_levels_and_classes(
    frame: Frame, first_row_id: int, encoder: _PartitionEncoder, is_weighted: bool
) -> tuple[list[tuple[str, ...]], np.ndarray, FloatArray]:
    """Return one partition's new levels for each column, its classes, and each class's total sample weight.

    A level is new if it is not in `encoder.schema`. The weights are 0 unless `is_weighted`. For regression, the last
    two arrays are empty.
    """
    table = encoder.source.to_table(frame, first_row_id)
    new_levels = [
        column.encode(table.get_column(column.name))[0].levels[len(column.levels) :]
        if column.accepts_new_levels
        else ()
        for column in encoder.schema.columns
    ]
    target, _ = encoder.encode_targets(table)
    if target.classes is None:
        return new_levels, np.empty(0), np.empty(0)
    rows = encoder.encode_rows(table)[0] if is_weighted else None
    class_count = len(target.classes)
    return (
        new_levels,
        target.classes,
        np.zeros(class_count) if rows is None else sum_weights_by_class(rows, class_count),
    )


def _persist_usable_rows(
    partitions: PartitionedTable, encoder: _PartitionEncoder
) -> tuple[list[Delayed], dict[str, int]]:
    """Encode the partitions and persist them on the workers.

    Return a `StoredRows` task for each partition that has usable rows, and the counts of skipped rows by reason.
    """
    encode_tasks = partitions.map_partitions(
        _encode_partition, tasks.broadcast_value(encoder), name=tasks.SHARD_TASK_PREFIX
    )
    encoded = tasks.persist_balanced(encode_tasks, [row_count for row_count in partitions.row_counts if row_count])
    counts = tasks.compute_tasks(
        [tasks.create_shard_task(_get_row_counts, encoded_partition) for encoded_partition in encoded]
    )
    skipped_counts = dict(sum((Counter(reasons) for _, reasons in counts), Counter[str]()))
    usable_partitions = [
        encoded_partition for encoded_partition, (row_count, _) in zip(encoded, counts, strict=True) if row_count
    ]
    if not usable_partitions:
        reasons = " and ".join(f"{count} {reason}" for reason, count in skipped_counts.items())
        raise NearkinError(f"No rows are left to learn from: there are {reasons}.")
    return tasks.persist_tasks(
        [
            tasks.create_task(_get_rows, encoded_partition, name=tasks.SHARD_TASK_PREFIX)
            for encoded_partition in usable_partitions
        ]
    ), skipped_counts


def _encode_partition(frame: Frame, first_row_id: int, encoder: _PartitionEncoder) -> tuple[StoredRows, dict[str, int]]:
    return encoder.encode_rows(encoder.source.to_table(frame, first_row_id))


def _get_row_counts(encoded: tuple[StoredRows, dict[str, int]]) -> tuple[int, dict[str, int]]:
    """Return the usable row count and the skipped row counts from a result of `_encode_partition`."""
    return len(encoded[0]), encoded[1]


def _get_rows(encoded: tuple[StoredRows, dict[str, int]]) -> StoredRows:
    return encoded[0]

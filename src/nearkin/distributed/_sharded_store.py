"""A `RowStore` whose rows are stored on Dask workers, on which an ordinary `Model` is built."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np
from dask.delayed import Delayed

from nearkin._core.model import Model
from nearkin._core.predictor import NeighborPredictor
from nearkin._core.validation import FixedCalibration
from nearkin._inspection.summary import summarize_model
from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import BoolArray, FloatArray, IntArray, State
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.constraints import Queries
from nearkin._store.duplicate_records import DuplicateRecordRule
from nearkin._store.embedding import Embedding
from nearkin._store.neighbor_index import BatchHandler, RowIndex
from nearkin._store.records import StoredRows, count_rows_by_class
from nearkin._store.repeats import RepeatedLabels, RepeatSets
from nearkin._store.row_lookup import MatchQuery, RowMatcher, RowMatches
from nearkin._store.row_store import RowStore
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._gather import GatheredStore, ShardSet
from nearkin.distributed._shard import GatherRequest, Shard, find_row_indices, merge_rows_by_id

MAX_REPEAT_VALUES = 1 << 24  # array elements in the repeats gathered for one batch


@dataclass(frozen=True)
class ShardTotals:
    """Aggregates over the rows of all the shards."""

    row_counts: list[int]  # the number of rows in each shard
    class_sizes: FloatArray
    extreme_rows: StoredRows  # the rows with the minimum and the maximum target, which flags quote

    @classmethod
    def from_shard_rows(cls, shard_rows: list[Delayed], class_count: int) -> "ShardTotals":
        """Compute the totals on the workers from `shard_rows`, which has one `StoredRows` task for each shard."""
        row_counts, class_sizes, extreme_rows = zip(
            *tasks.compute_tasks(
                [tasks.create_shard_task(_compute_shard_totals, shard, class_count) for shard in shard_rows]
            ),
            strict=True,
        )
        return cls(list(row_counts), np.sum(class_sizes, axis=0), _select_extreme_rows(merge_rows_by_id(extreme_rows)))


@dataclass(eq=False, kw_only=True)
class ShardedStore(RowStore):
    """A store whose rows are sharded across workers.

    `rows` is only a local sample, which supplies the leave-one-out queries for tuning and calibration.
    """

    shard_rows: list[Delayed]  # one `StoredRows` task for each shard
    totals: ShardTotals
    global_statistics: ColumnStatistics
    prebuilt_index: "GatheringIndex | None" = field(default=None, repr=False)  # seeds the index cache

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base_store is not None:  # A variant's settings or groups may differ from those of the index.
            self.prebuilt_index = None
        if self.prebuilt_index is not None:
            self._cache_index(self.prebuilt_index.embedding, self.prebuilt_index.merge_repeats, self.prebuilt_index)

    @property
    def row_count(self) -> int:
        return sum(self.totals.row_counts)

    @cached_property
    def class_sizes(self) -> FloatArray:
        return self.totals.class_sizes

    @cached_property
    def statistics(self) -> ColumnStatistics:
        return self.global_statistics

    def create_template_store(self) -> GatheredStore:
        """Return a small single-threaded store with the global statistics, for `with_gathered_rows` to fill.

        Its only rows are `totals.extreme_rows`.
        """
        return GatheredStore(
            self.schema,
            self.totals.extreme_rows,
            self.class_count,
            self.algorithm,
            n_jobs=1,
            target_bounds=self.target_bounds,
            global_row_count=self.row_count,
            global_class_sizes=self.class_sizes,
            global_statistics=copy(self.statistics),
        )

    def get_shards(self, predictor: NeighborPredictor) -> ShardSet:
        """Return the shards indexed under the embedding of `predictor`, building them if necessary."""
        return cast(GatheringIndex, self.get_index(predictor.embedding, predictor.traits.merges_duplicates)).shards

    def _build_index(self, embedding: Embedding, merge_repeats: bool) -> RowIndex:
        """Persist the shards under `embedding` on the workers, and return an index that gathers from them."""
        sample_store = RowStore(
            self.schema, self.rows, self.class_count, self.algorithm, n_jobs=1, target_bounds=self.target_bounds
        )
        shards = ShardSet.from_shard_rows(self.shard_rows, self.row_count, sample_store, embedding, merge_repeats)
        return GatheringIndex(
            shards, replace(self.create_template_store(), n_jobs=self.n_jobs), embedding, merge_repeats
        )

    def get_unmerged_index(self, embedding: Embedding) -> RowIndex:
        """Return an index in which each unique row is a single row.

        Only the gathered rows must be unmerged, so existing shards that merge repeats are reused.
        """
        index = cast(
            GatheringIndex, self._indexes.get((embedding, True)) or self.get_index(embedding, merge_repeats=False)
        )
        return replace(index, merge_repeats=False)

    def group_by_rule(self, rule: DuplicateRecordRule | RepeatSets | RepeatedLabels) -> Self:
        """Return a variant in which `rule` assigns the groups of the sample and, lazily, of every shard."""
        broadcast_rule = tasks.broadcast_value(rule)
        shard_rows = [
            tasks.create_task(type(rule).assign_groups, broadcast_rule, rows, name=tasks.SHARD_TASK_PREFIX)
            for rows in self.shard_rows
        ]
        totals = replace(self.totals, extreme_rows=rule.assign_groups(self.totals.extreme_rows))
        return replace(super().group_by_rule(rule), shard_rows=shard_rows, totals=totals)

    def get_rows_by_id(self, row_ids: IntArray) -> StoredRows:
        return tasks.compute_tasks([self.create_fetch_task(tasks.create_constant_task(row_ids))])[0]

    def create_fetch_task(self, row_ids: Delayed) -> Delayed:
        """Return a task that computes `get_rows_by_id` for the result of the task `row_ids`."""
        return tasks.create_task(
            _merge_in_requested_order,
            row_ids,
            [tasks.create_shard_task(_take_rows_by_id, rows, row_ids) for rows in self.shard_rows],
        )

    def has_row_ids(self, row_ids: IntArray) -> BoolArray:
        row_ids_task = tasks.create_constant_task(row_ids)
        return np.any(
            tasks.compute_tasks(
                [tasks.create_shard_task(_has_row_ids, rows, row_ids_task) for rows in self.shard_rows]
            ),
            axis=0,
        )

    def find_ids_by_label(self, row_labels: list[str]) -> dict[str, list[int]]:
        ids_by_label: dict[str, list[int]] = {}
        labels_task = tasks.create_constant_task(row_labels)
        for shard_ids_by_label in tasks.compute_tasks(
            [tasks.create_shard_task(StoredRows.find_ids_by_label, rows, labels_task) for rows in self.shard_rows]
        ):
            for label, row_ids in shard_ids_by_label.items():
                ids_by_label.setdefault(label, []).extend(row_ids)
        return ids_by_label

    def iter_rows_by_id(self) -> Iterator[StoredRows]:
        """Fetch and yield one shard's rows at a time. The shards hold ascending ranges of row ids."""
        return (tasks.compute_tasks([rows])[0] for rows in self.shard_rows)

    def may_have_match(self, features: FloatArray) -> bool:
        """Return True, because a sharded store has no check that is cheaper than `match_rows`."""
        return True

    def match_rows(self, match_query: MatchQuery) -> RowMatches:
        return tasks.compute_tasks([self.create_match_task(tasks.create_constant_task(match_query))])[0]

    def create_match_task(self, match_query: Delayed) -> Delayed:
        """Return a task that computes `match_rows` for the result of the task `match_query`.

        With `prebuilt_index`, each shard caches its `RowMatcher`. Otherwise every task builds one.
        """
        shards = self.shard_rows if self.prebuilt_index is None else self.prebuilt_index.shards.persisted_shards
        return tasks.create_task(
            RowMatches.merge_shards,
            [tasks.create_shard_task(_match_shard_rows, shard, match_query) for shard in shards],
        )


@dataclass(frozen=True, eq=False)
class GatheringIndex(RowIndex):
    """An index that gathers each batch's candidate rows from the shards to the caller, and searches them locally."""

    shards: ShardSet
    template_store: GatheredStore
    embedding: Embedding
    merge_repeats: bool

    def search_once(
        self, queries: Queries, query_indices: IntArray, handle_batch: BatchHandler, neighbor_counts: Sequence[int]
    ) -> Iterator[tuple[IntArray, BoolArray]]:
        batch_size = self.shards.compute_batch_size(sum(neighbor_counts), queries.features.shape[1])
        batches = (slice(start, start + batch_size) for start in range(0, len(query_indices), batch_size))
        max_repeats = compute_max_repeats(self.shards, queries.features.shape[1]) if self.merge_repeats else None
        requests = (
            (batch, build_gather_request(queries.take(batch), neighbor_counts, self.template_store, max_repeats))
            for batch in batches
        )
        gather_tasks = (
            (batch, self.shards.gather_rows(tasks.create_constant_task(request))) for batch, request in requests
        )
        for batch, gathered in tasks.iter_prefetched_results(
            gather_tasks, prefetch_count=2 + tasks.count_cluster_threads() // len(self.shards.persisted_shards)
        ):
            index = self.template_store.with_gathered_rows(gathered).get_index(self.embedding, self.merge_repeats)
            yield from index.search_once(queries.take(batch), query_indices[batch], handle_batch, neighbor_counts)


def build_gather_request(
    queries: Queries, neighbor_counts: Sequence[int], template_store: GatheredStore, max_repeats: int | None
) -> GatherRequest:
    """Return a request for the neighbors of `queries`, the rows of `template_store`, and each query's own row.

    A query's own row is needed to subtract it from the vote.
    """
    own_row_ids = queries.constraints.own_row_ids
    row_ids = template_store.rows.row_ids if own_row_ids is None else np.r_[template_store.rows.row_ids, own_row_ids]
    return GatherRequest(queries, neighbor_counts, predictor=None, row_ids=row_ids, max_repeats=max_repeats)


def get_sharded_store(model: Model) -> ShardedStore:
    """Return `model.store`, which must be a `ShardedStore`."""
    assert isinstance(model.store, ShardedStore)
    return model.store


def finalize_sharded_model(model: Model, statistics: ColumnStatistics) -> Model:
    """Return `model` with a fixed calibration and `statistics`, after a fit or a load.

    `shard_rows` is replaced by tasks that read the indexed shards, so that Dask releases the original row tasks and
    does not count their memory twice. The rows with extreme targets are added to the sample.
    """
    store, calibration, index = get_sharded_store(model), model.calibration, cast(GatheringIndex, model.index)
    shard_rows = [tasks.create_shard_task(Shard.get_rows, shard) for shard in index.shards.persisted_shards]
    rows = merge_rows_by_id([store.rows, store.totals.extreme_rows])
    store = replace(
        store,
        rows=rows,
        base_store=None,
        shard_rows=shard_rows,
        global_statistics=copy(statistics),
        prebuilt_index=index,
    )
    return replace(model, store=store, validation=FixedCalibration(calibration))


def summarize_sharded_model(model: Model) -> State:
    """Return the summary of `model`, with its shard count under "shards"."""
    return summarize_model(model) | {"shards": len(get_sharded_store(model).totals.row_counts)}


def compute_max_repeats(shards: ShardSet, column_count: int) -> int:
    """Return the number of repeats that each shard may send for one batch, given MAX_REPEAT_VALUES."""
    return MAX_REPEAT_VALUES // (len(shards.persisted_shards) * (column_count + 8))


def _take_rows_by_id(rows: StoredRows, row_ids: IntArray) -> StoredRows:
    """Return the shard's `rows` that have one of `row_ids`, ignoring the other ids."""
    return rows.take(find_row_indices(rows, row_ids))


def _has_row_ids(rows: StoredRows, row_ids: IntArray) -> BoolArray:
    return np.isin(row_ids, rows.row_ids[find_row_indices(rows, row_ids)])


def _merge_in_requested_order(row_ids: IntArray, parts: list[StoredRows]) -> StoredRows:
    """Merge the shards' `parts`, and return one row for each of `row_ids`, in that order."""
    rows = merge_rows_by_id(parts)
    return rows.take(np.searchsorted(rows.row_ids, row_ids))


def _match_shard_rows(shard: Shard | StoredRows, match_query: MatchQuery) -> RowMatches:
    return (shard.store if isinstance(shard, Shard) else RowMatcher(shard)).match_rows(match_query)


def _compute_shard_totals(rows: StoredRows, class_count: int) -> tuple[int, FloatArray, StoredRows]:
    """Return one shard's row count, class sizes and rows with extreme targets."""
    return len(rows), count_rows_by_class(rows, class_count), _select_extreme_rows(rows)


def _select_extreme_rows(rows: StoredRows) -> StoredRows:
    """Return the rows with the minimum and the maximum target: one row if those are the same."""
    return rows.take(np.unique([rows.targets.argmin(), rows.targets.argmax()]))

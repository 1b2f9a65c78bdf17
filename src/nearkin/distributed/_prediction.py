"""Distributed prediction: Dask tasks that compute the prediction columns for each partition of the queries."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from dask.delayed import Delayed

from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueries, StoredQueryPolicy, build_row_probe, find_stored_queries
from nearkin._core.validation import FixedCalibration
from nearkin._inspection.prediction_columns import PredictionTable, build_prediction_table
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.schema import EncodedTable
from nearkin._serialization import IntArray
from nearkin._store.constraints import NeighborConstraints, Queries
from nearkin._store.overlap import RepeatRates
from nearkin._store.records import NO_GROUP, StoredRows
from nearkin._store.row_lookup import MatchQuery
from nearkin._store.row_store import RowStore
from nearkin._training.refit import ensure_cross_fit
from nearkin.distributed import _tasks as tasks
from nearkin.distributed._gather import GatheredRows, GatheredStore, search_once
from nearkin.distributed._partitions import Frame, PartitionSource
from nearkin.distributed._shard import GatherRequest, find_complete_queries
from nearkin.distributed._sharded_store import (
    ShardedStore,
    build_gather_request,
    compute_max_repeats,
    get_sharded_store,
)

NEIGHBOR_GROWTH_FACTOR = 32


@dataclass(frozen=True)
class _OutputOptions:
    """The interval coverage, and the number of top neighbors to list in the output."""

    coverage: float
    n_neighbors: int


class PartitionPredictor:
    """A factory of prediction tasks, which broadcasts a single-threaded copy of the model to the workers once.

    The copy of a sharded model has a template store, which each task fills with the rows gathered for its queries.
    """

    def __init__(
        self, model: Model, coverage: float, source: PartitionSource, policy: StoredQueryPolicy, n_neighbors: int = 0
    ) -> None:
        model = ensure_cross_fit(model) if policy is StoredQueryPolicy.LEAVE_OUT else model
        self._model, self._source, self._policy = model, source, policy
        self._output_options = _OutputOptions(coverage, n_neighbors)
        if isinstance(model.store, ShardedStore):
            store: RowStore = replace(
                model.store.create_template_store(), global_imputer=replace(model.imputer, n_jobs=1)
            )
        else:
            store = model.store.create_variant(n_jobs=1)
        unfiltered_model = replace(
            model.unfiltered_model, store=store, validation=FixedCalibration(model.unfiltered_model.calibration)
        )
        filtered_model = replace(
            model, store=store, validation=FixedCalibration(model.calibration), source_model=unfiltered_model
        )
        self._worker_model = filtered_model if model.conditions else unfiltered_model
        self._broadcast_model = tasks.broadcast_value(self._worker_model)

    @cached_property
    def _repeat_rates(self) -> Delayed:
        """A persisted task for the `RepeatRates` of the sharded store, estimated from its sample rows."""
        store = get_sharded_store(self._model)
        matches = store.create_match_task(
            tasks.create_constant_task(MatchQuery(store.rows.features, store.rows.targets, None))
        )
        return tasks.persist_tasks(
            [tasks.create_task(RepeatRates.from_matches, matches, store.row_count, store.class_count > 0)]
        )[0]

    @property
    def needs_row_counts(self) -> bool:
        """Whether `create_prediction_task` needs `row_count`, as a sharded model does to split a frame into batches."""
        return isinstance(self._model.store, ShardedStore)

    def predict_empty_frame(self, empty_frame: Frame) -> PredictionTable:
        """Predict `empty_frame` locally, to obtain the names and dtypes of the output columns."""
        return _predict_frame(self._worker_model, self._source, empty_frame, 0, self._output_options, self._policy)

    def create_prediction_task(self, frame: Delayed, first_row_id: int = 0, row_count: int = 0) -> Delayed:
        """Return a task that computes the `PredictionTable` of the partition `frame`.

        `first_row_id` is the partition's offset in its table, for messages. `row_count` is used only by a sharded
        model.
        """
        store = self._model.store
        if not isinstance(store, ShardedStore):
            return tasks.create_task(
                _predict_frame,
                self._broadcast_model,
                self._source,
                frame,
                first_row_id,
                self._output_options,
                self._policy,
            )
        encoded_queries = tasks.create_task(_encode_queries, self._broadcast_model, self._source, frame, first_row_id)
        stored_queries = tasks.create_task(
            StoredQueries.from_matches,
            store.create_match_task(tasks.create_task(_get_match_query, encoded_queries)),
            self._repeat_rates,
            self._policy,
        )
        store = store.with_duplicates_grouped() if self._policy is StoredQueryPolicy.LEAVE_OUT else store
        partition_batch = tasks.create_task(
            _PredictionBatch.from_encoded_queries,
            encoded_queries,
            stored_queries,
            store.create_fetch_task(tasks.create_task(_get_left_out_ids, stored_queries)),
        )
        batch_size = store.get_shards(self._model.predictor).compute_batch_size(
            sum(self._model.predictor.neighbor_counts), len(store.schema.columns)
        )
        batch_count = max(1, -(-row_count // batch_size))
        batches = [
            tasks.create_task(
                _slice_batch,
                partition_batch,
                row_count * batch_index // batch_count,
                row_count * (batch_index + 1) // batch_count,
            )
            for batch_index in range(batch_count)
        ]
        return tasks.create_task(_merge_batch_results, [self._create_batch_task(store, batch) for batch in batches])

    def _create_batch_task(self, store: ShardedStore, batch: Delayed) -> Delayed:
        """Return a task that gathers rows for `batch` and predicts it, giving a `_PredictionBatch` with results.

        A kNN classifier with `tie_break="next"`, or comparables with `id`, chains several rounds with growing neighbor
        counts. Each round predicts the queries whose votes it resolves.
        """
        predictor, shards = self._model.predictor, store.get_shards(self._model.predictor)
        rounds: list[list[int] | None] = [None]  # None lets the shards send as many rows as the vote needs.
        breaks_ties = self._model.class_count and isinstance(predictor, KNNPredictor) and predictor.tie_break == "next"
        if breaks_ties or self._model.uses_query_labels:
            # No shard can tell how many neighbors will break a tie or have k labels, so add rounds up to every row.
            neighbor_counts = [4 * max(predictor.neighbor_counts)]
            while neighbor_counts[-1] <= shards.row_count:
                neighbor_counts.append(neighbor_counts[-1] * NEIGHBOR_GROWTH_FACTOR)
            rounds = [[n_neighbors] * len(predictor.neighbor_counts) for n_neighbors in neighbor_counts]
        max_repeats = compute_max_repeats(shards, len(store.schema.columns))
        for round_counts in rounds:
            gathered = shards.gather_rows(
                tasks.create_task(_build_batch_request, self._broadcast_model, batch, round_counts, max_repeats)
            )
            batch = tasks.create_task(
                _predict_batch,
                self._broadcast_model,
                batch,
                gathered,
                round_counts if rounds[1:] else None,
                self._output_options,
            )
        return batch


@dataclass(frozen=True)
class _PredictionBatch:
    """The pending queries of a batch, and the results of its completed ones."""

    pending: EncodedTable  # the queries that have no prediction yet
    stored_queries: StoredQueries
    constraints: NeighborConstraints
    query_indices: IntArray  # the index of each pending query in its partition
    results: tuple[tuple[IntArray, PredictionTable], ...] = ()  # (query indices, their predictions)

    @classmethod
    def from_encoded_queries(
        cls, encoded_queries: tuple[EncodedTable, MatchQuery], stored_queries: StoredQueries, stored_rows: StoredRows
    ) -> "_PredictionBatch":
        """Return a batch of all the queries, in which each left-out stored row excludes itself and its group.

        `stored_rows` are the rows of the non-negative `stored_queries.left_out_row_ids`, in that order.
        """
        encoded = encoded_queries[0]
        constraints = Queries.from_new_rows(encoded.features, encoded.row_labels).constraints
        if len(stored_rows):
            groups = None if stored_rows.groups is None else np.full(len(stored_queries.left_out_row_ids), NO_GROUP)
            if groups is not None:
                groups[stored_queries.left_out_row_ids >= 0] = stored_rows.groups
            constraints = replace(constraints, excluded_groups=groups, own_row_ids=stored_queries.left_out_row_ids)
        return cls(encoded, stored_queries, constraints, np.arange(len(encoded.features)))

    @property
    def queries(self) -> Queries:
        return Queries(self.pending.features, self.constraints)

    def take(self, indices: IntArray) -> "_PredictionBatch":
        """Return a batch of the pending queries at `indices`, keeping all the existing results."""
        parts = self.pending.take(indices), self.stored_queries.take(indices), self.constraints.take(indices)
        return _PredictionBatch(*parts, self.query_indices[indices], self.results)


def _predict_frame(
    model: Model,
    source: PartitionSource,
    frame: Frame,
    first_row_id: int,
    output_options: _OutputOptions,
    policy: StoredQueryPolicy,
) -> PredictionTable:
    """Encode and predict `frame` with a local `model`, treating stored rows according to `policy`."""
    table = source.to_table(frame, first_row_id)
    encoded = model.schema.encode(table, read_metadata=model.uses_query_labels)
    return build_prediction_table(
        model,
        encoded,
        stored_queries=find_stored_queries(model, table, encoded, policy),
        coverage=output_options.coverage,
        n_neighbors=output_options.n_neighbors,
    )


def _encode_queries(
    model: Model, source: PartitionSource, frame: Frame, first_row_id: int
) -> tuple[EncodedTable, MatchQuery]:
    """Return `frame` encoded by the model's schema, and the `MatchQuery` that looks it up among stored rows."""
    table = source.to_table(frame, first_row_id)
    encoded = model.schema.encode(table)
    return encoded, build_row_probe(model, table, encoded)


def _get_match_query(encoded_queries: tuple[EncodedTable, MatchQuery]) -> MatchQuery:
    return encoded_queries[1]


def _get_left_out_ids(stored_queries: StoredQueries) -> IntArray:
    return stored_queries.left_out_row_ids[stored_queries.left_out_row_ids >= 0]


def _slice_batch(batch: _PredictionBatch, start: int, stop: int) -> _PredictionBatch:
    return batch.take(np.arange(start, stop))


def _build_batch_request(
    model: Model, batch: _PredictionBatch, neighbor_counts: list[int] | None, max_repeats: int
) -> GatherRequest:
    """Return the `GatherRequest` for the pending queries of `batch`, including their imputed completions.

    If `neighbor_counts` is None, the predictor's counts are used, and the shards add any rows that its vote needs.
    """
    assert isinstance(model.store, GatheredStore)
    # A fold's predictor searches only the rows gathered for the main predictor, so gather twice as many.
    neighbor_factor = 2 if model.cross_fit and batch.constraints.extra_neighbor_count else 1
    queries = model.expand_queries(batch.queries)[0].with_conditions(model.conditions)
    request = build_gather_request(
        queries,
        neighbor_counts or [neighbor_factor * n_neighbors for n_neighbors in model.predictor.neighbor_counts],
        model.store,
        max_repeats,
    )
    return request if neighbor_counts else request._replace(predictor=model.predictor)


def _predict_batch(
    template_model: Model,
    batch: _PredictionBatch,
    gathered: GatheredRows,
    neighbor_counts: list[int] | None,
    output_options: _OutputOptions,
) -> _PredictionBatch:
    """Predict from the `gathered` rows, and return `batch` with the predicted queries moved to its results.

    With `neighbor_counts`, only queries whose votes are resolved within that many neighbors are predicted. With None,
    all are.
    """
    assert isinstance(template_model.store, GatheredStore)
    model = replace(template_model, store=template_model.store.with_gathered_rows(gathered))
    is_complete = np.ones(len(batch.query_indices), np.bool_)
    if neighbor_counts:
        queries, query_indices = model.expand_queries(batch.queries)
        has_enough = search_once(
            model.index,
            queries,
            lambda _, neighbor_batch: find_complete_queries(model.predictor, neighbor_batch),
            neighbor_counts,
        )
        is_complete[query_indices[~has_enough]] = False
    completed = batch.take(np.flatnonzero(is_complete))
    result = (
        completed.query_indices,
        build_prediction_table(
            model,
            completed.pending,
            completed.stored_queries,
            coverage=output_options.coverage,
            n_neighbors=output_options.n_neighbors,
        ),
    )
    return replace(batch.take(np.flatnonzero(~is_complete)), results=(*batch.results, result))


def _merge_batch_results(batches: list[_PredictionBatch]) -> PredictionTable:
    """Concatenate the results of `batches` into one table, in the partition's row order."""
    query_indices, tables = zip(*(result for batch in batches for result in batch.results), strict=True)
    frame = pl.concat(table.frame for table in tables)[np.argsort(np.concatenate(query_indices))]
    return PredictionTable(
        frame, sum(table.left_out_count for table in tables), sum(table.unconfirmed_count for table in tables)
    )

"""Prediction of a file's rows in batches of bounded size, for `nearkin predict` and the server's table upload."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import polars as pl

from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueryPolicy, find_stored_queries
from nearkin._inspection.prediction_columns import PredictionTable, build_prediction_table
from nearkin._inspection.reasons import find_rarest_class
from nearkin._inspection.thresholds import DecisionThresholds
from nearkin._io.file_table import FileTable
from nearkin._io.sort import sort_chunks
from nearkin._serialization import FloatArray
from nearkin._table.append import append_columns

MIN_BATCH_ROWS = 1000
MAX_BATCH_VALUES = 2_000_000  # Output values in one batch, unless it has only MIN_BATCH_ROWS rows.


def estimate_output_column_count(model: Model, n_neighbors: int) -> int:
    """Return the approximate number of values computed for each row, with `n_neighbors` neighbors listed."""
    return model.class_count + 10 + 3 * n_neighbors


def predict_batches(
    model: Model,
    tables: Iterable[FileTable],
    *,
    coverage: float,
    policy: StoredQueryPolicy,
    report_notes: Callable[[list[str]], object],
    n_neighbors: int = 0,
    reason_count: int = 0,
    class_index: int | None = None,
    thresholds: DecisionThresholds | None = None,
    ensure_folds: Callable[[Model], Model] | None = None,
) -> Iterator[PredictionTable]:
    """Yield each batch of input rows with its prediction columns appended.

    `tables` are the chunks of one file, at least one. `report_notes` receives their shared notes after the last batch.
    `ensure_folds` is applied to the model before a batch that has stored rows to leave out; omit it if the model
    already has its folds. `reason_count` and `class_index` are as for `build_prediction_table`.
    """
    batch_size = max(MIN_BATCH_ROWS, MAX_BATCH_VALUES // estimate_output_column_count(model, n_neighbors))
    stored_matches = None
    for table in tables:
        for batch in table.iter_chunks(batch_size):
            encoded = model.schema.encode(batch, read_metadata=model.uses_query_labels)
            stored_matches = find_stored_queries(model, batch, encoded, policy, stored_matches)
            if ensure_folds is not None and (stored_matches.left_out_row_ids >= 0).any():
                model = ensure_folds(model)
            result = build_prediction_table(
                model,
                encoded,
                stored_matches,
                coverage,
                n_neighbors,
                reason_count=reason_count,
                class_index=class_index,
            )
            if thresholds is not None:
                result = thresholds.apply_to_predictions(result)
            yield replace(result, frame=append_columns(batch.build_output_frame(), result.frame))
    report_notes(table.notes)


def sort_predictions(
    model: Model, batches: Iterable[PredictionTable], class_index: int | None = None
) -> Iterator[PredictionTable]:
    """Yield the rows of `batches` by descending prediction, with the rows that have none last. Ties keep their order.

    A classifier's rows are sorted by the probability of the class at `class_index`, by default the rarest. The first
    result has the counts of all the batches.
    """
    if class_index is None:
        class_index = model.unfiltered_model.get_cached(find_rarest_class) if model.class_count else 0
    counts = PredictionCounts()

    def iter_keyed_frames() -> Iterator[tuple[pl.DataFrame, FloatArray]]:
        for batch in batches:
            assert batch.values is not None
            counts.add_batch(batch)
            yield batch.frame, batch.values[:, class_index]

    for frame in sort_chunks(iter_keyed_frames()):
        yield PredictionTable(frame, counts.left_out_count, counts.unconfirmed_count)
        counts = PredictionCounts()


@dataclass
class PredictionCounts:
    """Running totals over the batches of one file."""

    row_count: int = 0
    flagged_count: int = 0
    left_out_count: int = 0  # Stored rows, predicted without themselves.
    unconfirmed_count: int = 0  # Other rows with the features of a stored row.

    def add_batch(self, batch: PredictionTable) -> None:
        """Add `batch`, whose last column is the flags, to the totals."""
        self.row_count += batch.frame.height
        self.flagged_count += batch.frame.to_series(-1).count()
        self.left_out_count += batch.left_out_count
        self.unconfirmed_count += batch.unconfirmed_count

    def iter_frames(self, batches: Iterable[PredictionTable]) -> Iterator[pl.DataFrame]:
        """Yield each batch's frame, and add the batch to the totals."""
        for batch in batches:
            self.add_batch(batch)
            yield batch.frame

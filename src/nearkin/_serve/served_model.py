"""The model that is being served, and its reloading when its file changes."""

import gc
import hashlib
import logging
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

import numpy as np
from fastapi import HTTPException

from nearkin._core.filtered_model import apply_filter
from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueryPolicy, find_stored_queries
from nearkin._errors import format_for_cli
from nearkin._inspection.explain import explain_predictions
from nearkin._inspection.summary import summarize_model
from nearkin._persistence.model_file import load_model
from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.lru_cache import LRUCache
from nearkin._schema.describe import describe_column
from nearkin._schema.schema import EncodedTable
from nearkin._serialization import FloatArray, State
from nearkin._store.filtering.filter import Filter
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._text.formatting import format_count
from nearkin._training.refit import ensure_cross_fit

POLL_INTERVAL_SECONDS = 0.5  # between checks of the model file
MAX_SAMPLE_ROWS = 5000
MAX_CACHED_PREDICTIONS = 16

logger = logging.getLogger("nearkin.serve")


@dataclass(eq=False)
class ServedModel:
    """A model with the cached data that requests derive from it.

    Each request uses one instance throughout, so that a reload cannot change its model.
    """

    model: Model
    name: str
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    @classmethod
    def from_file(cls, path: Path, name: str, model_id: str) -> Self:
        """Load the model at `path` and warm it up. `name` is its display name and download file name."""
        served_model = cls(load_model(path), name, model_id)
        served_model.warm_up()
        return served_model

    def build_url(self, path: str, /, **query_params: object) -> str:
        """Return the relative URL of `path` with `query_params`, followed by this model's ID."""
        return f"{path}?{urlencode(query_params | {'model': self.id}, doseq=True)}"

    @cached_property
    def summary(self) -> State:
        return summarize_model(self.model)

    @cached_property
    def column_summaries(self) -> list[State]:
        """The result of `describe_column` for each source column."""
        schema, features = self.model.schema, self.model.rows.features
        return [describe_column(schema.columns[index], features[:, index]) for index in schema.source_indices]

    @cached_property
    def sample_rows(self) -> StoredRows:
        """Up to `MAX_SAMPLE_ROWS` stored rows, evenly spaced in row ID order."""
        return self.model.rows.take(sample_evenly(self.model.store.row_id_lookup.order, MAX_SAMPLE_ROWS))

    @cached_property
    def model_with_folds(self) -> Model:
        """The model with its fold models, which the page and all filters need to predict stored rows out of sample."""
        return ensure_cross_fit(self.model)

    def apply_filter(self, among: Filter | None) -> Model:
        """Return the model restricted by `among`, or the unfiltered model if `among` is None."""
        return self.model if among is None else apply_filter(self.model_with_folds, among)

    def predict_stored_row(self, stored_row: StoredRows) -> FloatArray:
        """Return the out-of-sample prediction for one unmodified stored row, with shape `(n_outputs,)`.

        It is cached by row ID, because every update of the page for that row is compared with it.
        """
        row_id = int(stored_row.row_ids[0])
        return self._prediction_cache.get_or_create(
            row_id,
            lambda: self.model_with_folds.predict_out_of_sample(stored_row.features, stored_row.row_ids).values[0],
        )

    @cached_property
    def _prediction_cache(self) -> LRUCache[int, FloatArray]:
        return LRUCache(MAX_CACHED_PREDICTIONS)

    def warm_up(self) -> None:
        """Build the search indexes, load the kernels and cache the summaries, so that no request waits for them."""
        model, first_row = self.model, self.sample_rows.take(np.arange(1))
        encoded = EncodedTable(model.schema, first_row.features)
        stored_queries = find_stored_queries(
            model, dict.fromkeys(model.schema.input_names), encoded, StoredQueryPolicy.FLAG
        )
        explain_predictions(model, encoded, stored_queries=stored_queries).to_dict()
        # A learned model without fold models would need a refit to apply a filter.
        if model.cross_fit is not None or model.predictor.traits.kind == "classic":
            apply_filter(model, Filter(exclude=first_row.row_ids)).predict(first_row.features)
        _ = self.summary, self.column_summaries


class ModelHolder:
    """A mutable reference to the current `ServedModel`, which is only ever set to a loaded and warmed-up model."""

    def __init__(self) -> None:
        self.current: ServedModel | None = None
        self.is_watching_file = False

    async def get_model(self, model_id: str | None) -> ServedModel:
        """Return the current model. Raises HTTP 409 if `model_id` is given and is not its ID."""
        served_model = self.require_model()
        if model_id and model_id != served_model.id:
            raise HTTPException(
                409, f"{served_model.name} has been replaced since this page was loaded. Reload the page."
            )
        return served_model

    def require_model(self) -> ServedModel:
        """Return the current model, or raise HTTP 503 if there is none."""
        if self.current is None:
            raise HTTPException(503, "There is no model yet. Fit one on the page, or start with: nearkin serve MODEL")
        return self.current

    @contextmanager
    def watch_file(self, path: Path) -> Iterator[None]:
        """Load the model at `path`, and during the block reload it in a background thread whenever the file changes."""
        last_signature, stop_event = _get_file_signature(path), threading.Event()
        self.current, self.is_watching_file = _load_served_file(path), True

        def poll_file() -> None:
            nonlocal last_signature
            while not stop_event.wait(POLL_INTERVAL_SECONDS):
                if (signature := _get_file_signature(path)) != last_signature:
                    last_signature = signature
                    self._reload_model(path)

        threading.Thread(target=poll_file, name="watch", daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()

    def _reload_model(self, path: Path) -> None:
        """Replace the current model with the one at `path`. If loading fails, log a warning and change nothing."""
        try:
            self.current = _load_served_file(path)
        except Exception as error:  # No failure to load the new file may stop the server.
            logger.warning("Still serving the earlier model. %s", format_for_cli(error))
        else:
            logger.info(
                "%s has changed. Now serving its %s.",
                path,
                format_count(self.require_model().model.store.row_count, "row"),
            )
            gc.collect()  # The previous model's arrays are large, and reference cycles may keep them alive.


def _load_served_file(path: Path) -> ServedModel:
    """Load the model at `path`. Its ID is a digest of the file, which is the same after a restart and on a replica."""
    while True:
        signature = _get_file_signature(path)
        served_model = ServedModel.from_file(path, path.name, "")
        with open(path, "rb") as file:
            served_model.id = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        if _get_file_signature(path) == signature:  # Otherwise the digest may be that of another model.
            return served_model


def _get_file_signature(path: Path) -> tuple[int, ...] | None:
    """Return the file's inode, size, mtime and ctime, for detecting changes; None if it cannot be accessed."""
    try:
        file_stat = os.stat(path)
    except OSError:
        return None
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns

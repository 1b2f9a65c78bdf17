"""Recognition of queries that are stored rows, and the policies for predicting them."""

from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np

from nearkin._core.model import Model
from nearkin._errors import NearkinError
from nearkin._schema.schema import EncodedTable
from nearkin._schema.target import Target
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.overlap import RepeatRates, get_repeat_rates, identify_stored_rows
from nearkin._store.row_lookup import MatchQuery, RowMatches
from nearkin._table.fork_safety import call_fork_safe
from nearkin._table.frames import to_table
from nearkin._table.table import Table

MAX_REPEAT_RATE = 0.1  # If this fraction of new rows would match stored features by chance, a match is not reported.


class StoredQueryPolicy(Enum):
    """The treatment of a query that is recognized as a stored row."""

    LEAVE_OUT = auto()  # Exclude the row from its own prediction.
    IN_SAMPLE = auto()  # Let the row be its own neighbor, and flag the prediction.
    FLAG = auto()  # As IN_SAMPLE, but also flag a match of features alone, since `X` seldom has the target.


class StoredQueries(NamedTuple):
    """The stored row that each query matches, by treatment. Each field has shape (n_queries,): a row ID, or -1."""

    left_out_row_ids: IntArray  # The row is excluded from its own prediction.
    in_sample_row_ids: IntArray  # The row may be its own neighbor, and the prediction is flagged.
    # The features match, but the query has no target or label to confirm that it is that row.
    unconfirmed_row_ids: IntArray

    @classmethod
    def create_unmatched(cls, query_count: int) -> Self:
        """Return the result for `query_count` queries that are all new rows."""
        return cls(*np.full((3, query_count), -1))

    @classmethod
    def from_matches(
        cls, matches: RowMatches, repeat_rates: RepeatRates, policy: StoredQueryPolicy, previous: Self | None = None
    ) -> Self:
        """Decide which of `matches` are stored rows rather than chance repeats, and treat them by `policy`.

        `previous` is the result for the preceding chunk of the same table. If most of that chunk was stored rows,
        chance is already ruled out.
        """
        continues_stored_rows = previous is not None and bool(
            2 * np.count_nonzero(np.maximum(previous.left_out_row_ids, previous.in_sample_row_ids) >= 0)
            > len(previous.left_out_row_ids)
        )
        recognized_ids = identify_stored_rows(matches, repeat_rates, continues_stored_rows)
        no_ids = np.full(len(matches[0]), -1)
        is_unconfirmed = ~(matches.has_target | matches.has_label) & (repeat_rates.feature_rate < MAX_REPEAT_RATE)
        unconfirmed_ids = np.where(is_unconfirmed, matches.feature_match_ids, -1)
        if policy is StoredQueryPolicy.LEAVE_OUT:
            return cls(recognized_ids, no_ids, unconfirmed_ids)
        return cls(
            no_ids,
            np.maximum(recognized_ids, unconfirmed_ids) if policy is StoredQueryPolicy.FLAG else recognized_ids,
            no_ids,
        )

    def take(self, selection: np.ndarray) -> Self:
        return type(self)(*(row_ids[selection] for row_ids in self))


def find_stored_queries(
    model: Model, X: object, encoded: EncodedTable, policy: StoredQueryPolicy, previous: StoredQueries | None = None
) -> StoredQueries:
    """Return which rows of `X` are stored rows. `previous` is the result for the preceding chunk of the same table."""
    if not model.store.may_have_match(encoded.features):
        return StoredQueries.create_unmatched(len(encoded.features))
    matches = model.store.match_rows(build_row_probe(model, X, encoded))
    return StoredQueries.from_matches(matches, get_repeat_rates(model.store), policy, previous)


def build_row_probe(model: Model, X: object, encoded: EncodedTable) -> MatchQuery:
    """Return the features, targets and row labels of `X`, for matching against the stored rows.

    `encoded` is `X` under the model's schema. The targets are NaN if `X` has no readable target column.
    """
    targets = np.full(len(encoded.features), np.nan)
    if (
        to_table(X).find_column_index(model.target.name) is not None
        and model.target.name not in model.schema.input_names
    ):
        with suppress(NearkinError):  # The target is not an input, so an unreadable target column is not an error.
            is_table = isinstance(X, Table)
            targets = _read_targets(model.target, X) if is_table else call_fork_safe(_read_targets, model.target, X)
    row_labels = (
        encoded.row_labels
        if encoded.row_labels is not None or model.schema.id_column is None
        else model.schema.encode(X).row_labels
    )
    return MatchQuery(encoded.features, targets, row_labels)


def _read_targets(target: Target, X: object) -> FloatArray:
    """Return the target column of the table `X`, encoded by `target`."""
    return target.encode(to_table(X).get_column(target.name))[1]

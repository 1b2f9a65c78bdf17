"""Handling of query rows that are also stored in the model, and the `--in-sample` option."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin._text.formatting import format_count

if TYPE_CHECKING:
    from nearkin._core.model import Model
    from nearkin._core.stored_queries import StoredQueries, StoredQueryPolicy
    from nearkin._schema.schema import EncodedTable
    from nearkin._table.table import Table

InSampleOption = Annotated[bool, Option("--in-sample", help="Let rows that the model holds answer for themselves.")]


def get_stored_row_policy(in_sample: bool) -> "StoredQueryPolicy":
    """Return the policy for queries that are stored rows: `IN_SAMPLE` if `in_sample`, and otherwise `LEAVE_OUT`."""
    from nearkin._core.stored_queries import StoredQueryPolicy

    return StoredQueryPolicy.IN_SAMPLE if in_sample else StoredQueryPolicy.LEAVE_OUT


def ensure_folds(model: "Model") -> "Model":
    """Return `ensure_cross_fit(model)`, importing the slow training modules only if the model has no fold models."""
    if model.cross_fit is not None:
        return model
    from nearkin._training.refit import ensure_cross_fit

    return ensure_cross_fit(model)


def match_stored_queries(
    model: "Model", table: "Table", encoded: "EncodedTable", in_sample: bool
) -> tuple["Model", "StoredQueries"]:
    """Find which rows of `table` are stored in `model`, and return the model with those matches.

    `encoded` is the encoding of `table`. If any row is to be left out of its own prediction, the returned model has its
    fold models.
    """
    from nearkin._core.stored_queries import find_stored_queries

    stored_queries = find_stored_queries(model, table, encoded, get_stored_row_policy(in_sample))
    return ensure_folds(model) if (stored_queries.left_out_row_ids >= 0).any() else model, stored_queries


def iter_stored_row_notes(model: "Model", left_out_count: int, unconfirmed_count: int) -> Iterator[str]:
    """Yield a note for each of the two counts that is not zero.

    `left_out_count` queries were recognised as stored rows and left out of their own predictions. `unconfirmed_count`
    queries have a stored row's features, but no ID or target to confirm the match.
    """
    if left_out_count:
        rows_phrase, pronoun = (
            ("this row", "It")
            if left_out_count == 1
            else (f"{format_count(left_out_count, 'row')} of this table", "Each")
        )
        yield (
            f"The model holds {rows_phrase}. {pronoun} was predicted as a new row would be: "
            "without itself, its copies or its group. To let such rows answer for themselves, give --in-sample."
        )
    if unconfirmed_count:
        yield (
            f"The model holds rows with the very features of {format_count(unconfirmed_count, 'row')} here. "
            "If they are the same rows, they have answered for themselves. "
            f"Add the column {model.schema.id_column or model.target.name!r}, "
            "and they will be recognised and left out of their own answers."
        )

"""Columns prepared for record linkage: normalized text, plus numbers if most cells parse.

Malformed cells never raise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from nearkin._errors import NearkinError
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.column import Column
from nearkin._schema.types import Date, Number
from nearkin._search.duplicates import compute_row_hashes
from nearkin._serialization import FloatArray, IntArray
from nearkin._table.parsing.labels import get_missing_tokens
from nearkin._table.table import RawColumn
from nearkin._table.values import is_integer_valued
from nearkin._unsupervised.linkage.text import normalize_texts

_MAX_EXACT_INTEGER = 2**53
_MIN_ROW_NUMBERS = 3


@dataclass(frozen=True)
class LinkageField:
    """One column of one table, or of two tables stacked."""

    name: str
    codes: IntArray  # (n_rows,) index into `texts`, or -1 for a missing cell
    texts: pl.Series  # the distinct values, sorted
    # Parallel to `texts` for a number or date column, with NaN for a malformed value; None for a text column.
    numeric_values: FloatArray | None

    @classmethod
    def from_raw_columns(cls, name: str, parts: Sequence[RawColumn], may_be_numeric: bool = True) -> Self:
        """Build a field from `parts`, the same column of each table, concatenated.

        With `may_be_numeric`, it is numeric if every part mostly parses as numbers, or every part as dates.
        """
        parts = [
            part if part.vectors is None else replace(part, values_override=_hash_vectors(part.vectors))
            for part in parts
        ]
        numeric_types = (Number, Date) if may_be_numeric else ()
        parsed = ((column_type, [_parse_numbers(part, column_type) for part in parts]) for column_type in numeric_types)
        for column_type, arrays in parsed:
            if len(valid_arrays := [array for array in arrays if array is not None]) == len(parts):
                return cls._from_numbers(
                    name, parts, column_type, np.concatenate(valid_arrays) + 0.0
                )  # -0.0 becomes 0.0
        texts = normalize_texts(pl.concat(map(_read_texts, parts)))
        codes, representatives = _rank_values(texts.str.replace_all(" ", "", literal=True))
        return cls(name, codes, texts.gather(representatives), numeric_values=None)

    @classmethod
    def _from_numbers(
        cls, name: str, parts: Sequence[RawColumn], column_type: type[Column], numbers: FloatArray
    ) -> Self:
        """Build a numeric field from `numbers`, the concatenated `parts` parsed as `column_type` (NaN if unparsed).

        Each number gets one canonical text, so that a malformed cell with the same digits gets the same code.
        """
        codes, representatives = _rank_values(pl.Series(numbers, nan_to_null=True))
        distinct_values = numbers[representatives]
        if column_type.is_date and is_integer_valued(distinct_values):
            texts = pl.Series(distinct_values).cast(pl.Int32).cast(pl.Date).dt.to_string("%Y%m%d")
        else:
            texts = pl.Series(distinct_values).cast(pl.String).str.strip_suffix(".0")
        if len(unparsed_indices := np.flatnonzero(codes < 0)):
            malformed = pl.concat(_read_texts(part, is_numeric=True) for part in parts).gather(unparsed_indices)
            malformed = normalize_texts(malformed).str.replace_all(" ", "", literal=True)
            texts = pl.concat([texts, malformed.drop_nulls().sort()]).unique(maintain_order=True)
            indices = malformed.replace_strict(texts, np.arange(len(texts)), default=-1, return_dtype=pl.Int64)
            codes[unparsed_indices] = indices.to_numpy()
        return cls(name, codes, texts, np.append(distinct_values, np.full(len(texts) - len(distinct_values), np.nan)))

    def take(self, row_indices: IntArray) -> Self:
        """Return the field for `row_indices`, with the same distinct values."""
        return replace(self, codes=self.codes[row_indices])

    def is_row_number(self) -> bool:
        """Return whether the values are all distinct integers that cover at least half of their range."""
        numbers = self.numeric_values
        if numbers is None or len(numbers) < max(len(self.codes), _MIN_ROW_NUMBERS) or not is_integer_valued(numbers):
            return False
        return bool(np.ptp(numbers) < 2 * len(numbers))

    def count_values(self) -> IntArray:
        """Return the number of rows with each distinct value."""
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    @cached_property
    def has_repeats(self) -> bool:
        """Whether any value occurs in more than one row."""
        return bool(self.count_values().max(initial=0) > 1)

    @cached_property
    def entropy(self) -> float:
        """The collision entropy in nats: -log of the probability that two rows are equal, at most log(n_rows + 1)."""
        counts = self.count_values()
        return -float(
            np.log(max(float(counts @ (counts - 1)) / max(int(counts.sum()), 1) ** 2, 1 / (len(self.codes) + 1)))
        )


def _rank_values(values: pl.Series) -> tuple[IntArray, IntArray]:
    """Return each value's zero-based dense rank (-1 for null), and the index of one row with each rank."""
    codes = values.rank("dense").fill_null(0).to_numpy().astype(np.int64) - 1
    representatives = np.empty(codes.max(initial=-1) + 2, np.int64)
    representatives[codes] = np.arange(len(codes))
    return codes, representatives[:-1]


def _hash_vectors(vectors: FloatArray) -> pl.Series:
    """Return a hash string for each vector (null if missing), since vectors are compared only for equality."""
    codes = "v" + pl.Series(compute_row_hashes(vectors)).cast(pl.String)
    return codes.set(pl.Series(np.isnan(vectors[:, 0])), None)


def _read_texts(raw_column: RawColumn, is_numeric: bool = False) -> pl.Series:
    """Return the cells as strings, with null for missing cells.

    With `is_numeric`, more tokens count as missing, and a typed column is all null because it has no malformed cells.
    """
    if raw_column.is_text:
        texts = raw_column.values.alias("")
    elif is_numeric:
        return pl.repeat(None, raw_column.table.row_count, dtype=pl.String, eager=True)
    else:
        distinct_values, codes = raw_column.factorized
        texts = pl.Series(distinct_values, dtype=pl.String).gather(codes)
    missing_tokens = get_missing_tokens(raw_column, among_values=is_numeric) | {"na"}
    return texts.set(texts.str.strip_chars().str.to_lowercase().is_in(list(missing_tokens)), None)


def _parse_numbers(raw_column: RawColumn, column_type: type[Column]) -> FloatArray | None:
    """Return the cells encoded as `column_type`, with NaN for malformed ones.

    Returns None if most cells are not of that type, parsing fails, or a value is too large for an exact float.
    """
    sample = raw_column.sample
    if raw_column.is_declared_categorical or (
        raw_column.is_text and 2 * sample.values.str.contains(r"\d").sum() < sample.values.count()
    ):
        return None
    # For example, dates in an ambiguous order, which still compare well as text.
    try:
        if raw_column.date_format:
            if not column_type.is_date:
                return None
        elif 2 * np.count_nonzero(column_type.find_invalid_cells(sample)) > (
            sample.values.count() if raw_column.is_text else 0
        ):
            return None
        numbers = column_type(raw_column.name).fit(raw_column)[1]
    except NearkinError:
        return None
    # A float would drop the last digits of a long code.
    return None if np.fmax.reduce(np.abs(numbers), initial=0) >= _MAX_EXACT_INTEGER else numbers

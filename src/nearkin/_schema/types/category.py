"""The unordered and ordered categorical column types. Labels are never parsed as numbers."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nearkin._schema.column import Column
from nearkin._table.parsing.labels import (
    encode_labels,
    find_levels,
    to_case_sensitive_key,
    to_label_key,
    to_type_insensitive_key,
)
from nearkin._table.table import RawColumn

if TYPE_CHECKING:
    import polars as pl

MAX_DESCRIBED_LEVELS = 20


@dataclass(frozen=True)
class _CategoricalColumn(Column):
    """The base class of columns whose encoded values are indices into `levels`."""

    drops_zeros: bool = False  # True in older model files, whose levels were built by reading the label 1,000 as 1.
    keeps_case: bool = False  # Whether mW and MW are distinct labels. False in model files before format 4.

    is_categorical = True
    has_levels = True
    is_numeric = False

    def to_series(self, feature_values: np.ndarray) -> "pl.Series":
        import polars as pl

        return pl.Series(self.levels, dtype=pl.String).gather(
            pl.Series(feature_values, nan_to_null=True).cast(pl.UInt32)
        )

    def describe_values(self, known_values: np.ndarray) -> dict[str, Any]:
        """Return the count of levels in use, and the most frequent levels (the lowest, if they are ordered)."""
        counts = np.bincount(known_values.astype(np.int64), minlength=len(self.levels))
        order = np.argsort(-counts, kind="stable") if self.is_unordered else np.arange(len(counts))
        order = order[counts[order] > 0]
        return {"level_count": len(order), "levels": self.decode(order[:MAX_DESCRIBED_LEVELS])}

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"drops_zeros": self.drops_zeros, "keeps_case": self.keeps_case}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(
            super().from_state(state),
            drops_zeros=state.get("drops_zeros", True),
            keeps_case=state.get("keeps_case", False),
        )

    def _encode_labels(self, raw_column: RawColumn) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return each row's float code (NaN if missing), and `levels` with any unseen labels appended."""
        fallback_key = _strip_zero_fraction if self.drops_zeros else to_type_insensitive_key
        return encode_labels(
            raw_column, self.levels, fallback_key, to_case_sensitive_key if self.keeps_case else to_label_key
        )

    def _decode_value(self, value: float) -> str:
        return self.levels[int(value)]


@dataclass(frozen=True)
class Category(_CategoricalColumn):
    """An unordered category. Two values differ by 0 if they are equal, and otherwise by 1."""

    type_name = "category"
    distance_term = "category"
    accepts_new_levels = True
    has_range = False

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        return replace(
            self, levels=find_levels(raw_column, exact=raw_column.is_declared_categorical), keeps_case=True
        ).encode(raw_column)

    def encode(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        codes, levels = self._encode_labels(raw_column)
        return (self if len(levels) == len(self.levels) else replace(self, levels=levels)), codes


@dataclass(frozen=True)
class Ordered(_CategoricalColumn):
    """An ordered category, encoded by rank. A label that was not seen at fit has no rank and is encoded as NaN."""

    type_name = "ordered"

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        levels = dict.fromkeys(" ".join(level.split()) for level in raw_column.factorized[0] if level.strip())
        return replace(self, levels=tuple(levels), keeps_case=True).encode(raw_column)

    def encode(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        codes, _ = self._encode_labels(raw_column)
        return self, np.where(codes < len(self.levels), codes, np.nan)

    def find_unseen_labels(self, raw_column: RawColumn) -> dict[int, str]:
        codes, levels = self._encode_labels(raw_column)
        return {row: levels[int(codes[row])] for row in np.flatnonzero(codes >= len(self.levels)).tolist()}


def _strip_zero_fraction(label: str) -> str:
    """Return the type-insensitive key of `label`, after removing a ",000" or ".000" that follows an integer."""
    integer_part = label.strip()[:-4]
    return to_type_insensitive_key(
        integer_part if integer_part.lstrip("-").isdigit() and label.strip()[-4:] in (",000", ".000") else label
    )

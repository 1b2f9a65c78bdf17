"""The vector column type, whose cells are equally long lists of numbers, such as embeddings."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._errors import NearkinError
from nearkin._schema.column import Column
from nearkin._table.table import RawColumn


@dataclass(frozen=True)
class VectorColumn(Column):
    """A vector feature, whose axis columns hold the components. Its own value repeats the first one, for display."""

    dimension_count: int = 0

    type_name = "vector"
    has_range = False
    is_numeric = False
    is_vector = True

    @property
    def span_length(self) -> int:  # type: ignore[override]
        return 1 + self.dimension_count

    @property
    def is_linear(self) -> bool:
        return False

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        assert raw_column.vectors is not None
        return replace(self, dimension_count=raw_column.vectors.shape[1]).encode(raw_column)

    def encode(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        return self, self._read_vectors(raw_column)[:, 0]

    def encode_axes(self, raw_column: RawColumn, feature_values: np.ndarray) -> np.ndarray:
        return self._read_vectors(raw_column)

    def describe_values(self, known_values: np.ndarray) -> dict[str, Any]:
        return {"size": self.dimension_count}

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"size": self.dimension_count}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(super().from_state(state), dimension_count=state["size"])

    def is_valid(self) -> bool:
        return super().is_valid() and type(self.dimension_count) is int and self.dimension_count > 0

    def _read_vectors(self, raw_column: RawColumn) -> np.ndarray:
        """Return the vectors, shape (n_rows, dimension_count), with a row of NaN for a missing vector.

        Raises NearkinError for a scalar cell, a wrong length, or an infinite or partly missing vector.
        """
        table, expected = raw_column.table, f"a list of {self.dimension_count} numbers"
        if (vectors := raw_column.vectors) is None:
            if (
                is_invalid := np.array(list(map(bool, raw_column.factorized[0])), np.bool_)[raw_column.factorized[1]]
            ).any():
                advice = "In a dict of columns, put one row's vector in a list of its own."
                raise NearkinError(raw_column.build_message(is_invalid, f"is not {expected}. {advice}"))
            return np.full((table.row_count, self.dimension_count), np.nan)
        if vectors.shape[1] != self.dimension_count:
            raise NearkinError(
                f"Column {self.name!r} must hold {expected} in each row, not of {vectors.shape[1]}.", column=self.name
            )
        if (is_invalid := ~np.isfinite(vectors).all(axis=1) & ~np.isnan(vectors).all(axis=1)).any():
            problem = "the vector has a missing or infinite number. Correct it, or leave the whole vector missing."
            row_index = int(is_invalid.argmax())
            message = f"{table.format_location(row_index)}, column {self.name!r}: {problem}"
            raise NearkinError(message, row=table.row_offset + row_index, column=self.name)
        return vectors

    def _decode_value(self, value: float) -> str:
        return f"[{value:.6g}, ...]"

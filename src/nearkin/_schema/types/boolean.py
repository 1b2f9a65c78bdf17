"""The boolean column type."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nearkin._schema.column import Column
from nearkin._table.parsing.labels import get_missing_tokens
from nearkin._table.table import RawColumn, normalize_text
from nearkin._table.values import CellType

if TYPE_CHECKING:
    import polars as pl

_INFERRED_WORDS = {"true": 1.0, "false": 0.0}
# Spellings accepted once a column is known to be boolean.
_ACCEPTED_WORDS = _INFERRED_WORDS | {
    "yes": 1.0,
    "no": 0.0,
    "1": 1.0,
    "0": 0.0,
    "1.0": 1.0,
    "0.0": 0.0,
}


@dataclass(frozen=True)
class Boolean(Column):
    """A column of true and false, encoded as 1 and 0."""

    type_name = "boolean"
    value_description = "true or false"
    distance_term = "category"
    is_categorical = True
    has_range = False
    is_numeric = False
    native_cell_types = (CellType.BOOLEAN,)

    @classmethod
    def may_be_category_notation(cls, raw_column: RawColumn) -> bool:
        return True

    def to_series(self, feature_values: np.ndarray) -> "pl.Series":
        import polars as pl

        return pl.Series(feature_values, nan_to_null=True).cast(pl.Boolean)

    @classmethod
    def _find_invalid_text(cls, raw_text: RawColumn) -> np.ndarray:
        return _map_words(raw_text, _INFERRED_WORDS) < 0

    def _parse_text(self, raw_text: RawColumn) -> np.ndarray:
        values = _map_words(raw_text, _ACCEPTED_WORDS)
        raw_text.reject_cells(values < 0, "is neither true nor false.")
        return np.where(values < 0, np.nan, values)

    def _convert_typed(self, raw_column: RawColumn) -> np.ndarray | None:
        return (
            self._parse_text(raw_column)
            if raw_column.cell_type is CellType.NUMBER
            else super()._convert_typed(raw_column)
        )

    def _decode_value(self, value: float) -> bool:
        return bool(value)


def _map_words(raw_column: RawColumn, words: dict[str, float]) -> np.ndarray:
    """Return each cell's value in `words`, with NaN for a missing cell and -1 for any other text."""
    texts, codes = raw_column.factorized
    words = words | dict.fromkeys(get_missing_tokens(raw_column), np.nan)
    return np.array([words.get(normalize_text(text), -1) for text in texts], dtype=np.float64)[codes]

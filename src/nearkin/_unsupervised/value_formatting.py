"""Formatting of imputed values like the existing cells of their column."""

import re
from dataclasses import dataclass
from datetime import date, timedelta
from numbers import Real
from typing import Any, Self

import numpy as np

from nearkin._schema.column import Column
from nearkin._schema.types import Number
from nearkin._serialization import FloatArray
from nearkin._store.records import sample_evenly
from nearkin._table.values import is_integer_valued
from nearkin._unsupervised.containers import get_cells

_MAX_EXAMPLES = 20_000  # Per non-categorical column. A categorical column has an example for every level.
_FORMAT_SAMPLE_SIZE = 200
_NUMBER_PATTERN = re.compile(r"(?P<prefix>[^\d.,()+\-]*)-?(?P<digits>[\d.,' ]*\d)(?P<suffix>[^\d()]*)")


@dataclass(frozen=True)
class _NumberFormatter:
    """A number format with a prefix, suffix and separators, as in $1,200.50 or 3,5 kg."""

    prefix: str
    suffix: str
    decimal_mark: str
    thousands_separator: str
    decimal_count: int
    factor: float  # 100 for a percentage

    @classmethod
    def from_examples(cls, texts: list[str], values: FloatArray, decimal_mark: str) -> Self | None:
        """Infer the format of `texts`, whose parsed numbers are `values`.

        Returns None if no text looks like a number, or if the format does not reproduce `values`.
        """
        matches = [_NUMBER_PATTERN.fullmatch(text.strip()) for text in texts]
        if not (valid_matches := [match for match in matches if match]):
            return None
        prefix, suffix = valid_matches[-1]["prefix"], valid_matches[-1]["suffix"]
        split_digits = [match["digits"].partition(decimal_mark) for match in valid_matches]
        thousands_separator = next(
            (character for integer_part, _, _ in split_digits for character in integer_part if not character.isdigit()),
            "",
        )
        factor = 100.0 if "%" in suffix else 1.0
        formatter = cls(
            prefix,
            suffix,
            decimal_mark,
            thousands_separator,
            decimal_count=max(len(fraction) for _, _, fraction in split_digits),
            factor=factor,
        )
        for match, value in zip(matches, values.tolist(), strict=True):
            plain_digits = match and re.sub(
                r"[^\d.]", "", match["digits"].replace(thousands_separator or "_", "").replace(decimal_mark, ".")
            )
            if plain_digits and (
                plain_digits.count(".") > 1 or not np.isclose(float(plain_digits), abs(value) * factor)
            ):
                return None
        return formatter

    def __call__(self, value: float) -> str:
        """Format `value`, scaled by `factor` and rounded to `decimal_count` decimals."""
        rounded = round(value * self.factor, self.decimal_count)
        digits = f"{abs(rounded):,.{self.decimal_count}f}".translate(
            {ord(","): self.thousands_separator, ord("."): self.decimal_mark}
        )
        return f"{'-' * (rounded < 0)}{self.prefix}{digits}{self.suffix}"


@dataclass(frozen=True)
class CellFormatter:
    """Converts encoded values to cells in the user's format, using examples of the column's original cells."""

    column: Column
    values: FloatArray  # Distinct encoded values, ascending; `examples` has the original cell for each.
    examples: list[Any]

    @classmethod
    def from_column(cls, X: Any, column_index: int, column: Column, feature_values: FloatArray) -> Self:
        """Collect examples from column `column_index` of the user's table `X`, whose encoding is `feature_values`."""
        known_indices = np.flatnonzero(~np.isnan(feature_values))
        row_indices = known_indices[np.unique(feature_values[known_indices], return_index=True)[1]]
        row_indices = row_indices if column.is_categorical else sample_evenly(row_indices, _MAX_EXAMPLES)
        return cls(column, feature_values[row_indices], get_cells(X, column_index, row_indices))

    def __call__(self, values: FloatArray) -> list[Any]:
        """Convert encoded `values` to cells.

        Numbers and whole days are converted directly if their format is recognized. Any other value becomes the nearest
        example, whose format is known to be valid.
        """
        first_example, column = self.examples[0], self.column
        if column.is_numeric and isinstance(first_example, Real):
            return values.tolist()
        if column.is_numeric and (formatter := self._infer_number_formatter()):
            return list(map(formatter, values.tolist()))
        if column.is_date and is_integer_valued(self.values):
            if isinstance(first_example, date):
                return [first_example + timedelta(round(value - self.values[0])) for value in values.tolist()]
            if first_example == column.decode(self.values[:1])[0]:
                return column.decode(np.rint(values))
        nearest_indices = np.searchsorted(self.values[:-1] / 2 + self.values[1:] / 2, values)
        return [self.examples[index] for index in nearest_indices.tolist()]

    def _infer_number_formatter(self) -> _NumberFormatter | None:
        """Return the number format of a sample of the examples, or None if they are not all text or have none."""
        sample_indices = sample_evenly(np.arange(len(self.values)), _FORMAT_SAMPLE_SIZE)
        texts = [self.examples[index] for index in sample_indices]
        if not all(isinstance(text, str) for text in texts):
            return None
        decimal_mark = self.column.decimal if isinstance(self.column, Number) else "."
        return _NumberFormatter.from_examples(texts, self.values[sample_indices], decimal_mark)

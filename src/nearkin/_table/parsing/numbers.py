"""Parsing of formatted numbers: 1,234.5 and 1.234,5, $12, 45%, (300), 120 sq ft, €1.2M."""

import re
from dataclasses import dataclass

import numpy as np
import polars as pl

from nearkin._errors import NearkinError
from nearkin._runtime.cached_property import cached_property
from nearkin._table.advice import build_choice_advice, build_correction_advice
from nearkin._table.parsing.labels import compute_present_mask, get_missing_tokens
from nearkin._table.table import SAMPLE_SIZE, RawColumn, normalize_text
from nearkin._table.values import MAX_SHORT_COLUMN_ROWS, is_integer_valued

CURRENCY_PATTERN = r"[A-Z]{0,3}\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|SEK|NOK|DKK|PLN|kr\.?|zł|Kč|Rs\.?"
_SYMBOL = rf"(?:^[(+\u2212\s-]*|[0-9][.,]?\s*[kKMBm]?\s*)({CURRENCY_PATTERN}|%)(?:\PL|$)"
_CURRENCY_ALIASES = {
    "USD": "$",
    "US$": "$",
    "EUR": "€",
    "GBP": "£",
    "JPY": "¥",
    "INR": "₹",
    "PLN": "zł",
    "kr.": "kr",
    "Rs.": "Rs",
}
_UNIT = r"(?:[\pL°\x22]|\p{Sc}?\s?/\s?)(?:[\pL²³°.^ ]|/[0-9]*){0,15}[23]?"  # mm, sq ft, m², €/m2, /mo, l/100km
_PREFIX = rf"^[(+\u2212\s-]*(?:{CURRENCY_PATTERN})?[^\pL]*"
_NUMBER_START = rf"{_PREFIX}([0-9-]|(?i:inf))"
_SUFFIX = rf"{_PREFIX}[0-9]\s*({_UNIT})?$"
_NON_UNIT_SUFFIX = r"^(?i:[eq][23]|[ap]\.?m\.?)$"  # 1e3 is a number, 2024Q2 a date and 5 pm a time.
_SUFFIX_EXPONENTS = {"k": 3, "K": 3, "M": 6, "B": 9}
# These need a currency: without one, 5m is five meters.
_CURRENCY_SUFFIX_EXPONENTS = _SUFFIX_EXPONENTS | {
    "m": 6,
    "mn": 6,
    "b": 9,
    "bn": 9,
}
_SPACE_GROUPED = r"^[+-]?[0-9]{1,3}([\s'\u2019][0-9]{3})+([.,][0-9]*)?$"
# The dot in 1.234 may be a decimal mark or a thousands separator. In 0.234, 1.23 or 1234.567 it is a decimal mark.
_AMBIGUOUS_NUMBER = r"[+-]?(?:[0-9]{1,3}|[1-9][0-9]{0,2}\.[0-9]{3})"
_AMBIGUOUS_CELL, _ALL_AMBIGUOUS = rf"^\s*{_AMBIGUOUS_NUMBER}\s*$", re.compile(f"(?:{_AMBIGUOUS_NUMBER} )+")
_PLAIN_NUMBERS = re.compile(r"(?:(?!-0 )-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})? )++")
# Non-breaking spaces, and the full-width signs and digits of East Asian keyboards.
_ASCII_EQUIVALENTS = {"\xa0": " ", "\u202f": " "} | {chr(ord(char) + 0xFEE0): char for char in "%+,-.0123456789"}
_OTHER_MARK = {".": ",", ",": "."}


def _build_digits_pattern(decimal: str) -> str:
    """Return a regex for an unsigned number with the decimal mark `decimal` and optional digit grouping."""
    point, separator = f"[{decimal}]", f"[{_OTHER_MARK[decimal]}]"
    # Groups of three digits, or Indian grouping such as 12,34,567.
    grouped = f"[1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+|[1-9][0-9]?({separator}[0-9]{{2}})+{separator}[0-9]{{3}}"
    return f"(({grouped}|[0-9]+)({point}[0-9]*)?|{point}[0-9]+)"


def _build_number_pattern(decimal: str) -> str:
    """Return an anchored regex for infinity or a number with the mark `decimal`, and optional sign and exponent."""
    return f"^[+-]?{_build_digits_pattern(decimal)}([eE][+-]?[0-9]+)?$|^[+-]?(?i:inf|infinity)$"


@dataclass(frozen=True)
class _UniformNumbers:
    """The result of the fast path for a column whose numbers all have one format."""

    values: np.ndarray
    decimal_mark: str | None  # None if no cell contains a decimal mark.
    sample_parser: "NumberParser"


class NumberParser:
    """A lazy parser of a text column as numbers, which also detects its unit, currency and decimal mark.

    The fast paths are `unformatted_values` and `_uniform_numbers`. The general path, `_parsed_texts`, parses each
    unique text once.
    """

    def __init__(self, raw_column: RawColumn, unit: str | None = None) -> None:
        """Set up the parser. `unit` is the suffix allowed after each number: "" for none, or None to infer it."""
        self.raw_column, self._unit = raw_column, unit
        self.text = raw_column.values
        self.missing_tokens = get_missing_tokens(raw_column)

    @property
    def invalid_mask(self) -> np.ndarray:
        """Boolean mask, shape `(n_rows,)`, of the cells that are neither a number nor a missing value."""
        if self.unformatted_values is not None or self._uniform_numbers:
            return np.zeros(len(self.text), dtype=bool)
        # Skip the slow general path for labels such as B-12.
        if self._has_affixes and not self._unique_texts.str.contains(_NUMBER_START).any():
            return compute_present_mask(self.raw_column)
        return self._evaluate_per_row(~pl.col("missing") & ~pl.col(".") & ~pl.col(","))

    @cached_property
    def unit(self) -> str:
        """The unit passed to the constructor, or else the most frequent suffix, such as "sq ft". Empty if none."""
        if self._unit is not None or self.unformatted_values is not None:
            return self._unit or ""
        if self._uniform_numbers:
            return self._uniform_numbers.sample_parser.unit
        if not self._has_affixes or self._suffixes.is_empty() or self._has_magnitude_suffixes:
            return ""
        modal_suffix = _find_weighted_mode(
            self._suffixes, self.raw_column.value_counts[self._unique_texts.str.contains(_SUFFIX).to_numpy()]
        )
        return "" if pl.Series([modal_suffix]).str.contains(_NON_UNIT_SUFFIX)[0] else modal_suffix

    @cached_property
    def symbol(self) -> str:
        """The most frequent currency symbol or "%" in the column. Empty if there is none."""
        if self.unformatted_values is not None:
            return ""
        if self._uniform_numbers:
            return self._uniform_numbers.sample_parser.symbol
        return _find_weighted_mode(self._parsed_texts["symbol"], self.raw_column.value_counts)

    @property
    def has_percentages(self) -> bool:
        return self.symbol == "%"

    def has_zero_padded_codes(self) -> bool:
        """Return whether the column has no fractions and has a zero-padded code, such as the postcode 01067.

        A code needs at least three digits, since two may be a month or an hour.
        """
        if self._short_column_values is not None or (
            self.integers is None and self.text.head(50).str.contains("[.,][0-9]").any()
        ):
            return False
        text = (
            self.text
            if self.integers is not None or self.unformatted_values is not None or self._uniform_numbers
            else self._unique_texts
        )
        padded = text.filter(text.str.starts_with("0"))
        return bool(padded.str.contains("^[0-9]{3,}$").any()) and not text.str.contains("[.,][0-9]").any()

    def find_proven_marks(self) -> set[str]:
        """Return the decimal marks for which the column has evidence, such as a cell that parses with only one."""
        if self.unformatted_values is not None:
            return {"."} if self.text.str.contains(r"\.[0-9]").any() else set()
        if self._uniform_numbers:
            return set(self._uniform_numbers.decimal_mark or ())
        if self.invalid_mask.mean() > 0.5:
            return set()
        return {mark for mark in _OTHER_MARK if self._count_texts_requiring(mark)} or {
            self._infer_mark_from_padding()
        } - {""}

    def parse_values(
        self,
        fitted_decimal_mark: str = ".",
        fitted_magnitude: float = 0.0,
        fitted_symbol: str = "",
        percent_as_fraction: bool = True,
    ) -> tuple[np.ndarray, str]:
        """Return the values as floats, shape `(n_rows,)` with NaN for missing, and the decimal mark used.

        `fitted_decimal_mark` and `fitted_magnitude` describe the training column, and resolve an ambiguous mark; a
        magnitude of 0 means unknown. `fitted_symbol` is the required currency or "%". With `percent_as_fraction`, 40%
        is 0.4. Invalid cells go to `RawColumn.reject_cells`. The mark and symbol are recorded for later chunks.
        """
        raw_column = self.raw_column
        symbol = raw_column.get_or_decide("symbol", lambda: fitted_symbol or self.symbol or None)
        if self.unformatted_values is not None and (
            is_integer_valued(self.unformatted_values) or raw_column.get_or_decide("decimal", lambda: ".") == "."
        ):
            return self.unformatted_values, "."
        uniform = (
            self._uniform_numbers
            if self.unformatted_values is None and self.symbol in ("", symbol) and percent_as_fraction
            else None
        )
        if uniform and uniform.decimal_mark in (
            None,
            raw_column.get_or_decide("decimal", lambda: uniform.decimal_mark),
        ):
            return uniform.values, uniform.decimal_mark or "."
        mark, magnitude = ".", fitted_magnitude * (100 if percent_as_fraction and self.has_percentages else 1)
        if self._parsed_texts.select(
            ((pl.col(".") | pl.col(",")) & pl.col("stripped").str.contains("[.,]")).any()
        ).item():
            mark = raw_column.get_or_decide("decimal", lambda: self._infer_decimal_mark(fitted_decimal_mark, magnitude))
        is_valid = pl.col(mark) & (pl.col("symbol") == symbol if symbol else pl.lit(True)).fill_null(True)
        if self._parsed_texts.select((~pl.col("missing") & ~is_valid).any()).item():
            self._reject_invalid(mark, symbol)
        digits = (
            pl.col("stripped").str.replace_all(_OTHER_MARK[mark], "", literal=True).str.replace(",", ".", literal=True)
        )
        is_percent = pl.col("symbol").eq_missing("%")
        exponent = pl.when(is_percent & percent_as_fraction).then(-2).otherwise(pl.col("exponent"))
        number = digits.cast(pl.Float64, strict=False)
        if self._parsed_texts.select((exponent != 0).any()).item():
            # Appending an exponent gives exactly the float 0.519; dividing 51.9 by 100 does not.
            scaled = pl.concat_str(digits, pl.lit("e"), exponent).cast(pl.Float64, strict=False)
            number = scaled.fill_null(number * pl.lit(10.0).pow(exponent))
        values = self._evaluate_per_row(pl.when(is_valid).then(number))
        if percent_as_fraction and self.has_percentages:
            lacks_percent_sign = ~self._evaluate_per_row(is_percent) & (np.abs(values) > 0)
            raw_column.reject_cells(
                lacks_percent_sign, "has no % sign, unlike other cells of the column.", " Write all of them in one way."
            )
            values = np.where(lacks_percent_sign, np.nan, values)
        return values, mark

    def _reject_invalid(self, decimal_mark: str, symbol: str | None) -> None:
        """Reject the cells that are not numbers, need the other decimal mark, or have a symbol other than `symbol`."""
        raw_column = self.raw_column
        invalid_mask = self._evaluate_per_row(~pl.col("missing") & ~pl.col(".") & ~pl.col(","))
        if self._unit == "" and invalid_mask.any() and NumberParser(raw_column).unit:
            raw_column.reject_cells(
                invalid_mask, "is not a number alone.", " Those at fit had no unit, so this one cannot be checked."
            )
        else:
            raw_column.reject_cells(invalid_mask, f"is not a number{f' in {self.unit}' if self.unit else ''}.")
        if (has_other_mark := self._evaluate_per_row(pl.col(_OTHER_MARK[decimal_mark]) & ~pl.col(decimal_mark))).any():
            problem = (
                f"is not a number with {decimal_mark!r} as the decimal mark, "
                "which the column's other cells are read by."
            )
            # The mark was inferred, so the other cells may be the misread ones: raise even with invalid="missing".
            if not raw_column.table.parse_options.decimal:
                raise raw_column.build_error(has_other_mark, problem, build_correction_advice("decimal"))
            raw_column.reject_cells(has_other_mark, problem)
        has_other_symbol = self._evaluate_per_row((pl.col("symbol") != (symbol or "")).fill_null(False))
        raw_column.reject_cells(
            has_other_symbol, f"is in another currency or unit: the column is in {symbol}.", " Convert it."
        )

    @cached_property
    def integers(self) -> pl.Series | None:
        """The column cast to Int64, or None unless every non-missing cell is a plain integer. The fastest path."""
        if self._short_column_values is not None and not is_integer_valued(self._short_column_values):
            return None
        return self._cast_column(pl.Int64)

    @cached_property
    def unformatted_values(self) -> np.ndarray | None:
        """The column cast directly to floats, or None if that fails or if every dot may be a thousands separator."""
        if self._short_column_values is not None:
            return self._short_column_values
        if self.integers is not None:
            return self.integers.cast(pl.Float64).to_numpy()
        if (values := self._cast_column(pl.Float64)) is None:
            return None
        # "NaN" casts successfully, but is no evidence of the number format.
        if self.text.head(50).filter(values.head(50).is_not_nan()).str.contains(_AMBIGUOUS_CELL).all():
            numbers = self.text.filter(values.is_not_nan())
            if numbers.str.contains(".", literal=True).any() and numbers.str.contains(_AMBIGUOUS_CELL).all():
                return None
        return values.to_numpy()

    @cached_property
    def _short_column_values(self) -> np.ndarray | None:
        """The floats of a short column of plain, unambiguous numbers without nulls or zero padding; else None.

        This fast path avoids Polars expressions, whose overhead dominates in a table with thousands of short columns.
        """
        if len(self.text) > SAMPLE_SIZE or self.text.null_count():
            return None
        texts = self.text.to_list()
        joined = " ".join(texts) + " "
        if joined.count(" ") != len(texts) or not _PLAIN_NUMBERS.fullmatch(joined):
            return None
        return None if "." in joined and _ALL_AMBIGUOUS.fullmatch(joined) else np.array(texts, np.float64)

    @cached_property
    def _uniform_numbers(self) -> "_UniformNumbers | None":
        """The parsed values of a long, high-cardinality column whose cells share one format; else None.

        This fast path infers the prefix, suffix and decimal mark from a sample, and validates every cell against them.
        """
        if self.raw_column.sample is self.raw_column or self.raw_column.sample.values.n_unique() < SAMPLE_SIZE / 2:
            return None
        sample_parser = NumberParser(self.raw_column.sample, self._unit)
        proven_marks = {mark for mark in _OTHER_MARK if sample_parser._count_texts_requiring(mark)}
        parsed_texts = sample_parser._parsed_texts.filter(~pl.col("missing"))
        if (
            sample_parser.invalid_mask.any()
            or parsed_texts["exponent"].abs().sum()
            or parsed_texts["symbol"].drop_nulls().n_unique() > 1
        ):
            return None
        if len(proven_marks) != parsed_texts["stripped"].str.contains(
            "[.,]"
        ).any() or self.raw_column.table.parse_options.decimal not in (
            None,
            *proven_marks,
        ):
            return None
        if not (match := re.fullmatch(r"-?([^0-9(+-]*)[0-9][0-9.,]*([^0-9)-]*)", parsed_texts["text"][0])):
            return None
        (prefix, suffix), mark = match.groups(), min(proven_marks, default=None)
        if sample_parser.symbol and not (prefix or suffix):
            return None
        cell_pattern = (
            f"-?{pl.escape_regex(prefix)}{_build_digits_pattern(mark) if mark else '[0-9]+'}{pl.escape_regex(suffix)}"
        )
        # One regex pass over the joined cells takes a third of the time of matching each cell.
        text = (
            self.text.set(self.text.is_in(list(self.raw_column.missing_values)).fill_null(False), None)
            if self.raw_column.missing_values
            else self.text
        )
        if not (lines := _join_lines(text)).str.contains(f"^(?:(?:{cell_pattern})?\n)*$").item():
            matching_text = text.set(~text.str.contains(f"^{cell_pattern}$").fill_null(True), None)
            if not is_conversion_complete(text, matching_text, self.missing_tokens):
                return None
            lines = _join_lines(matching_text)
        data = lines.cast(pl.Binary).item()
        chars_to_delete = prefix + suffix + (_OTHER_MARK[mark] if mark else "")  # No affix has a digit or a minus sign.
        if sample_parser.has_percentages or not {mark, "\n"}.isdisjoint(chars_to_delete):
            data = (
                data.replace(f"{suffix}\n".encode(), b"e-2\n" if sample_parser.has_percentages else b"\n")
                if suffix
                else data
            )
            data, chars_to_delete = data.replace(prefix.encode(), b""), _OTHER_MARK[mark] if mark else ""
        data = data.translate(bytes.maketrans(b",", b"."), chars_to_delete.encode())
        values = pl.read_csv(data, has_header=False, schema={"": pl.Float64}).to_series()
        return _UniformNumbers(values.to_numpy(), mark, sample_parser) if len(values) == len(text) else None

    def _cast_column(self, dtype: type[pl.DataType]) -> pl.Series | None:
        """Return the column cast to `dtype`, or None if a non-missing cell fails. The first 50 are tried first."""
        for text in (self.text.head(50), self.text):
            values = _cast_text(text, dtype)
            if not is_conversion_complete(text, values, self.missing_tokens):
                return None
        return values

    @cached_property
    def _suffixes(self) -> pl.Series:
        """The suffix after the digits ("" if none) of each unique text that looks like a number."""
        amounts = self._unique_texts.filter(self._unique_texts.str.contains(_SUFFIX))
        return amounts.str.extract(_SUFFIX).fill_null("").str.strip_chars()

    @cached_property
    def _has_affixes(self) -> bool:
        """Whether any text has more than digits, marks and a leading minus. The affix regexes are slow to compile."""
        return bool(self._unique_texts.str.contains("[^0-9.,-]|.-|^-$").any())

    @cached_property
    def _has_currency(self) -> bool:
        return bool(self._unique_texts.str.contains(CURRENCY_PATTERN).any())

    @cached_property
    def _has_magnitude_suffixes(self) -> bool:
        """Whether suffixes such as K and M are multipliers. 300K alone may be kelvins, and 12B a house number."""
        suffixes = set(self._suffixes.unique().head(20))
        if self._has_currency:
            return suffixes <= {"", *_CURRENCY_SUFFIX_EXPONENTS}
        if suffixes == {"K"} or not suffixes <= {"", *_SUFFIX_EXPONENTS}:
            return False
        return self._suffixes.is_in(["k", "K"]).sum() > 0.1 * len(self._suffixes)

    @cached_property
    def _unique_texts(self) -> pl.Series:
        """The unique texts in `raw_column.factorized` order, stripped, with `_ASCII_EQUIVALENTS` applied."""
        texts = pl.Series(self.raw_column.factorized[0], dtype=pl.String).str.strip_chars()
        return texts.str.replace_many(list(_ASCII_EQUIVALENTS), list(_ASCII_EQUIVALENTS.values()))

    @cached_property
    def _parsed_texts(self) -> pl.DataFrame:
        """A frame with one row for each unique text.

        Its columns are `text`; `stripped`, the signed number without currency, unit or spaces; `exponent`, the power of
        ten of a magnitude suffix; `missing`; `symbol`, the currency or "%"; and the booleans `.` and `,`, which say
        whether the text is a number with that decimal mark.
        """
        text, stripped = pl.col("text"), pl.col("stripped")
        exponents: dict[str, int] = {}
        if self._has_affixes and not self.unit and (self._unit is not None or self._has_magnitude_suffixes):
            exponents = _CURRENCY_SUFFIX_EXPONENTS if self._has_currency else _SUFFIX_EXPONENTS
        suffix_pattern = "|".join(exponents) or _build_unit_pattern(self.unit)
        exponent = (
            text.str.extract(rf"[0-9]\s*({suffix_pattern})$").replace_strict(exponents, default=0)
            if exponents
            else pl.lit(0)
        )
        without_affixes = (
            (text.str.replace(rf"\s*(?:{suffix_pattern})$", "") if suffix_pattern else text)
            .str.replace_all(r"[\u2212\u2013]", "-")
            .str.replace(rf"^({CURRENCY_PATTERN})\s*-$|^-\s*({CURRENCY_PATTERN})$", "0")  # Accounting format for zero.
            .str.replace(rf"^([(+-]?)\s*(?:{CURRENCY_PATTERN})\s*", "${1}")
            .str.replace(rf"\s*(?:{CURRENCY_PATTERN}|%)(\)?)$", "${1}")
            .str.replace(r"^\(\s*(.*?)\s*\)$", "-${1}")
            .str.replace(r"^([0-9.,]+)-$", "-${1}")
        )
        without_spaces = (
            pl.when(stripped.str.contains(_SPACE_GROUPED))
            .then(stripped.str.replace_all(r"[\s'\u2019]", ""))
            .otherwise(stripped)
        )
        frame = pl.LazyFrame({"text": self._unique_texts})
        is_missing = text.str.to_lowercase().is_in(list(self.missing_tokens)) | stripped.is_in(
            list(self.raw_column.missing_values)
        )
        frame = frame.with_columns(
            stripped=without_affixes if self._has_affixes else text, exponent=exponent
        ).with_columns(missing=is_missing)
        validity_columns = [
            (stripped.str.contains(_build_number_pattern(mark)) & ~pl.col("missing")).alias(mark)
            for mark in _OTHER_MARK
        ]
        symbol: pl.Expr = pl.when(pl.col(".") | pl.col(",")).then(text.str.extract(_SYMBOL).replace(_CURRENCY_ALIASES))
        symbol = symbol if self._has_affixes else pl.lit(None, pl.String)
        return (
            frame.with_columns(stripped=without_spaces)
            .with_columns(validity_columns)
            .with_columns(symbol=symbol)
            .collect()
        )

    def _evaluate_per_row(self, expression: pl.Expr) -> np.ndarray:
        """Evaluate `expression` on `_parsed_texts`, and expand the result from unique texts to shape `(n_rows,)`."""
        return self._parsed_texts.select(expression).to_series().to_numpy()[self.raw_column.factorized[1]]

    def _count_texts_requiring(self, decimal_mark: str) -> int:
        """Return the number of unique texts that parse with `decimal_mark` but not with the other mark."""
        return int((self._parsed_texts[decimal_mark] & ~self._parsed_texts[_OTHER_MARK[decimal_mark]]).sum())

    def _has_ungrouped_integer(self, min_digits: int) -> bool:
        """Return whether any text is an integer of `min_digits` to 3 digits, without a separator."""
        return bool(self._parsed_texts["stripped"].str.contains(f"^[+-]?[1-9][0-9]{{{min_digits - 1},2}}$").any())

    def _infer_mark_from_padding(self, min_digits: int = 2) -> str:
        """Return the decimal mark implied by trailing zeros, or "" if there is no such evidence.

        65.000 beside 800 implies a decimal comma: with a decimal point, the latter would be written 800.000. The plain
        integer must have at least `min_digits` digits.
        """
        ambiguous_texts = self._parsed_texts.filter(pl.col(".") & pl.col(","))["stripped"]
        padded_marks = (mark for mark in _OTHER_MARK if ambiguous_texts.str.contains(f"[{mark}][0-9]{{2}}0$").any())
        return next((_OTHER_MARK[mark] for mark in padded_marks), "") if self._has_ungrouped_integer(min_digits) else ""

    def _infer_decimal_mark(self, fitted_decimal_mark: str, fitted_magnitude: float) -> str:
        """Return the column's decimal mark, or raise `NearkinError` if it is ambiguous.

        In order of precedence, the evidence is the `decimal` option, this column's cells, the other columns together
        with the fitted mark and magnitude (if that is nonzero), and formatting conventions.
        """
        table = self.raw_column.table
        is_ambiguous = pl.col(".") & pl.col(",") & pl.col("stripped").str.contains("[.,]")
        ambiguous_texts = self._parsed_texts.filter(is_ambiguous)
        if ambiguous_texts.height and table.parse_options.decimal:
            return table.parse_options.decimal
        if not ambiguous_texts.height or self._count_texts_requiring(".") or self._count_texts_requiring(","):
            return max(_OTHER_MARK, key=self._count_texts_requiring)
        separator = "." if ambiguous_texts["stripped"].str.contains(".", literal=True).any() else ","
        table_mark = table.infer_shared_format(
            "decimal", lambda raw_column: NumberParser(raw_column).find_proven_marks()
        )
        if fitted_magnitude:
            # Typed like 66,000 in any locale.
            are_round_amounts = ambiguous_texts["stripped"].str.contains(",.00$").all()
            if (
                table_mark or self._infer_mark_from_padding() or (None if are_round_amounts else separator)
            ) == fitted_decimal_mark:
                return fitted_decimal_mark
            # The format may differ from that at fit. The two interpretations differ by a factor of 1000, so choose the
            # one closer to `fitted_magnitude` on a log scale.
            magnitude_if_grouped = (
                ambiguous_texts["stripped"].str.replace("[.,]", "").cast(pl.Float64).abs().to_numpy().mean()
            )
            return _OTHER_MARK[separator] if magnitude_if_grouped / fitted_magnitude < 1000**0.5 else separator
        if table_mark:
            return table_mark
        if separator == "." and not self._infer_mark_from_padding(min_digits=1):
            return "."
        # Comma-delimited files usually group thousands with commas too, but not always, so require more evidence.
        suggests_grouping = ambiguous_texts["stripped"].str.ends_with(
            "0"
        ).to_numpy().mean() > 0.5 or self._has_ungrouped_integer(2)
        if separator == "," and (
            (table.delimiter == "," and suggests_grouping) or ambiguous_texts["text"].str.contains("[$£]").any()
        ):
            return "."
        problem = f"may have {separator!r} as its decimal mark, or between thousands."
        raise NearkinError(
            self.raw_column.build_message(
                self._evaluate_per_row(is_ambiguous), problem, build_choice_advice("decimal", ".", ",")
            )
        )


def is_conversion_complete(text: pl.Series, converted: pl.Series, missing_tokens: frozenset[str]) -> bool:
    """Return whether every cell of `text` that is null in `converted` is null or one of `missing_tokens`."""
    if converted.null_count() == text.null_count():
        return True
    return all(
        cell is None or normalize_text(cell) in missing_tokens for cell in text.filter(converted.is_null()).unique()
    )


def _cast_text(text: pl.Series, dtype: type[pl.DataType]) -> pl.Series:
    """Cast `text` to `dtype`, with null for the cells that fail."""
    if len(text) <= MAX_SHORT_COLUMN_ROWS:
        return text.cast(dtype, strict=False)
    # Only the streaming engine parallelizes within a column.
    return text.to_frame().lazy().cast(dtype, strict=False).collect(engine="streaming").to_series()


def _join_lines(text: pl.Series) -> pl.Series:
    """Return a one-element series of all the cells, each followed by a line feed. Null is an empty line."""
    return pl.concat([text.fill_null(""), pl.Series([""])]).str.join("\n")


def _find_weighted_mode(texts: pl.Series, row_counts: np.ndarray) -> str:
    """Return the non-null text with the largest total of `row_counts`, or "" if there is none."""
    totals = pl.DataFrame({"text": texts, "rows": row_counts}).drop_nulls().group_by("text").sum().sort("rows", "text")
    return totals[-1, 0] if totals.height else ""


def _build_unit_pattern(unit: str) -> str:
    """Return a regex for the variants of `unit`: "sq ft" matches sqft and sq. ft., and "bed" matches beds."""
    letters = unit.replace(" ", "").replace(".", "")
    if letters.endswith(("2", "²")):
        return pl.escape_regex(unit[:-1]) + "[2²]"
    if len(letters) < 3:  # In short units, every letter and its case are significant: m and ms, mW and MW.
        return letters and pl.escape_regex(letters) + ("s?" if len(letters) == 2 else "") + r"\.?"
    stem = r"[ .]*".join(map(pl.escape_regex, letters.removesuffix("s")))
    return rf"(?{'i' * (len(letters) > 4 or letters.islower())}:{stem})s?\.?"

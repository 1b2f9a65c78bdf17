"""Normalization and encoding of category labels, and the tokens that denote a missing value."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from nearkin._errors import Message
from nearkin._table.table import RawColumn, normalize_text

# Missing-value tokens in every column.
MISSING_ANYWHERE = frozenset(["", "?", "n/a", "#n/a", "n.a.", "<na>", "nan", "null", r"\n"])
# Missing-value tokens among numbers and dates. Elsewhere they may be labels: "none" for no discount, NA for Namibia.
MISSING_AMONG_VALUES = MISSING_ANYWHERE | {
    "na",
    "none",
    "nil",
    "nat",
    "missing",
    "-",
    "--",
    "\N{EN DASH}",
    "\N{EM DASH}",
    ".",
    "..",
}
# Spreadsheet formula errors are also missing values.
MISSING_AMONG_VALUES |= {
    "#div/0!",
    "#value!",
    "#ref!",
    "#num!",
    "#name?",
    "#null!",
    "#spill!",
    "#calc!",
}
NONE_LABELS = frozenset(["none", "nil"])  # Among integer codes such as 1 and 2, these are another category.

# 3.0 and 3,00 are 3, but 3,000 may be three thousand.
_INTEGER_WITH_ZERO_FRACTION = re.compile(r"(-?\d+)[.,](?!000$)0+")
_GROUPED_INTEGER = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d)[ t]([\d:.]+)")
# The case of an SI prefix is significant: mW and MW are different units.
_LOWERCASE_UNIT_PREFIX = re.compile(r"\s*[a-z][A-Z][A-Za-z]{0,2}\.?\s*")
_TRAILING_PERIOD = re.compile(r"(?<=\w\w)\.$")  # "house." is "house".
# R's missing-value token is a label among similar labels: NA (North America) beside EMEA, Na (sodium) beside Ca.
_NA_LIKE_LABELS = {"NA": re.compile(r"[A-Z]{2,5}"), "Na": re.compile(r"[A-Z][a-z]?")}
BOOLEAN_DIGITS = {"true": "1", "false": "0"}


def get_missing_tokens(raw_column: RawColumn, among_values: bool = True) -> frozenset[str]:
    """Return the normalized tokens that denote a missing value in this column, including the user's own.

    `among_values` adds those that apply only among numbers and dates, such as "none" and "-".
    """
    default_tokens, user_values = MISSING_AMONG_VALUES if among_values else MISSING_ANYWHERE, raw_column.missing_values
    return default_tokens.union(map(normalize_text, user_values)) if user_values else default_tokens


def compute_present_mask(raw_column: RawColumn) -> np.ndarray:
    """Return a mask, shape `(n_rows,)`, of the non-missing cells, treating the column as numbers or dates."""
    if not raw_column.is_text:
        return ~np.isnan(raw_column.float_values)
    (texts, codes), missing_tokens = raw_column.factorized, get_missing_tokens(raw_column)
    return np.array([normalize_text(text) not in missing_tokens for text in texts], dtype=bool)[codes]


def to_label_key(label: str) -> str:
    """Return a comparison key that ignores case, spacing, a trailing period and a zero fraction.

    The last is needed because pandas writes 3 as 3.0 once its column has a missing value.
    """
    integer_match = _INTEGER_WITH_ZERO_FRACTION.fullmatch(label.strip())
    return integer_match[1] if integer_match else _TRAILING_PERIOD.sub("", normalize_text(label))


def to_case_sensitive_key(label: str) -> str:
    """Return `to_label_key(label)`, but with a distinct key for a lowercase unit prefix, so mW differs from MW."""
    return f"\0{to_label_key(label)}" if _LOWERCASE_UNIT_PREFIX.fullmatch(label) else to_label_key(label)


def to_numeric_key(label: str) -> str:
    """Return a label key that also ignores leading zeros and a decimal comma, so that 01067 equals 1067.

    Spreadsheets make such changes when they convert a code to a number.
    """
    return re.sub(r"^0*(\d+)(?:,(\d+))?$", lambda match: ".".join(filter(None, match.groups())), to_label_key(label))


def to_type_insensitive_key(label: str) -> str:
    """Return a label key that is equal for a cell's text and typed forms: 1,000 and 1000, or true and 1."""
    label = to_label_key(label)
    if _GROUPED_INTEGER.fullmatch(label):
        return label.replace(",", "")
    if timestamp_match := _TIMESTAMP.fullmatch(label):
        return f"{timestamp_match[1]} {re.sub('[:.]', '', timestamp_match[2]).rstrip('0')}".rstrip()
    return BOOLEAN_DIGITS.get(label) or to_numeric_key(label)


def find_levels(raw_column: RawColumn, exact: bool = False) -> tuple[str, ...]:
    """Return the column's sorted non-missing labels, merging variants into their most frequent spelling.

    Variants are reported in `table.notes`. With `exact`, they stay separate without a note, and "NA" is a label.
    """
    texts, missing_tokens = raw_column.factorized[0], get_missing_tokens(raw_column, among_values=False)
    if not exact and not _has_label_na({text.strip() for text in texts}):
        missing_tokens |= {"na"}
    spellings: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for text, count in zip(texts, raw_column.value_counts.tolist(), strict=True):
        if count and (key := to_case_sensitive_key(text)) not in missing_tokens:
            spellings[key][" ".join(text.split())] += count
    # Case is significant if all labels have one or two letters, or differ only in case: Mb and MB; AA, Aa and aa.
    is_exact = exact or len(spellings) == 1 or all(len(key) <= 2 and key.isalpha() for key in spellings)
    if not exact and (variants := [sorted(counts) for _, counts in sorted(spellings.items()) if len(counts) > 1]):
        outcome = "are read as two labels" if is_exact else "are read as one label"
        count_sentence = f" {len(variants):,} labels have such variants." if variants[1:] else ""
        text = f"Column {raw_column.name!r}: {variants[0][0]!r} and {variants[0][1]!r} {outcome}.{count_sentence}"
        raw_column.table.notes.append(Message(text, column=raw_column.name))
    if is_exact:
        return tuple(sorted(spelling for counts in spellings.values() for spelling in counts))
    return tuple(sorted(max(sorted(counts), key=counts.__getitem__) for counts in spellings.values()))


def is_nearly_unique(unique_count: int, total_count: int) -> bool:
    """Return whether there are at least two values and over 90% of them are distinct."""
    return total_count > 1 and unique_count > 0.9 * total_count


def _has_label_na(texts: set[str]) -> bool:
    """Return whether `texts` contains "NA" or "Na" along with a similar label, so that it is not a missing value."""
    return any(
        token in texts and any(map(pattern.fullmatch, texts - {token})) for token, pattern in _NA_LIKE_LABELS.items()
    )


def encode_labels(
    raw_column: RawColumn,
    levels: tuple[str, ...],
    fallback_key: Callable[[str], str] = to_type_insensitive_key,
    key_function: Callable[[str], str] = to_case_sensitive_key,
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's level index, as a float with NaN for missing, and `levels` extended by any unseen labels.

    The indices refer to the extended levels. A text is matched exactly, then by `key_function`, then by `fallback_key`.
    """
    texts, codes = raw_column.factorized
    exact_index = _build_level_index(levels, str)
    level_codes = [exact_index.get(" ".join(text.split())) for text in texts]
    new_levels: dict[str, tuple[int, str]] = {}
    if unmatched := sorted((text, index) for index, text in enumerate(texts) if text and level_codes[index] is None):
        missing_tokens = get_missing_tokens(raw_column, among_values=False) | {"na"}
        for text, text_index in (pair for pair in unmatched if raw_column.value_counts[pair[1]]):
            code = _build_level_index(levels, key_function).get(key_function(text))
            if code is None and key_function(text) not in missing_tokens:
                code = _build_level_index(levels, fallback_key).get(fallback_key(text))
                # Equal label keys here mean that the two differ only in significant case.
                if code is None or to_label_key(levels[code]) == to_label_key(text):
                    code = new_levels.setdefault(
                        key_function(text), (len(levels) + len(new_levels), " ".join(text.split()))
                    )[0]
            level_codes[text_index] = code
    return np.array(level_codes, dtype=np.float64)[codes], levels + tuple(label for _, label in new_levels.values())


@lru_cache(maxsize=256)
def _build_level_index(levels: Sequence[str], key_function: Callable[[str], str]) -> dict[str, int]:
    """Return a mapping from `key_function(level)` to level index. On a collision, a level equal to its key wins."""
    keys = list(map(key_function, levels))
    exact_codes = {level: code for code, level in enumerate(levels) if level == keys[code]}
    return {key: code for code, key in enumerate(keys)} | exact_codes

"""The text column type, and the detection of free text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from nearkin._schema.text_features.tokenization import split_normalized_words, split_words
from nearkin._schema.text_features.vocabulary import Vocabulary
from nearkin._schema.types.category import Category
from nearkin._table.parsing.labels import encode_labels, get_missing_tokens, to_label_key
from nearkin._table.table import RawColumn

MIN_DISTINCT_TEXTS = 30  # With fewer distinct texts, a column is a category regardless of their length.
MIN_DISTINCT_WORDS = 10  # With fewer distinct words, they are the fixed part of a code, as in "Order 1041".
MAX_SHARED_WORDS = 5
_SAMPLE_SIZE, _PREFIX_LENGTH = 500, 200  # Texts that `is_free_text` samples, and characters of each.
# A character of Thai, Lao, Tibetan, Burmese, Khmer, Japanese or Chinese.
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")


@dataclass(frozen=True)
class Text(Category):
    """A text column, encoded as a category code that identifies the text.

    Its axis columns hold the text's embedding.
    """

    is_declared: bool = True  # False if auto-detected; a learned model then uses the words only if they help.
    vocabulary: Vocabulary | None = field(default=None, compare=False, repr=False)  # None until `fit_text_axes`.

    type_name = "text"
    is_text = True

    @property
    def span_length(self) -> int:  # type: ignore[override]
        return 1 + (self.vocabulary.axis_count if self.vocabulary else 0)

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        """Fit one level per distinct text, with whitespace normalized, and return the column and the codes.

        Unlike `Category.fit`, this does not merge spelling variants: their words are equal anyway, and it is much
        faster.
        """
        texts, codes = raw_column.factorized
        missing_tokens = get_missing_tokens(raw_column, among_values=False) | {"na"}
        max_token_length = max(map(len, missing_tokens)) + 1
        normalized_texts = [" ".join(text.split()) for text in texts]
        levels = sorted(
            {
                text
                for text in normalized_texts
                if len(text) > max_token_length or to_label_key(text) not in missing_tokens
            }
        )
        code_by_text = dict(zip(levels, range(len(levels)), strict=True))
        return replace(self, levels=tuple(levels)), np.array(list(map(code_by_text.get, normalized_texts)), np.float64)[
            codes
        ]

    def encode_axes(self, raw_column: RawColumn, feature_values: np.ndarray) -> np.ndarray:
        return self.compute_coordinates(feature_values)

    def compute_coordinates(self, feature_values: np.ndarray) -> np.ndarray:
        """Embed the texts whose codes are `feature_values`, giving shape (n_rows, n_axes), with NaN rows if missing.

        There are no axes until a vocabulary is fitted.
        """
        if self.vocabulary is None:
            return np.empty((len(feature_values), 0))
        codes, inverse = np.unique(feature_values, return_inverse=True)
        texts = [self.levels[int(code)] for code in codes.tolist() if code == code]
        return np.r_[self.vocabulary.embed_texts(texts), np.full((1, self.vocabulary.axis_count), np.nan)][inverse]

    def describe_values(self, known_values: np.ndarray) -> dict[str, Any]:
        codes = np.unique(known_values)
        return {"level_count": len(codes), "levels": [_truncate_text(text) for text in self.decode(codes[:3])]}

    def format_details(self, feature_values: np.ndarray) -> dict[str, list[str]]:
        """Return, under "shared words", the words that each neighbor shares with the query `feature_values[0]`."""
        return {
            "shared words": [
                "",
                *(
                    ", ".join(self._find_shared_words(feature_values[0], neighbor_value))
                    for neighbor_value in feature_values[1:]
                ),
            ]
        }

    def describe_difference(self, query_value: float, neighbor_value: float) -> str:
        shared_words = self._find_shared_words(query_value, neighbor_value)
        return (
            "the same text"
            if query_value == neighbor_value
            else f"shares {', '.join(shared_words)}"
            if shared_words
            else ""
        )

    def to_state(self) -> dict[str, Any]:
        vocabulary = self.vocabulary and self.vocabulary.to_state()
        return super().to_state() | {"is_named": self.is_declared, "vocabulary": vocabulary}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        vocabulary = state["vocabulary"] and Vocabulary.from_state(state["vocabulary"])
        return replace(super().from_state(state), is_declared=state.get("is_named", True), vocabulary=vocabulary)

    def _find_shared_words(self, query_value: float, neighbor_value: float) -> list[str]:
        """Return up to MAX_SHARED_WORDS words common to two encoded texts, rarest first, in the neighbor's spelling."""
        query_text, neighbor_text = self.decode(np.array([query_value, neighbor_value]))
        if query_text is None or neighbor_text is None or self.vocabulary is None:
            return []
        query_words = set(split_normalized_words(query_text))
        spellings = {"".join(split_normalized_words(word)): word for word in dict.fromkeys(split_words(neighbor_text))}
        if not (shared_words := [word for word in spellings if word in query_words]):
            return []
        rarest_indices = np.argsort(-self.vocabulary.get_word_idf(shared_words), kind="stable")[:MAX_SHARED_WORDS]
        return [spellings[shared_words[index]] for index in rarest_indices]

    def _encode_labels(self, raw_column: RawColumn) -> tuple[np.ndarray, tuple[str, ...]]:
        return encode_labels(raw_column, self.levels, to_label_key, to_label_key)


def is_free_text(labels: Sequence[str]) -> bool:
    """Return whether `labels` look like titles, names or sentences rather than codes.

    At least a third must have several words, with MIN_DISTINCT_WORDS digit-free words among them. `labels` must be
    distinct and, since they are sampled, in an order that does not depend on the row order.
    """
    prefixes = [label[:_PREFIX_LENGTH] for label in labels[:: 1 + len(labels) // _SAMPLE_SIZE]]
    # Split on spaces only, so that a code, path or email address is one word.
    phrases = [phrase for phrase in map(_split_on_spaces, prefixes) if len(phrase) > 1]
    words = {word for phrase in phrases for word in phrase if not any(map(str.isdigit, word))}
    return 3 * len(phrases) >= len(prefixes) and len(words) >= MIN_DISTINCT_WORDS


def _split_on_spaces(text: str) -> list[str]:
    """Split `text` on whitespace, or into 3-character chunks if it has a script that is written without spaces."""
    if _UNSPACED_SCRIPT.search(text):
        return [text[start : start + 3] for start in range(0, len(text), 3)]
    return text.split()


def _truncate_text(text: str) -> str:
    """Return `text` limited to 60 characters, ending in "..." if it was cut."""
    return text if len(text) <= 60 else f"{text[:57]}..."

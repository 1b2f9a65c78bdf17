"""Language-independent tokenization of text into words and hashed terms.

A term is a word, a word bigram, or a character 3-gram or 4-gram; most n-grams survive a typo. Model files store the
term hashes, so the hash function must never change.
"""

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

CHAR_NGRAM, WORD, WORD_BIGRAM = range(3)  # Term type, stored in the two low bits of a hash.
HASH_SPACE_SIZE = 1 << 31
_SPACE = ord(" ")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_UNSPACED_SCRIPTS = ("CJK ", "HIRAGANA", "KATAKANA")  # Scripts in which each character counts as a word.


class _WordSeparatorTable(dict[int, str]):
    """A lazily filled `str.translate` table that separates words with spaces and removes combining accents."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        # Combining accents and invisible format characters.
        if 0x300 <= code < 0x370 or category == "Cf":
            replacement = ""
        # "So" includes emoji.
        elif category == "So" or unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS):
            replacement = f" {character} "
        else:
            replacement = character if category[0] in "LMN" else " "
        return self.setdefault(code, replacement)


_WORD_SEPARATOR_TABLE = _WordSeparatorTable()


def split_words(text: str) -> list[str]:
    """Split `text` at whitespace and punctuation. Each emoji and each Chinese or Japanese character is one word."""
    return text.translate(_WORD_SEPARATOR_TABLE).split()


def split_normalized_words(text: str) -> list[str]:
    """Split `text` into case-folded words without accents or punctuation."""
    return split_words(unicodedata.normalize("NFKD", text).casefold())


def count_terms(texts: Sequence[str]) -> "csr_array":
    """Return a sparse matrix of term counts, with a row per text and the term's hash as the column index."""
    from scipy.sparse import csr_array

    padded_texts = [f" {' '.join(split_normalized_words(text))} " for text in texts]
    characters = np.frombuffer("".join(padded_texts).encode("utf-32-le"), np.uint32).astype(np.uint64)
    text_indices = np.repeat(np.arange(len(texts), dtype=np.int32), list(map(len, padded_texts)))
    trigrams = _combine_hashes(_combine_hashes(characters[:-2], characters[1:-1]), characters[2:])
    fourgrams = _combine_hashes(trigrams[:-1], characters[3:])

    # A word's hash is the sum of the hashes of the trigrams centered on its characters.
    is_letter = characters[1:-1] != _SPACE
    word_starts = np.flatnonzero(is_letter & (characters[:-2] == _SPACE))
    words, word_text_indices = np.add.reduceat(trigrams * is_letter, word_starts), text_indices[word_starts]
    term_groups = [
        (CHAR_NGRAM, trigrams, text_indices[:-2], text_indices[2:]),
        (CHAR_NGRAM, fourgrams, text_indices[:-3], text_indices[3:]),
        (WORD, words, word_text_indices, word_text_indices),
        (WORD_BIGRAM, _combine_hashes(words[:-1], words[1:]), word_text_indices[:-1], word_text_indices[1:]),
    ]
    rows = np.concatenate([start_texts[start_texts == end_texts] for _, _, start_texts, end_texts in term_groups])
    hashes = [
        (keys[start_texts == end_texts] >> 35).astype(np.int32) << 2 | term_type
        for term_type, keys, start_texts, end_texts in term_groups
    ]
    return csr_array(
        (np.ones(len(rows), np.float32), (rows, np.concatenate(hashes))), (len(texts), HASH_SPACE_SIZE - 1)
    )


def _combine_hashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mix two uint64 arrays elementwise into one hash. The result depends on the argument order."""
    keys = (first * _HASH_MULTIPLIER + second) * _HASH_MULTIPLIER
    return (keys ^ (keys >> 29)) * _HASH_MULTIPLIER

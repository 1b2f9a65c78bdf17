"""Text normalization for record linkage, hashing of TF-IDF terms, and the test for an edit distance of at most 1."""

from typing import NamedTuple, Self

import numpy as np
import polars as pl

from nearkin._runtime.jit import jit_inline, kernel
from nearkin._serialization import BoolArray, IntArray

MAX_CHARACTERS = 1000  # Longer texts are truncated before hashing and edit tests.
_SPACE = ord(" ")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def normalize_texts(texts: pl.Series) -> pl.Series:
    """Return `texts` without case, accents or punctuation, so that KX-TS32 equals kxts32. Empty results are null."""
    stripped = texts.str.normalize("NFKD").str.to_lowercase().str.replace_all(r"[^\pL\pN\pM\s]|[\u0300-\u036f]", "")
    return stripped.str.replace_all(r"\s{2,}|[^\S ]", " ").str.strip_chars().replace("", None)


class PackedTexts(NamedTuple):
    """Texts concatenated into one uint32 array of code points.

    Text i, with a trailing space, starts at `offsets[i]`.
    """

    offsets: IntArray
    characters: np.ndarray

    @classmethod
    def from_series(cls, texts: pl.Series) -> Self:
        """Pack the non-null `texts`, each truncated to MAX_CHARACTERS."""
        padded = texts.str.slice(0, MAX_CHARACTERS).str.strip_chars_end() + " "
        offsets = np.append(0, np.cumsum(padded.str.len_chars().to_numpy(), dtype=np.int64))
        return cls(offsets, np.frombuffer(padded.str.join("").item().encode("utf-32-le"), np.uint32))

    def hash_terms(self, with_trigrams: bool, seed: int) -> tuple[IntArray, np.ndarray]:
        """Return CSR offsets and uint32 hashes of each text's terms.

        The terms are its words, its character trigrams if `with_trigrams`, and the whole text if it has several words.
        Hashes with different `seed`s are unrelated.
        """
        offsets, hashes = np.zeros_like(self.offsets), np.empty(len(self.characters) + len(self.offsets), np.uint32)
        _fill_hashes(self, with_trigrams, np.uint64(seed), offsets, hashes)
        return offsets, hashes[: offsets[-1]]

    def is_within_one_edit(self, first: IntArray, second: IntArray) -> BoolArray:
        """Return whether texts `first[i]` and `second[i]` are within Damerau-Levenshtein distance 1, for each i."""
        results = np.empty(len(first), np.bool_)
        _fill_single_edits(self, first, second, results)
        return results


@kernel(allocates=False)
def _fill_hashes(texts: PackedTexts, with_trigrams: bool, seed: int, offsets: IntArray, hashes: np.ndarray) -> None:
    """Write the term hashes of `texts` to `hashes`, and their CSR offsets to `offsets[1:]`. See `hash_terms`."""
    hash_count = 0
    for index in range(len(offsets) - 1):
        word_hash = text_hash = seed
        previous, word_count = np.uint32(_SPACE), 0
        for character_index in range(texts.offsets[index], texts.offsets[index + 1]):
            character = texts.characters[character_index]
            if character == _SPACE:
                hashes[hash_count] = _mix_hash(word_hash, 0) >> np.uint64(32)
                word_hash, word_count, hash_count = seed, word_count + 1, hash_count + 1
            else:
                word_hash, text_hash = _mix_hash(word_hash, character), _mix_hash(text_hash, character)
                if with_trigrams:
                    trigram = _mix_hash(
                        _mix_hash(_mix_hash(seed, previous), character), texts.characters[character_index + 1]
                    )
                    hashes[hash_count] = trigram >> np.uint64(32)
                    hash_count += 1
            previous = character
        if word_count > 1:
            hashes[hash_count] = _mix_hash(text_hash, 0) >> np.uint64(32)
            hash_count += 1
        offsets[index + 1] = hash_count


@jit_inline
def _mix_hash(state: np.uint64, value: int) -> np.uint64:
    """Return the 64-bit hash `state` updated with `value`."""
    state = (np.uint64(state) + np.uint64(value) + np.uint64(1)) * _MULTIPLIER
    return (state ^ (state >> np.uint64(29))) * _MULTIPLIER


@kernel(allocates=False)
def _fill_single_edits(texts: PackedTexts, first: IntArray, second: IntArray, results: BoolArray) -> None:
    """Set `results[i]` to whether texts `first[i]` and `second[i]` are at most one edit apart.

    An edit is an insertion, deletion, substitution or adjacent transposition.
    """
    characters = texts.characters
    for pair in range(len(first)):
        left, left_end = texts.offsets[first[pair]], texts.offsets[first[pair] + 1]
        right, right_end = texts.offsets[second[pair]], texts.offsets[second[pair] + 1]
        if abs((left_end - left) - (right_end - right)) > 1:
            results[pair] = False
            continue
        while left < left_end and right < right_end and characters[left] == characters[right]:
            left, right = left + 1, right + 1
        while left < left_end and right < right_end and characters[left_end - 1] == characters[right_end - 1]:
            left_end, right_end = left_end - 1, right_end - 1
        results[pair] = max(left_end - left, right_end - right) <= 1 or (
            left_end - left == 2 == right_end - right
            and characters[left] == characters[right + 1]
            and characters[left + 1] == characters[right]
        )

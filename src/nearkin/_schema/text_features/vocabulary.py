"""Unsupervised text embedding: TF-IDF term weights, reduced to a fixed number of axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from nearkin._linalg import compute_randomized_svd
from nearkin._runtime.parallel import map_in_pool
from nearkin._schema.text_features.tokenization import WORD, count_terms
from nearkin._serialization import FloatArray, IntArray, State, read_state_array, require_valid_entry

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_TERMS = 24_000
# Limits on the sample that a vocabulary is fitted on.
MAX_SAMPLE_TEXTS, MAX_SAMPLE_CHARACTERS, MAX_SAMPLE_TEXT_LENGTH = (20_000, 2_000_000, 2000)
CHARACTERS_PER_BATCH = 200_000
# Indexed by term type: CHAR_NGRAM, WORD, WORD_BIGRAM. N-grams weigh least because each word has many.
TERM_TYPE_WEIGHTS = np.array([1, 2, 1.5, 0])
# Coordinates are rounded to multiples of 1 / ROUNDING_SCALE, so that equal texts match on any processor.
ROUNDING_SCALE = 2**14


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A fitted TF-IDF vocabulary and its projection onto `axis_count` axes.

    If `components` is None, the projection is signed feature hashing, which roughly preserves all distances. Otherwise
    it is latent semantic analysis, which preserves what many texts have in common.
    """

    axis_count: int
    term_hashes: IntArray  # (n_terms,), sorted
    idf: FloatArray  # (n_terms + 1,) inverse document frequencies; the last is for out-of-vocabulary terms
    components: np.ndarray | None = None  # (n_terms, axis_count) float16

    @classmethod
    def fit(cls, texts: Sequence[str], axis_count: int, *, use_svd: bool) -> Self:
        """Fit on the MAX_TERMS most frequent terms that occur in at least two of a sample of `texts`.

        `texts` must be distinct, and their order is irrelevant. With `use_svd`, also compute `components`.
        """
        from scipy.sparse import vstack

        sample = _sample_texts(texts)
        batches = _split_into_batches(sample) or [slice(0)]
        counts = vstack(map_in_pool(lambda batch: count_terms(sample[batch]), batches), format="csr")
        terms, document_frequencies = np.unique(counts.indices, return_counts=True)
        shared_indices = np.flatnonzero(document_frequencies > 1)
        selected_indices = np.sort(
            shared_indices[np.argsort(-document_frequencies[shared_indices], kind="stable")[:MAX_TERMS]]
        )
        idf = 1 + np.log((1 + counts.shape[0]) / (1 + np.r_[document_frequencies[selected_indices], 1]))
        vocabulary = cls(axis_count, terms[selected_indices].astype(np.int64), idf)
        if not use_svd or not len(selected_indices):
            return vocabulary
        components = _compute_svd_components(vocabulary._build_tfidf_matrix(counts), axis_count)
        return replace(vocabulary, components=components.astype(np.float16))

    def embed_texts(self, texts: Sequence[str]) -> FloatArray:
        """Return the coordinates of `texts`, shape (n_texts, axis_count).

        With SVD components, a row's norm is at most 1, and smaller the less of the text they capture. With hashing it
        is about 1.
        """
        points = np.zeros((len(texts), self.axis_count))

        def embed_batch(batch: slice) -> None:
            counts = count_terms(texts[batch])
            unrounded = (
                self._project_by_hashing(counts)
                if self.components is None
                else self._project_on_components(counts, self.components)
            )
            points[batch] = np.rint(unrounded * ROUNDING_SCALE) / ROUNDING_SCALE + 0.0

        map_in_pool(embed_batch, _split_into_batches(texts))
        return points

    def get_word_idf(self, words: Sequence[str]) -> FloatArray:
        """Return the inverse document frequency of each of `words`."""
        counts = count_terms(words)
        idf = self.idf[self._find_term_indices(counts)] * (counts.indices % 4 == WORD)
        return _replace_entries(counts, idf, counts.indices, counts.shape[1]).sum(axis=1)

    def _find_term_indices(self, counts: "csr_array") -> IntArray:
        """Return the index in `term_hashes` of each stored entry of `counts`; n_terms if it is out of vocabulary."""
        term_indices = np.searchsorted(self.term_hashes, counts.indices)
        return np.where(
            np.r_[self.term_hashes, -1][term_indices] == counts.indices, term_indices, len(self.term_hashes)
        )

    def _compute_tfidf(self, counts: "csr_array", term_indices: IntArray) -> FloatArray:
        """Return the sublinear TF-IDF weight of each stored entry of `counts`, scaled by its term type's weight."""
        return (
            (1 + np.log(counts.data, dtype=np.float64)) * self.idf[term_indices] * TERM_TYPE_WEIGHTS[counts.indices % 4]
        )

    def _build_tfidf_matrix(self, counts: "csr_array") -> "csr_array":
        """Return L2-normalized TF-IDF rows, shape (n_texts, n_terms), without out-of-vocabulary terms."""
        term_indices = self._find_term_indices(counts)
        weights = _replace_entries(
            counts, self._compute_tfidf(counts, term_indices), term_indices, len(self.term_hashes) + 1
        )[:, :-1]
        return _normalize_rows(weights)

    def _project_on_components(self, counts: "csr_array", components: np.ndarray) -> FloatArray:
        """Project the TF-IDF rows of `counts` onto `components`, giving shape (n_texts, axis_count)."""
        weights = self._build_tfidf_matrix(counts)
        used_terms = np.flatnonzero(np.bincount(weights.indices))
        return weights[:, used_terms] @ components[used_terms].astype(np.float32).astype(np.float64)

    def _project_by_hashing(self, counts: "csr_array") -> FloatArray:
        """Project the TF-IDF rows of all terms by signed feature hashing, giving shape (n_texts, axis_count)."""
        from scipy.fft import dct

        signs, axis_indices = 1 - (counts.indices >> 1 & 2), (counts.indices >> 3) % self.axis_count
        weights = _replace_entries(
            counts, self._compute_tfidf(counts, self._find_term_indices(counts)), counts.indices, counts.shape[1]
        )
        sums = _replace_entries(counts, signs * _normalize_rows(weights).data, axis_indices, self.axis_count).toarray()
        return dct(sums, norm="ortho")  # The orthogonal DCT spreads even a short text over every axis.

    def to_state(self) -> State:
        return {"axes": self.axis_count, "terms": self.term_hashes, "rarities": self.idf, "directions": self.components}

    @classmethod
    def from_state(cls, state: State) -> Self:
        axis_count, terms = state["axes"], read_state_array(state, "terms", (None,), np.int64)
        require_valid_entry(type(axis_count) is int and axis_count > 0, "axes")
        shape = (len(terms), axis_count)
        components = None if state["directions"] is None else read_state_array(state, "directions", shape, np.float16)
        return cls(axis_count, terms, read_state_array(state, "rarities", (len(terms) + 1,)), components)


def _replace_entries(
    matrix: "csr_array", values: FloatArray, column_indices: np.ndarray, column_count: int
) -> "csr_array":
    """Return a CSR matrix with the row offsets of `matrix`, but with new `values` and `column_indices`."""
    return type(matrix)((values, column_indices, matrix.indptr), (matrix.shape[0], column_count))


def _normalize_rows(weights: "csr_array") -> "csr_array":
    """Return `weights` with each non-empty row scaled to unit L2 norm."""
    squares = _replace_entries(weights, weights.data**2, weights.indices, weights.shape[1])
    norms = np.repeat(np.sqrt(squares.sum(axis=1)), np.diff(weights.indptr))
    return _replace_entries(weights, weights.data / norms, weights.indices, weights.shape[1])


def _sample_texts(texts: Sequence[str]) -> list[str]:
    """Return an evenly spaced sample of the sorted, truncated `texts`, sized by the MAX_SAMPLE_* limits."""
    sample = [text[:MAX_SAMPLE_TEXT_LENGTH] for text in sorted(texts)[:: 1 + len(texts) // MAX_SAMPLE_TEXTS]]
    return sample[:: 1 + sum(map(len, sample)) // MAX_SAMPLE_CHARACTERS]


def _split_into_batches(texts: Sequence[str]) -> list[slice]:
    """Return consecutive slices of `texts` with about CHARACTERS_PER_BATCH characters each."""
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 2)
    starts = np.flatnonzero(np.diff(ends // CHARACTERS_PER_BATCH, prepend=-1)).tolist()
    return list(map(slice, starts, [*starts[1:], len(texts)]))


def _compute_svd_components(tfidf: "csr_array", component_count: int) -> FloatArray:
    """Return the leading right singular vectors of `tfidf`, shape (n_terms, component_count).

    Uses randomized SVD (Halko et al., 2011). Components beyond the numerical rank are zero.
    """
    svd = compute_randomized_svd(tfidf.astype(np.float32), component_count, iteration_count=2)
    projection, variances, rotation = svd.projection, svd.eigenvalues[::-1], svd.rotation[:, ::-1]
    rank = int(np.count_nonzero(variances > 1e-6 * variances[0]))
    return np.pad(projection @ rotation[:, :rank] / np.sqrt(variances[:rank]), ((0, 0), (0, component_count - rank)))

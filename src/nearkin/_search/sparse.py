"""Cosine similarity and neighbor search for sparse rows: sets of terms, weighted by inverse document frequency."""

from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from nearkin._runtime.jit import jit_inline, kernel
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._serialization import FloatArray, IntArray

_MIN_CHUNK_SIZE = 512  # queries
_TOTAL_POSTINGS, _MIN_POSTINGS = 8_000_000, 512  # read by one search, and by each of its queries at least
_MIN_TERMS = 4  # One posting list takes at most this fraction of a query's budget.
_SHORTLIST_FACTOR = 3


class TermSets(NamedTuple):
    """Rows in CSR form. Term ids rise with document frequency, and each row lists its terms in rising order."""

    offsets: IntArray
    terms: np.ndarray
    squared_weights: np.ndarray  # by term id
    inverse_norms: FloatArray  # by row

    @classmethod
    def from_matrix(cls, matrix: csr_array, weights: FloatArray) -> Self:
        """Build term sets from the nonzero pattern of a canonical CSR `matrix`, and a weight for each column."""
        offsets, terms = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False)
        term_sets = cls(offsets, terms, np.square(weights, dtype=np.float32), np.empty(len(offsets) - 1))
        _fill_inverse_norms(term_sets)
        return term_sets

    def compute_cosines(self, first: IntArray, second: IntArray) -> FloatArray:
        """Return the cosine similarity of rows `first[i]` and `second[i]` for each i; 0 if either is empty."""
        cosines = np.empty(len(first))
        _fill_cosines(self, first, second, cosines)
        return cosines

    def find_neighbors(self, queries: IntArray, stored: IntArray, n_neighbors: int, n_jobs: int | None) -> IntArray:
        """Return, for each row index in `queries`, the `n_neighbors` most similar other rows, padded with -1.

        The candidates are the ascending row indices `stored`. The search is approximate, in time linear in the rows. A
        query reads the posting lists of its rarest terms, up to a budget. Of a long list it reads the part around its
        own row index, so similar rows should be adjacent.
        """
        postings = _build_postings(self, stored)
        budget = max(_MIN_POSTINGS, _TOTAL_POSTINGS // max(len(queries), 1))
        neighbors = np.full((len(queries), n_neighbors), -1)

        def search_chunk(start: int, stop: int) -> None:
            _search_postings(self, *postings, queries[start:stop], budget, neighbors[start:stop])

        # Each chunk allocates scratch arrays as long as the table, so long tables get long chunks.
        run_parallel_chunks(search_chunk, len(queries), max(_MIN_CHUNK_SIZE, len(queries) // 64), n_jobs)
        return neighbors


@kernel(allocates=False)
def _fill_inverse_norms(rows: TermSets) -> None:
    """Write 1 / (L2 norm) of each row to `rows.inverse_norms`; 0 for an empty row."""
    for row in range(len(rows.inverse_norms)):
        total = 0.0
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            total += rows.squared_weights[rows.terms[entry]]
        rows.inverse_norms[row] = 1 / np.sqrt(total) if total else 0.0


@kernel(allocates=False)
def _fill_cosines(rows: TermSets, first: IntArray, second: IntArray, cosines: FloatArray) -> None:
    """Write the cosine similarity of rows `first[i]` and `second[i]` to `cosines[i]`."""
    for pair in range(len(first)):
        left, left_end = rows.offsets[first[pair]], rows.offsets[first[pair] + 1]
        right, right_end = rows.offsets[second[pair]], rows.offsets[second[pair] + 1]
        total = 0.0
        while left < left_end and right < right_end:
            left_term, right_term = rows.terms[left], rows.terms[right]
            if left_term == right_term:
                total += rows.squared_weights[left_term]
            left += left_term <= right_term
            right += right_term <= left_term
        cosines[pair] = total * rows.inverse_norms[first[pair]] * rows.inverse_norms[second[pair]]


@kernel
def _build_postings(rows: TermSets, stored: IntArray) -> tuple[IntArray, np.ndarray]:
    """Build the inverted index of the rows `stored`: each term's offset, and the concatenated posting lists."""
    offsets = np.zeros(len(rows.squared_weights) + 2, np.int64)
    for row in stored:
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            offsets[rows.terms[entry] + 2] += 1
    for term in range(2, len(offsets)):
        offsets[term] += offsets[term - 1]
    postings = np.empty(offsets[-1], np.int32)
    for row in stored:
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            postings[offsets[rows.terms[entry] + 1]] = row
            offsets[rows.terms[entry] + 1] += 1
    return offsets, postings


@kernel
def _search_postings(
    rows: TermSets, offsets: IntArray, postings: np.ndarray, queries: IntArray, budget: int, neighbors: IntArray
) -> None:
    """Write each query's most similar rows to `neighbors`, most similar first.

    Partial scores from about `budget` postings select a shortlist, which is reranked by exact cosine similarity.
    """
    partial_scores = np.zeros(len(rows.inverse_norms), np.float32)
    query_weights = np.zeros(len(rows.squared_weights), np.float32)
    visited = np.empty(len(partial_scores), np.int64)
    shortlist_size, window = _SHORTLIST_FACTOR * neighbors.shape[1], budget // _MIN_TERMS
    shortlist, scores = np.empty(shortlist_size, np.int64), np.empty(shortlist_size)
    for index in range(len(queries)):
        query, visited_count, remaining_budget = queries[index], 0, budget
        for entry in range(rows.offsets[query], rows.offsets[query + 1]):
            term = rows.terms[entry]
            query_weights[term] = weight = rows.squared_weights[term]
            if remaining_budget <= 0:
                continue
            start, stop = offsets[term], offsets[term + 1]
            if stop - start > window:
                start = min(max(_bisect_left(postings, start, stop, query) - window // 2, start), stop - window)
                stop = start + window
            remaining_budget -= stop - start
            for posting_index in range(start, stop):
                row = postings[posting_index]
                if partial_scores[row] == 0:
                    visited[visited_count] = row
                    visited_count += 1
                partial_scores[row] += weight
        size = 0
        for row in visited[:visited_count]:
            if row != query:
                size = _insert_ranked(shortlist, scores, size, row, partial_scores[row] * rows.inverse_norms[row])
            partial_scores[row] = 0
        query_neighbors, neighbor_count = neighbors[index], 0
        for row in shortlist[:size]:
            total = 0.0
            for entry in range(rows.offsets[row], rows.offsets[row + 1]):
                total += query_weights[rows.terms[entry]]
            neighbor_count = _insert_ranked(
                query_neighbors, scores, neighbor_count, row, total * rows.inverse_norms[row]
            )
        for entry in range(rows.offsets[query], rows.offsets[query + 1]):
            query_weights[rows.terms[entry]] = 0


@jit_inline
def _bisect_left(values: np.ndarray, start: int, stop: int, target: int) -> int:
    """Return the first index in `range(start, stop)` at which the sorted `values` reach `target`, or `stop`."""
    while start < stop:
        middle = (start + stop) // 2
        if values[middle] < target:
            start = middle + 1
        else:
            stop = middle
    return start


@jit_inline
def _insert_ranked(rows: IntArray, scores: FloatArray, size: int, row: int, score: float) -> int:
    """Insert `row` into a top-k list of `size` rows by descending score, of capacity `len(rows)`. Return its size."""
    if size == len(rows) and score <= scores[size - 1]:
        return size
    rank = min(size, len(rows) - 1)
    while rank and scores[rank - 1] < score:
        rows[rank], scores[rank] = rows[rank - 1], scores[rank - 1]
        rank -= 1
    rows[rank], scores[rank] = row, score
    return min(size + 1, len(rows))

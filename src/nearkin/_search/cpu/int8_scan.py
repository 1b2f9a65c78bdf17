"""The quantized scan with int8 words, which hands the queries that it filters poorly to an int16 scan."""

from collections.abc import Callable

import numpy as np

from nearkin._runtime.byte_products import HAS_BYTE_PRODUCTS
from nearkin._search.cpu.brute_force import estimate_distance_cost
from nearkin._search.cpu.candidates import SearchRequest
from nearkin._search.cpu.int8_packing import CLIPPING_ERROR, ROUNDING_ERROR, pack_int8_words
from nearkin._search.cpu.int8_quantizer import OPTIMISTIC_MARGIN, choose_int8_quantizer
from nearkin._search.cpu.point_space import PointSpace
from nearkin._search.cpu.quantization import PackedPoints, Quantizer, choose_quantizer
from nearkin._search.cpu.quantized import QuantizedBruteForce, choose_int16_quantizer
from nearkin._search.cpu.quantized_scan import ABANDONED, QuantizedQueryBatch
from nearkin._search.cpu.scan_model import estimate_neighborhood, estimate_visit_fractions

_MAX_SAMPLE_SIZE, _MIN_SAMPLE_SIZE, _SAMPLE_ELEMENTS = 768, 256, 1 << 17
_MAX_VISIT_FRACTION, _MAX_INTRINSIC_DIMENSION = 0.7, 24
_WORD_COST = 0.02
"""The nanoseconds to scan one word of one row, in proportion to the other costs here on a typical CPU."""
_COLLECTION_COST = 150
"""The nanoseconds that a candidate takes apart from its exact distance, including the hits that it displaces."""
_MAX_HITS_PER_NEIGHBOR = 100
_MAX_ABANDONED_FRACTION = 0.2


def build_tuned_scan(space: PointSpace, k: int, n_jobs: int | None, *, reorder: bool) -> QuantizedBruteForce:
    """Return the scan of a Euclidean `space` that a sample predicts to be fastest for `k` neighbors."""
    sample = space.embed_sample(min(max(_SAMPLE_ELEMENTS // space.dimension_count, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE))
    quantizer, neighborhood = choose_quantizer(sample, space.norm), estimate_neighborhood(sample, k / space.row_count)
    visit_fractions = estimate_visit_fractions(sample, quantizer.pair_order, neighborhood.radius)
    # Reordering serves early exits and the initial limits, and in many dimensions it barely tightens those.
    reorder &= (
        bool(visit_fractions.mean() < _MAX_VISIT_FRACTION)
        or neighborhood.intrinsic_dimension < _MAX_INTRINSIC_DIMENSION
    )
    rerank_cost = k * _estimate_candidate_cost(space) / (_WORD_COST * space.row_count)
    if HAS_BYTE_PRODUCTS and (
        int8_quantizer := choose_int8_quantizer(quantizer, sample, neighborhood, visit_fractions, rerank_cost)
    ):
        return Int8BruteForce(space, int8_quantizer, n_jobs, reorder=reorder)
    return QuantizedBruteForce(space, quantizer, n_jobs, reorder=reorder)


def _estimate_candidate_cost(space: PointSpace) -> float:
    return _COLLECTION_COST + estimate_distance_cost(space.formula)


class Int8BruteForce(QuantizedBruteForce):
    """A `QuantizedBruteForce` whose trailing dimensions are int8.

    Its filter is loose for a query far outside the rows, or inside a very dense cluster. Such a query is abandoned once
    its hits cost about as much as an int16 scan. If many are, the rest go straight to that scan.
    """

    def __init__(self, space: PointSpace, quantizer: Quantizer, n_jobs: int | None, *, reorder: bool) -> None:
        self._chunk_errors: list[float] = []
        self._int16_scan: QuantizedBruteForce | None = None
        self._searched_count = self._abandoned_count = 0
        super().__init__(space, quantizer, n_jobs, reorder=reorder)
        self._row_error = max(self._chunk_errors)

    def pack_rows(self, points: np.ndarray, count: int, rows: PackedPoints, start: int) -> None:
        if self.quantizer.int16_word_count:
            super().pack_rows(points, count, rows, start)
        errors = pack_int8_words(self.quantizer, points, count, rows, start, is_query=False)
        self._chunk_errors.append(float(errors[ROUNDING_ERROR].max()))

    def pack_queries(self, points: np.ndarray, batch: QuantizedQueryBatch) -> None:
        if self.quantizer.int16_word_count:
            super().pack_queries(points, batch)
        errors = pack_int8_words(self.quantizer, points, len(batch.score_offsets), batch.queries, 0, is_query=True)
        # The factor covers the float32 rounding of the errors themselves.
        batch.error_bounds[0] = 1.002 * (errors[ROUNDING_ERROR] + self._row_error) + self.embedding_error
        batch.error_bounds[1] = batch.error_bounds[0] + OPTIMISTIC_MARGIN + errors[CLIPPING_ERROR] / 2

    def compute_capacity(self, k: int) -> int:
        return super().compute_capacity(3 * k + 64)  # A full buffer would force reranking before the limit is tight.

    def compute_max_hit_count(self, k: int) -> int:
        scan_cost = _WORD_COST * self.space.row_count * len(self.quantizer.pair_order)
        return _MAX_HITS_PER_NEIGHBOR * (k + 2) + int(scan_cost / _estimate_candidate_cost(self.space))

    def run_request(self, request: SearchRequest) -> None:
        super().run_request(request)
        self._search_abandoned(request)

    def prepare_request(self, request: SearchRequest) -> Callable[[], None]:
        run_queries = super().prepare_request(request)

        def run_request() -> None:
            run_queries()
            self._search_abandoned(request)

        return run_request

    def prepare_chunk(self, request: SearchRequest, query_indices: np.ndarray) -> Callable[[], None]:
        run_queries = super().prepare_chunk(request, query_indices)

        def run_chunk() -> None:
            if self._abandoned_count > 16 + _MAX_ABANDONED_FRACTION * self._searched_count:
                request.indices[query_indices, 0] = ABANDONED
                return
            run_queries()
            self._searched_count += len(query_indices)
            self._abandoned_count += int(np.count_nonzero(request.indices[query_indices, 0] == ABANDONED))

        return run_chunk

    def _search_abandoned(self, request: SearchRequest) -> None:
        """Fill the outputs of the abandoned queries with the int16 scan, which is built on first use."""
        if len(query_indices := np.flatnonzero(request.indices[:, 0] == ABANDONED)):
            self._int16_scan = scan = self._int16_scan or QuantizedBruteForce(
                self.space, choose_int16_quantizer(self.space), self.n_jobs, reorder=self.index.is_reordered
            )
            remainder = request.take(query_indices, result_capacity=request.distances.shape[1])
            scan.run_request(remainder._replace(is_unordered=request.is_unordered))
            request.distances[query_indices], request.indices[query_indices] = remainder.distances, remainder.indices

"""Brute-force search in integers, which scores a tile of queries against a panel of rows at a time."""

import math

import numpy as np

from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._runtime.simd import HAS_AVX512
from nearkin._search.cpu.boxes import BOX_GROUP_SIZE
from nearkin._search.cpu.candidates import SearchRequest, compute_capacity, create_collector
from nearkin._search.cpu.partition import SpacePartition
from nearkin._search.cpu.point_space import LINF_NORM, SQUARED_L2_NORM, PointSpace
from nearkin._search.cpu.quantization import (
    MAX_QUANTIZED_NORM,
    PackedPoints,
    Quantizer,
    allocate_packed_points,
    choose_quantizer,
    pack_int16_words,
)
from nearkin._search.cpu.quantized_scan import ROWS_PER_BOX, QuantizedIndex, QuantizedQueryBatch, scan_rows
from nearkin._search.cpu.quantized_tile import PANEL_SIZE, TILE_SIZE
from nearkin._search.cpu.strategy import SearchFunction, SearchStrategy, argsort_by_leaf
from nearkin._search.matrix import VECTOR_SIZE, allocate_aligned, round_up

_SAMPLE_SIZE = 512
_MAX_PARTITION_DIMENSIONS = 24
_MAX_BOX_WORDS = 6
_ELEMENTS_PER_CHUNK = 1 << 17
_NANOSECONDS_PER_WORD = 0.007 if HAS_AVX512 else 0.024
_WARM_START_NANOSECONDS = 12
"""The time to spend on a query's initial limit, per neighbor requested."""


def estimate_scan_cost(space: PointSpace, k: int, *, exits_early: bool) -> float:
    """Return the nanoseconds per query.

    `exits_early` assumes that most tiles exit at an early stage, as they do on data that a tree prunes well.
    """
    pair_count = (space.dimension_count + 1) / 2
    pair_count = min(pair_count, 6 + pair_count / 4) if exits_early else pair_count
    row_cost = _NANOSECONDS_PER_WORD * (pair_count * (1 if space.norm == SQUARED_L2_NORM else 1.5) + 3)
    return space.row_count * row_cost + 360 + 20 * space.dimension_count + k * (45 + space.dimension_count)


def estimate_build_cost(row_count: int, dimension_count: int) -> float:
    """Return the approximate time to quantize and pack the rows, in nanoseconds."""
    return row_count * (8 + dimension_count)


def choose_int16_quantizer(space: PointSpace) -> Quantizer:
    return choose_quantizer(space.embed_sample(min(_SAMPLE_SIZE, 32 + space.row_count // 16)), space.norm)


class QuantizedBruteForce(SearchStrategy):
    """A linear scan that filters rows by their int16 scores, with early exits."""

    max_chunk_size = 64 * TILE_SIZE
    tile_size = TILE_SIZE

    def __init__(
        self,
        space: PointSpace,
        quantizer: Quantizer,
        n_jobs: int | None,
        *,
        reorder: bool,
        row_range: range | None = None,
    ) -> None:
        """Quantize and pack the rows.

        `reorder` makes nearby rows adjacent, which takes time but allows more early exits. Without it, `row_range` may
        restrict the scan to a block of the rows.
        """
        super().__init__(n_jobs)
        row_range = row_range or range(space.row_count)
        self.space, dimension_count, row_count = space, space.dimension_count, len(row_range)
        self.quantizer, self._query_sign = quantizer, -1 if space.norm == SQUARED_L2_NORM else 1
        self.scaling = space.scaling._replace(
            quantization_scale=quantizer.scale * (2 if space.norm == LINF_NORM else 1)
        )
        max_norm = quantizer.clip_bound if space.norm == SQUARED_L2_NORM else MAX_QUANTIZED_NORM
        self.embedding_error = (
            space.absolute_error * self.scaling.quantization_scale + max_norm * space.scaling.relative_error
        )
        # Quantization moves each coordinate of the row and of the query by up to 0.5, and float32 adds a little.
        error = self.embedding_error + 1.02 * (dimension_count ** (1 / space.norm) if space.norm else 2)
        # Rounding errors mostly cancel, so the margin need not be twice their bound.
        self._error_bounds = np.array([[error], [error + 2 + 2 * math.sqrt(error)]])
        self._word_count = int(quantizer.stage_ends[-1])
        self.row_order = np.arange(row_range.start, row_range.stop, dtype=np.uint32)
        self.partition_dimensions = quantizer.dimension_order[:_MAX_PARTITION_DIMENSIONS]
        self.partition = self._build_partition() if reorder else None
        rows = allocate_packed_points(quantizer, row_count, PANEL_SIZE)
        self._box_word_count = min(quantizer.int16_word_count, _MAX_BOX_WORDS) if reorder else 0
        group_count = -(-row_count // (ROWS_PER_BOX * BOX_GROUP_SIZE))
        bounds = np.zeros((group_count * BOX_GROUP_SIZE, self._box_word_count, 2, 2), np.float32)

        def pack_chunk(start: int, stop: int) -> None:
            self.pack_rows(space.embed_rows(self.row_order[start:stop]), stop - start, rows, start)
            if self._box_word_count:
                _fill_bounds(self._get_box_words(rows, stop)[start // PANEL_SIZE :], bounds[start // ROWS_PER_BOX :])

        run_parallel_chunks(
            pack_chunk,
            row_count,
            round_up(1 + _ELEMENTS_PER_CHUNK // (dimension_count + VECTOR_SIZE), ROWS_PER_BOX),
            n_jobs,
        )
        box_bytes = 4 * ROWS_PER_BOX * self._word_count
        pass_count = -(-BOX_GROUP_SIZE * box_bytes // (32 << 10 if box_bytes <= 4 << 10 else 192 << 10))
        boxes = allocate_aligned(bounds.size, np.float32)
        boxes[:] = bounds.reshape(group_count, BOX_GROUP_SIZE, 4 * self._box_word_count).transpose(0, 2, 1).ravel()
        self.index = QuantizedIndex(quantizer, rows, self.row_order, boxes, -(-BOX_GROUP_SIZE // pass_count), reorder)

    def _get_box_words(self, packed: PackedPoints, count: int) -> np.ndarray:
        """Return a view, of shape (n_groups, n_box_words, lane_count), of the leading words of `count` points."""
        shape = -(-count // packed.lane_count), self._word_count, packed.lane_count
        return packed.values[: math.prod(shape)].reshape(shape)[:, : self._box_word_count]

    def pack_rows(self, points: np.ndarray, count: int, rows: PackedPoints, start: int) -> None:
        """Quantize `count` flat `points` into `rows`, from row `start`."""
        pack_int16_words(self.quantizer, points, count, rows, start, sign=1)

    def pack_queries(self, points: np.ndarray, batch: QuantizedQueryBatch) -> None:
        """Quantize the flat `points` into `batch`."""
        pack_int16_words(
            self.quantizer, points, len(batch.score_offsets), batch.queries, start=0, sign=self._query_sign
        )

    def compute_capacity(self, k: int) -> int:
        """Return the length of one query's candidate buffer."""
        return compute_capacity(k)

    def compute_max_hit_count(self, k: int) -> int:
        """Return the number of rows that may pass the filter before a query is abandoned."""
        return self.space.row_count

    def estimate_query_cost(self, request: SearchRequest) -> float:
        return estimate_scan_cost(self.space, request.k, exits_early=False)

    def choose_chunk_size(self, request: SearchRequest) -> int:
        return min(
            super().choose_chunk_size(request),
            round_up(1 + (1 << 19) // (self.compute_capacity(request.k) + 2 * self.space.dimension_count), TILE_SIZE),
        )

    def order_queries(self, request: SearchRequest) -> np.ndarray:
        """Return the query indices, sorted by leaf if the rows are reordered, so that a tile holds nearby queries."""
        query_indices = super().order_queries(request)
        if self.partition is None:
            return query_indices
        leaf_offsets = np.empty(len(query_indices), np.int32)

        def find_leaves(start: int, stop: int) -> None:
            leaf_offsets[start:stop] = self._find_leaf_offsets(
                self.space.embed_queries(request.queries, query_indices[start:stop]), stop - start
            )

        run_parallel_chunks(
            find_leaves,
            len(query_indices),
            1 + 2 * _ELEMENTS_PER_CHUNK // (self.space.dimension_count + 16),
            self.n_jobs,
        )
        return argsort_by_leaf(leaf_offsets, self.space.row_count)

    def build_search_function(self, request: SearchRequest, query_indices: np.ndarray) -> SearchFunction:
        points, score_offsets, embed_queries = self.space.prepare_query_embedding(request.queries, query_indices)
        quantizer, query_count = self.quantizer, len(query_indices)
        queries = allocate_packed_points(quantizer, query_count, TILE_SIZE)
        leaf_offsets = np.zeros(query_count, np.int32)
        sums = allocate_aligned(TILE_SIZE * PANEL_SIZE, np.int32)
        margins, stages = np.empty_like(queries.terms), np.zeros((5, len(quantizer.stage_ends)), np.int64)
        box_points = np.empty((query_count, 2 * self._box_word_count), np.float32)
        batch = QuantizedQueryBatch(
            queries,
            score_offsets,
            self._error_bounds.repeat(query_count, axis=1),
            self.compute_max_hit_count(request.k),
            np.empty(query_count, np.int64),
            box_points,
            np.empty(query_count // TILE_SIZE + 1, np.int64),
            leaf_offsets,
            margins,
            stages,
            sums,
            scores=allocate_aligned(PANEL_SIZE, np.float32),
        )
        warm_start_panel_count = int(
            request.k * _WARM_START_NANOSECONDS / (_NANOSECONDS_PER_WORD * PANEL_SIZE * (self._word_count + 6))
        )
        arguments = (
            self.index,
            request,
            self.scaling,
            create_collector(request, query_count, self.compute_capacity(request.k)),
            query_indices,
            batch,
            warm_start_panel_count,
        )

        def search_queries(mode: int) -> int:
            embed_queries()
            self.pack_queries(points, batch)
            if self.partition is not None:
                leaf_offsets[:] = self._find_leaf_offsets(points, query_count)
                values = self._get_box_words(queries, query_count).transpose(0, 2, 1).copy().view(np.int16)
                values = values.reshape(len(values) * TILE_SIZE, box_points.shape[1])
                box_points[:] = self._query_sign * values[:query_count]
            return scan_rows(*arguments, mode)

        return search_queries

    def _find_leaf_offsets(self, points: np.ndarray, count: int) -> np.ndarray:
        """Return the offset in `row_order` of the leaf of each of the first `count` flat `points`."""
        assert self.partition is not None
        points = points[: count * self.space.dimension_count].reshape(count, -1)
        return self.partition.find_leaf_offsets(points.take(self.partition_dimensions, axis=1).ravel())

    def _build_partition(self) -> SpacePartition:
        """Partition the rows on `partition_dimensions`, which permutes `row_order` in place."""
        row_count, dimension_count = len(self.row_order), len(self.partition_dimensions)
        points = np.zeros(row_count * dimension_count + VECTOR_SIZE, np.float32)
        project_rows = self.space.prepare_projection(self.partition_dimensions)

        def embed_chunk(start: int, stop: int) -> None:
            points[start * dimension_count : stop * dimension_count] = project_rows(self.row_order[start:stop]).ravel()

        run_parallel_chunks(embed_chunk, row_count, 1 + _ELEMENTS_PER_CHUNK // self.space.dimension_count, self.n_jobs)
        return SpacePartition(points, dimension_count, self.row_order, leaf_size=64, n_jobs=self.n_jobs)


def _fill_bounds(words: np.ndarray, bounds: np.ndarray) -> None:
    """Write the range of each ROWS_PER_BOX rows of `words`, of shape (n_panels, n_words, PANEL_SIZE), to `bounds`.

    The axes of `bounds` are the box, the word, the half of the word, and the lower or upper bound.
    """
    starts = np.arange(0, len(words), ROWS_PER_BOX // PANEL_SIZE)
    by_lane = np.ascontiguousarray(words.transpose(2, 0, 1)).view(np.int16)
    for side, reduction in enumerate((np.minimum, np.maximum)):
        bounds[: len(starts), :, :, side] = reduction.reduceat(reduction.reduce(by_lane), starts).reshape(
            len(starts), -1, 2
        )

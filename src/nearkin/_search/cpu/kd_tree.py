"""A k-d tree whose nodes have 16 children, tested in one SIMD operation. It suits a low intrinsic dimension."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_inline, monomorphic_kernel
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._runtime.simd import load, mask_less_equal, prefetch, reduce_max, reduce_min, reinterpret, store
from nearkin._search.cpu.boxes import accumulate_scores, compute_box_scores
from nearkin._search.cpu.candidates import (
    NO_LIMIT,
    OPTIMISTIC,
    CandidateCollector,
    SearchRequest,
    create_collector,
    has_constraints,
    init_query,
    prefetch_candidates,
    prune_candidates,
    push_candidates,
    search_kernel,
    select_nearest_candidate,
    should_prune,
    tighten_limit,
)
from nearkin._search.cpu.partition import FANOUT, SpacePartition
from nearkin._search.cpu.point_space import L1_NORM, SQUARED_L2_NORM, PointSpace, ScoreScale, sample_quasirandom_indices
from nearkin._search.cpu.strategy import SearchFunction, SearchStrategy, argsort_by_leaf
from nearkin._search.matrix import allocate_aligned, take_rows, to_signed, to_unsigned

_BLOCK_SIZE = 32
"""The number of a leaf's rows that are scored at once."""

_CHILD_INDICES = np.arange(FANOUT, dtype=np.int32)
_PADDING_SCORES = np.repeat(np.array([0, np.inf], np.float32), _BLOCK_SIZE)
_UNSET_KTH_SCORE = np.float32(NO_LIMIT)
_MAX_KEY = 2**31 - 1
_PROBE_COUNT = 16
_UNLIMITED_STEPS = 1 << 62
_ELEMENTS_PER_CHUNK = 1 << 18


class _KDTreeIndex(NamedTuple):
    """The arrays of a k-d tree. `child_offsets` and `children` are those of `PartitionNodes`."""

    dimension_count: int
    absolute_error: float
    point_error: float
    child_offsets: np.ndarray
    children: np.ndarray
    bounding_boxes: np.ndarray
    """For each node, the group of its children's boxes."""
    leaf_points: np.ndarray
    """The points, leaf by leaf, with each leaf in column-major order."""
    row_order: np.ndarray


def estimate_build_cost(row_count: int, dimension_count: int) -> float:
    """Return the approximate time to build a tree, in nanoseconds."""
    return row_count * (25 + 5 * dimension_count)


def estimate_min_query_cost(space: PointSpace, k: int) -> float:
    """Return the best-case time of one query, in nanoseconds: that of a traversal with no backtracking."""
    return 6 * _estimate_step_cost(space) + _estimate_collection_cost(space.dimension_count, k)


def _estimate_step_cost(space: PointSpace) -> float:
    """Return the nanoseconds to visit one node or leaf block, which grow as the points exceed the CPU caches."""
    doublings = math.log2(space.row_count * space.dimension_count / 250_000)
    return 21 + space.dimension_count * (0.6 + 0.5 * min(max(doublings, 0), 3))


def _estimate_collection_cost(dimension_count: int, k: int) -> float:
    """Return a query's cost apart from the traversal, in nanoseconds: mostly that of reranking `k` neighbors."""
    return 80 + 9 * dimension_count + k * (28 + dimension_count)


class KDTreeSearch(SearchStrategy):
    """Branch-and-bound search of a k-d tree over the points of a `PointSpace`."""

    def __init__(self, space: PointSpace, n_jobs: int | None, row_indices: np.ndarray | None = None) -> None:
        """Build a tree of the rows at `row_indices`, or of all rows if that is None."""
        super().__init__(n_jobs)
        self.space, dimension_count = space, space.dimension_count
        row_count = space.row_count if row_indices is None else len(row_indices)
        row_order = np.arange(row_count, dtype=np.uint32)
        points = space.embed_rows(
            row_order if row_indices is None else row_indices,
            np.empty(row_count * dimension_count + _BLOCK_SIZE, np.float32),
            n_jobs,
        )
        leaf_size = _BLOCK_SIZE if dimension_count <= 4 else 2 * _BLOCK_SIZE
        self.partition = SpacePartition(points, dimension_count, row_order, leaf_size, n_jobs)
        row_order = row_order if row_indices is None else row_indices[row_order]
        nodes = self.partition.nodes
        boxes = allocate_aligned(len(nodes.child_offsets) * dimension_count * 2 * FANOUT, np.float32)
        # Embed the rows again in leaf order, as a permuted copy would double the memory.
        leaf_points = space.embed_rows(row_order, points, n_jobs)
        self.index = _KDTreeIndex(
            dimension_count,
            space.absolute_error,
            space.point_error,
            nodes.child_offsets,
            nodes.children,
            boxes,
            leaf_points,
            row_order,
        )

        def fill_nodes(level_start: int, start: int, stop: int) -> None:
            _fill_nodes(
                self.index,
                level_start + start,
                level_start + stop,
                np.empty(2 * leaf_size * dimension_count, np.float32),
            )

        for level_start, stop in self.partition.list_levels_bottom_up():
            run_parallel_chunks(
                partial(fill_nodes, level_start),
                stop - level_start,
                1 + _ELEMENTS_PER_CHUNK // (FANOUT * leaf_size * dimension_count),
                n_jobs,
            )
        self._depth = len(self.partition.level_starts)
        self._step_counts: dict[tuple[int, bool], float] = {}

    def estimate_query_cost(self, request: SearchRequest, max_cost: float = 1e7, size_ratio: int = 1) -> float:
        """Return the nanoseconds per query, extrapolated to a tree of `size_ratio` times as many rows.

        It runs a few probe queries, and stops once their mean cost must exceed twice `max_cost`.
        """
        dimension_count, key = self.space.dimension_count, (request.k, len(request.radius) > 0)
        if (step_count := self._step_counts.get(key)) is None:
            max_steps = 2 * max_cost / _estimate_step_cost(self.space)
            if (step_count := self._measure_step_count(request, max_steps)) < max_steps:
                self._step_counts[key] = step_count
        # The cost is nearly constant in the tree's size if a search reads little of it, and linear if it reads all.
        visited_fraction = min(1.0, step_count * _BLOCK_SIZE / (1.5 * len(self.index.row_order)))
        return step_count * size_ratio**visited_fraction * _estimate_step_cost(self.space) + _estimate_collection_cost(
            dimension_count, request.k
        )

    def _measure_step_count(self, request: SearchRequest, max_steps: float) -> float:
        """Return the mean traversal steps of a few probe queries, stopping early if that must exceed `max_steps`."""
        if len(request.distances) >= _PROBE_COUNT:
            request = request.take(sample_quasirandom_indices(len(request.distances), _PROBE_COUNT))
        else:  # Too few queries to sample, so probe with stored rows.
            rows = take_rows(request.rows, self.space.sample_row_indices(_PROBE_COUNT), request.formula.column_count)
            request = request.take(np.arange(len(rows)) % len(request.distances), rows)
        query_indices = np.arange(len(request.distances), dtype=np.uint32)
        return self._build_traversal(request, query_indices, int(len(query_indices) * max_steps))(OPTIMISTIC)[1]

    def choose_chunk_size(self, request: SearchRequest) -> int:
        query_count = len(request.distances)
        # A small request takes about as long as starting a thread, even if each query reads the whole tree.
        is_small = query_count * len(self.index.leaf_points) < 1e6 or (
            self.space.dimension_count <= 4 and query_count * (request.k + 10) < 1e4
        )
        return query_count if is_small else super().choose_chunk_size(request)

    def order_queries(self, request: SearchRequest) -> np.ndarray:
        """Return the query indices, sorted by leaf for cache locality if the request and the tree are large."""
        query_indices = super().order_queries(request)
        fits_in_cache = len(self.index.leaf_points) < (1 << 18 if self.space.dimension_count <= 4 else 1 << 16)
        if len(query_indices) < 1024 or fits_in_cache:
            return query_indices
        leaf_offsets = np.empty(len(query_indices), np.int32)

        def find_leaves(start: int, stop: int) -> None:
            leaf_offsets[start:stop] = self.partition.find_leaf_offsets(
                self.space.embed_queries(request.queries, query_indices[start:stop])
            )

        run_parallel_chunks(
            find_leaves, len(query_indices), 1 + _ELEMENTS_PER_CHUNK // (self.space.dimension_count + 16), self.n_jobs
        )
        return argsort_by_leaf(leaf_offsets, self.space.row_count)

    def build_search_function(self, request: SearchRequest, query_indices: np.ndarray) -> SearchFunction:
        traverse_tree = self._build_traversal(request, query_indices, _UNLIMITED_STEPS)
        return lambda mode: traverse_tree(mode)[0]

    def _build_traversal(
        self, request: SearchRequest, query_indices: np.ndarray, max_steps: int
    ) -> Callable[[int], tuple[int, float]]:
        """Return a function that takes a mode, searches for the queries, and returns what `_traverse_tree` does."""
        points, score_offsets, embed_queries = self.space.prepare_query_embedding(request.queries, query_indices)
        scores, stack = np.empty(_BLOCK_SIZE, np.float32), np.empty((self._depth, 2 * FANOUT), np.int32)
        arguments = (
            self.index,
            request,
            self.space.scaling,
            create_collector(request, query_count=2),
            query_indices,
            points,
            score_offsets,
            max_steps,
            scores,
            stack,
        )

        def traverse_tree(mode: int) -> tuple[int, float]:
            embed_queries()
            return _traverse_tree(mode, *arguments)

        return traverse_tree


@monomorphic_kernel
def _fill_nodes(index: _KDTreeIndex, first_node: int, stop_node: int, scratch: np.ndarray) -> None:
    """Transpose the leaves of the given nodes to column-major order, and compute their children's bounding boxes.

    Deeper nodes must be filled first. An empty child gets a box that is infinitely far from every point.
    """
    dimension_count, boxes, leaf_points = index.dimension_count, index.bounding_boxes, index.leaf_points
    for node in range(first_node, stop_node):
        for branch in range(FANOUT):
            child, start = index.children[node, branch], index.child_offsets[node, branch] * dimension_count
            count = 0 if child else index.child_offsets[node, branch + 1] - index.child_offsets[node, branch]
            for i in range(count * dimension_count):
                scratch[i] = leaf_points[to_unsigned(start + i)]
            for j in range(dimension_count):
                low, high = np.float32(np.inf), np.float32(-np.inf)
                if child:
                    child_box_offset = (child * dimension_count + j) * 2 * FANOUT
                    low = reduce_min(load(boxes, child_box_offset, FANOUT))
                    high = reduce_max(load(boxes, child_box_offset + FANOUT, FANOUT))
                for i in range(count):
                    value = leaf_points[to_unsigned(start + j * count + i)] = scratch[
                        to_unsigned(i * dimension_count + j)
                    ]
                    low, high = low if low < value else value, high if high > value else value
                box_offset = (node * dimension_count + j) * 2 * FANOUT + branch
                boxes[box_offset], boxes[box_offset + FANOUT] = low, high


@jit_inline
def _compute_child_keys(index: _KDTreeIndex, norm: int, node: int, point: np.ndarray) -> Any:
    """Return a unique int32 sort key for each child: its box score's bits, with the child index as the low 4 bits."""
    scores = compute_box_scores(norm, index.bounding_boxes, node, point)
    return (reinterpret(scores, np.int32) & -FANOUT) + load(_CHILD_INDICES, 0, FANOUT)


@jit_inline
def _find_next_key(keys: Any, key: int) -> int:
    """Return the smallest of `keys` that exceeds `key`, or `_MAX_KEY` if there is none.

    The keys are shifted so that `key` becomes the largest int32, which makes the larger keys wrap to the smallest.
    """
    shift = _MAX_KEY - key
    return min(to_signed(reduce_min(keys + shift)) - shift + 2**32, _MAX_KEY)


@jit_inline
def _compute_row_scores(
    index: _KDTreeIndex, norm: int, start: int, count: int, block_offset: int, point: np.ndarray
) -> Any:
    """Return the scores of `_BLOCK_SIZE` rows, from `block_offset`, of the leaf of `count` rows at `start`.

    Lanes past the end of the leaf are inf.
    """
    scores = load(_PADDING_SCORES, max(0, _BLOCK_SIZE + block_offset - count), _BLOCK_SIZE)
    offset = start * index.dimension_count + block_offset
    for j in range(index.dimension_count):
        scores = accumulate_scores(norm, scores, load(index.leaf_points, offset + j * count, _BLOCK_SIZE) - point[j])
    return scores


@jit_inline
def _compute_magnitude(norm: int, point: np.ndarray) -> float:
    """Return the L1 norm of `point` if `norm` is L1_NORM, and otherwise its L2 norm."""
    total = 0.0
    for j in range(len(point)):
        total += point[j] * point[j] if norm != L1_NORM else abs(point[j])
    return total if norm == L1_NORM else np.sqrt(total)


@search_kernel
def _traverse_tree(
    mode: int,
    index: _KDTreeIndex,
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    query_indices: np.ndarray,
    points: np.ndarray,
    score_offsets: np.ndarray,
    max_steps: int,
    scores: np.ndarray,
    stack: np.ndarray,
) -> tuple[int, float]:
    """Search for each query, and return the retry count and the mean steps per query.

    Queries that need a retry are moved to the front of `query_indices`. Once the total steps exceed `max_steps`, the
    search stops, with incomplete results.
    """
    is_single_neighbor = (
        request.distances.shape[1] == 1 and mode == OPTIMISTIC and not (has_constraints(request) or len(request.radius))
    )
    dimension_count = index.dimension_count
    retry_count = step_count = 0
    query_count = len(query_indices)
    for i in range(query_count + 1):
        if i < query_count:
            point = points[i * dimension_count : (i + 1) * dimension_count]
            error = index.absolute_error + index.point_error * _compute_magnitude(scaling.norm, point)
            init_query(
                request,
                scaling,
                collector,
                i & 1,
                query_indices[i],
                mode,
                score_offsets[i],
                absolute_error=error,
                absolute_margin=2 * error,
            )
            step_count += _collect_candidates(
                index, request, scaling, collector, i & 1, point, is_single_neighbor, scores, stack
            )
            if is_single_neighbor:
                prefetch_candidates(request, collector, i & 1)
            if step_count > max_steps:
                return retry_count, step_count / (i + 1)
        # Each query is reranked after the next one's traversal, by which time a prefetched row is in the CPU cache.
        if i:
            state_index = (i - 1) & 1
            if is_single_neighbor and not collector.query_states[state_index].result_count:
                is_proven = select_nearest_candidate(request, scaling, collector, state_index)
            else:
                is_proven = prune_candidates(request, scaling, collector, state_index, is_final=True)
            if not is_proven:
                query_indices[retry_count], query_indices[i - 1] = query_indices[i - 1], query_indices[retry_count]
                retry_count += 1
    return retry_count, step_count / query_count


@jit_inline
def _collect_candidates(
    index: _KDTreeIndex,
    request: SearchRequest,
    scaling: ScoreScale,
    collector: CandidateCollector,
    state_index: int,
    point: np.ndarray,
    is_single_neighbor: bool,
    scores: np.ndarray,
    stack: np.ndarray,
) -> int:
    """Push the rows within the limit of the query at `point`, depth first and nearest child first. Return the steps.

    For each ancestor of the current node, a row of `stack` holds its children's keys, its node index and the key to
    resume from.
    """
    state, norm, step_count = collector.query_states[state_index], scaling.norm, 0
    depth = node = to_signed(0)
    keys = _compute_child_keys(index, norm, node, point)
    key = to_signed(reduce_min(keys))
    while True:
        if key & -FANOUT > np.float32(state.limit).view(np.int32):
            if not depth:
                return step_count
            depth -= 1
            keys = load(stack, depth * stack.shape[1], FANOUT)
            node = to_signed(stack[to_unsigned(depth), FANOUT])
            key = to_signed(stack[to_unsigned(depth), FANOUT + 1])
            continue
        branch, key = to_unsigned(key & (FANOUT - 1)), _find_next_key(keys, key)
        child = to_signed(index.children[to_unsigned(node), branch])
        if child:
            store(stack, depth * stack.shape[1], keys)
            stack[to_unsigned(depth), FANOUT], stack[to_unsigned(depth), FANOUT + 1] = node, key
            depth, node, step_count = depth + 1, child, step_count + 1
            keys = _compute_child_keys(index, norm, node, point)
            key = to_signed(reduce_min(keys))
            continue
        start = to_signed(index.child_offsets[to_unsigned(node), branch])
        count = index.child_offsets[to_unsigned(node), branch + to_unsigned(1)] - start
        prefetch(index.row_order, start)
        prefetch(index.row_order, start + count - 1)
        block_offset = 0
        while block_offset < count:
            if norm == SQUARED_L2_NORM:  # A constant norm moves the branch out of the loop over dimensions.
                row_scores = _compute_row_scores(index, SQUARED_L2_NORM, start, count, block_offset, point)
            else:
                row_scores = _compute_row_scores(index, norm, start, count, block_offset, point)
            if is_single_neighbor and state.kth_score == _UNSET_KTH_SCORE:
                tighten_limit(scaling, state, reduce_min(row_scores))
            hit_mask = mask_less_equal(row_scores, state.limit)
            if hit_mask:
                store(scores, 0, row_scores)
                push_candidates(
                    request, scaling, collector, state_index, hit_mask, scores, index.row_order, start + block_offset
                )
                if should_prune(collector, state_index):
                    prune_candidates(request, scaling, collector, state_index, is_final=False)
            block_offset, step_count = block_offset + _BLOCK_SIZE, step_count + 1

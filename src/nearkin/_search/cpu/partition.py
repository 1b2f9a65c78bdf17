"""Recursive space partitioning that makes nearby rows adjacent, for the k-d tree and the quantized scan."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_callee, jit_inline, noalloc_kernel
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._runtime.simd import load, splat, store
from nearkin._search.matrix import VECTOR_SIZE, to_signed, to_unsigned

FANOUT = 16
"""The number of children of a node: four levels of binary splits, indexed from 1 as in a binary heap."""

_TYPICAL_FANOUT = 12
_SAMPLE_SIZE = 128
_ROWS_PER_CHUNK = 1 << 15
_BLOCK_SIZE = 256


class PartitionNodes(NamedTuple):
    """The nodes of a partition, one per row of each array, in breadth-first order."""

    child_offsets: np.ndarray
    """Child i of a node holds `row_order[child_offsets[node, i] : child_offsets[node, i + 1]]`."""
    children: np.ndarray
    """The node index of each child, or 0 if the child is a leaf."""
    split_dimensions: np.ndarray
    split_thresholds: np.ndarray


class SpacePartition:
    """A 16-ary partition of flat `points`. Constructing it permutes `row_order`, in place, into leaf order.

    A leaf holds about `leaf_size` rows or fewer, and at most twice as many.
    """

    def __init__(
        self, points: np.ndarray, dimension_count: int, row_order: np.ndarray, leaf_size: int, n_jobs: int | None
    ) -> None:
        self.row_order, self.dimension_count = row_order, dimension_count
        order_buffer, child_labels = np.empty_like(row_order), np.empty(len(row_order), np.uint8)

        def split_chunk(level: PartitionNodes, start: int, stop: int) -> None:
            scratch = np.empty(_SAMPLE_SIZE + 4 * FANOUT + 1, np.uint32), np.empty(2 * VECTOR_SIZE, np.float32)
            _split_nodes(
                points, dimension_count, row_order, order_buffer, child_labels, leaf_size, level, start, stop, *scratch
            )

        levels, self.level_starts = [], [0]
        starts, stops = np.zeros(1, np.int32), np.full(1, len(row_order), np.int32)
        while node_count := len(starts):
            split_dimensions, children = np.zeros((2, node_count, FANOUT), np.uint32)
            level = PartitionNodes(
                np.empty((node_count, FANOUT + 1), np.int32),
                children,
                split_dimensions,
                np.empty((node_count, FANOUT), np.float32),
            )
            level.child_offsets[:, 0], level.child_offsets[:, FANOUT] = starts, stops
            chunk_size = 1 + _ROWS_PER_CHUNK * node_count // int((stops - starts).sum())
            run_parallel_chunks(partial(split_chunk, level), node_count, chunk_size, n_jobs)
            starts, stops = level.child_offsets[:, :-1], level.child_offsets[:, 1:]
            is_internal = stops - starts > 2 * leaf_size
            starts, stops = starts[is_internal], stops[is_internal]
            levels.append(level)
            self.level_starts.append(self.level_starts[-1] + node_count)
            children[is_internal] = np.arange(self.level_starts[-1], self.level_starts[-1] + len(starts))
        self.nodes = PartitionNodes(*map(np.concatenate, zip(*levels, strict=True)))

    def list_levels_bottom_up(self) -> list[tuple[int, int]]:
        """Return the (start, stop) node indices of each level, deepest first."""
        return list(pairwise(self.level_starts))[::-1]

    def find_leaf_offsets(self, points: np.ndarray) -> np.ndarray:
        """Return, for each point in the flat array `points`, the offset in `row_order` at which its leaf begins."""
        leaf_offsets = np.empty(len(points) // self.dimension_count, np.int32)
        _fill_leaf_offsets(self.nodes, points, self.dimension_count, leaf_offsets)
        return leaf_offsets


@noalloc_kernel
def _split_nodes(
    points: np.ndarray,
    dimension_count: int,
    row_order: np.ndarray,
    order_buffer: np.ndarray,
    child_labels: np.ndarray,
    leaf_size: int,
    level: PartitionNodes,
    first_node: int,
    stop_node: int,
    scratch: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Split the nodes `first_node` to `stop_node` (exclusive) of `level` into FANOUT children each.

    This fills the nodes' splits and child offsets, and sorts their segments of `row_order` by child. `order_buffer`,
    `child_labels`, `scratch` and `moments` are scratch space.
    """
    sample, counts = scratch[:_SAMPLE_SIZE], scratch[_SAMPLE_SIZE:]
    for node in range(first_node, stop_node):
        child_offsets = level.child_offsets[node]
        split_dimensions = level.split_dimensions[node]
        split_thresholds = level.split_thresholds[node]
        start, row_count = to_signed(child_offsets[0]), to_signed(child_offsets[FANOUT] - child_offsets[0])
        # Choose a child size that fills complete nodes, so that only nodes near the top are sparse. The root is kept
        # full, because its children are the units of parallel work.
        target_size = np.float64(leaf_size)
        while target_size * _TYPICAL_FANOUT * (_TYPICAL_FANOUT if row_count == len(row_order) else 1.5) < row_count:
            target_size *= _TYPICAL_FANOUT
        sample_size = row_count if row_count < _SAMPLE_SIZE else _SAMPLE_SIZE
        for i in range(sample_size):
            jitter = (i * 158 & 255) / 256 if sample_size < row_count else 0.5
            sample[i] = row_order[start + to_signed((i + jitter) * (row_count / sample_size))]
        _choose_splits(
            points,
            dimension_count,
            sample,
            sample_size,
            target_size * sample_size / row_count,
            split_dimensions,
            split_thresholds,
            counts,
            moments,
        )
        for block_start in range(start, start + row_count, _BLOCK_SIZE):
            stop = block_start + _BLOCK_SIZE if block_start + _BLOCK_SIZE < start + row_count else start + row_count
            _assign_children(
                points,
                dimension_count,
                row_order[block_start:stop],
                split_dimensions,
                split_thresholds,
                child_labels[block_start:stop],
            )
        store(counts, 0, splat(np.uint32(0), FANOUT))
        for j in range(start, start + row_count):
            order_buffer[to_unsigned(j)] = row_order[to_unsigned(j)]
            counts[child_labels[to_unsigned(j)]] += 1
        # If no split separates the rows, divide them arbitrarily.
        if counts[child_labels[start]] == row_count and row_count > leaf_size:
            for branch in range(FANOUT):
                child_offsets[branch] = start + (
                    row_count * branch // FANOUT
                    if row_count > FANOUT * leaf_size
                    else min(row_count, branch * leaf_size)
                )
            continue
        for branch in range(FANOUT):
            child_offsets[branch + 1] = child_offsets[branch] + counts[branch]
            counts[branch] = child_offsets[branch]
        for j in range(start, start + row_count):
            label = child_labels[to_unsigned(j)]
            target = counts[label]
            counts[label], row_order[target] = target + 1, order_buffer[to_unsigned(j)]


@jit_callee
def _choose_splits(
    points: np.ndarray,
    dimension_count: int,
    sample: np.ndarray,
    sample_size: int,
    target_size: float,
    split_dimensions: np.ndarray,
    split_thresholds: np.ndarray,
    spans: np.ndarray,
    moments: np.ndarray,
) -> None:
    """Fill one node's `split_dimensions` and `split_thresholds` by recursively splitting the row indices in `sample`.

    Each split is at the mean of the dimension of highest variance. A subset of at most `target_size` rows gets an
    infinite threshold, which leaves it unsplit. `sample` is permuted; `spans` and `moments` are scratch space.
    """
    spans[2], spans[3] = 0, sample_size
    for split_index in range(1, FANOUT):
        start, stop = to_signed(spans[2 * split_index]), to_signed(spans[2 * split_index + 1])
        dimension, threshold, max_scatter = 0, np.float32(np.inf), np.float32(0)
        for first_dimension in range(0, dimension_count if stop - start > target_size else 0, VECTOR_SIZE):
            anchor = load(points, sample[start] * dimension_count + first_dimension, VECTOR_SIZE)
            sums = squares = splat(np.float32(0), VECTOR_SIZE)
            for i in range(start, stop):
                deviations = (
                    load(points, sample[to_unsigned(i)] * dimension_count + first_dimension, VECTOR_SIZE) - anchor
                )
                sums += deviations
                squares += deviations * deviations
            means = sums * (1 / (stop - start))
            store(moments, 0, squares - sums * means)
            store(moments, VECTOR_SIZE, anchor + means)
            for j in range(
                VECTOR_SIZE if first_dimension + VECTOR_SIZE < dimension_count else dimension_count - first_dimension
            ):
                if moments[j] > max_scatter:
                    dimension, threshold, max_scatter = first_dimension + j, moments[VECTOR_SIZE + j], moments[j]
        split_dimensions[split_index], split_thresholds[split_index] = dimension, threshold
        if 2 * split_index < FANOUT:
            middle = start
            for i in range(start, stop):
                row = sample[to_unsigned(i)]
                sample[to_unsigned(i)], sample[to_unsigned(middle)] = sample[to_unsigned(middle)], row
                middle += points[to_unsigned(row * dimension_count + dimension)] <= threshold
            (
                spans[4 * split_index],
                spans[4 * split_index + 1],
                spans[4 * split_index + 2],
                spans[4 * split_index + 3],
            ) = start, middle, middle, stop


@jit_inline
def _descend_split(
    split_index: int, points: np.ndarray, point_offset: int, split_dimensions: np.ndarray, split_thresholds: np.ndarray
) -> int:
    """Return the heap index of the side of split `split_index` on which the point at `point_offset` lies."""
    return 2 * split_index + (
        points[to_unsigned(point_offset + split_dimensions[to_unsigned(split_index)])]
        > split_thresholds[to_unsigned(split_index)]
    )


@jit_inline
def _assign_children(
    points: np.ndarray,
    dimension_count: int,
    row_indices: np.ndarray,
    split_dimensions: np.ndarray,
    split_thresholds: np.ndarray,
    child_labels: np.ndarray,
) -> None:
    """Write to `child_labels` the child, from 0 to FANOUT - 1, that contains each row of `row_indices`.

    All rows descend one split at a time, as the CPU overlaps many short chains of loads better than a few long ones.
    """
    for i in range(len(row_indices)):
        child_labels[i] = _descend_split(
            1, points, row_indices[i] * dimension_count, split_dimensions, split_thresholds
        )
    for mask in 2 * FANOUT - 1, 2 * FANOUT - 1, FANOUT - 1:
        for i in range(len(row_indices)):
            child_labels[i] = (
                _descend_split(
                    child_labels[i], points, row_indices[i] * dimension_count, split_dimensions, split_thresholds
                )
                & mask
            )


@noalloc_kernel
def _fill_leaf_offsets(
    nodes: PartitionNodes, points: np.ndarray, dimension_count: int, leaf_offsets: np.ndarray
) -> None:
    """Write to `leaf_offsets` the offset in the row order at which each point's leaf begins."""
    # All points descend one level at a time, so that their loads overlap. A point at node n is stored as -1 - n.
    for i in range(len(leaf_offsets)):
        leaf_offsets[i] = -1
    is_descending = True
    while is_descending:
        is_descending = False
        for i in range(len(leaf_offsets)):
            if leaf_offsets[i] < 0:
                node = to_unsigned(-1 - leaf_offsets[i])
                split_index = 1
                for _ in range(4):
                    split_index = _descend_split(
                        split_index,
                        points,
                        i * dimension_count,
                        nodes.split_dimensions[node],
                        nodes.split_thresholds[node],
                    )
                branch = to_unsigned(split_index - FANOUT)
                child = to_signed(nodes.children[node, branch])
                leaf_offsets[i] = -1 - child if child else nodes.child_offsets[node, branch]
                is_descending |= child > 0

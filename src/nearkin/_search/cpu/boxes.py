"""Lower bounds on the scores from a point to 16 bounding boxes at once, for the k-d tree and the quantized scan.

A group of boxes is stored flat, as (n_dimensions, 2, BOX_GROUP_SIZE): the lower bounds, then the upper bounds.
"""

from typing import Any

import numpy as np

from nearkin._runtime.jit import jit_inline
from nearkin._runtime.simd import fma, load, maximum, splat
from nearkin._search.cpu.point_space import L1_NORM, SQUARED_L2_NORM

BOX_GROUP_SIZE = 16


@jit_inline
def accumulate_scores(norm: int, scores: Any, differences: Any) -> Any:
    """Return `scores` updated with one dimension's `differences` under `norm`."""
    if norm == SQUARED_L2_NORM:
        return fma(differences, differences, scores)
    return scores + abs(differences) if norm == L1_NORM else maximum(scores, abs(differences))


@jit_inline
def compute_box_scores(norm: int, boxes: np.ndarray, group: int, point: np.ndarray) -> Any:
    """Return a SIMD vector of the scores from `point` to each box of `group`."""
    if norm == SQUARED_L2_NORM:  # A constant norm moves the branch out of the loop.
        return _compute_box_scores_for_norm(SQUARED_L2_NORM, boxes, group, point)
    return _compute_box_scores_for_norm(norm, boxes, group, point)


@jit_inline
def _compute_box_scores_for_norm(norm: int, boxes: np.ndarray, group: int, point: np.ndarray) -> Any:
    scores = splat(np.float32(0), BOX_GROUP_SIZE)
    offset = group * len(point) * 2 * BOX_GROUP_SIZE
    for j in range(len(point)):
        below = load(boxes, offset, BOX_GROUP_SIZE) - point[j]
        above = point[j] - load(boxes, offset + BOX_GROUP_SIZE, BOX_GROUP_SIZE)
        scores = accumulate_scores(norm, scores, maximum(maximum(below, above), 0.0))
        offset += 2 * BOX_GROUP_SIZE
    return scores

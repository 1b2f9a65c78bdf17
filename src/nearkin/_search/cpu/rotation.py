"""A rotation of the points to their principal axes, after which a few dimensions rule out most rows.

A full rotation would take n_dimensions ** 2 products for each point. This one is a product of Householder reflections,
one for each leading axis, and takes 2 * n_axes * n_dimensions. It preserves distances, so the filters stay tight.
"""

import math
from copy import copy

import numpy as np

from nearkin._search.cpu.point_space import SQUARED_L2_NORM, PointSpace, Rotation
from nearkin._search.cpu.quantization import choose_quantizer
from nearkin._search.cpu.scan_model import estimate_neighborhood, estimate_visit_fractions
from nearkin._search.matrix import VECTOR_SIZE

_SAMPLE_ROWS_PER_AXIS, _MIN_SAMPLE_SIZE = 12, 256
_QUERIES_PER_AXIS, _MIN_AXIS_COUNT, _MAX_AXIS_COUNT = 64, 16, 64
_COST_PER_AXIS, _COST_PER_DIMENSION = 4, 64
"""The time to rotate one dimension of a point, for each axis and besides, over the time to scan it for one query."""
_MAX_RANK_RATIO = 0.75
_MIN_VARIANCE_RATIO = 2.5


def rotate_if_correlated(space: PointSpace, query_count: int, k: int) -> PointSpace:
    """Return `space` with its principal axes first, if that repays itself in `query_count` queries; else `space`."""
    axis_count = min(max(query_count // _QUERIES_PER_AXIS, _MIN_AXIS_COUNT), _MAX_AXIS_COUNT, space.dimension_count)
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_AXIS * axis_count)
    sample = space.embed_sample(sample_size + _MIN_SAMPLE_SIZE)
    norms = np.sqrt(np.einsum("ij,ij->i", sample, sample))
    if not (max_norm := 2 * np.median(norms)) > 0:
        return space
    sample /= np.maximum(norms, max_norm)[:, None]  # Outliers would set the axes.
    sample -= sample.mean(axis=0)
    # Any sample is concentrated along its own axes, so other rows judge them.
    is_held_out = np.arange(len(sample)) * _MIN_SAMPLE_SIZE % len(sample) < _MIN_SAMPLE_SIZE
    axes, held_out = _find_principal_axes(sample[~is_held_out], axis_count), sample[is_held_out]
    variances, axis_variances = (np.einsum("ij,ij->j", points, points) for points in (held_out, held_out @ axes))
    # The other dimensions are assumed to keep their proportions.
    remainder = np.sort(variances)[: space.dimension_count - len(axis_variances)]
    remainder *= max(variances.sum() - axis_variances.sum(), 0) / max(remainder.sum(), 1e-30)
    if not _compute_mean_rank(np.append(axis_variances, remainder)) < _MAX_RANK_RATIO * _compute_mean_rank(variances):
        return space
    rotation, radius = _build_rotation(axes), estimate_neighborhood(held_out, k / space.row_count).radius
    before = _count_visited_dimensions(points := held_out[::2].copy(), radius)
    rotation.apply(points)
    after = _count_visited_dimensions(points, radius)
    saved_dimensions = before - after + VECTOR_SIZE  # The last term is for tighter boxes, which the model omits.
    rotation_cost = _COST_PER_AXIS * rotation.basis.size + _COST_PER_DIMENSION * space.dimension_count
    if query_count * saved_dimensions < rotation_cost:
        return space
    rotated = copy(space)
    rotated.rotation, rotated.point_error = rotation, space.point_error + 2 * rotation.relative_error
    rotated.scaling = space.scaling._replace(relative_error=space.scaling.relative_error + 2 * rotation.relative_error)
    return rotated


def _find_principal_axes(sample: np.ndarray, axis_count: int) -> np.ndarray:
    """Return approximate principal axes of the centered `sample`, as columns, by two steps of subspace iteration."""
    if sample.shape[1] <= 2 * axis_count:
        basis = np.eye(sample.shape[1], dtype=np.float32)
    else:
        basis = np.linalg.qr(sample.T @ (sample @ sample[:: len(sample) // axis_count][:axis_count].T))[0]
        basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
    projected = sample @ basis
    variances, axes = np.linalg.eigh(projected.T @ projected)
    variances, axes = variances[::-1][:axis_count], axes[:, ::-1][:, :axis_count]
    # An axis that is barely longer than the average of the remaining ones is not worth its products.
    remainders = np.einsum("ij,ij", sample, sample) - variances.cumsum() + variances
    is_long = variances * (sample.shape[1] - np.arange(axis_count)) > _MIN_VARIANCE_RATIO * remainders
    count = axis_count if sample.shape[1] <= axis_count else 1 + np.flatnonzero(is_long).max(initial=0)
    return basis @ axes[:, :count]


def _build_rotation(axes: np.ndarray) -> Rotation:
    """Return the product of reflections that maps the orthonormal columns of `axes` to the first dimensions."""
    dimension_count, axis_count = axes.shape
    reflectors = np.tril(np.linalg.qr(axes.astype(float), mode="raw")[0].T, -1) + np.eye(dimension_count, axis_count)
    # The product is I - V @ inverse(S) @ V.T, where S is the upper triangle of V.T @ V with its diagonal halved.
    gram = reflectors.T @ reflectors
    basis, triangle = np.linalg.qr(reflectors)
    update = triangle @ np.linalg.solve(np.triu(gram) - np.diag(gram.diagonal() / 2), reflectors.T)
    # `basis` is orthonormal and `update` has a spectral norm of at most 2, which bounds both products' rounding.
    relative_error = 2.0**-24 * (2.02 * math.sqrt(axis_count) * (dimension_count + axis_count + 2) + 2)
    return Rotation(basis.astype(np.float32), update.astype(np.float32), relative_error)


def _count_visited_dimensions(sample: np.ndarray, radius: float) -> float:
    """Return the mean number of dimensions that a scan of points like `sample` reads before an early exit."""
    pair_order = choose_quantizer(sample, SQUARED_L2_NORM).pair_order
    return VECTOR_SIZE * float(estimate_visit_fractions(sample, pair_order, radius).sum())


def _compute_mean_rank(variances: np.ndarray) -> float:
    """Return the mean rank of a dimension, weighted by variance, with the dimension of highest variance first."""
    variances = np.sort(variances)[::-1]
    return float(variances @ np.arange(1, len(variances) + 1) / max(variances.sum(), 1e-30))

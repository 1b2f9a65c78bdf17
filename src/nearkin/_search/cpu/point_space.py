"""An embedding of rows as float32 points, whose distances are lower bounds on the scaled exact distances.

A number becomes a coordinate, a cyclic value a point on a circle, a location a point on a sphere, a category a few
indicators and a missing value the column's center. So the search strategies need only three norms.
"""

import math
from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np

from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._search.cpu.coordinates import (
    COORDINATE_OFFSET,
    GAIN,
    LEVEL_OFFSET,
    ORIGIN,
    PointLayout,
    fill_points,
    fill_raw_coordinates,
)
from nearkin._search.matrix import VECTOR_SIZE, FlatMatrix, round_up, to_flat_matrix
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import FormulaType, TermType
from nearkin._search.metrics.haversine import EARTH_RADIUS

LINF_NORM, L1_NORM, SQUARED_L2_NORM = 0, 1, 2
"""A point's score is the maximum, the sum or the sum of squares of its absolute differences from the query."""

_MAX_INDICATORS = 16
_SAMPLE_SIZE = 63
_ELEMENTS_PER_CHUNK = 1 << 18


class ScoreScale(NamedTuple):
    """The constants that convert an exact distance to the highest score of a row within it; see `candidates.py`."""

    norm: int
    scale: float
    """An upper bound on the ratio of the distance between two points to the exact distance between their rows."""
    sphere_radius: float
    """The scaled radius of the Earth, if the distance is a single great-circle distance; otherwise 0."""
    quantization_scale: float
    """Filter units per coordinate unit."""
    relative_error: float
    """A bound on the relative rounding error of the filter's sum."""


class Rotation(NamedTuple):
    """An orthogonal map of float32 points: `points - points @ basis @ update`."""

    basis: np.ndarray
    update: np.ndarray
    relative_error: float
    """A bound on the rounding error of a point, as a fraction of its norm."""

    def apply(self, points: np.ndarray) -> None:
        """Rotate, in place, the contiguous `points`, which may be flat."""
        points = points.reshape(-1, len(self.basis))
        points -= points @ self.basis @ self.update


class PointSpace:
    """The float32 embedding of `rows` and of queries for `distance`, with its error bounds. It stores no points."""

    rotation: Rotation | None = None
    point_error = 2.0**-23
    """A bound on the rounding errors of a query and of a row near it, together, as a fraction of the query's norm."""

    def __init__(self, rows: np.ndarray, distance: Distance) -> None:
        self.formula, self.rows, self.row_count = distance.formula, to_flat_matrix(rows), len(rows)
        p = distance.p if distance.name == "minkowski" else 2.0
        is_single_location = len(distance.terms) == 2 and distance.terms[0] == TermType.LATITUDE
        self.norm = SQUARED_L2_NORM if is_single_location or 2 <= p <= 4 else L1_NORM if p < 2 else LINF_NORM
        sample_indices = self.sample_row_indices(_SAMPLE_SIZE)
        has_missing = (
            self.formula.formula_type <= FormulaType.MIXED and p == 2 and math.isnan(rows[sample_indices].max())
        )
        self.layout, gains, radius_sum = _build_layout(rows, distance, self.norm, has_missing)
        self.dimension_count = self.layout.dimension_count
        scale = self._fit_center_and_scale(sample_indices, gains)
        # Sines and unit vectors are rounded before they are centered. The last term covers underflow.
        self.absolute_error = 1e-14 * radius_sum * scale + 1e-15 * self.dimension_count
        # A sum of n terms exceeds their p-norm by at most n ** (1 - 1 / p), and likewise for a sum of squares.
        norm_ratio = (
            len(distance.terms) ** (1 / self.norm - 1 / p) if 0 < self.norm < p and not is_single_location else 1.0
        )
        sphere_radius = EARTH_RADIUS * float(distance.factors[0]) if is_single_location and not has_missing else 0.0
        self.scaling = ScoreScale(
            norm=self.norm,
            scale=scale * norm_ratio,
            sphere_radius=sphere_radius,
            quantization_scale=1.0,
            relative_error=(self.dimension_count + 8) * 2.0**-23,
        )

    def sample_row_indices(self, size: int) -> np.ndarray:
        """Return up to `size` row indices, spread deterministically over all rows."""
        return sample_quasirandom_indices(self.row_count, size)

    def embed_sample(self, size: int) -> np.ndarray:
        """Return the points of up to `size` rows, of shape (n_points, dimension_count)."""
        return self.embed_rows(self.sample_row_indices(size))[:-VECTOR_SIZE].reshape(-1, self.dimension_count)

    def embed_rows(self, row_indices: np.ndarray, out: np.ndarray | None = None, n_jobs: int | None = 1) -> np.ndarray:
        """Return the points of the stored rows at `row_indices`, flat and padded with zeros, in `out` if given."""
        dimension_count = self.dimension_count
        points = np.empty(len(row_indices) * dimension_count + VECTOR_SIZE, np.float32) if out is None else out
        points[len(row_indices) * dimension_count :] = 0

        def embed_chunk(start: int, stop: int) -> None:
            chunk_points = points[start * dimension_count : stop * dimension_count]
            fill_points(
                self.formula,
                self.layout,
                self.rows,
                row_indices[start:stop],
                chunk_points,
                _NO_SCORE_OFFSETS,
                self._allocate_scratch(),
            )
            if self.rotation:
                self.rotation.apply(chunk_points)

        run_parallel_chunks(
            embed_chunk, len(row_indices), 1 + _ELEMENTS_PER_CHUNK // (dimension_count + VECTOR_SIZE), n_jobs
        )
        return points

    def prepare_projection(self, dimension_indices: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that maps row indices to approximate 2-D points in only the given dimensions."""
        unrotated, axes = copy(self), None
        if self.rotation:
            unrotated.rotation, axes = None, -self.rotation.basis @ self.rotation.update[:, dimension_indices]
            axes[dimension_indices, np.arange(len(dimension_indices))] += 1

        def project_rows(row_indices: np.ndarray) -> np.ndarray:
            points = unrotated.embed_rows(row_indices)[:-VECTOR_SIZE].reshape(-1, self.dimension_count)
            return points.take(dimension_indices, axis=1) if axes is None else points @ axes

        return project_rows

    def embed_queries(self, queries: FlatMatrix, query_indices: np.ndarray) -> np.ndarray:
        """Return the points of the queries at `query_indices`, flat and without padding."""
        points, _, fill_buffers = self.prepare_query_embedding(queries, query_indices)
        fill_buffers()
        return points[:-VECTOR_SIZE]

    def prepare_query_embedding(
        self, queries: FlatMatrix, query_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Callable[[], None]]:
        """Return buffers for the queries' points (flat, padded) and score offsets, and a function that fills both.

        A query's score offset is the score that its own missing values add against every row.
        """
        points = np.zeros(len(query_indices) * self.dimension_count + VECTOR_SIZE, np.float32)
        score_offsets = np.empty(len(query_indices))
        arguments = (
            self.formula,
            self.layout,
            queries,
            query_indices,
            points[:-VECTOR_SIZE],
            score_offsets,
            self._allocate_scratch(),
        )

        def fill_buffers() -> None:
            fill_points(*arguments)
            if self.rotation:
                self.rotation.apply(points[:-VECTOR_SIZE])

        return points, score_offsets, fill_buffers

    def _allocate_scratch(self) -> np.ndarray:
        return np.zeros((2, self.formula.column_count + self.dimension_count + VECTOR_SIZE))

    def _fit_center_and_scale(self, sample_indices: np.ndarray, gains: np.ndarray) -> float:
        """Set the layout's origin and gains from medians of the sampled rows, and return the overall scale.

        A typical row lands about 1 from the origin, where float32 is most accurate, regardless of outliers.
        """
        dimension_count, axis_transforms = self.dimension_count, self.layout.axis_transforms
        raw_coordinates = np.empty((len(sample_indices), dimension_count))
        fill_raw_coordinates(
            self.formula, self.layout, self.rows, sample_indices, raw_coordinates, self._allocate_scratch()
        )
        medians = np.sort(raw_coordinates, axis=0)[len(raw_coordinates) // 2]
        # DTW compares different columns, so they must share one origin.
        if self.formula.formula_type == FormulaType.DTW:
            medians[:] = np.sort(medians)[dimension_count // 2]
        with np.errstate(over="ignore", invalid="ignore"):
            magnitudes = np.sort((abs(raw_coordinates - medians) * gains).max(axis=1))
        magnitudes = magnitudes[magnitudes > 0]
        median_magnitude = float(magnitudes[len(magnitudes) // 2]) if len(magnitudes) else 1.0
        scale = min(max(1 / median_magnitude, 1e-300), 1e300 / max(1.0, float(gains.max())))
        axis_transforms[ORIGIN, :dimension_count], axis_transforms[GAIN, :dimension_count] = (
            medians / 2,
            gains * (2 * scale),
        )
        self.layout = self.layout._replace(scale=scale)
        return scale


_NO_SCORE_OFFSETS = np.empty(0)


def sample_quasirandom_indices(population_size: int, sample_size: int) -> np.ndarray:
    """Return up to `sample_size` ascending uint32 indices below `population_size`, deterministically.

    There is one in each equal stratum, with golden-ratio jitter to avoid aliasing with periodic data.
    """
    if population_size <= sample_size:
        return np.arange(population_size, dtype=np.uint32)
    strata = np.arange(sample_size)
    return ((strata + strata * 0.6180339887 % 1) * (population_size / sample_size)).astype(np.uint32)


def _build_layout(
    rows: np.ndarray, distance: Distance, norm: int, has_missing: bool
) -> tuple[PointLayout, np.ndarray, float]:
    """Assign dimensions to the columns. Return the layout, each dimension's gain, and a sum of radii.

    The sum covers the coordinates on circles and spheres, and scales the bound on their rounding error.
    """
    column_count = len(distance.terms)
    offsets = np.zeros((2, column_count + 1), np.int64)
    offsets[COORDINATE_OFFSET] = np.arange(column_count + 1)
    gains = distance.factors if distance.name == "minkowski" else np.ones(column_count)
    radius_sum = column_count if distance.name == "cosine" else 0.0
    indicators = [np.empty(0, np.int8)]
    if distance.formula.formula_type == FormulaType.MIXED:
        dimension_counts, column_gains = np.ones(column_count, np.int64), np.ones(column_count)
        for j, term in enumerate(distance.terms.tolist()):
            indicators.append(_assign_indicators(rows[:, j]) if term == TermType.CATEGORY else indicators[0])
            if term == TermType.CATEGORY and (indicator_count := int(indicators[-1].max()) + 1) > 2:
                # A mismatch changes two indicators, each of which contributes half.
                dimension_counts[j], column_gains[j] = indicator_count, 0.5 ** (1 / norm) if norm else 1.0
            elif term in (TermType.CYCLE, TermType.LATITUDE):
                dimension_counts[j], radius = (
                    (2, distance.periods[j] / math.tau) if term == TermType.CYCLE else (3, EARTH_RADIUS)
                )
                column_gains[j] = radius / math.sqrt(dimension_counts[j]) if norm == L1_NORM else radius
                radius_sum += 4 * radius * float(distance.factors[j])
            elif term == TermType.LONGITUDE:
                dimension_counts[j] = 0
        offsets[COORDINATE_OFFSET, 1:], offsets[LEVEL_OFFSET] = (
            dimension_counts.cumsum(),
            np.cumsum([len(column_indicators) for column_indicators in indicators]),
        )
        gains = np.repeat(gains * column_gains, dimension_counts)
    gains = np.append(gains, 1.0) if has_missing else gains
    has_score_offsets = distance.p == norm and norm != LINF_NORM
    axis_transforms = np.zeros((2, round_up(len(gains))))
    layout = PointLayout(
        dimension_count=len(gains),
        has_spread_dimension=has_missing,
        has_score_offsets=has_score_offsets,
        scale=1.0,
        offsets=offsets,
        indicators=np.concatenate(indicators),
        axis_transforms=axis_transforms,
    )
    return layout, gains, radius_sum


def _assign_indicators(codes: np.ndarray) -> np.ndarray:
    """Return the indicator index of the missing level and then of each code; -1 for levels absent from `codes`."""
    counts = np.bincount(np.fmax(codes + 1, 0).astype(np.intp))
    levels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    # Each frequent level gets its own indicator. The rest share the others round-robin, which can only lower a score.
    ranks = np.arange(len(levels))
    frequent_count = min(int((counts >= len(codes) / _MAX_INDICATORS).sum()), _MAX_INDICATORS - 1)
    indicators = np.full(len(counts), -1, np.int8)
    indicators[levels] = np.where(
        ranks < frequent_count, ranks, frequent_count + (ranks - frequent_count) % (_MAX_INDICATORS - frequent_count)
    )
    return indicators

"""Statistical dependencies between columns, and the embedding in which to search for one column's donors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import TermType
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.embedding import EmbeddedRows
from nearkin._store.row_store import RowStore
from nearkin._table.parsing.labels import is_nearly_unique
from nearkin._unsupervised.column_spans import get_source_span
from nearkin._unsupervised.gaussian import MultivariateNormal
from nearkin._unsupervised.standardization import Standardizer, fit_standardizer

MAX_INPUT_COLUMNS = 24  # Maximum number of columns that one column is predicted from.
_SAMPLE_SIZE = 5000  # Rows from which the dependencies are estimated.


def sample_indices(indices: IntArray, max_count: int) -> IntArray:
    """Return a fixed-seed random sample of at most `max_count` of `indices`, in their original order."""
    if len(indices) <= max_count:
        return indices
    return indices[np.sort(np.random.default_rng(0).choice(len(indices), max_count, replace=False))]


@dataclass(frozen=True)
class ColumnCoordinates(EmbeddedRows):
    """Rows embedded by a `ColumnEmbedding`."""

    linear_predictions: FloatArray  # (n_rows, n_outputs) standardized linear prediction of the target column


@dataclass(frozen=True, eq=False)
class ColumnEmbedding:
    """An `Embedding` for predicting one column from the input columns in `standardizers`.

    Its coordinates are the linear prediction of the target, then the standardized non-categorical inputs, then the
    category codes. A missing non-categorical input is replaced by its conditional mean under `gaussian`.
    """

    standardizers: list[Standardizer]
    gaussian: MultivariateNormal  # Joint distribution of the standardized input axes.
    coefficients: FloatArray
    weights: FloatArray  # (n_coordinates,) weight of each squared difference; 0 excludes the coordinate from the search

    @cached_property
    def is_categorical(self) -> np.ndarray:
        """A mask, shape (n_coordinates,), of the trailing coordinates that are category codes."""
        categorical_count = sum(standardizer.is_categorical for standardizer in self.standardizers)
        return np.arange(len(self.weights)) >= len(self.weights) - categorical_count

    @cached_property
    def distances(self) -> list[Distance]:
        """The weighted Euclidean distance over the coordinates with positive weight, as a one-element list."""
        is_used = self.weights > 0
        terms = np.where(self.is_categorical[is_used], TermType.CATEGORY, TermType.NUMBER).astype(np.int8)
        return [
            replace(Distance.from_metric("euclidean", len(terms)), terms=terms, factors=np.sqrt(self.weights[is_used]))
        ]

    def with_weights(self, weights: FloatArray) -> Self:
        return replace(self, weights=weights)

    def compute_coordinates(self, features: FloatArray) -> ColumnCoordinates:
        """Return all coordinates of `features`, including those with zero weight, and their linear predictions."""
        points = np.hstack(
            [
                np.empty((len(features), 0)),
                *(standardizer(features[:, standardizer.span]) for standardizer in self.standardizers),
            ]
        )
        points = self.gaussian.impute_missing(points)
        linear_predictions = points @ self.coefficients
        is_numeric_axis = np.repeat(
            [not standardizer.is_categorical for standardizer in self.standardizers],
            [standardizer.dimension_count for standardizer in self.standardizers],
        )
        codes = [features[:, standardizer.span] for standardizer in self.standardizers if standardizer.is_categorical]
        return ColumnCoordinates(
            [np.hstack([linear_predictions, points[:, is_numeric_axis.astype(bool)], *codes])], linear_predictions
        )

    def select_weighted_coordinates(self, embedded: ColumnCoordinates) -> ColumnCoordinates:
        """Return `embedded` with only the coordinates that have positive weight."""
        return ColumnCoordinates(
            [np.ascontiguousarray(embedded.coordinates[0][:, self.weights > 0])], embedded.linear_predictions
        )

    def embed_rows(self, features: FloatArray) -> ColumnCoordinates:
        return self.select_weighted_coordinates(self.compute_coordinates(features))


class ColumnDependencies:
    """A standardizer for each usable column, and the columns' dependencies, estimated from a sample of rows.

    Empty columns, vectors and nearly unique texts are excluded. `robust` is passed to `LinearStandardizer`.
    """

    def __init__(self, store: RowStore, column_weights: FloatArray, robust: bool = False) -> None:
        features, schema = store.rows.features, store.schema
        self.standardizers: list[Standardizer] = []
        for span in schema.spans:
            column, source_span = schema.columns[span.start], get_source_span(schema, span)
            span_values = features[:, source_span]
            known_values = span_values[~np.isnan(span_values).any(axis=1)]
            if (
                len(known_values)
                and not column.is_vector
                and not (column.is_text and is_nearly_unique(len(column.levels), len(known_values)))
            ):
                self.standardizers.append(fit_standardizer(column, source_span, known_values, robust))
        self._column_weights = column_weights[[standardizer.span.start for standardizer in self.standardizers]]
        self._axis_offsets = np.cumsum([0, *(standardizer.dimension_count for standardizer in self.standardizers)])
        self._sample_features = features[sample_indices(np.arange(len(features)), _SAMPLE_SIZE)]

    @cached_property
    def _points(self) -> FloatArray:
        """The standardized sample, shape (n_sampled_rows, n_axes), with NaN for missing values."""
        return np.hstack(
            [standardizer(self._sample_features[:, standardizer.span]) for standardizer in self.standardizers]
        )

    @cached_property
    def _gaussian(self) -> MultivariateNormal:
        return MultivariateNormal.fit(self._points)

    @cached_property
    def _partial_correlations(self) -> FloatArray:
        """The precision matrix scaled to unit diagonal, whose other entries are the negated partial correlations."""
        precision = np.linalg.inv(self._gaussian.covariance)
        return precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))

    @cached_property
    def _bins(self) -> list[IntArray]:
        """For each column, the bin (level or octile) of each sampled row; -1 if the value is missing."""
        bins = []
        for standardizer, start in zip(self.standardizers, self._axis_offsets, strict=False):
            values = (
                self._sample_features[:, standardizer.span.start]
                if standardizer.is_categorical
                else self._points[:, start]
            )
            known_values = values[~np.isnan(values)]
            edges = np.unique(
                known_values
                if standardizer.is_categorical or not len(known_values)
                else np.quantile(known_values, np.arange(1, 8) / 8)
            )
            bins.append(np.where(np.isnan(values), -1, np.searchsorted(edges, values)))
        return bins

    def build_embedding(self, target_index: int) -> ColumnEmbedding:
        """Build the embedding that predicts `standardizers[target_index]` from the most relevant other columns.

        It uses up to MAX_INPUT_COLUMNS, with initial weights proportional to their relevance.
        """
        output_axes = self._axis_offsets[target_index] + np.arange(self.standardizers[target_index].output_count)
        relevance = self._compute_relevance(target_index, output_axes)
        ranked_indices = np.argsort(-relevance, kind="stable")[:MAX_INPUT_COLUMNS]
        input_indices = sorted(ranked_indices[relevance[ranked_indices] > 0].tolist())
        input_axes = np.array(
            [
                axis
                for input_index in input_indices
                for axis in range(*self._axis_offsets[input_index : input_index + 2])
            ],
            np.int64,
        )
        weights = [1 / len(output_axes)] * len(output_axes)
        for input_index in sorted(
            input_indices, key=lambda input_index: self.standardizers[input_index].is_categorical
        ):
            standardizer = self.standardizers[input_index]
            weights += (
                [2 * relevance[input_index]]
                if standardizer.is_categorical
                else [relevance[input_index] / standardizer.dimension_count] * standardizer.dimension_count
            )
        gaussian = self._gaussian
        input_standardizers = [self.standardizers[input_index] for input_index in input_indices]
        return ColumnEmbedding(
            input_standardizers,
            gaussian.get_marginal(input_axes),
            gaussian.compute_regression_coefficients(input_axes, output_axes),
            np.array(weights),
        )

    def _compute_relevance(self, target_index: int, output_axes: IntArray) -> FloatArray:
        """Return each column's relevance to the target: explained variance plus squared partial correlation.

        A small constant is added, and the sum is scaled by the user's column weight. It is 0 for the target itself and
        for constant columns. `output_axes` are the target's axes in `_points`.
        """
        marginal = np.array([_compute_explained_variance(self._points[:, output_axes], bins) for bins in self._bins])
        partial = np.add.reduceat((self._partial_correlations[output_axes] ** 2).mean(axis=0), self._axis_offsets[:-1])
        is_usable = np.array(
            [
                standardizer.has_variance and index != target_index
                for index, standardizer in enumerate(self.standardizers)
            ]
        )
        return (0.02 + marginal + partial) * self._column_weights * is_usable


def _compute_explained_variance(outputs: FloatArray, bins: IntArray) -> float:
    """Return the adjusted R² of predicting `outputs`, shape (n_rows, n_outputs), by the means of their `bins`.

    It is clipped at 0. Rows with bin -1 or a NaN output are ignored.
    """
    is_known = (bins >= 0) & ~np.isnan(outputs[:, 0])
    bins, bin_sizes = bins[is_known], np.bincount(bins[is_known])
    residual_dof = len(bins) - np.count_nonzero(bin_sizes)
    if residual_dof < 2:
        return 0.0
    outputs = outputs[is_known] - outputs[is_known].mean(axis=0)
    total_sum_of_squares = (outputs**2).sum()
    between_sum_of_squares = sum(
        (np.bincount(bins, output_values) ** 2 / np.maximum(bin_sizes, 1)).sum() for output_values in outputs.T
    )
    return (
        max(
            0.0,
            1
            - (total_sum_of_squares - between_sum_of_squares) / residual_dof / (total_sum_of_squares / (len(bins) - 1)),
        )
        if total_sum_of_squares > 1e-12
        else 0.0
    )

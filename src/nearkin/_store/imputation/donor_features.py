"""Encoders of columns as regressors, for the ridge regression that finds donors for missing values."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray

KNOT_COUNT = 65
# All regressors share one ridge penalty, so a smaller amplitude is a stronger prior toward no effect.
COSINE_ORDERS = np.arange(1, 6)
COSINE_AMPLITUDES = 0.4 / COSINE_ORDERS
INDICATOR_AMPLITUDE = 0.7
MAX_INDICATORS = 24
MAX_AXES = 16


class SpanEncoder(Protocol):
    """An encoder of one span: the encoded columns of a scalar feature, a location, a text or a vector."""

    @property
    def score_count(self) -> int:
        """The number of leading regressors (scores) that represent the value itself. Donors are matched on them."""

    def encode_span(self, span_values: FloatArray) -> FloatArray:
        """Return the regressors, shape (n_rows, n_regressors), of `span_values`, shape (n_rows, n_span_columns).

        A missing value gives arbitrary finite regressors.
        """


@dataclass(frozen=True)
class NumericSpanEncoder:
    """An encoder of numeric columns as one score each, followed by a cosine basis of their quantile ranks.

    The score is the mean of the arcsinh-compressed z-score and the standardized rank. Each field has one array for each
    column. `knots` are halved values, between which `ranks` and `scores` are interpolated.
    """

    knots: list[FloatArray]
    ranks: list[FloatArray]
    scores: list[FloatArray]

    @classmethod
    def fit(cls, span_values: FloatArray) -> "NumericSpanEncoder":
        """Fit up to KNOT_COUNT quantile knots to each column of `span_values`, which has no missing values."""
        knots, ranks, scores = [], [], []
        for values in np.sort(span_values, axis=0).T:
            # Chebyshev spacing puts more knots in the tails, where a skewed column changes fastest.
            quantiles = (1 - np.cos(np.linspace(0, np.pi, KNOT_COUNT))) / 2
            knots.append(np.unique(values[np.rint(quantiles * (len(values) - 1)).astype(np.int64)]) / 2)
            lower, upper = (np.searchsorted(values / 2, knots[-1], side) for side in ("left", "right"))
            ranks.append((lower + upper) / (2 * len(values)))
            scaled = values / 2 / (np.abs(knots[-1]).max() or 1)
            z_scores = (knots[-1] / (np.abs(knots[-1]).max() or 1) - scaled.mean()) / (scaled.std() or 1)
            scores.append((2 * np.arcsinh(z_scores / 2) + (ranks[-1] - 0.5) * 12**0.5) / 2)
        return cls(knots, ranks, scores)

    @property
    def score_count(self) -> int:
        return len(self.knots)

    def encode_span(self, span_values: FloatArray) -> FloatArray:
        scores, cosines = [], []
        for values, knots, ranks, knot_scores in zip(span_values.T, self.knots, self.ranks, self.scores, strict=True):
            halves = np.nan_to_num(values / 2)  # Differences of halves cannot overflow.
            scores.append(np.interp(halves, knots, knot_scores))
            angles = np.pi * np.interp(halves, knots, ranks)[:, None] * COSINE_ORDERS
            cosines.append((np.cos(angles) * COSINE_AMPLITUDES)[:, : max(len(knots) - 2, 0)])
        return np.column_stack([*scores, *cosines])


@dataclass(frozen=True)
class CyclicSpanEncoder:
    """An encoder of a cyclic column as the first two Fourier harmonics of its period."""

    period: float
    score_count: int = 2

    def encode_span(self, span_values: FloatArray) -> FloatArray:
        angles = 2 * np.pi * (np.nan_to_num(span_values[:, 0]) / self.period % 1)
        return np.column_stack([np.cos(angles), np.sin(angles), 0.3 * np.cos(2 * angles), 0.3 * np.sin(2 * angles)])


@dataclass(frozen=True)
class CategoricalSpanEncoder:
    """An encoder of a categorical column as a target encoding, followed by indicators of the most frequent levels.

    The target encoding (the shrunk, standardized mean target) orders any number of levels.
    """

    level_scores: FloatArray  # indexed by level code; the last entry applies to all higher codes
    common_levels: FloatArray

    @classmethod
    def fit(cls, span_values: FloatArray, targets: FloatArray) -> "CategoricalSpanEncoder":
        """Fit the target encoding to the level codes `span_values`, shape (n_rows, 1), and select frequent levels."""
        codes = span_values[:, 0].astype(np.int64)
        counts, scaled = np.bincount(codes), targets / (np.abs(targets).max() or 1)
        # The first occurrence breaks ties, since the codes depend on how the levels are spelt.
        levels, first_indices = np.unique(codes, return_index=True)
        means = np.bincount(codes, scaled - scaled.mean()) / (counts + 3)
        means /= means[codes].std() or 1
        means[levels] += 1e-6 * first_indices / len(codes)
        common_levels = levels[np.lexsort((first_indices, -counts[levels]))][:MAX_INDICATORS]
        return cls(np.append(means, 0), common_levels[: len(levels) - 1].astype(np.float64))

    @property
    def score_count(self) -> int:
        return 1 + len(self.common_levels)

    def encode_span(self, span_values: FloatArray) -> FloatArray:
        scores = self.level_scores.take(np.nan_to_num(span_values[:, 0]).astype(np.int64), mode="clip")
        return np.column_stack([scores, INDICATOR_AMPLITUDE * (span_values == self.common_levels)])


@dataclass(frozen=True)
class AxesSpanEncoder:
    """An encoder of a text or a vector as its first MAX_AXES axes, scaled to a total variance of 1."""

    scale: float
    score_count: int

    @classmethod
    def fit(cls, span_values: FloatArray) -> "AxesSpanEncoder":
        axes = span_values[:, 1 : 1 + MAX_AXES]
        magnitude = np.abs(axes).max() or 1
        return cls(float(magnitude * np.sqrt((axes / magnitude).var(axis=0).sum())) or 1.0, axes.shape[1])

    def encode_span(self, span_values: FloatArray) -> FloatArray:
        return np.nan_to_num(span_values[:, 1 : 1 + MAX_AXES] / self.scale).clip(-1e6, 1e6)


def fit_span_encoder(schema: Schema, span: range, span_values: FloatArray, targets: FloatArray) -> SpanEncoder:
    """Fit and return the encoder for the column type of `span`.

    `span_values` and `targets` are those of the rows in which the span is not missing. There must be at least one.
    """
    column = schema.columns[span.start]
    if len(span) > 1 and not column.is_latitude:
        return AxesSpanEncoder.fit(span_values)
    if column.is_unordered:
        return CategoricalSpanEncoder.fit(span_values, targets)
    return CyclicSpanEncoder(column.period) if column.period else NumericSpanEncoder.fit(span_values)

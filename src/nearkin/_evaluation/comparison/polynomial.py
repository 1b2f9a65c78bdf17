"""The parametric models of a comparison: a polynomial in one column, or a linear or logistic fit in several."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.polynomial.chebyshev import chebvander

from nearkin._evaluation.columns import sample_rows
from nearkin._methods.learned.gam.link_functions import apply_inverse_link
from nearkin._schema.column import Column
from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray, State
from nearkin._store.records import StoredRows

MAX_ONE_HOT_LEVELS = 30
MAX_LOGISTIC_ROWS = 20_000
CHUNK_ROWS = 8192
ABSENT_CLASS_ODDS = 1e-5  # of a class with no training rows; above 0 so that its coefficients are finite


@dataclass(frozen=True)
class _ChebyshevBasis:
    """Chebyshev polynomials of degree 1 to `degree` on [`low`, `high`], since raw powers are ill-conditioned.

    Missing values are imputed with `mean`. If `has_missing`, a missing indicator is the last term.
    """

    column: Column
    degree: int
    low: float
    high: float
    mean: float
    has_missing: bool

    def __call__(self, feature_values: FloatArray) -> FloatArray:
        is_missing = np.isnan(feature_values)
        scaled = (np.where(is_missing, self.mean, feature_values) - self.low) / (self.high - self.low) * 2 - 1
        return np.column_stack([chebvander(scaled, self.degree)[:, 1:], *[is_missing] * self.has_missing])

    def convert_coefficients(self, basis_coefficients: FloatArray) -> tuple[float, dict[str, float]]:
        """Convert to the power basis. Return the contribution to the intercept, and the coefficients by term name."""
        series = Chebyshev(np.r_[0, basis_coefficients[: self.degree]], domain=[self.low, self.high])
        power_coefficients = np.pad(series.convert(kind=Polynomial).coef, (0, self.degree)).tolist()
        name = f"{self.column.name} ({self.column.encoded_unit})" if self.column.encoded_unit else self.column.name
        terms = {name + f"^{power}" * (power > 1): power_coefficients[power] for power in range(1, self.degree + 1)}
        if self.has_missing:
            terms[f"{name} is missing"] = float(basis_coefficients[-1] + series(self.mean) - power_coefficients[0])
        return power_coefficients[0], terms


@dataclass(frozen=True)
class _OneHotBasis:
    """One-hot indicators of the frequent levels. The most frequent, rare and unseen levels form the reference."""

    column: Column
    codes: FloatArray  # the category code of each indicator; -1 stands for missing

    def __call__(self, feature_values: FloatArray) -> FloatArray:
        return 1.0 * (np.nan_to_num(feature_values, nan=-1)[:, None] == self.codes)

    def convert_coefficients(self, basis_coefficients: FloatArray) -> tuple[float, dict[str, float]]:
        """Return the contribution to the intercept, which is 0, and the coefficients by term name."""
        labels = self.column.decode(np.where(self.codes < 0, np.nan, self.codes))
        names = [self.column.name + (" is missing" if label is None else f" = {label}") for label in labels]
        return 0.0, dict(zip(names, basis_coefficients.tolist(), strict=True))


@dataclass(frozen=True)
class _FourierBasis:
    """The sine and cosine of a periodic column. Both are 0 for a missing value."""

    column: Column

    def __call__(self, feature_values: FloatArray) -> FloatArray:
        angles = 2 * np.pi * feature_values / self.column.period
        return np.nan_to_num(np.column_stack([np.sin(angles), np.cos(angles)]))

    def convert_coefficients(self, basis_coefficients: FloatArray) -> tuple[float, dict[str, float]]:
        """Return the contribution to the intercept, which is 0, and the coefficients by term name."""
        angle = f"2π {self.column.name} / {self.column.period:g}"
        return 0.0, {f"sin({angle})": float(basis_coefficients[0]), f"cos({angle})": float(basis_coefficients[1])}


class DesignMatrixBuilder:
    """A callable that maps features to a design matrix: a constant, then each column's basis. `len` is `n_terms`."""

    def __init__(self, schema: Schema, features: FloatArray, degree: int) -> None:
        """Choose each column's basis from the training `features`. Constant numeric columns get none."""
        self.bases: dict[int, _ChebyshevBasis | _OneHotBasis | _FourierBasis] = {}
        for column_index, (column, values) in enumerate(zip(schema.columns, features.T, strict=True)):
            present_values = values[~np.isnan(values)]
            if column.is_unordered:
                codes, counts = np.unique(np.nan_to_num(values, nan=-1), return_counts=True)
                frequent_indices = np.argsort(-counts, kind="stable")[1:MAX_ONE_HOT_LEVELS]
                self.bases[column_index] = _OneHotBasis(column, codes[frequent_indices[counts[frequent_indices] > 1]])
            elif column.period:
                self.bases[column_index] = _FourierBasis(column)
            elif len(present_values) and np.ptp(present_values) and not column.is_vector:
                # A vector is fitted by its axis columns.
                low, high, has_missing = present_values.min(), present_values.max(), len(present_values) < len(values)
                self.bases[column_index] = _ChebyshevBasis(
                    column, degree, low, high, mean=present_values.mean(), has_missing=has_missing
                )
        self.term_offsets = np.cumsum(
            [1, *(basis(features[:1, column_index]).shape[1] for column_index, basis in self.bases.items())]
        )

    def __len__(self) -> int:
        return int(self.term_offsets[-1])

    def __call__(self, features: FloatArray) -> FloatArray:
        return np.column_stack(
            [np.ones(len(features)), *(basis(features[:, column_index]) for column_index, basis in self.bases.items())]
        )

    def iter_chunks(self, features: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
        """Yield `(row_slice, design_matrix)` for each chunk of `CHUNK_ROWS` rows of `features`."""
        for start in range(0, len(features), CHUNK_ROWS):
            yield slice(start, start + CHUNK_ROWS), self(features[start : start + CHUNK_ROWS])

    def convert_coefficients(self, basis_coefficients: FloatArray) -> dict[str, float]:
        """Convert `(n_terms,)` basis coefficients to coefficients in the columns' own units, by term name."""
        terms = {"(constant)": float(basis_coefficients[0])}
        for basis, coefficients in zip(
            self.bases.values(), np.split(basis_coefficients, self.term_offsets)[1:], strict=False
        ):
            constant, named_coefficients = basis.convert_coefficients(coefficients)
            terms |= named_coefficients | {"(constant)": terms["(constant)"] + constant}
        return terms


@dataclass(frozen=True)
class PolynomialFit:
    """A fitted linear or multinomial logistic regression on the terms of `design`."""

    design: DesignMatrixBuilder
    basis_coefficients: FloatArray  # (n_terms, 1), or (n_terms, n_classes) for logits
    # Least squares only: the pseudoinverse of R. A row's leverage is its weight times |terms @ whitening|².
    whitening: FloatArray | None = None

    @classmethod
    def from_rows(cls, design: DesignMatrixBuilder, rows: StoredRows, class_count: int) -> Self:
        """Fit weighted least squares if `class_count` is 0, or else logistic regression on a sample of `rows`."""
        if class_count:
            return cls(design, _fit_logistic_regression(design, sample_rows(rows, MAX_LOGISTIC_ROWS), class_count))
        r_factor: Any = np.empty((0, len(design) + 1))
        for row_slice, terms in design.iter_chunks(rows.features):  # Incremental QR is as accurate as one full QR.
            weighted_chunk = np.column_stack([terms, rows.targets[row_slice]]) * np.sqrt(rows.weights[row_slice, None])
            r_factor = np.linalg.qr(np.vstack([r_factor, weighted_chunk]), mode="r")
        inverse = np.linalg.pinv(r_factor[:, :-1], 1e-12)
        return cls(design, inverse @ r_factor[:, -1:], inverse)

    def predict(self, features: FloatArray) -> FloatArray:
        """Return `(n_rows, 1)` predictions, or `(n_rows, n_classes)` probabilities for a logistic fit."""
        linear_predictions = np.concatenate(
            [terms @ self.basis_coefficients for _, terms in self.design.iter_chunks(features)]
        )
        return apply_inverse_link(linear_predictions, "softmax") if self.whitening is None else linear_predictions

    def predict_leave_one_out(self, rows: StoredRows) -> FloatArray | None:
        """Return exact `(n_rows, 1)` leave-one-out predictions for the training `rows`, from their leverages (PRESS).

        Return None for a logistic fit, or if any leverage is nearly 1.
        """
        if self.whitening is None:
            return None
        squared_norms = [
            ((terms @ self.whitening) ** 2).sum(axis=1) for _, terms in self.design.iter_chunks(rows.features)
        ]
        leverage_complements = 1 - (np.concatenate(squared_norms) * rows.weights)[:, None]
        targets = rows.targets[:, None]
        return (
            None
            if leverage_complements.min() < 1e-7
            else targets - (targets - self.predict(rows.features)) / leverage_complements
        )

    def summarize_coefficients(self, class_labels: list[str]) -> State:
        """Return the coefficients in the columns' own units, by equation and then by term name.

        Regression (empty `class_labels`) has one equation, "value". Classification has one for each class after the
        first, for its log odds against the first.
        """
        if not class_labels:
            return {"value": self.design.convert_coefficients(self.basis_coefficients[:, 0])}
        log_odds_coefficients = (self.basis_coefficients - self.basis_coefficients[:, :1]).T
        return {
            label: self.design.convert_coefficients(coefficients)
            for label, coefficients in zip(class_labels[1:], log_odds_coefficients[1:], strict=True)
        }


def _fit_logistic_regression(design: DesignMatrixBuilder, rows: StoredRows, class_count: int) -> FloatArray:
    """Fit a multinomial logistic regression and return its `(n_terms, class_count)` coefficients.

    A unit L2 penalty on the standardized terms keeps the coefficients finite when the classes are separable.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    terms = design(rows.features)
    means, standard_deviations = terms.mean(axis=0), terms.std(axis=0)
    standard_deviations[standard_deviations < 1e-12] = 1.0
    present_classes = np.unique(rows.targets).astype(np.int64)
    class_coefficients = np.zeros((len(design), class_count))
    class_coefficients[0] = np.log(ABSENT_CLASS_ODDS)
    class_coefficients[0, present_classes] = 0.0
    if len(present_classes) == 1:
        return class_coefficients
    # For two classes scikit-learn fits only the difference of their coefficients, which has twice the squared norm.
    is_binary = len(present_classes) == 2
    estimator = LogisticRegression(C=2.0 if is_binary else 1.0, tol=1e-5, max_iter=100)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        estimator.fit((terms - means) / standard_deviations, rows.targets, rows.weights / rows.weights.mean())
    coefficients = estimator.coef_.T / standard_deviations[:, None]
    # Centering made the constant term 0, so its coefficient is free to hold the intercept.
    coefficients[0] = estimator.intercept_ - means[1:] @ coefficients[1:]
    class_coefficients[:, present_classes] = coefficients * [-0.5, 0.5] if is_binary else coefficients
    return class_coefficients

"""Classifiers and regressors. With a callable `weights`, scikit-learn votes, on the engine's neighbors."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sklearn import neighbors

from nearkin._search.neighborhoods import Neighborhoods, concatenate_in_query_order
from nearkin.neighbors._base import KNeighborsMixin, RadiusMixin
from nearkin.neighbors._votes import NAMED_WEIGHTS, compute_class_votes, compute_weighted_means, compute_weights

_VOTES_PER_BATCH = 1 << 18


class KNeighborsClassifier(KNeighborsMixin, neighbors.KNeighborsClassifier):
    """Classify by a vote of the k nearest rows. A tied vote goes to the first class.

    The parameters, attributes and methods are those of `sklearn.neighbors.KNeighborsClassifier`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from nearkin.neighbors import KNeighborsClassifier
    >>> model = KNeighborsClassifier(n_neighbors=3).fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
    >>> model.predict([[1.1]]).tolist()
    ['no']
    >>> model.predict_proba([[1.1]]).round(2)
    array([[0.67, 0.33]])
    """

    def predict(self, X: Any) -> Any:
        if self.weights not in NAMED_WEIGHTS or (nearest := self._find_nearest(X)) is None:
            return super().predict(X)
        outputs = _get_classes_and_labels(self)
        predictions = np.empty((len(nearest[0]), len(outputs)), outputs[0][0].dtype)
        for batch in _iter_batches(*nearest, class_count=max(len(classes) for classes, _ in outputs)):
            weights = compute_weights(batch, self.weights)
            for output, (classes, labels) in enumerate(outputs):
                predictions[batch.query_indices, output] = classes[
                    compute_class_votes(batch, weights, labels, len(classes)).argmax(axis=1)
                ]
        return predictions if self.outputs_2d_ else predictions.ravel()

    def predict_proba(self, X: Any) -> Any:
        if self.weights not in NAMED_WEIGHTS or (nearest := self._find_nearest(X)) is None:
            return super().predict_proba(X)
        probabilities = _compute_probabilities(self, _iter_batches(*nearest))
        return probabilities if self.outputs_2d_ else probabilities[0]


class RadiusNeighborsClassifier(RadiusMixin, neighbors.RadiusNeighborsClassifier):
    """Classify by a vote of all rows within a radius.

    The parameters, attributes and methods are those of `sklearn.neighbors.RadiusNeighborsClassifier`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from nearkin.neighbors import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(radius=1.0, outlier_label="most_frequent")
    >>> model.fit([[0], [1], [2], [3]], [0, 1, 1, 1]).predict([[-0.5], [2.5], [40]])
    array([0, 1, 1])
    """

    def predict_proba(self, X: Any) -> Any:
        if self.weights not in NAMED_WEIGHTS or (batches := self._find_radius_neighbors(X)) is None:
            return super().predict_proba(X)
        probabilities = _compute_probabilities(self, batches)
        if len(outliers := np.flatnonzero(~probabilities[0].any(axis=1))):
            self._label_outliers(probabilities, outliers)
        return probabilities if self.outputs_2d_ else probabilities[0]

    def _label_outliers(self, probabilities: list[np.ndarray], outliers: np.ndarray) -> None:
        """Set `probabilities`, in place, to `outlier_label_` for the queries `outliers`, which have no neighbors.

        Raise `ValueError` if there is no such label. The messages are scikit-learn's, as programs may match them.
        """
        if self.outlier_label_ is None:
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}, you can try using larger radius, giving a label "
                "for outliers, or considering removing them from your dataset."
            )
        for output_probabilities, (classes, _), label in zip(
            probabilities, _get_classes_and_labels(self), self.outlier_label_, strict=True
        ):
            output_probabilities[outliers] = classes == label
            if not output_probabilities[outliers[0]].any():
                warnings.warn(
                    f"Outlier label {label} is not in training classes. All class probabilities of outliers will be "
                    "assigned with 0.",
                    stacklevel=3,
                )


class KNeighborsRegressor(KNeighborsMixin, neighbors.KNeighborsRegressor):
    """Predict one target or several by their mean over the k nearest rows.

    The parameters, attributes and methods are those of `sklearn.neighbors.KNeighborsRegressor`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from nearkin.neighbors import KNeighborsRegressor
    >>> model = KNeighborsRegressor(n_neighbors=2).fit([[0], [1], [2]], [[0, 10], [1, 20], [4, 30]])
    >>> model.predict([[1.6]])
    array([[ 2.5, 25. ]])
    """

    def predict(self, X: Any) -> Any:
        if not _supports_fast_mean(self) or (nearest := self._find_nearest(X)) is None:
            return super().predict(X)
        return _predict_means(self, _iter_batches(*nearest))


class RadiusNeighborsRegressor(RadiusMixin, neighbors.RadiusNeighborsRegressor):
    """Predict one target or several by their mean over all rows within a radius, or NaN if there are none.

    The parameters, attributes and methods are those of `sklearn.neighbors.RadiusNeighborsRegressor`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from nearkin.neighbors import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(radius=1.0).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])
    """

    def predict(self, X: Any) -> Any:
        if not _supports_fast_mean(self) or (batches := self._find_radius_neighbors(X)) is None:
            return super().predict(X)
        predictions = _predict_means(self, batches)
        if np.isnan(predictions).any():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.", stacklevel=2
            )
        return predictions


def _iter_batches(distances: np.ndarray, indices: np.ndarray, class_count: int = 1) -> Iterator[Neighborhoods]:
    """Yield (n_queries, k) results as `Neighborhoods`, in batches that fit in cache with `class_count` votes each."""
    query_count, k = indices.shape
    batch_size = 1 + _VOTES_PER_BATCH // max(k, class_count)
    for start in range(0, query_count, batch_size):
        query_indices = np.arange(start, min(start + batch_size, query_count))
        batch_slice = slice(start, start + batch_size)
        yield Neighborhoods(
            query_indices,
            k * np.arange(len(query_indices) + 1),
            distances[batch_slice].ravel(),
            indices[batch_slice].ravel(),
        )


def _get_classes_and_labels(model: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each output, its classes and the class index of each stored row."""
    return list(zip(model.classes_, model._y.T, strict=True)) if model.outputs_2d_ else [(model.classes_, model._y)]


def _compute_probabilities(model: Any, batches: Iterable[Neighborhoods]) -> list[np.ndarray]:
    """Return an (n_queries, n_classes) array of vote fractions for each output; zeros for a query with no neighbors."""
    outputs, query_indices = _get_classes_and_labels(model), []
    batch_results: list[list[np.ndarray]] = [[] for _ in outputs]
    for batch in batches:
        query_indices.append(batch.query_indices)
        weights = compute_weights(batch, model.weights)
        for output_results, (classes, labels) in zip(batch_results, outputs, strict=True):
            votes = compute_class_votes(batch, weights, labels, len(classes))
            total_weights = votes.sum(axis=1, keepdims=True)
            output_results.append(votes / np.where(total_weights > 0, total_weights, 1))
    return [concatenate_in_query_order(query_indices, output_results) for output_results in batch_results]


def _supports_fast_mean(model: Any) -> bool:
    """Return whether `_predict_means` applies: `weights` is not callable, and the fitted targets are numeric."""
    targets = getattr(model, "_y", None)
    return model.weights in NAMED_WEIGHTS and isinstance(targets, np.ndarray) and targets.dtype.kind in "biuf"


def _predict_means(model: Any, batches: Iterable[Neighborhoods]) -> np.ndarray:
    """Return each query's weighted mean of its neighbors' targets, in query order; NaN if it has no neighbors."""
    targets, query_indices, batch_results = model._y.reshape(len(model._y), -1), [], []
    for batch in batches:
        query_indices.append(batch.query_indices)
        batch_results.append(compute_weighted_means(batch, compute_weights(batch, model.weights), targets))
    predictions = concatenate_in_query_order(query_indices, batch_results).reshape(-1, *model._y.shape[1:])
    keeps_dtype = targets.dtype.kind == "f" and model.weights != "distance"  # As NumPy's mean does.
    return predictions.astype(targets.dtype, copy=False) if keeps_dtype else predictions

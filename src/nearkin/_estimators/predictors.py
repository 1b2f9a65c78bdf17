"""The prediction methods of the regressors (values, intervals) and classifiers (labels, probabilities, sets)."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

from nearkin._estimators.base import SupervisedEstimator
from nearkin._serialization import BoolArray, FloatArray
from nearkin._store.filtering.filter import Filter


class BaseRegressor(RegressorMixin, SupervisedEstimator):
    """Base class of the regressors, with `predict`, `predict_interval` and `score`."""

    _task = "regression"

    def predict(self, X: Any, *, among: Filter | None = None) -> FloatArray:
        """Predict the target value of each row.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            NaN where `time` or `among` leaves no eligible neighbour; `flags` says why.

        Examples
        --------
        >>> from nearkin import Filter, KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> model.predict({"area": [58]})
        array([110.])
        >>> model.predict({"area": [58]}, among=Filter(exclude=[0]))
        array([140.])
        >>> model.predict(None)
        array([140., 130., 110., 140.])
        """
        return self._predict_queries(self._prepare_model(X, among), X).values[:, 0].copy()

    def predict_interval(self, X: Any, coverage: float = 0.9, *, among: Filter | None = None) -> FloatArray:
        """Return a prediction interval for each row, calibrated on held-out training rows.

        For rows distributed like the training rows, a fraction `coverage` of the intervals contain the true value.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        coverage : float, default=0.9
            The probability with which an interval should contain the true value.
        among : Filter, optional
            Restricts which training rows may be neighbours. The intervals are recalibrated under the filter.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and the upper bound. With several targets, the shape is (n_samples, n_targets, 2).

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> prices = [2 * area + area % 7 for area in range(50, 150)]
        >>> model = KNeighborsRegressor(2).fit({"area": range(50, 150)}, prices)
        >>> lower, upper = model.predict_interval({"area": [80.5]})[0]
        >>> bool(lower < model.predict({"area": [80.5]})[0] < upper)
        True
        """
        model = self._prepare_model(X, among)
        return model.calibration.compute_intervals(self._predict_queries(model, X, use_cache=True), coverage)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, among: Filter | None = None) -> float:
        """Return the coefficient of determination, R², of the predictions for `X`.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets. Rows with a missing target are not scored.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight in the score.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        float
            With several targets, the mean R².

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> model.score({"area": [55, 100]}, [110, 200])
        1.0
        """
        targets, values, weights = self._prepare_scoring_inputs(X, y, sample_weight, among)
        return float(r2_score(targets, values[:, 0], sample_weight=weights))


class BaseClassifier(ClassifierMixin, SupervisedEstimator):
    """Base class of the classifiers, with `predict`, `predict_proba`, `predict_set` and `score`."""

    _task = "classification"

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, sorted."""
        assert self._model.target.classes is not None
        return self._model.target.classes

    def predict(self, X: Any, *, among: Filter | None = None) -> np.ndarray:
        """Predict the most probable class of each row.

        A `NearkinError` is raised if `time` or `among` leaves any row with no eligible neighbour.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> model = KNeighborsClassifier(3).fit({"pages": [70, 90, 130, 400, 500]}, ["thin"] * 3 + ["thick"] * 2)
        >>> model.predict({"pages": [100, 450]}).tolist()
        ['thin', 'thick']
        """
        model = self._prepare_model(X, among)
        return model.get_predicted_labels(self._predict_or_raise(model, X))

    def predict_proba(self, X: Any, *, among: Filter | None = None) -> FloatArray:
        """Predict the probability of each class for each row.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            In the order of `classes_`. NaN where `time` or `among` leaves no eligible neighbour; `flags` says why.
            With several targets, a list with one such array for each.

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> model = KNeighborsClassifier(3).fit({"pages": [70, 90, 130, 400, 500]}, ["thin"] * 3 + ["thick"] * 2)
        >>> model.predict_proba({"pages": [450]}).round(2)
        array([[0.67, 0.33]])
        """
        return self._predict_queries(self._prepare_model(X, among), X).values.copy()

    def predict_set(self, X: Any, coverage: float = 0.9, *, among: Filter | None = None) -> BoolArray:
        """Return a prediction set of classes for each row, calibrated on held-out training rows.

        For rows distributed like the training rows, at least a fraction `coverage` of the sets contain the true class.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        coverage : float, default=0.9
            The probability with which a set should contain the true class.
        among : Filter, optional
            Restricts which training rows may be neighbours. The sets are recalibrated under the filter.

        Returns
        -------
        ndarray of bool, of shape (n_samples, n_classes)
            True where a class is in the row's set. The columns are in the order of `classes_`. With several targets, a
            list with one such array for each.

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> model = KNeighborsClassifier(3).fit({"pages": range(100)}, ["thin"] * 50 + ["thick"] * 50)
        >>> model.classes_[model.predict_set({"pages": [10]})[0]].tolist()
        ['thin']
        """
        model = self._prepare_model(X, among)
        return model.calibration.compute_prediction_sets(self._predict_queries(model, X, use_cache=True), coverage)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, among: Filter | None = None) -> float:
        """Return the accuracy of the predictions for `X`.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets. Rows with a missing target are not scored.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight in the score.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        float
            With several targets, the subset accuracy: the fraction of rows whose known classes are all predicted.

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> model = KNeighborsClassifier(3).fit({"pages": [70, 90, 130, 400, 500]}, ["thin"] * 3 + ["thick"] * 2)
        >>> model.score({"pages": [100, 450]}, ["thin", "thin"])
        0.5
        """
        targets, values, weights = self._prepare_scoring_inputs(X, y, sample_weight, among)
        return float(accuracy_score(targets, values.argmax(axis=1), sample_weight=weights))

"""Multi-output support for the supervised estimators, which fits one clone of the estimator for each target."""

import copy
import inspect
import os
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import clone
from sklearn.utils import Tags

from nearkin._errors import NearkinError
from nearkin._estimators.base import SupervisedEstimator
from nearkin._estimators.predictors import BaseClassifier, BaseRegressor
from nearkin._persistence.model_file import save_model
from nearkin._schema.target import read_sample_weights
from nearkin._serialization import FloatArray
from nearkin._store.filtering.filter import Filter
from nearkin._table.frames import to_array

ClassT = TypeVar("ClassT", bound=type)


class SingleOutputOnlyError(NearkinError, AttributeError):
    """Raised when a method or attribute that needs a single target is used on a multi-output estimator.

    It is also an `AttributeError`, so that `hasattr` returns False for such attributes.
    """


def _inherit_docstrings(cls: ClassT) -> ClassT:
    """Give each method of `cls` that has no docstring that of the method it overrides."""
    for name, member in vars(cls).items():
        if inspect.isfunction(member) and member.__doc__ is None:
            member.__doc__ = getattr(super(cls, cls), name).__doc__
    return cls


@_inherit_docstrings
class MultiOutputEstimator(SupervisedEstimator):
    """A supervised estimator that accepts a 2-D `y`.

    With several targets, `estimators_` has a fitted clone for each, with its own missing targets, tuning and intervals.
    With one target, the methods are those of the base class.
    """

    estimators_: list[Any]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if (targets := split_targets(y)) is None:
            super().fit(X, y, sample_weight)
            self.__dict__.pop("estimators_", None)
        elif getattr(self, "rates", None):
            raise NearkinError(
                f"rates are in the units of one target, but y has {len(targets)}. Fit an estimator for each target.",
                parameter="rates",
            )
        else:
            self.estimators_ = [clone(self).fit(X, target, sample_weight) for target in targets]
            self.__dict__.pop("model_", None)
        return self

    def _get_target_estimators(self) -> list[Any]:
        """Return the estimator of each target. Requires several targets."""
        return self.estimators_

    def _call_estimators(self, method_name: str, X: Any, *arguments: Any, among: Filter | None) -> list[Any]:
        """Return the result of the method `method_name` of each target's estimator, for the same query rows `X`."""
        estimators = self._get_target_estimators()
        if X is None and len({np.sort(estimator._model.rows.row_ids).tobytes() for estimator in estimators}) > 1:
            raise NearkinError(
                "X=None needs the same training rows for every target, but some rows lack a target. "
                f"Call {method_name}(None) on each of estimators_.",
                parameter="X",
            )
        return [getattr(estimator, method_name)(X, *arguments, among=among) for estimator in estimators]

    def _pair_with_targets(self, y: Any) -> list[tuple[Any, Any]]:
        """Return each target's estimator with its column of `y`: by name if the names are the same, else by index."""
        estimators, columns = self._get_target_estimators(), split_targets(y) or [y]
        if len(columns) != len(estimators):
            raise NearkinError(
                f"y must have a column for each of the {len(estimators)} targets; got {len(columns)}.", parameter="y"
            )
        columns_by_name = {getattr(column, "name", None): column for column in columns}
        names = [estimator._model.target.name for estimator in estimators]
        if columns_by_name.keys() == set(names) and len(columns_by_name) == len(names):
            columns = [columns_by_name[name] for name in names]
        return list(zip(estimators, columns, strict=True))

    @property
    def _is_multi_output(self) -> bool:
        return "estimators_" in vars(self)

    @property
    def _model(self) -> Any:
        """The single target's fitted model. Raises `SingleOutputOnlyError` if there are several targets."""
        if self._is_multi_output:
            raise SingleOutputOnlyError(
                f"This method or attribute needs a single target, but y had {len(self.estimators_)}. "
                "Use it on each target's estimator in estimators_, such as model.estimators_[0]."
            )
        return super()._model

    def flags(self, X: Any, *, among: Filter | None = None) -> list[list[str]]:
        if not self._is_multi_output:
            return super().flags(X, among=among)
        names = [estimator._model.target.name for estimator in self.estimators_]
        labels = names if len(set(names)) == len(names) else [f"target {index}" for index in range(len(names))]
        flags_by_row = zip(*self._call_estimators("flags", X, among=among), strict=True)
        return [_merge_flags(dict(zip(labels, target_flags, strict=True))) for target_flags in flags_by_row]

    def add(self, X: Any, y: Any, sample_weight: Any = None, *, refit: bool = True) -> Self:
        if not self._is_multi_output:
            return super().add(X, y, sample_weight, refit=refit)
        # The copies share the immutable models, so an error in a later target leaves every estimator unchanged.
        self.estimators_ = [
            copy.copy(estimator).add(X, column, sample_weight, refit=refit)
            for estimator, column in self._pair_with_targets(y)
        ]
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        if not self._is_multi_output:
            return super().save(path)
        return save_model([estimator._model for estimator in self._get_target_estimators()], path)

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen during `fit`, including those that are not used as features."""
        return self.estimators_[0].n_features_in_ if self._is_multi_output else super().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns seen during `fit`. Defined only if `X` had column names."""
        return self.estimators_[0].feature_names_in_ if self._is_multi_output else super().feature_names_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@_inherit_docstrings
class MultiOutputRegressor(MultiOutputEstimator, BaseRegressor):
    """The prediction methods of a regressor, for one target or several."""

    def predict(self, X: Any, *, among: Filter | None = None) -> FloatArray:
        if not self._is_multi_output:
            return super().predict(X, among=among)
        return np.column_stack(self._call_estimators("predict", X, among=among))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, among: Filter | None = None) -> float:
        if not self._is_multi_output:
            return super().score(X, y, sample_weight, among=among)
        pairs = self._pair_with_targets(y)
        return float(np.mean([estimator.score(X, column, sample_weight, among=among) for estimator, column in pairs]))

    def predict_interval(self, X: Any, coverage: float = 0.9, *, among: Filter | None = None) -> FloatArray:
        if not self._is_multi_output:
            return super().predict_interval(X, coverage, among=among)
        return np.stack(self._call_estimators("predict_interval", X, coverage, among=among), axis=1)


@_inherit_docstrings
class MultiOutputClassifier(MultiOutputEstimator, BaseClassifier):
    """The prediction methods of a classifier, for one target or several."""

    @property
    def classes_(self) -> Any:
        """The sorted class labels; with several targets, a list with one such array for each."""
        return [estimator.classes_ for estimator in self.estimators_] if self._is_multi_output else super().classes_

    def predict(self, X: Any, *, among: Filter | None = None) -> np.ndarray:
        if not self._is_multi_output:
            return super().predict(X, among=among)
        columns = self._call_estimators("predict", X, among=among)
        is_mixed = len({column.dtype.kind for column in columns}) > 1  # Otherwise NumPy would cast all labels to str.
        return np.column_stack([column.astype(object) for column in columns] if is_mixed else columns)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, among: Filter | None = None) -> float:
        if not self._is_multi_output:
            return super().score(X, y, sample_weight, among=among)
        y_true = np.column_stack(
            [estimator._model.target.encode(column)[1] for estimator, column in self._pair_with_targets(y)]
        )
        predictions = zip(self.estimators_, self._call_estimators("predict", X, among=among), strict=True)
        y_pred = np.column_stack([estimator._model.target.encode(labels)[1] for estimator, labels in predictions])
        if len(y_true) != len(y_pred):
            raise NearkinError(f"X has {len(y_pred)} rows, but y has {len(y_true)}.")
        is_missing = np.isnan(y_true)
        weights = read_sample_weights(sample_weight, len(y_true)) * ~is_missing.all(axis=1)
        return float(np.average(((y_pred == y_true) | is_missing).all(axis=1), weights=weights))

    def predict_proba(self, X: Any, *, among: Filter | None = None) -> Any:
        if not self._is_multi_output:
            return super().predict_proba(X, among=among)
        return self._call_estimators("predict_proba", X, among=among)

    def predict_set(self, X: Any, coverage: float = 0.9, *, among: Filter | None = None) -> Any:
        if not self._is_multi_output:
            return super().predict_set(X, coverage, among=among)
        return self._call_estimators("predict_set", X, coverage, among=among)


def _merge_flags(flags_by_target: dict[str, list[str]]) -> list[str]:
    """Return one row's flags: once if every target has the flag, and otherwise prefixed with each target's label."""
    common_flags = set.intersection(*map(set, flags_by_target.values()))
    merged = (
        flag if flag in common_flags else f"{label}: {flag}"
        for label, flags in flags_by_target.items()
        for flag in flags
    )
    return list(dict.fromkeys(merged))


def split_targets(y: Any) -> list[Any] | None:
    """Return the columns of `y` if it is a dense 2-D array or a table with several columns, and otherwise None."""
    if y is None or hasattr(y, "toarray") or getattr(y, "ndim", 2) != 2:
        return None
    if hasattr(y, "columns"):
        names = list(getattr(y, "column_names", y.columns))
        return [y[name] for name in names] if len(names) > 1 else None
    if hasattr(y, "to_numpy") or (array := to_array(y, "y")).shape[1:] in ((), (1,)) or array.ndim != 2:
        return None
    return list(array.T)

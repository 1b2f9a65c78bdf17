"""The classic k-nearest-neighbour estimators, with scikit-learn's parameter names and defaults."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from scipy.sparse import csr_matrix
from scipy.stats import rankdata

from nearkin._core.model import Model
from nearkin._core.settings import KNNSettings
from nearkin._core.training_data import ClassWeight
from nearkin._errors import check_choice
from nearkin._estimators.multi_output import (
    MultiOutputClassifier,
    MultiOutputEstimator,
    MultiOutputRegressor,
)
from nearkin._estimators.table_estimator import ColumnSelectors
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._methods.knn.tuning import expand_param_grid, replace_vote_params


class _KNeighborsEstimator(MultiOutputEstimator):
    """Base class of the classic kNN estimators, which exposes the results of hyperparameter tuning."""

    _settings_type = KNNSettings

    n_neighbors: Any
    weights: Any

    @property
    def _model(self) -> Model:
        """The fitted model, with the current values of `n_neighbors` and `weights` applied.

        As in scikit-learn, changing either parameter takes effect without a refit: `model_` is then replaced. A list or
        "auto" keeps the value in use.
        """
        model = super()._model
        predictor = cast(KNNPredictor, model.predictor)
        k = int(self.n_neighbors) if isinstance(self.n_neighbors, int | np.integer) else predictor.k
        weighting = self.weights if isinstance(self.weights, str) and self.weights != "auto" else predictor.weighting
        if (k, weighting) != (predictor.k, predictor.weighting):
            self.model_ = model = replace_vote_params(model, k, weighting)
        return model

    @property
    def n_neighbors_(self) -> int:
        """The number of neighbours in use, after any tuning."""
        return int(self._model.predictor.describe_settings()["n_neighbors"])

    @property
    def best_params_(self) -> dict[str, Any]:
        """The selected value of each tuned parameter."""
        return dict(self._model.metadata.tuned_parameters)

    @property
    def cv_results_(self) -> dict[str, Any]:
        """The leave-one-out result of each parameter combination, or an empty dict if nothing was tuned.

        The keys follow `GridSearchCV`. `score` has the raw scores, and `mean_test_score` has them signed so that higher
        is better.
        """
        tuning = self._model.metadata.tuning
        if tuning is None:
            return {}
        candidates, scores = expand_param_grid(tuning.grid), np.array(tuning.scores)
        signed_scores = scores * (1 if tuning.higher_is_better else -1)
        return {
            "params": candidates,
            **{
                f"param_{name}": np.array([candidate[name] for candidate in candidates])
                for name in tuning.best_parameters
            },
            "score": scores,
            "mean_test_score": signed_scores,
            "rank_test_score": rankdata(-signed_scores, method="min"),
        }

    def _get_target_estimators(self) -> list[Any]:
        """Set the current `n_neighbors` and `weights` on each estimator, so that a change needs no refit."""
        vote_params = {name: getattr(self, name) for name in ("n_neighbors", "weights")}
        return [estimator.set_params(**vote_params) for estimator in self.estimators_]

    def kneighbors(self, *arguments: Any, **options: Any) -> Any:
        """Find the nearest training rows of each query. With several targets, the first target's estimator is used.

        Parameters
        ----------
        X : array-like or data frame, optional
            The query rows. If None, each training row is a query, and excludes itself and its group.
        n_neighbors : int, optional
            The number of neighbours to return. By default, the estimator's k.
        return_distance : bool, default=True
            If False, return only the row numbers.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        distances, rows : ndarray of shape (n_samples, n_neighbors)
            The distances and row numbers, nearest first, padded with infinity and -1 if too few rows are eligible.

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> KNeighborsRegressor(2).fit([[0], [3], [9]], [1, 2, 3]).kneighbors([[4]])
        (array([[1., 4.]]), array([[1, 0]]))
        """
        if self._is_multi_output:
            return self._get_target_estimators()[0].kneighbors(*arguments, **options)
        return super().kneighbors(*arguments, **options)

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity", **options: Any
    ) -> csr_matrix:
        """Return the k-nearest-neighbour graph of the queries as a sparse matrix.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is a query, and excludes itself and its group.
        n_neighbors : int, optional
            The number of neighbours of each query. By default, the estimator's k.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether each neighbour's entry is 1 or its distance.
        **options
            `among`, a `Filter` that restricts which training rows may be neighbours.

        Returns
        -------
        scipy.sparse.csr_matrix
            One row for each query, and one column for each row number.

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> KNeighborsRegressor(1).fit([[0], [3], [9]], [1, 2, 3]).kneighbors_graph([[4]]).toarray()
        array([[0., 1., 0.]])
        """
        check_choice("mode", mode, ("connectivity", "distance"))
        distances, row_ids = self.kneighbors(X, n_neighbors, **options)
        is_neighbor, model = row_ids >= 0, (self.estimators_[0] if self._is_multi_output else self)._model
        entries = distances[is_neighbor] if mode == "distance" else np.ones(np.count_nonzero(is_neighbor))
        row_offsets = np.r_[0, np.cumsum(is_neighbor.sum(axis=1))]
        return csr_matrix((entries, row_ids[is_neighbor], row_offsets), (len(row_ids), model.next_row_id))


_PARAMETERS_DOC = """\
    n_neighbors : int, list of int or "auto", default=5
        The number of neighbours, k. If this parameter, `weights`, `metric` or `scale` is a list, a range or "auto", the
        best value is selected by exact leave-one-out cross-validation.
    weights : {"uniform", "distance", "triangular", "epanechnikov", "gaussian"}, default="uniform"
        The kernel that converts a neighbour's distance to its weight.
    metric : str, default="minkowski"
        The distance metric: "euclidean", "manhattan", "chebyshev", "minkowski", "gower", "cosine", "haversine" (for
        coordinates in degrees) or "dtw" (dynamic time warping).
    p : float, default=2
        The power of the Minkowski metric.
    scale : {"none", "standard", "range", "robust"}, default="none"
        The measure of spread by which each column's differences are divided.
    feature_weights : dict or list, optional
        The weight of each column in the distance, by name or in column order.
    algorithm : {"auto", "kd_tree", "brute"}, default="auto"
        The search algorithm. It affects the speed, and never the result.
    leaf_size : int, default=30
        Ignored, and accepted for compatibility with scikit-learn. The leaf size is chosen automatically.
    ties : {"share", "first"}, default="share"
        How to treat rows tied at the k-th distance: "share" divides the remaining weight among them, and "first" gives
        it to the earliest in the table.
    scoring : str, optional
        The score that tuning optimises. The default is the RMSE for regression and the Brier score for classification.
    window : int, optional
        The maximum warping distance for `metric="dtw"`, in samples.
    categorical : list, optional
        Columns to treat as categorical although their values are numbers.
    location : pair of names, optional
        The latitude and longitude columns, in degrees, which are compared as one geographic location.
    cyclic : dict, optional
        Periodic columns and their periods, such as {"hour": 24}.
    time : str, optional
        A time column. A row's neighbours must be strictly earlier than the row.
    group : str, optional
        A column of group labels. Tuning and error estimates leave out a row's whole group.
    id : str, optional
        A column of row labels, which identify the rows in explanations. It is not a feature.
    columns, drop : list, optional
        The only columns to use, or the columns to exclude.
    text : str or list, optional
        Columns of free text, which are compared by the words that they contain.
    date_format : dict, optional
        The `strptime` format of a column's dates, such as {"sold": "%d%m%Y"}.
    invalid : {"raise", "missing"}, default="raise"
        Whether a cell that does not parse as its column's type raises an error or becomes a missing value.
    n_jobs : int, optional
        The number of threads. By default, one for each available core."""

_ATTRIBUTES_DOC = """\
    n_neighbors_ : int
        The number of neighbours in use, after any tuning.
    best_params_, cv_results_ : dict
        The parameter values that tuning selected, and the score of every combination.
    estimators_ : list
        One fitted estimator for each target. Defined only if `y` has several columns.
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of str
        The names of those columns. Defined only if `X` had column names."""


class KNeighborsRegressor(MultiOutputRegressor, _KNeighborsEstimator):
    __doc__ = f"""Classic k-nearest-neighbour regression: the weighted mean of the k nearest rows' targets.

    `X` may contain numbers, categories, text, dates and missing values, with no preprocessing.

    Parameters
    ----------
{_PARAMETERS_DOC}

    Attributes
    ----------
{_ATTRIBUTES_DOC}

    Examples
    --------
    >>> from nearkin import KNeighborsRegressor
    >>> model = KNeighborsRegressor(n_neighbors=2).fit([[0], [1], [2], [3]], [0, 0, 10, 20])
    >>> model.predict([[2.4]])
    array([15.])
    """

    def __init__(
        self,
        n_neighbors: int | str | Sequence[int] = 5,
        *,
        weights: str | Sequence[str] = "uniform",
        metric: str | Sequence[str] = "minkowski",
        p: float = 2,
        scale: str | Sequence[str] = "none",
        feature_weights: Mapping[Any, float] | Sequence[float] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        ties: str = "share",
        scoring: str | None = None,
        window: int | None = None,
        categorical: ColumnSelectors = None,
        location: ColumnSelectors = None,
        cyclic: Mapping[Any, float] | None = None,
        time: str | int | None = None,
        group: str | int | None = None,
        id: str | int | None = None,
        columns: ColumnSelectors = None,
        drop: ColumnSelectors = None,
        text: ColumnSelectors = None,
        date_format: Mapping[Any, str] | None = None,
        invalid: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())


class KNeighborsClassifier(MultiOutputClassifier, _KNeighborsEstimator):
    __doc__ = f"""Classic k-nearest-neighbour classification: a weighted vote among the k nearest rows.

    `X` may contain numbers, categories, text, dates and missing values, with no preprocessing.

    Parameters
    ----------
{_PARAMETERS_DOC}
    tie_break : {{"nearest", "next", "weighted"}}, default="nearest"
        Which class wins a tied vote: the class with the nearest member ("nearest"), the class that further neighbours
        favour ("next"), or the class that leads when the neighbours are weighted by closeness ("weighted").
    class_weight : "balanced" or dict, optional
        A factor for each class, which multiplies the weights of its rows. "balanced" gives each class the same total
        weight.

    Attributes
    ----------
    classes_ : ndarray
        The class labels, sorted.
{_ATTRIBUTES_DOC}

    Examples
    --------
    >>> from nearkin import KNeighborsClassifier
    >>> model = KNeighborsClassifier(n_neighbors=1).fit([[70], [127], [400]], ["high", "high", "low"])
    >>> model.predict([[263], [264]]).tolist()
    ['high', 'low']
    """

    def __init__(
        self,
        n_neighbors: int | str | Sequence[int] = 5,
        *,
        weights: str | Sequence[str] = "uniform",
        metric: str | Sequence[str] = "minkowski",
        p: float = 2,
        scale: str | Sequence[str] = "none",
        feature_weights: Mapping[Any, float] | Sequence[float] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        ties: str = "share",
        tie_break: str = "nearest",
        class_weight: ClassWeight = None,
        scoring: str | None = None,
        window: int | None = None,
        categorical: ColumnSelectors = None,
        location: ColumnSelectors = None,
        cyclic: Mapping[Any, float] | None = None,
        time: str | int | None = None,
        group: str | int | None = None,
        id: str | int | None = None,
        columns: ColumnSelectors = None,
        drop: ColumnSelectors = None,
        text: ColumnSelectors = None,
        date_format: Mapping[Any, str] | None = None,
        invalid: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

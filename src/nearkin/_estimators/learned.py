"""The learned estimators, which fit the distance metric, the neighbour weights and the target adjustments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nearkin._core.settings import LearnedSettings
from nearkin._core.training_data import ClassWeight
from nearkin._estimators.multi_output import MultiOutputClassifier, MultiOutputEstimator, MultiOutputRegressor
from nearkin._estimators.table_estimator import ColumnSelectors
from nearkin._serialization import FloatArray


class _LearnedEstimator(MultiOutputEstimator):
    """Base class of `NearkinRegressor` and `NearkinClassifier`."""

    _settings_type = LearnedSettings

    @property
    def feature_importances_(self) -> FloatArray:
        """Each input column's fraction of the model's total importance; 0 for a column that is not a feature.

        With several targets, it is the mean over `estimators_`.
        """
        if self._is_multi_output:
            return np.mean([estimator.feature_importances_ for estimator in self.estimators_], axis=0)
        schema, predictor = self._model.schema, self._model.predictor
        importances = {
            column.name: importance for column, importance in zip(schema.columns, predictor.importances, strict=True)
        }
        return np.array([importances.get(name, 0.0) for name in schema.input_names])


_PARAMETERS_DOC = """\
    weights : {"auto", "positive"}, default="auto"
        "auto" allows negative neighbour weights, which compensate for neighbours that carry the same information.
        "positive" forbids them.
    adjust : bool or list of columns, default=True
        Whether to adjust each neighbour's target for the differences between its features and the query's. A list names
        the only columns to adjust for, and selects the comparables model.
    comparables : int, optional
        Selects the comparables model, which bases each prediction on at most this many rows, with positive weights and
        a short table of adjustments. It defaults to 5 if another parameter selects that model.
    increasing, decreasing : list of columns, optional
        Monotonicity constraints: columns whose adjustment must increase, or decrease, with the column's value.
        Either selects the comparables model."""

_SHARED_PARAMETERS_DOC = """\
    random_state : int or None, default=0
        The seed of the cross-validation folds and of the training. None gives a different model on each fit.
    categorical : list, optional
        Columns to treat as categorical although their values are numbers.
    location : pair of names, optional
        The latitude and longitude columns, in degrees, which are compared as one geographic location.
    cyclic : dict, optional
        Periodic columns and their periods, such as {"hour": 24}.
    time : str, optional
        A time column. A row's neighbours must be strictly earlier than the row.
    group : str, optional
        A column of group labels. Training and error estimates leave out a row's whole group.
    id : str, optional
        A column of row labels, which identify the rows in explanations. It is not a feature.
    columns, drop : list, optional
        The only columns to use, or the columns to exclude.
    text : str or list, optional
        Columns of free text, which are compared by the words that they contain. Columns of titles, names or sentences
        are also detected automatically.
    date_format : dict, optional
        The `strptime` format of a column's dates, such as {"sold": "%d%m%Y"}.
    invalid : {"raise", "missing"}, default="raise"
        Whether a cell that does not parse as its column's type raises an error or becomes a missing value.
    n_jobs : int, optional
        The number of threads. By default, one for each available core."""

_ATTRIBUTES_DOC = """\
    feature_importances_ : ndarray of float
        Each input column's fraction of the model's total importance; 0 for a column that is not a feature.
    estimators_ : list
        One fitted estimator for each target. Defined only if `y` has several columns.
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of str
        The names of those columns. Defined only if `X` had column names."""


class NearkinRegressor(MultiOutputRegressor, _LearnedEstimator):
    __doc__ = f"""Nearest-neighbour regression with a learned distance, learned weights and learned adjustments.

    A prediction is a weighted sum of the nearest rows' targets, each adjusted for the differences between that row's
    features and the query's. `X` may contain numbers, categories, text, dates and missing values, with no
    preprocessing.

    Parameters
    ----------
{_PARAMETERS_DOC}
    rates : dict, optional
        Fixed adjustments, in target units per unit of the column, such as {{"sqft": 60}}. Selects the comparables
        model.
    keep_extremes : bool, default=False
        If True, rows whose targets look mistyped, such as a price with three extra zeros, may be neighbours. If False,
        those rows are stored and listed in the summary, but are never neighbours.
{_SHARED_PARAMETERS_DOC}

    Attributes
    ----------
{_ATTRIBUTES_DOC}

    Examples
    --------
    >>> from nearkin import NearkinRegressor
    >>> sizes = [[size] for size in range(1000, 2000, 25)]
    >>> prices = [50_000 + 60 * size for (size,) in sizes]
    >>> model = NearkinRegressor(comparables=3, rates={{0: 60}}).fit(sizes, prices)
    >>> model.predict([[1510]]).round()
    array([140600.])
    >>> model.explain([[1510]]).to_frame().height
    3
    """

    def __init__(
        self,
        *,
        weights: str = "auto",
        adjust: bool | Sequence[str | int] = True,
        comparables: int | None = None,
        increasing: ColumnSelectors = None,
        decreasing: ColumnSelectors = None,
        rates: Mapping[Any, float] | None = None,
        keep_extremes: bool = False,
        random_state: int | None = 0,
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


class NearkinClassifier(MultiOutputClassifier, _LearnedEstimator):
    __doc__ = f"""Nearest-neighbour classification with a learned distance, learned weights and learned adjustments.

    The class probabilities are calibrated, and come from the nearest rows' weighted and adjusted votes. `X` may contain
    numbers, categories, text, dates and missing values, with no preprocessing.

    Parameters
    ----------
{_PARAMETERS_DOC}
        The direction is that of the probability of the second of two classes.
    class_weight : dict or "balanced", optional
        A factor for each class, which multiplies the weights of its rows. "balanced" gives each class the same total
        weight.
{_SHARED_PARAMETERS_DOC}

    Attributes
    ----------
    classes_ : ndarray
        The class labels, sorted.
{_ATTRIBUTES_DOC}

    Examples
    --------
    >>> from nearkin import NearkinClassifier
    >>> sizes = [[size] for size in range(40)]
    >>> model = NearkinClassifier().fit(sizes, ["small"] * 20 + ["large"] * 20)
    >>> model.predict([[3], [35]]).tolist()
    ['small', 'large']
    """

    def __init__(
        self,
        *,
        weights: str = "auto",
        adjust: bool | Sequence[str | int] = True,
        comparables: int | None = None,
        increasing: ColumnSelectors = None,
        decreasing: ColumnSelectors = None,
        class_weight: ClassWeight = None,
        random_state: int | None = 0,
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

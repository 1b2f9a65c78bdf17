"""The base class of the four supervised estimators: fitting, updating, evaluating and saving a `Model`."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import DataConversionWarning

from nearkin._errors import Message, NearkinError, warn_notes
from nearkin._estimators.loading import build_estimator
from nearkin._estimators.queries import QueryEstimator
from nearkin._inspection.influence import rank_rows_by_influence
from nearkin._inspection.summary import describe_fit_problems, summarize_model
from nearkin._inspection.target_notes import describe_unusual_targets
from nearkin._persistence.model_file import save_model
from nearkin._store.filtering.filter import Filter
from nearkin._store.row_labels import resolve_row_ids
from nearkin._table.frames import to_table
from nearkin._training.condense import condense_model
from nearkin._training.fit import Settings, fit_model
from nearkin._training.update import NewRows, add_rows, remove_rows

if TYPE_CHECKING:
    import polars as pl

    from nearkin._report.document import Report
    from nearkin._report.evaluation import Evaluation


class SupervisedEstimator(QueryEstimator):
    """Base class of the supervised estimators, which stores the fitted `Model` in `model_`.

    A subclass declares the parameters in `__init__` and sets `_settings_type`. It also inherits from `BaseRegressor` or
    `BaseClassifier`, which sets `_task` and adds the prediction methods.
    """

    _settings_type: ClassVar[type[Settings]]
    _task: ClassVar[str]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model to the training data, and store the training rows.

        Each row gets a row number, which is its index in `X` and never changes. A `NearkinWarning` reports any column
        that is excluded automatically, and any other note about the data.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            An array, nested lists, a dict of columns, or a pandas, Polars or Arrow table.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values. Rows with a missing target are skipped. If there are several columns, a separate
            estimator is fitted for each and stored in `estimators_`.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight, which multiplies its vote. Only the ratios matter. Rows with weight 0 are skipped.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import NearkinRegressor
        >>> model = NearkinRegressor().fit({"area": range(50, 150)}, range(100, 300, 2))
        >>> model.predict({"area": [80]}).round()
        array([160.])
        """
        if y is None:
            raise NearkinError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
            warnings.warn("A column-vector y was passed when a 1d array was expected.", DataConversionWarning, 2)
        parameters = self.get_params(deep=False)
        self.model_ = fit_model(
            X,
            y,
            self._get_settings(parameters),
            self._get_options(),
            task=self._task,
            sample_weight=sample_weight,
            class_weight=parameters.get("class_weight"),
            n_jobs=parameters["n_jobs"],
            report_notes=warn_notes,
        )
        self.model_.index.prepare_search(self.model_.predictor.neighbor_counts)
        self._warn_excluded_columns()
        warn_notes([*describe_unusual_targets(self.model_), *describe_fit_problems(self.model_)])
        return self

    def _warn_excluded_columns(self) -> None:
        """Warn about the columns that schema inference excluded although the caller did not request it."""
        if excluded := [f"{name!r} ({reason})" for name, reason in self.model_.schema.auto_excluded_columns.items()]:
            column_list = ", ".join(excluded[:8]) + (f" and {len(excluded) - 8} more" if excluded[8:] else "")
            advice = "To use a column, name it in columns= or categorical=; to leave it out quietly, in drop=."
            column = next(iter(self.model_.schema.auto_excluded_columns))
            warn_notes([Message(f"Left out {column_list}. {advice}", column=column, parameter="columns")])

    def _get_settings(self, parameters: dict[str, Any]) -> Settings:
        """Build `_settings_type` from those of the estimator's `parameters` that are its fields."""
        names = [field.name for field in fields(self._settings_type) if field.name in parameters]
        return self._settings_type(**{name: parameters[name] for name in names})

    def add(self, X: Any, y: Any, sample_weight: Any = None, *, refit: bool = True) -> Self:
        """Add training rows to the fitted model, in place. Their row numbers continue from the last one assigned.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            An array, nested lists, a dict of columns, or a pandas, Polars or Arrow table.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The target values, with as many columns as in `fit`. Rows with a missing target are skipped.
        sample_weight : array-like of shape (n_samples,), optional
            Each row's weight, which multiplies its vote. Only the ratios matter. Rows with weight 0 are skipped.
        refit : bool, default=True
            Whether to refit the model on all its rows if the new rows make its fitted state (such as the scaling, the
            tuned k or the learned distance) stale. The new rows can be neighbours in either case.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> model.add({"area": [130]}, [300]).predict({"area": [125]})
        array([270.])
        """
        new_rows = NewRows.from_table(self._model, table := to_table(X), y, sample_weight)
        warn_notes(table.notes)
        self.model_, _ = add_rows(self._model, new_rows, allow_refit=refit)
        if (
            self.model_.store.inlier_mask is not None
            and (self.model_.target_outliers.row_ids >= new_rows.first_row_id).any()
        ):
            warn_notes(describe_unusual_targets(self.model_))
        return self

    def remove(self, rows: Any) -> Self:
        """Remove training rows in place, and refit on the remaining rows unless the model is condensed.

        The remaining rows keep their row numbers.

        Parameters
        ----------
        rows : list of int or str
            The row numbers of the rows to remove, or their labels in the `id` column.

        Returns
        -------
        self

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> sales = {"lot": ["A1", "A2", "B1"], "area": [50, 60, 80]}
        >>> model = KNeighborsRegressor(1, id="lot").fit(sales, [100, 120, 160])
        >>> model.remove(["A2"]).predict({"area": [58]})
        array([100.])
        """
        self.model_ = remove_rows(self._model, resolve_row_ids(self._model.store, rows))
        return self

    def condense(self, *, edit: bool = False, tolerance: float = 0.02) -> Any:
        """Return a new fitted estimator that stores only a subset of the training rows.

        A `KNeighborsClassifier` keeps enough rows for 1-NN to classify all training rows correctly (the condensed
        nearest neighbour rule). Any other model keeps enough rows for its error to stay within `tolerance`.

        Parameters
        ----------
        edit : bool, default=False
            For `KNeighborsClassifier`: first remove the rows that their neighbours misclassify.
        tolerance : float, default=0.02
            For other models: the maximum relative increase in the error. 0.02 means 2%.

        Returns
        -------
        estimator
            A new estimator of the same class. `self` is not modified.

        Examples
        --------
        >>> from nearkin import KNeighborsClassifier
        >>> model = KNeighborsClassifier(3).fit({"pages": range(100)}, ["thin"] * 50 + ["thick"] * 50)
        >>> model.condense().summary()["rows"] < 10
        True
        """
        return build_estimator(condense_model(self._model, edit=edit, tolerance=tolerance))

    def influence(self) -> "pl.DataFrame":
        """Estimate how much each training row improves the predictions for the other rows.

        A row with negative influence makes them worse, which often means that its target is wrong.

        Returns
        -------
        polars.DataFrame
            One row for each training row, sorted by increasing `influence`, so that the most harmful is first.

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> prices = [100, 102, 104, 160, 108, 110, 112, 114]
        >>> KNeighborsRegressor(2).fit({"area": range(50, 58)}, prices).influence()["row"][0]
        3
        """
        import polars as pl

        return pl.DataFrame(rank_rows_by_influence(self._model))

    def summary(self) -> dict[str, Any]:
        """Return a summary of the fitted model: its columns, settings, estimated error and notes.

        Returns
        -------
        dict
            The data that `nearkin fit --json` prints.

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> model.summary()["rows"]
        4
        """
        return summarize_model(self._model)

    def report(
        self,
        X: Any = None,
        coverage: float = 0.9,
        *,
        among: Filter | None = None,
        changes: Mapping[str, Any] | None = None,
        reselect: bool = False,
    ) -> "Report":
        """Create an HTML report with plots, on the model or on its predictions for `X`.

        Parameters
        ----------
        X : array-like or data frame, optional
            The rows whose predictions to report on. If None, the report describes the model itself.
        coverage : float, default=0.9
            The probability with which a prediction interval should contain the true value.
        among : Filter, optional
            Restricts which training rows may be neighbours. Requires `X`.
        changes : dict, optional
            A what-if, as in `explain`. Requires `X`.
        reselect : bool, default=False
            If True, a comparables model selects its comparables for the changed rows.

        Returns
        -------
        Report
            It has `save_report` and `plot_*`, and a notebook shows it as a page.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": range(50, 150)}, range(100, 300, 2))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.report({"area": [80.5]}).save_report(f"{folder}/house.html")
        ...     "161" in pathlib.Path(folder, "house.html").read_text("utf-8")
        True
        """
        from nearkin._report.model_report import ModelReport
        from nearkin._report.prediction import PredictionReport

        if X is not None:
            explanation = self.explain(X, coverage, among=among, changes=changes, reselect=reselect)
            return PredictionReport(self._model, explanation)
        if changes is not None:
            raise NearkinError("changes requires the rows to report on as X; got X=None.")
        if among is not None:
            raise NearkinError(
                "A filter applies to predictions, so among requires the rows to report on as X; got X=None."
            )
        return ModelReport(self._model)

    def evaluate(
        self,
        X: Any = None,
        y: Any = None,
        by: Any = None,
        *,
        sample_weight: Any = None,
        coverage: float = 0.9,
        in_sample: bool = False,
        empty: Any = None,
        among: Filter | None = None,
    ) -> "Evaluation":
        """Measure the prediction error on a labelled table, or on the training rows.

        Unless `in_sample` is True, a row that the model stores is predicted as if it were unseen.

        Parameters
        ----------
        X : table, optional
            The rows to score. If None, the training rows.
        y : array-like, optional
            The true targets of `X`. If None, the column of `X` that has the target's name.
        by : str or array-like, optional
            A column name, or one value for each row. Scores are also given for each category, or for each bin of
            numbers or dates.
        sample_weight : array-like, optional
            A weight for each row of `X`. If `X` is None, the weights given to `fit` are used.
        coverage : float, default=0.9
            The nominal coverage of the prediction intervals or prediction sets.
        in_sample : bool, default=False
            If True, a row that the model stores may be its own neighbour.
        empty : str or list of str, optional
            Columns to set to missing in every row, to measure the error for queries that lack them.
        among : Filter, optional
            Restricts which training rows may be neighbours. Rows with no eligible neighbour are counted but not scored.

        Returns
        -------
        Evaluation
            It prints as tables, and has `to_dict`, `save_report` and `plot_*`.

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(n_neighbors=1).fit([[0], [1], [3]], [10, 20, 30])
        >>> model.evaluate([[0.2], [4]], [11, 33]).to_dict()["scores"]["mae"]["value"]
        2.0
        """
        from nearkin._evaluation.scored_rows import PredictedRows
        from nearkin._report.evaluation import Evaluation

        model = self._prepare_model(X, among)
        if X is not None:
            predicted_rows = PredictedRows.from_table(
                model, table := to_table(X), y, by, sample_weight, in_sample, empty
            )
            warn_notes(table.notes)
            return Evaluation(predicted_rows, coverage)
        if y is not None or sample_weight is not None:
            raise NearkinError("y and sample_weight describe the rows of X. Pass X too, or none of them.")
        return Evaluation(PredictedRows.from_stored_rows(model, by, in_sample, empty), coverage)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `nearkin.load` and the command line can open. It contains the training rows.

        Parameters
        ----------
        path : str or path
            The output path. An existing file is replaced.

        Examples
        --------
        >>> import os, tempfile
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/homes.nearkin")
        ...     os.listdir(folder)
        ['homes.nearkin']
        """
        save_model(self._model, path)

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen during `fit`, including those that are not used as features."""
        return len(self._model.schema.input_names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns seen during `fit`. Defined only if `X` had column names."""
        if not self._model.schema.has_column_names:
            raise AttributeError("The estimator was fitted on columns without names.")
        return np.array(self._model.schema.input_names, dtype=object)

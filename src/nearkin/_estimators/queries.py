"""The methods for query rows that regressors and classifiers share: flags, explanations, reasons and search."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import polars as pl

from nearkin._core.filtered_model import apply_filter
from nearkin._core.model import Model
from nearkin._core.nearest_rows import find_neighbors
from nearkin._core.predictions import Prediction
from nearkin._core.stored_queries import StoredQueries, StoredQueryPolicy, find_stored_queries
from nearkin._errors import NearkinError
from nearkin._estimators.table_estimator import TableEstimator
from nearkin._inspection.explain import explain_predictions, identify_subjects
from nearkin._inspection.explanation import Explanation
from nearkin._inspection.flags import describe_unmet_condition, find_flags
from nearkin._inspection.reasons import compute_reasons, get_class_index
from nearkin._inspection.what_if import apply_changes, explain_changes
from nearkin._methods.knn.tuning import check_k
from nearkin._schema.schema import EncodedTable
from nearkin._schema.target import read_sample_weights
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.filtering.filter import Filter, resolve_conditions
from nearkin._table.frames import to_table
from nearkin._table.table import Table
from nearkin._training.refit import ensure_cross_fit

DEFAULT_N_NEIGHBORS = 5  # for `kneighbors` on a model that has no `n_neighbors`


class QueryEstimator(TableEstimator):
    """Base class with the methods that encode query rows and pass them to the fitted `model_`."""

    _fitted_attribute = "model_"

    model_: Model

    def flags(self, X: Any, *, among: Filter | None = None) -> list[list[str]]:
        """Return, for each row, the reasons why its prediction may be unreliable, as sentences.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        among : Filter, optional
            Restricts which training rows may be neighbours.

        Returns
        -------
        list of list of str
            One list for each row, which is empty if the row has no flags. With several targets, a flag that only some
            of them have starts with its target's name.

        Examples
        --------
        >>> from nearkin import Filter, KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> model.flags({"area": [70]})
        [[]]
        >>> model.flags({"area": [70]}, among=Filter(within={"area": 5}))
        [['nothing to predict from: no row is within 5 of this area (70)']]
        """
        model, (encoded, stored_queries) = self._prepare_model(X, among), self._resolve_queries(X)
        features = encoded.features
        prediction = (
            model.predict_out_of_sample(features, stored_queries.left_out_row_ids)
            if X is None
            else model.predict_cached(features, encoded.row_labels)
        )
        return find_flags(model, encoded, prediction, stored_queries.in_sample_row_ids)

    def explain(
        self,
        X: Any,
        coverage: float = 0.9,
        *,
        among: Filter | None = None,
        changes: Mapping[str, Any] | None = None,
        reselect: bool = False,
    ) -> Explanation:
        """Explain each prediction by the training rows that it uses, with their weights and adjustments.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        coverage : float, default=0.9
            The probability with which a prediction interval should contain the true value.
        among : Filter, optional
            Restricts which training rows may be neighbours.
        changes : dict, optional
            A what-if: the new value of each named column, for every row of `X`. None is an unknown value. A comparables
            model keeps each row's comparables and their weights, and adjusts them again.
        reselect : bool, default=False
            If True, a comparables model selects its comparables for the changed rows, as other models always do.

        Returns
        -------
        Explanation
            Print it to read it as text, or call `to_dict` or `to_frame` for its data.

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> (query,) = model.explain({"area": [58]}).to_dict()["queries"]
        >>> [(each["row"], each["weight"]) for each in query["neighbours"]]
        [(1, 0.5), (0, 0.5)]
        """
        model, (encoded, stored_queries) = self._prepare_model(X, among), self._resolve_queries(X)
        if changes is None:
            explanation = explain_predictions(model, encoded, coverage, stored_queries)
        else:
            changed = apply_changes(encoded, _to_changes_table(changes))
            reference = changed if reselect else encoded
            explanation = explain_changes(model, encoded, changed, coverage, stored_queries, reference)
        return explanation if X is None else identify_subjects(explanation, model, X, encoded)

    def reasons(self, X: Any, n: int | None = 3, *, label: Any = None, among: Filter | None = None) -> pl.DataFrame:
        """Return the columns that move each prediction most from the average prediction.

        A column's contribution is an estimate of its Shapley value. The contributions of all the columns sum to the
        prediction minus the average.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is predicted without itself, its duplicates or its group.
        n : int or None, default=3
            The number of reasons for each row. None gives every column.
        label : optional
            The class whose probability is explained. By default the rarer of two classes, or else the predicted class.
        among : Filter, optional
            Restricts which training rows may be neighbours. What it changes is one more reason, named "(filter)".

        Returns
        -------
        polars.DataFrame
            One row for each query and reason, largest first: `query`, `rank`, `column`, `value` (as text),
            `contribution`, a classifier's `class`, and `average`. A query without a prediction has no rows.

        Examples
        --------
        >>> from nearkin import KNeighborsRegressor
        >>> model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
        >>> model.reasons({"area": [58]}).select("column", "value", "contribution", "average").rows()
        [('area', '58', -20.0, 130.0)]
        """
        if n is not None and (isinstance(n, bool) or not isinstance(n, Integral) or n < 1):
            raise NearkinError(f"n must be a positive integer, or None for every column; got {n!r}.", parameter="n")
        class_index = get_class_index(self._model.target, label)
        model, (encoded, stored_queries) = self._prepare_model(X, among), self._resolve_queries(X)
        return compute_reasons(model, encoded, stored_queries.left_out_row_ids, class_index=class_index).to_frame(n)

    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        among: Filter | None = None,
    ) -> tuple[FloatArray, IntArray] | IntArray:
        """Find the nearest training rows of each query. A learned model uses its primary learned metric.

        For a comparables model and its own number of neighbours, these are the comparables.

        Parameters
        ----------
        X : array-like, data frame or None
            The query rows. If None, each training row is a query, and excludes itself and its group.
        n_neighbors : int, optional
            The number of neighbours to return. By default the estimator's k, or 5 if it has none.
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
        >>> from nearkin import Filter, NearkinRegressor
        >>> model = NearkinRegressor().fit({"area": range(50, 150)}, range(100, 300, 2))
        >>> model.kneighbors({"area": [80]}, 3, return_distance=False, among=Filter(only=[30, 90]))
        array([[30, 90, -1]])
        """
        model, store = self._model, self._model.store
        max_neighbors, conditions = store.row_count - (X is None), resolve_conditions(among, store)
        k = check_k(
            (model.n_neighbors or min(DEFAULT_N_NEIGHBORS, max_neighbors)) if n_neighbors is None else n_neighbors,
            max_neighbors,
        )
        if X is None:
            batches: Iterable[Queries] = map(Queries.from_stored_rows, store.iter_rows_by_id())
        else:
            encoded = self._encode_queries(X)
            batches = [Queries.from_new_rows(encoded.features, encoded.row_labels)]
        batch_results = [find_neighbors(model, queries.with_conditions(conditions), k) for queries in batches]
        distances, row_ids = (
            batch_results[0] if len(batch_results) == 1 else map(np.concatenate, zip(*batch_results, strict=True))
        )
        return (distances, row_ids) if return_distance else row_ids

    @property
    def _model(self) -> Model:
        """The fitted model. Raises `NotFittedError` before `fit`."""
        self._check_fitted()
        return self.model_

    def _prepare_model(self, X: Any, among: Filter | None) -> Model:
        """Return the model with which to predict `X`, restricted by the filter `among`.

        Predicting the training rows (`X` is None) and calibrating under a filter both need the cross-fitted fold
        models. If those are absent, they are fitted and `model_` is replaced.
        """
        if X is not None and among is None:
            return self._model
        self.model_ = ensure_cross_fit(self._model)
        return apply_filter(self.model_, among)

    def _encode_queries(self, X: Any) -> EncodedTable:
        """Encode `X` with the fitted schema, and issue any notes as warnings."""
        model = self._model
        return self._encode_with_schema(X, model.schema, model.store.n_jobs, read_metadata=model.uses_query_labels)

    def _resolve_queries(self, X: Any) -> tuple[EncodedTable, StoredQueries]:
        """Return the encoded queries and their matches among the stored rows.

        If `X` is None, the queries are the stored rows in row ID order, each marked to be left out of its own
        prediction. Otherwise a query that matches a stored row is marked as in-sample, so that it is flagged.
        """
        model = self._model
        if X is not None:
            encoded = self._encode_queries(X)
            return encoded, find_stored_queries(model, X, encoded, StoredQueryPolicy.FLAG)
        if model.store.row_count > len(model.rows):
            raise NearkinError(
                "A sharded model's rows are too many to predict at once, so X cannot be None. Pass the rows to predict."
            )
        rows = model.rows.take(model.store.row_id_lookup.order)
        return EncodedTable(model.schema, rows.features), StoredQueries.create_unmatched(len(rows))._replace(
            left_out_row_ids=rows.row_ids
        )

    def _predict_queries(self, model: Model, X: Any, *, use_cache: bool = False) -> Prediction:
        """Predict `X` with `model`, or predict the stored rows out of sample if `X` is None.

        With `use_cache`, reuse the model's latest prediction if it was for the same features.
        """
        if X is None:
            encoded, stored_queries = self._resolve_queries(None)
            return model.predict_out_of_sample(encoded.features, stored_queries.left_out_row_ids)
        encoded = self._encode_queries(X)
        return (model.predict_cached if use_cache else model.predict)(encoded.features, encoded.row_labels)

    def _predict_or_raise(self, model: Model, X: Any) -> Prediction:
        """Predict `X`, and raise a `NearkinError` that lists the rows with no eligible neighbour, if there are any."""
        prediction = self._predict_queries(model, X)
        if len(unpredicted_indices := np.flatnonzero(np.isnan(prediction.values[:, 0]))):
            index_list = ", ".join(map(str, unpredicted_indices[:10])) + (
                ", ..." if len(unpredicted_indices) > 10 else ""
            )
            row_description = f"row{'s' * (len(unpredicted_indices) > 1)} {index_list}"
            problem = f"No training row is earlier than {row_description}, so there is nothing to predict from"
            if model.conditions:
                reason = describe_unmet_condition(
                    model, self._resolve_queries(X)[0], prediction, unpredicted_indices[0]
                )
                problem = (
                    f"The filter leaves no neighbour for {row_description}. Row {unpredicted_indices[0]} has {reason}"
                )
            raise NearkinError(f"{problem}. Leave such rows out; flags() finds them all.")
        return prediction

    def _prepare_scoring_inputs(
        self, X: Any, y: Any, sample_weight: Any, among: Filter | None
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Predict `X`, and return `(encoded targets, prediction values, weights)` for the rows that have a target."""
        values = self._predict_or_raise(self._prepare_model(X, among), X).values
        (_, targets) = self._model.target.encode(y)
        if len(targets) != len(values):
            raise NearkinError(f"X has {len(values)} rows, but y has {len(targets)}.")
        has_target = ~np.isnan(targets)
        return targets[has_target], values[has_target], read_sample_weights(sample_weight, len(has_target))[has_target]


def _to_changes_table(changes: object) -> Table:
    """Return the `changes` argument of `explain` as a table of one row."""
    if not isinstance(changes, Mapping):
        raise NearkinError(f"changes must be a dict such as {{'sqft': 1500}}; got {type(changes).__name__}.")
    return to_table([changes])

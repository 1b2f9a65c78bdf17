"""`NearkinImputer`, a scikit-learn transformer that imputes missing values from similar rows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from nearkin._errors import NearkinError, warn_notes
from nearkin._estimators.table_estimator import ColumnSelectors
from nearkin._estimators.unsupervised_base import UnsupervisedEstimator
from nearkin._store.filtering.filter import Filter
from nearkin._table.frames import to_table
from nearkin._unsupervised.containers import collect_lazy_frame, select_columns
from nearkin._unsupervised.stored_table import FeatureWeights, StoredTable
from nearkin._unsupervised.table_imputer import ImputedTable, TableImputer

if TYPE_CHECKING:
    import polars as pl


class NearkinImputer(OneToOneFeatureMixin, TransformerMixin, UnsupervisedEstimator):
    """Nearest-neighbour imputation of missing values in a table with mixed column types.

    Values that are not missing are never changed. A separate distance metric is learned for each column, the first time
    that the column needs imputing. docs/similar.md describes the method.

    Parameters
    ----------
    feature_weights : dict of column name to number, optional
        Each column's initial weight in the distance, before learning. A column with weight 0 is imputed, but is not
        used to impute other columns.
    categorical, location, cyclic, time, group, id, columns, drop : optional
        The roles of the columns, as in `NearkinRegressor`. Excluded columns are returned unchanged.
    date_format, invalid : optional
        How cells are parsed, as in `NearkinRegressor`.
    n_jobs : int, optional
        The number of threads; by default, one for each core.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of str
        The names of those columns. Defined only if `X` had column names.

    Examples
    --------
    >>> import nearkin
    >>> homes = {"sqft": [900, 950, 1000, 2400, 2500, 2600], "kind": ["flat", None, "flat", "house", "house", None]}
    >>> nearkin.NearkinImputer().fit_transform(homes)["kind"]
    ['flat', 'flat', 'flat', 'house', 'house', 'house']
    """

    def __init__(
        self,
        *,
        feature_weights: FeatureWeights = None,
        categorical: ColumnSelectors = None,
        location: ColumnSelectors = None,
        cyclic: Mapping[Any, float] | None = None,
        time: str | int | None = None,
        group: str | int | None = None,
        id: str | int | None = None,
        columns: ColumnSelectors = None,
        drop: ColumnSelectors = None,
        date_format: Mapping[Any, str] | None = None,
        invalid: str = "raise",
        n_jobs: int | None = None,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store the rows from which values will be imputed. They may have missing values themselves.

        Parameters
        ----------
        X : array, nested lists, dict of columns, or a pandas, Polars or Arrow table
            The training rows.
        y : ignored
            Accepted for compatibility with scikit-learn.

        Returns
        -------
        self
        """
        X = collect_lazy_frame(X)
        table = to_table(X)
        stored_table = StoredTable.fit(
            table, self._get_options(), self.feature_weights, n_jobs=self.n_jobs, detect_text=False
        )
        warn_notes(table.notes)
        self.filler_ = TableImputer.fit(stored_table, X)
        self._set_feature_names(table)
        return self

    @property
    def _stored_table(self) -> StoredTable:
        self._check_fitted()
        return self.filler_.stored

    def transform(self, X: Any, *, among: Filter | None = None) -> Any:
        """Return a copy of `X` with its missing values imputed, keeping its container type and column types.

        If `set_output` has chosen a container, the result has the columns seen during `fit`, in that order.

        Parameters
        ----------
        X : table
            The rows to impute.
        among : Filter, optional
            Restricts which training rows may supply a value. A cell with no eligible row stays missing, with a warning.

        Returns
        -------
        table
            The imputed copy of `X`.
        """
        imputed = self._impute_table(X, among, source_count=0)
        warn_notes(imputed.notes)
        container = getattr(self, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
        if (
            container == "default"
            or not self._stored_table.schema.has_column_names
            or not (table := to_table(imputed.table)).has_column_names
        ):
            return imputed.table
        # scikit-learn labels the output with get_feature_names_out() by position.
        return select_columns(imputed.table, list(map(table.get_column_index, self.feature_names_in_)))

    def fit_transform(self, X: Any, y: Any = None, *, among: Filter | None = None) -> Any:
        """Impute the missing values of `X` from its own rows. The parameters are those of `fit` and `transform`."""
        X = collect_lazy_frame(X)
        return self.fit(X).transform(X, among=among)

    def sources(self, X: Any, n_rows: int = 5, *, among: Filter | None = None) -> "pl.DataFrame":
        """List the training rows from which `transform` imputes each value, by decreasing weight.

        Parameters
        ----------
        X, among
            As for `transform`.
        n_rows : int, default=5
            The maximum number of training rows to list for each imputed value.

        Returns
        -------
        polars.DataFrame
            The imputed cell's `row`, `column` and `value`; the training row's `source_row`, `source_value` and
            `weight`; and `equal_rows`, the number of rows that share that weight because they are equal in all other
            columns.

        Examples
        --------
        >>> homes = {"sqft": [900, 950, 2400, 2500], "kind": ["flat", None, "house", "house"]}
        >>> NearkinImputer().fit(homes).sources(homes).select("row", "value", "source_row").rows()
        [(1, 'flat', 0)]
        """
        if isinstance(n_rows, bool) or not isinstance(n_rows, int | np.integer) or n_rows < 1:
            raise NearkinError(f"n_rows must be a whole number, 1 or more, not {n_rows!r}.")
        return self._impute_table(X, among, min(int(n_rows), self._stored_table.store.row_count)).sources

    def _impute_table(self, X: Any, among: Filter | None, source_count: int) -> ImputedTable:
        """Encode and impute `X`, and record up to `source_count` donor rows for each imputed value."""
        X = collect_lazy_frame(X)
        table = to_table(X)
        encoded = self._encode_queries(table)
        return self.filler_.impute_table(X, table, encoded, among, source_count)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

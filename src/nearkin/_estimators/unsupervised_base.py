"""The base class of the estimators for tables without a target."""

from typing import Any

import numpy as np

from nearkin._estimators.table_estimator import TableEstimator
from nearkin._schema.schema import EncodedTable
from nearkin._table.table import Table
from nearkin._unsupervised.stored_table import FeatureWeights, StoredTable


class UnsupervisedEstimator(TableEstimator):
    """Base class of `NearkinNeighbors` and `NearkinImputer`. A subclass implements `_stored_table`."""

    _fitted_attribute = "n_features_in_"

    feature_weights: FeatureWeights
    n_jobs: int | None
    n_features_in_: int
    feature_names_in_: np.ndarray

    def _set_feature_names(self, table: Table) -> None:
        """Set `n_features_in_`, and set `feature_names_in_` if `table` has column names or else delete it."""
        self.n_features_in_ = len(table.names)
        self.__dict__.pop("feature_names_in_", None)
        if table.has_column_names:
            self.feature_names_in_ = np.array(table.names, dtype=object)

    @property
    def _stored_table(self) -> StoredTable:
        """The parsed training table. Raises `NotFittedError` before `fit`."""
        raise NotImplementedError

    def _encode_queries(self, X: Any) -> EncodedTable:
        """Encode `X` with the fitted schema, or return the stored rows' features if `X` is None."""
        table = self._stored_table
        if X is None:
            return EncodedTable(table.schema, table.store.rows.features)
        return self._encode_with_schema(X, table.schema, table.store.n_jobs)

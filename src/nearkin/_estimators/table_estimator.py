"""The base class of all estimators, supervised or not."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from nearkin._errors import warn_notes
from nearkin._schema.schema import EncodedTable, Schema, TableOptions

ColumnSelectors = Sequence[str | int] | None


class TableEstimator(BaseEstimator):
    """A scikit-learn estimator that takes the table options, and accepts strings and missing values in `X`."""

    _fitted_attribute: ClassVar[str]  # the name of an instance attribute that only `fit` sets

    def _store_parameters(self, parameters: dict[str, Any]) -> None:
        """Set an attribute for each of a constructor's `locals()`, unvalidated, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in parameters.items() if name != "self"})

    def _get_options(self) -> TableOptions:
        """Return the table options. An option that is not a parameter of this estimator is None."""
        return TableOptions(**{field.name: getattr(self, field.name, None) for field in fields(TableOptions)})

    def _check_fitted(self) -> None:
        """Raise `NotFittedError` if `fit` has not been called."""
        if self._fitted_attribute not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _encode_with_schema(
        self, X: Any, schema: Schema, n_jobs: int | None, *, read_metadata: bool = False
    ) -> EncodedTable:
        """Encode `X` with `schema`, and issue the notes of the encoding as warnings."""
        encoded = schema.encode(X, type(self).__name__, read_metadata=read_metadata, n_jobs=n_jobs)
        warn_notes(encoded.notes)
        return encoded

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

"""The interface that maps encoded rows to the points that are searched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from nearkin._search.metrics.distance import Distance
from nearkin._serialization import FloatArray


@dataclass(frozen=True)
class EmbeddedRows:
    """The output of an `Embedding` for some rows. A subclass may add arrays, lists of them or `EmbeddedRows`."""

    coordinates: list[np.ndarray]  # (n_rows, n_dimensions) for each space

    def map_arrays(self, function: Callable[..., np.ndarray], *others: Self) -> Self:
        """Return a copy with each array replaced by `function(array, *corresponding arrays of others)`."""
        fields = zip(*(vars(embedded).values() for embedded in (self, *others)), strict=True)

        def map_field(value: Any, *other_values: Any) -> Any:
            if isinstance(value, EmbeddedRows):
                return value.map_arrays(function, *other_values)
            return list(map(function, value, *other_values)) if type(value) is list else function(value, *other_values)

        return type(self)(*(map_field(*field_values) for field_values in fields))


class Embedding(Protocol):
    """A mapping of rows into one or more metric spaces, each searched separately.

    Indexes are cached by the embedding's identity.
    """

    @property
    def distances(self) -> Sequence[Distance]:
        """The distance function of each space."""

    def embed_rows(self, features: FloatArray) -> EmbeddedRows:
        """Return the coordinates in each space of `features`, shape (n_rows, n_columns)."""

"""The two column types of a location. Two locations differ by their great-circle distance in kilometers."""

from dataclasses import dataclass

import numpy as np

from nearkin._schema.types.number import Number
from nearkin._table.table import RawColumn


@dataclass(frozen=True)
class Latitude(Number):
    """A latitude in degrees, from -90 to 90. Its span includes the `Longitude` that directly follows it."""

    type_name = "latitude"
    distance_term = "latitude"
    span_length = 2

    def _validate_values(self, raw_column: RawColumn, values: np.ndarray) -> np.ndarray:
        values = super()._validate_values(raw_column, values)
        if (is_out_of_range := np.abs(values) > 90).any():
            problem = "is not a latitude, which lies between -90 and 90. Are latitude and longitude swapped?"
            raise raw_column.build_error(is_out_of_range, problem)
        return values


@dataclass(frozen=True)
class Longitude(Number):
    """A longitude in degrees, from -360 to 360, which directly follows its `Latitude`."""

    type_name = "longitude"
    distance_term = "longitude"
    span_length = 0

    def _validate_values(self, raw_column: RawColumn, values: np.ndarray) -> np.ndarray:
        values = super()._validate_values(raw_column, values)
        if (is_out_of_range := np.abs(values) > 360).any():
            raise raw_column.build_error(is_out_of_range, "is not a longitude in degrees.")
        return values

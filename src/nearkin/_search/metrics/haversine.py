"""Great-circle distances. The sine is a polynomial, which is faster than libm's and exact at every right angle."""

import math
from typing import Any

from nearkin._runtime.jit import jit_inline
from nearkin._runtime.simd import to_tuple, to_vector

EARTH_RADIUS = 6371.0088
"""The mean radius, in km."""

_SINE_COEFFICIENTS = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11))
"""The Taylor coefficients after the first. Up to a right angle, the next term is below float64 precision."""
_ARCSINE_COEFFICIENTS = tuple(math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in range(1, 7))
_MAX_SERIES_HAVERSINE = 2.0**-8
"""Up to this haversine, at about 800 km, `_ARCSINE_COEFFICIENTS` give the arcsine to float64 precision."""
_RADIANS_PER_DEGREE = math.pi / 180
_ROUNDING_CONSTANT = 1.5 * 2.0**52
"""Adding this to a float64 leaves no bits for a fraction, and so rounds it to an integer."""


@jit_inline
def _round_to_integer(values: Any) -> Any:
    """Round float64 `values`, of magnitude below 2**51, to the nearest integers, as floats."""
    return values + _ROUNDING_CONSTANT - _ROUNDING_CONSTANT


@jit_inline
def _compute_sines(angles: tuple[float, ...]) -> tuple[float, ...]:
    """Return the sines of a tuple of `angles` in degrees, computed in one SIMD vector."""
    degrees = to_vector(angles)
    half_turns = _round_to_integer(degrees * (1 / 180))
    is_odd = abs(half_turns - 2 * _round_to_integer(half_turns * 0.5))
    angle = (degrees - 180 * half_turns) * _RADIANS_PER_DEGREE
    x = angle * angle
    low_order_terms = _SINE_COEFFICIENTS[0] + x * (
        _SINE_COEFFICIENTS[1] + x * (_SINE_COEFFICIENTS[2] + x * (_SINE_COEFFICIENTS[3] + x * _SINE_COEFFICIENTS[4]))
    )
    high_order_terms = _SINE_COEFFICIENTS[5] + x * (
        _SINE_COEFFICIENTS[6] + x * (_SINE_COEFFICIENTS[7] + x * (_SINE_COEFFICIENTS[8] + x * _SINE_COEFFICIENTS[9]))
    )
    correction = x * (low_order_terms + x * (x * x) * (x * x) * high_order_terms)
    return to_tuple((angle + angle * correction) * (1 - 2 * is_odd))


@jit_inline
def _compute_complementary_angle(degrees: float) -> float:
    """Return the angle, in degrees, whose sine is the cosine of `degrees`."""
    return 90 - abs(degrees)


@jit_inline
def to_unit_circle(degrees: float) -> tuple[float, float]:
    """Return the cosine and the sine of an angle in degrees."""
    x, y, _, _ = _compute_sines((_compute_complementary_angle(degrees), degrees, 0.0, 0.0))
    return x, y


@jit_inline
def to_unit_sphere(latitude: float, longitude: float) -> tuple[float, float, float]:
    """Return the (x, y, z) unit vector of a location in degrees."""
    cos_latitude, z, x, y = _compute_sines(
        (_compute_complementary_angle(latitude), latitude, _compute_complementary_angle(longitude), longitude)
    )
    return cos_latitude * x, cos_latitude * y, z


@jit_inline
def compute_haversine_distance(
    latitude: float, longitude: float, other_latitude: float, other_longitude: float
) -> float:
    """Return the great-circle distance, in km, between two locations in degrees; NaN if any argument is NaN."""
    half_delta_latitude, half_delta_longitude = (latitude - other_latitude) / 2, (longitude - other_longitude) / 2
    angles = (
        half_delta_latitude,
        half_delta_longitude,
        _compute_complementary_angle(latitude),
        _compute_complementary_angle(other_latitude),
    )
    latitude_sine, longitude_sine, cos_latitude, other_cos_latitude = _compute_sines(angles)
    haversine = abs(
        latitude_sine * latitude_sine + cos_latitude * other_cos_latitude * (longitude_sine * longitude_sine)
    )
    if haversine < _MAX_SERIES_HAVERSINE:
        x, coefficients = haversine, _ARCSINE_COEFFICIENTS
        correction = x * (
            coefficients[0]
            + x * (coefficients[1] + x * coefficients[2])
            + x * x * x * (coefficients[3] + x * (coefficients[4] + x * coefficients[5]))
        )
        return 2 * EARTH_RADIUS * (math.sqrt(x) + math.sqrt(x) * correction)
    return 2 * EARTH_RADIUS * math.asin(math.sqrt(1.0 if haversine > 1 else haversine))

"""Locations as unit vectors, in NumPy. Kernels use `haversine.py`, whose polynomial sine rounds differently."""

import numpy as np


def to_unit_vectors(latitudes: np.ndarray, longitudes: np.ndarray) -> np.ndarray:
    """Return the (n, 3) unit vectors of the locations whose `latitudes` and `longitudes` are in degrees."""
    latitudes, longitudes = np.radians(latitudes), np.radians(longitudes)
    radii = np.cos(latitudes)
    return np.column_stack([radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)])


def compute_resultant(latitude_radians: np.ndarray, longitude_radians: np.ndarray) -> tuple[complex, float]:
    """Return the sum of the locations' unit vectors, as (x + iy, z)."""
    return (np.cos(latitude_radians) * np.exp(1j * longitude_radians)).sum(), np.sin(latitude_radians).sum()

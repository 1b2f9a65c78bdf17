"""The geometry of the page's map, in SVG units. Matplotlib is too slow for interactive updates."""

import math
from dataclasses import dataclass

import numpy as np

from nearkin._evaluation.formatting import format_trimmed
from nearkin._evaluation.neighbors import find_location_columns
from nearkin._inspection.subject import format_row_labels
from nearkin._serialization import FloatArray
from nearkin._serve.served_model import ServedModel
from nearkin._store.records import StoredRows

SVG_WIDTH, SVG_HEIGHT = 420, 260
KM_PER_DEGREE = 111.195
MAX_BACKGROUND_POINTS = 300
PIN_DIAMETER = 19


@dataclass(frozen=True)
class ChartMarker:
    """A point in SVG coordinates, with an optional label."""

    x: float
    y: float
    label: str = ""


@dataclass(frozen=True)
class MapPin:
    """A comparable at (`x`, `y`). Its number is drawn at (`label_x`, `label_y`), which overlaps no other pin."""

    x: float
    y: float
    label: str
    label_x: float
    label_y: float


@dataclass(frozen=True)
class MapChart:
    """A map of a query's comparables and excluded rows, centred on the query."""

    background_path: str  # SVG path with a dot for each of a sample of stored rows
    comparables: list[MapPin | None]  # None for a row whose location is missing
    excluded: list[ChartMarker]
    scale_bar: ChartMarker  # `x` is the bar's length in SVG units, and `label` its length in km


def build_map_chart(
    served_model: ServedModel, query_features: FloatArray, comparables: StoredRows, excluded_rows: StoredRows
) -> MapChart | None:
    """Build the map of `comparables` and `excluded_rows`, with the query at the centre and north at the top.

    Return None if the model has no location columns or the query's location is missing.
    """
    if (location_indices := find_location_columns(served_model.model)) is None or np.isnan(
        query_location := query_features[list(location_indices)]
    ).any():
        return None

    def project_to_km(rows: StoredRows) -> FloatArray:
        """Return each row's (east, south) offset from the query in km, by equirectangular projection."""
        north, east = (rows.features[:, list(location_indices)] - query_location).T
        east = ((east + 180) % 360 - 180) * math.cos(math.radians(query_location[0]))
        return KM_PER_DEGREE * np.column_stack([east, -north])

    svg_center = np.array([SVG_WIDTH, SVG_HEIGHT]) / 2
    comparable_offsets = project_to_km(comparables)
    excluded_offsets = project_to_km(excluded_rows)
    # A distant struck-out row is left off the map, so that it does not shrink the comparables to a point.
    km_per_unit = np.fmax.reduce((np.abs(comparable_offsets) / (svg_center - 32)).ravel(), initial=0.002)

    def build_markers(offsets: FloatArray, rows: StoredRows) -> list[ChartMarker | None]:
        """Return a labelled marker for each of `rows` from its offset in km, or None if its location is missing."""
        points = zip((svg_center + offsets / km_per_unit).round(1).tolist(), format_row_labels(rows), strict=True)
        return [None if math.isnan(x + y) else ChartMarker(x, y, label) for (x, y), label in points]

    background_points = project_to_km(served_model.sample_rows) / km_per_unit
    background_points = svg_center + background_points[(np.abs(background_points) < svg_center).all(axis=1)]
    scale_bar_km = round_step(50 * km_per_unit)
    return MapChart(
        background_path=_build_points_path(background_points[:: 1 + len(background_points) // MAX_BACKGROUND_POINTS]),
        comparables=_place_pins(build_markers(comparable_offsets, comparables)),
        excluded=list(filter(None, build_markers(excluded_offsets, excluded_rows))),
        scale_bar=ChartMarker(round(scale_bar_km / km_per_unit, 1), 0, f"{format_trimmed(scale_bar_km)} km"),
    )


def _place_pins(markers: list[ChartMarker | None]) -> list[MapPin | None]:
    """Return a pin for each marker, labelled at the nearest position clear of the query and the other pins."""
    # Positions are complex numbers. The candidate offsets form a sunflower spiral, in order of distance.
    steps = np.arange(8 * len(markers))
    offsets = PIN_DIAMETER / 2 * np.sqrt(steps) * np.exp(1j * np.pi * (3 - math.sqrt(5)) * steps)
    occupied, pins = [complex(SVG_WIDTH, SVG_HEIGHT) / 2], list[MapPin | None]()
    for marker in markers:
        if marker is None:
            pins.append(None)
            continue
        candidates = complex(marker.x, marker.y) + offsets
        position = candidates[(np.abs(candidates[:, None] - occupied) >= PIN_DIAMETER).all(axis=1).argmax()].round(1)
        occupied.append(position)
        pins.append(MapPin(marker.x, marker.y, marker.label, float(position.real), float(position.imag)))
    return pins


def round_step(min_step: float) -> float:
    """Return the smallest number that is 1, 2 or 5 times a power of 10, and is at least `min_step`."""
    power = 10.0 ** math.floor(math.log10(min_step))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= min_step), 10 * power)


def _build_points_path(points: FloatArray) -> str:
    """Return an SVG path with a dot at each finite row of `points`, of shape `(n_points, 2)`."""
    return "".join([f"M{x} {y}h0" for x, y in points[np.isfinite(points).all(axis=1)].round().astype(int).tolist()])

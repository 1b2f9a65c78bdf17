"""Plot data for scatter plots of rows: sampling, axis metadata and pooling of rare levels."""

import numpy as np

from nearkin._evaluation.columns import sample_rows
from nearkin._schema.column import Column
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target
from nearkin._schema.types import Category
from nearkin._serialization import FloatArray, State
from nearkin._store.records import StoredRows
from nearkin._text.formatting import format_value

MAX_PLOT_POINTS = 1000
MAX_AXIS_LEVELS = 10
MAX_PANELS = 12


class PlotAxis:
    """A mapping from a column's encoded values to plot coordinates, for an axis or for colors.

    A categorical column shows at most `MAX_AXIS_LEVELS` levels. If `feature_values` has more, the least frequent are
    pooled into a last "others" level.
    """

    def __init__(self, column: Column, feature_values: FloatArray) -> None:
        self.metadata: State = {"name": column.name, "dates": column.is_date, "levels": None}
        self._codes = None
        if column.is_categorical:
            codes, counts = np.unique(feature_values[~np.isnan(feature_values)], return_counts=True)
            unpooled_count = len(codes) if len(codes) <= MAX_AXIS_LEVELS else MAX_AXIS_LEVELS - 1
            self._codes = codes[np.sort(np.argsort(-counts, kind="stable")[:unpooled_count])]
            pooled_labels = [f"({len(codes) - unpooled_count:,} others)"] * (unpooled_count < len(codes))
            self.metadata["levels"] = [*map(format_value, column.decode(self._codes)), *pooled_labels]

    @classmethod
    def from_target(cls, target: Target, targets: FloatArray) -> "PlotAxis":
        return cls(build_target_column(target), targets)

    def to_coordinates(self, feature_values: np.ndarray) -> FloatArray:
        """Map category codes to indices into `metadata["levels"]`, keeping NaN. Return numeric values unchanged."""
        if self._codes is None or not len(self._codes):
            return feature_values
        level_indices = np.searchsorted(self._codes, feature_values)
        is_unpooled = self._codes[np.minimum(level_indices, len(self._codes) - 1)] == feature_values
        return np.where(np.isnan(feature_values), np.nan, np.where(is_unpooled, level_indices, len(self._codes)))

    def build_series(self, feature_values: FloatArray) -> State:
        """Return `metadata` plus the JSON-serializable coordinates of `feature_values` under "values"."""
        return self.metadata | {"values": to_json_list(self.to_coordinates(feature_values))}


def build_target_column(target: Target) -> Column:
    """Build a column that decodes the encoded targets: numeric, or categorical with the class labels as levels."""
    return Column(target.name) if target.classes is None else Category(target.name, tuple(format_class_labels(target)))


def format_class_labels(target: Target) -> list[str]:
    """Return the class labels as display strings, or an empty list for regression."""
    return [] if target.classes is None else [format_value(label) for label in target.classes.tolist()]


def to_json_list(values: np.ndarray) -> list:
    """Convert `values` to nested lists, with None for NaN and infinity."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def build_column_panels(schema: Schema, target: Target, rows: StoredRows, column_indices: list[int]) -> list[State]:
    """Return plot data of the target against each of the first `MAX_PANELS` of `column_indices`.

    A panel holds sampled points or, if the column and the target are both categorical, the class fractions in each
    level ("shares").
    """
    target_axis, sampled_rows = PlotAxis.from_target(target, rows.targets), sample_rows(rows, MAX_PLOT_POINTS)
    panels = []
    for column_index in column_indices[:MAX_PANELS]:
        feature_values = rows.features[:, column_index]
        axis = PlotAxis(schema.columns[column_index], feature_values)
        if axis.metadata["levels"] is None or target_axis.metadata["levels"] is None:
            panel = {
                "x": axis.build_series(sampled_rows.features[:, column_index]),
                "y": target_axis.build_series(sampled_rows.targets),
            }
        else:
            is_present = ~np.isnan(feature_values)
            counts = np.zeros((len(axis.metadata["levels"]), len(target_axis.metadata["levels"])))
            np.add.at(
                counts,
                (
                    axis.to_coordinates(feature_values[is_present]).astype(int),
                    target_axis.to_coordinates(rows.targets[is_present]).astype(int),
                ),
                1,
            )
            panel = {
                "x": axis.metadata,
                "y": target_axis.metadata,
                "shares": (counts / counts.sum(1, keepdims=True)).tolist(),
            }
        panels.append(panel)
    return panels


def build_split_plot(schema: Schema, target: Target, parts: dict[str, StoredRows], ranking: list[int]) -> State:
    """Return scatter plot data of the target against one column, colored by the part of the split.

    `parts` maps part names to rows. The column is the first non-categorical one in `ranking`, or else the row ID.
    """
    all_rows = concatenate_rows(list(parts.values()))
    sampled_parts = [
        sample_rows(rows, max(20, MAX_PLOT_POINTS * len(rows) // len(all_rows))) for rows in parts.values()
    ]
    rows = concatenate_rows(sampled_parts)
    column_index = next((index for index in ranking if not schema.columns[index].is_categorical), None)
    column, feature_values = Column("row number"), rows.row_ids.astype(np.float64)
    if column_index is not None:
        column, feature_values = schema.columns[column_index], rows.features[:, column_index]
    names = [f"{name} ({len(part):,})" for name, part in parts.items()]
    return {
        "x": PlotAxis(column, feature_values).build_series(feature_values),
        "y": PlotAxis.from_target(target, all_rows.targets).build_series(rows.targets),
        "colour": {
            "levels": names,
            "values": np.repeat(np.arange(len(sampled_parts)), list(map(len, sampled_parts))).tolist(),
        },
    }


def concatenate_rows(parts: list[StoredRows]) -> StoredRows:
    """Concatenate `parts`, dropping groups and row labels. A single part is returned unchanged."""
    fields = zip(*((rows.features, rows.targets, rows.weights, rows.row_ids) for rows in parts), strict=True)
    return parts[0] if len(parts) == 1 else StoredRows(*map(np.concatenate, fields))

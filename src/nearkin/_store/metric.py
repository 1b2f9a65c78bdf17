"""The classic kNN distance between table rows: one scaled and weighted term for each column, by column type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from nearkin._errors import Message, NearkinError, check_choice, format_option, suggest_name
from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import TermType
from nearkin._serialization import FloatArray, State, read_state_array, require_valid_entry
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.embedding import EmbeddedRows

METRICS = ("euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "haversine", "gower", "dtw")
SCALES = ("none", "standard", "range", "robust")


@dataclass(frozen=True, eq=False)
class ColumnMetric:
    """A `Distance` with the settings that produced it. As an `Embedding`, it is the identity on the features."""

    metric: str
    scale: str
    distance: Distance

    @classmethod
    def fit(
        cls,
        statistics: ColumnStatistics,
        metric: str = "minkowski",
        p: float = 2,
        scale: str = "none",
        feature_weights: Mapping[Any, float] | Sequence[float] | None = None,
        window: int | None = None,
    ) -> Self:
        """Validate the settings and build the distance, with column scales taken from `statistics`.

        `p` is the Minkowski exponent and `window` is the DTW window. `metric="gower"` forces `scale="range"`.
        """
        schema = statistics.schema
        check_choice("metric", metric, METRICS)
        check_choice("scale", scale, SCALES)
        unscaled = _build_unscaled_distance(schema, metric, p, window)
        weights = resolve_column_weights(schema, feature_weights)
        factors = weights ** (1 / unscaled.p) if unscaled.p < np.inf else weights
        if metric == "gower":
            scale = "range"
            factors = factors / len(schema.spans)
        centers = statistics.get_scaling_offsets(scale) if metric == "cosine" else statistics.centers
        scales = _compute_column_scales(statistics, scale, unscaled.p)
        distance = replace(unscaled, factors=factors / scales, centers=centers, spreads=statistics.deviations)
        if metric == "dtw" and (scale != "none" or feature_weights is not None or statistics.missing_counts.any()):
            raise NearkinError(
                "metric='dtw' supports no scale, feature_weights or missing values; "
                f"got scale={scale!r}, feature_weights={feature_weights!r} "
                f"and {int(statistics.missing_counts.sum())} missing values."
            )
        return cls(metric, scale, distance)

    @property
    def distances(self) -> list[Distance]:
        return [self.distance]

    def embed_rows(self, features: FloatArray) -> EmbeddedRows:
        return EmbeddedRows([features])

    def describe_settings(self) -> State:
        """Return the metric's name, `p` or `window` if relevant, and `scale`, for the model summary."""
        settings: State = {"metric": self.metric}
        if self.metric == "minkowski":
            metric_name = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}.get(self.distance.p)
            settings |= {"metric": metric_name} if metric_name else {"p": self.distance.p}
        elif self.metric == "dtw":
            settings["window"] = self.distance.window
        return settings | {"scale": self.scale}

    def to_state(self) -> State:
        return {
            "metric": self.metric,
            "scale": self.scale,
            "p": self.distance.p,
            "window": self.distance.window,
            "factors": self.distance.factors,
            "centres": self.distance.centers,
            "spreads": self.distance.spreads,
        }

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        """Restore the metric from the output of `to_state`, validating it against `schema`."""
        require_valid_entry(state["metric"] in METRICS and state["scale"] in SCALES, "metric")
        unscaled = _build_unscaled_distance(schema, state["metric"], state["p"], state["window"])
        factors, centers, deviations = (
            read_state_array(state, name, unscaled.terms.shape) for name in ("factors", "centres", "spreads")
        )
        require_valid_entry((factors >= 0).all() and (deviations >= 0).all(), "factors")
        return cls(
            state["metric"], state["scale"], replace(unscaled, factors=factors, centers=centers, spreads=deviations)
        )


def _compute_column_scales(statistics: ColumnStatistics, scale: str, p: float) -> FloatArray:
    """Return the divisor of each column's differences, shape (n_columns,), for Minkowski exponent `p`.

    A text's axes are scaled so that two unrelated texts are about 1 apart, as two categories are. A vector's axes share
    one scale.
    """
    scales = statistics.compute_scales(scale)
    for first_index, *axes in statistics.schema.spans:
        column = statistics.schema.columns[first_index]
        if column.is_text:
            scales[axes] = np.linalg.norm(np.full(len(axes), np.sqrt(2 / len(axes))), p)
        elif column.is_vector and scale != "none":
            scales[axes] = np.linalg.norm(scales[axes] * (statistics.deviations[axes] > 0), p) or 1
        if column.is_text or column.is_vector:
            scales[first_index] = np.inf  # Only the axes contribute to the distance.
    return scales


def _build_unscaled_distance(schema: Schema, metric: str, p: float, window: int | None) -> Distance:
    """Return the unscaled, unweighted `Distance` for `metric`, raising if it does not support the column types."""
    terms = np.array([TermType[column.distance_term.upper()] for column in schema.columns], np.int8)
    if metric == "haversine" and terms.tolist() != [TermType.LATITUDE, TermType.LONGITUDE]:
        problem = Message(format_option("metric", "haversine"), " takes just two columns, latitude and longitude. ")
        advice = Message("To mix a location with other columns, name it with ", format_option("location"))
        raise NearkinError(Message(problem, advice, " and use another metric."))
    if metric in ("cosine", "dtw") and (terms != TermType.NUMBER).any():
        column = schema.columns[int(np.argmax(terms != TermType.NUMBER))]
        raise NearkinError(
            f"metric={metric!r} needs columns of plain numbers, but {column.name!r} is of kind {column.type_name}. "
            "Leave that column out, or use another metric."
        )
    base_metric = {"gower": "manhattan", "haversine": "euclidean"}.get(metric, metric)
    periods = np.array([column.period for column in schema.columns], np.float64)
    return replace(Distance.from_metric(base_metric, len(terms), p, window), terms=terms, periods=periods)


def resolve_column_weights(schema: Schema, feature_weights: Mapping[Any, float] | Sequence[float] | None) -> FloatArray:
    """Validate `feature_weights` and return one weight for each of `schema.columns`.

    `feature_weights` is a mapping by column name, or a sequence in input column order. The default weight is 1, and a
    derived column has the weight of its source column.
    """
    names = [column.name for column in schema.source_columns]
    if feature_weights is None:
        return np.ones(len(schema.columns))
    if hasattr(feature_weights, "items"):
        names_by_index = {} if schema.has_column_names else dict(enumerate(schema.input_names))
        weights_by_name = {
            str(names_by_index.get(name, name)).strip().casefold(): weight for name, weight in feature_weights.items()
        }
        for name in weights_by_name.keys() - {name.casefold() for name in names}:
            raise NearkinError(f"feature_weights names {name!r}, which is not a feature. {suggest_name(name, names)}")
    else:
        feature_names = [name for name in schema.input_names if name in set(names)]
        if np.ndim(feature_weights) != 1 or len(feature_weights) not in (len(schema.input_names), len(feature_names)):
            raise NearkinError(
                f"feature_weights needs a dict, or one weight for each of the {len(feature_names)} columns."
            )
        ordered_names = schema.input_names if len(feature_weights) == len(schema.input_names) else feature_names
        weights_by_name = {name.casefold(): weight for name, weight in zip(ordered_names, feature_weights, strict=True)}
    for name, weight in weights_by_name.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < np.inf:
            raise NearkinError(f"The weight of column {name!r} must be a number, 0 or more, not {weight!r}.")
    weights = np.array([weights_by_name.get(name.casefold(), 1.0) for name in names], np.float64)
    for column_index, column in enumerate(schema.source_columns):
        if column.is_latitude:  # A location is one term, whose weight may be given under either column's name.
            location_weights = {
                weights_by_name[name.casefold()]
                for name in names[column_index : column_index + 2]
                if name.casefold() in weights_by_name
            }
            if len(location_weights) > 1:
                raise NearkinError(
                    f"{column.name!r} and {names[column_index + 1]!r} are one location, so feature_weights must give "
                    f"them one weight; got {sorted(location_weights)}."
                )
            weights[column_index : column_index + 2] = location_weights.pop() if location_weights else 1.0
    if not weights.any():
        raise NearkinError("feature_weights are all 0: at least one column must count.")
    return weights[np.searchsorted(schema.source_indices, schema.parent_indices)]

"""The explanation of one prediction: its neighbors, with the exact weights and adjustments that produced it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from nearkin._core.predictor import NeighborPredictor
from nearkin._inspection.subject import Subject, WhatIf
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.feature_groups import (
    FeatureGroup,
    build_feature_group,
    compute_distances_km,
    find_imputed_spans,
    get_feature_group_name,
)
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target
from nearkin._serialization import FloatArray
from nearkin._store.conditions import Conditions
from nearkin._store.records import StoredRows

MAX_GRID_GROUPS = 12
NEIGHBORS_PER_GRID = 5
MAX_LISTED_ROWS = 50  # of those that a filter names, or that have the subject's label


@dataclass(frozen=True)
class NearestUnlikeNeighbor:
    """The nearest stored row of a class other than the predicted one."""

    row: StoredRows
    distance: float


@dataclass(frozen=True)
class QueryExplanation:
    """One query's prediction and its neighbors, in descending order of absolute weight."""

    schema: Schema
    target: Target
    predictor: NeighborPredictor  # for a left-out stored row, the predictor of its fold
    features: FloatArray  # (n_columns,), with unknown values imputed
    values: FloatArray  # (n_outputs,): the prediction or the class probabilities; NaN without a neighbor
    rows: StoredRows  # the neighbors
    distances: FloatArray  # (n_neighbors,)
    weights: FloatArray  # (n_neighbors,), summing to 1 unless neighbors are omitted
    shared_adjustments: dict[str, FloatArray]  # (n_outputs,) by name; they apply to every neighbor
    mean_pairwise_distance: float  # between two random stored rows
    omitted_neighbor_count: int = 0  # the neighbors of least weight that voted, but are not in `rows`
    nearest_unlike_neighbor: NearestUnlikeNeighbor | None = None
    subject: Subject = field(default_factory=Subject)
    what_if: WhatIf | None = None
    flags: list[str] = field(default_factory=list)
    conditions: Conditions = ()  # of the filter, if there is one
    filter_row_labels: dict[int, str] = field(default_factory=dict)  # by row ID; empty without an `id` column
    coverage: float = 0.9
    interval: tuple[float, float] | None = None  # None for a classifier, or with too few rows for the coverage
    original_features: FloatArray | None = None  # the features before imputation; None if nothing was imputed

    @property
    def output_index(self) -> int:
        """The index in `values` of the reported output: 0 for a regressor, or else the most probable class."""
        return int(self.values.argmax())

    @property
    def output_label(self) -> str:
        """The name of the reported output: "prediction", or "P(<class>)"."""
        return "prediction" if self.target.classes is None else f"P({self.target.classes[self.output_index]})"

    @property
    def given_features(self) -> FloatArray:
        """The query's features before imputation."""
        return self.features if self.original_features is None else self.original_features

    @property
    def displayed_neighbor_count(self) -> int:
        """The number of neighbors in a grid: all for comparables, or else at most `NEIGHBORS_PER_GRID`."""
        has_grid = self.predictor.traits.grid_columns is not None
        return len(self.rows) if has_grid else min(len(self.rows), NEIGHBORS_PER_GRID)

    @property
    def time_group_name(self) -> str | None:
        """The name of the `time` column, if the model has one."""
        return None if self.schema.time_index is None else get_feature_group_name(self.schema, self.schema.time_index)

    @property
    def changed_group_names(self) -> list[str]:
        """The names of the feature groups that a what-if changed."""
        return [] if self.what_if is None else [change.name for change in self.what_if.changes]

    @property
    def similarities(self) -> FloatArray:
        """Each neighbor's similarity: 1 at distance 0, falling linearly to 0 at `mean_pairwise_distance`."""
        return np.maximum(1 - self.distances / self.mean_pairwise_distance, 0)

    @cached_property
    def _column_adjustments(self) -> FloatArray | None:
        """The adjustments by column, as (n_neighbors, n_columns, n_outputs), or None if the predictor makes none."""
        return self.predictor.compute_adjustments(self.features, self.rows)

    def _sum_adjustments_by_span(self) -> dict[range, FloatArray]:
        """Return the adjustments (n_neighbors, n_outputs) of each adjustable feature group, by its column span."""
        by_column, grid_columns = self._column_adjustments, self.predictor.traits.grid_columns
        if by_column is None:
            return {}
        spans = [span for span in self.schema.spans if grid_columns is None or span.start in grid_columns]
        return {span: by_column[:, span].sum(axis=1) for span in spans}

    def get_named_adjustments(self) -> tuple[list[str], FloatArray]:
        """Return the adjustments' names, and their amounts as (n_neighbors, n_names, n_outputs).

        There is one for each source column, or each grid feature group of comparables, and then the shared adjustments.
        """
        shape = (len(self.rows), len(self.values))
        named_amounts: list[tuple[str, FloatArray]] = []
        if self.predictor.traits.grid_columns is not None:
            named_amounts = [
                (get_feature_group_name(self.schema, span.start), amounts)
                for span, amounts in self._sum_adjustments_by_span().items()
            ]
        elif (by_column := self._column_adjustments) is not None:
            named_amounts = [
                (column.name, by_column[:, index])
                for index, column in zip(self.schema.source_indices, self.schema.source_columns, strict=True)
            ]
        named_amounts += [
            (name, np.broadcast_to(adjustment, shape)) for name, adjustment in self.shared_adjustments.items()
        ]
        amounts = (
            np.stack([adjustment for _, adjustment in named_amounts], axis=1)
            if named_amounts
            else np.empty((shape[0], 0, shape[1]))
        )
        return [name for name, _ in named_amounts], amounts

    def build_feature_groups(self) -> list[FeatureGroup]:
        """Return the query's and neighbors' values and adjustments for every feature group, in schema order.

        A classifier's adjustments are those to the predicted class.
        """
        amounts = {
            span: adjustments[:, self.output_index] for span, adjustments in self._sum_adjustments_by_span().items()
        }
        groups = [
            build_feature_group(
                self.schema,
                span,
                query_features=self.features,
                neighbor_features=self.rows.features,
                adjustments=amounts.get(span),
            )
            for span in self.schema.spans
        ]
        for index, span, original_features in self.iter_imputed_spans():
            original_value = build_feature_group(
                self.schema,
                span,
                query_features=original_features,
                neighbor_features=self.rows.features[:0],
                adjustments=None,
            ).query_value
            groups[index] = replace(groups[index], query_value=original_value, imputed_value=groups[index].query_value)
        return groups

    def iter_imputed_spans(self) -> Iterator[tuple[int, range, FloatArray]]:
        """Yield (span index, span, the query's original features) for each column span that was imputed."""
        if (original_features := self.original_features) is not None:
            for index in np.flatnonzero(
                find_imputed_spans(self.schema, original_features[None], self.features[None])
            ).tolist():
                yield index, self.schema.spans[index], original_features

    def select_grid_groups(self) -> list[FeatureGroup]:
        """Return the feature groups to display, in schema order.

        They are any location and time, every group that comparables adjust for, and the most relevant others up to
        `MAX_GRID_GROUPS`. To these are added the changed groups, and those in which a displayed neighbor differs most.
        """
        groups, starts = self.build_feature_groups(), [span.start for span in self.schema.spans]
        is_required = np.array(
            [group.distances_km is not None or group.name == self.time_group_name for group in groups]
        )
        if (grid_columns := self.predictor.traits.grid_columns) is not None:
            is_required |= np.isin(starts, grid_columns)
            relevance = np.add.reduceat(self.predictor.importances, starts)
        else:
            weights = np.abs(self.weights)
            adjustment_sizes = np.array(
                [0 if group.adjustments is None else weights @ np.abs(group.adjustments) for group in groups]
            )
            relevance = np.add.reduceat(weights @ self.compute_distance_fractions(), starts) / (weights.sum() or 1)
            relevance += adjustment_sizes / (adjustment_sizes.sum() or 1)
            # A column with no difference may still be why these neighbors were selected.
            relevance += np.add.reduceat(self.predictor.importances, starts)
        order = np.lexsort((-relevance, ~is_required))
        names = {groups[index].name for index in order[: max(MAX_GRID_GROUPS, is_required.sum())]}
        names.update(self.changed_group_names, self.find_most_different_groups()[: self.displayed_neighbor_count])
        return [group for group in groups if group.name in names]

    def compute_net_and_gross(self) -> tuple[FloatArray, FloatArray]:
        """Return each neighbor's net adjustment (the sum) and gross adjustment (the sum of absolute values).

        The sums run over the feature groups and shared adjustments, for the output at `output_index`.
        """
        amounts = np.zeros((len(self.rows), 1))
        shared = [amounts + adjustment[self.output_index] for adjustment in self.shared_adjustments.values()]
        amounts = np.hstack(
            [
                amounts,
                *(span_amounts[:, [self.output_index]] for span_amounts in self._sum_adjustments_by_span().values()),
                *shared,
            ]
        )
        return amounts.sum(axis=1), np.abs(amounts).sum(axis=1)

    def compute_neighbor_measures(self) -> dict[str, FloatArray]:
        """Return each neighbor's similarity, net and gross adjustment and any distance in km, by output column name."""
        net, gross = self.compute_net_and_gross()
        measures = {"similarity": self.similarities, "net_adjustment": net, "gross_adjustment": gross}
        for span in self.schema.spans:
            if self.schema.columns[span.start].is_latitude:
                measures["distance_km"] = compute_distances_km(self.features[span], self.rows.features[:, span])
        return measures

    def compute_adjusted_targets(self, adjustments: FloatArray) -> FloatArray:
        """Return each neighbor's target, one-hot for a classifier, plus its adjustments, as (n_neighbors, n_outputs).

        `adjustments` has shape (n_neighbors, n_names, n_outputs), as from `get_named_adjustments`.
        """
        targets = self.rows.targets[:, None]
        unadjusted = targets if self.target.classes is None else targets == np.arange(len(self.values))
        return unadjusted + adjustments.sum(axis=1)

    def compute_distance_fractions(self) -> FloatArray:
        """Return each column's fraction of each neighbor's distance, as (n_neighbors, n_columns); 0 at distance 0."""
        contributions = self.predictor.compute_distance_contributions(self.features, self.rows.features)
        totals = contributions.sum(axis=1, keepdims=True)
        return np.divide(contributions, totals, out=np.zeros(contributions.shape), where=totals > 0)

    def find_most_different_groups(self) -> list[str]:
        """Return the name of the feature group that adds most to each neighbor's distance, or "" at distance 0."""
        starts = [span.start for span in self.schema.spans]
        fractions = np.add.reduceat(self.compute_distance_fractions(), starts, axis=1)
        return [get_feature_group_name(self.schema, starts[row.argmax()]) if row.any() else "" for row in fractions]

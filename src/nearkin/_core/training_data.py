"""Selection and weighting of the training rows of an encoded table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from nearkin._core.fit_metadata import FitMetadata
from nearkin._core.model import Model, ValidationStrategy
from nearkin._core.predictor import NeighborPredictor
from nearkin._core.validation import LeaveOneOutValidation
from nearkin._errors import Message, NearkinError, build_variant_message, suggest_name
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.levels import drop_unused_levels
from nearkin._schema.schema import EncodedTable, Schema
from nearkin._schema.target import Target, read_sample_weights
from nearkin._serialization import FloatArray
from nearkin._store.records import StoredRows
from nearkin._store.repeats import RepeatedLabels
from nearkin._store.row_store import RowStore

ClassWeight = str | Mapping[Any, float] | None

MAX_MAGNITUDE = 1e100  # of a target or weight, so that weighted squares cannot overflow


@dataclass(frozen=True)
class TrainingData:
    """An encoded training table, without the rows that have no target, no time or zero weight."""

    schema: Schema
    target: Target
    rows: StoredRows
    input_row_count: int  # including the skipped rows
    skipped_row_counts: dict[str, int]  # by reason
    class_weights: FloatArray | None = None
    n_jobs: int | None = None

    @classmethod
    def from_encoded(
        cls,
        encoded: EncodedTable,
        target: Target,
        targets: FloatArray,
        sample_weight: object = None,
        class_weight: ClassWeight = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Apply the sample and class weights, and drop the unusable rows and the levels that only they have.

        Raise `NearkinError` if no row remains.
        """
        class_weights = None
        if class_weight is not None and target.classes is not None:
            unweighted_rows, _ = select_usable_rows(encoded, targets, sample_weight, class_weights=None)
            total_weights = sum_weights_by_class(unweighted_rows, len(target.classes))
            class_weights = compute_class_weights(class_weight, target.classes.tolist(), total_weights)
        rows, skipped_counts = select_usable_rows(encoded, targets, sample_weight, class_weights)
        if not len(rows):
            reasons = " and ".join(f"{count} {reason}" for reason, count in skipped_counts.items())
            raise NearkinError(f"No rows are left to learn from: there are {reasons}.")
        schema = encoded.schema
        if skipped_counts:
            schema, features = drop_unused_levels(schema, rows.features)
            rows = replace(rows, features=features)
        return cls(
            schema=schema,
            target=target,
            rows=rows.copy_with_capacity(),
            input_row_count=len(targets),
            skipped_row_counts=skipped_counts,
            class_weights=class_weights,
            n_jobs=n_jobs,
        )

    @property
    def class_count(self) -> int:
        """The number of classes; 0 for a regressor."""
        return 0 if self.target.classes is None else len(self.target.classes)

    @cached_property
    def store(self) -> RowStore:
        return RowStore(self.schema, self.rows, self.class_count, n_jobs=self.n_jobs)

    def with_groups(self, rule: RepeatedLabels) -> Self:
        """Return a copy whose rows have the groups that `rule` assigns."""
        return replace(self, rows=rule.assign_groups(self.rows))

    def to_canonical_order(self) -> Self:
        """Return a copy with the rows in an order that depends only on their contents."""
        return replace(self, rows=self.rows.take(self.rows.compute_canonical_order(self.schema)).copy_with_capacity())

    def build_model(
        self, predictor: NeighborPredictor, store: RowStore | None = None, validation: ValidationStrategy | None = None
    ) -> Model:
        """Return a model of these rows. `store` defaults to `self.store`, and `validation` to leave-one-out."""
        metadata = FitMetadata(skipped_row_counts=self.skipped_row_counts)
        store, validation = store or self.store, validation or LeaveOneOutValidation()
        return Model(
            store=store,
            target=self.target,
            predictor=predictor,
            validation=validation,
            next_row_id=self.input_row_count,
            class_weights=self.class_weights,
            metadata=metadata,
        )


def select_usable_rows(
    encoded: EncodedTable,
    targets: FloatArray,
    sample_weight: object,
    class_weights: FloatArray | None,
    first_row_id: int = 0,
) -> tuple[StoredRows, dict[str, int]]:
    """Return the rows that have a target, a positive weight and any required time, and the skipped counts by reason.

    A row's weight is its `sample_weight` times its class's weight. Row IDs count from `first_row_id`, and skipped rows
    use up theirs. Raise `NearkinError` for mismatched lengths, or weights or targets of extreme magnitude.
    """
    row_count, time_index = len(encoded.features), encoded.schema.time_index
    if len(targets) != row_count:
        raise NearkinError(
            f"X and y have inconsistent numbers of samples: {row_count} rows, but {len(targets)} targets."
        )
    weights = read_sample_weights(sample_weight, row_count)
    if class_weights is not None:
        weights = weights * class_weights[np.nan_to_num(targets).astype(np.int64)]
    if not 1 / MAX_MAGNITUDE <= (weights.max(initial=0) or 1) <= MAX_MAGNITUDE:
        raise NearkinError(
            f"The largest weight must lie between {1 / MAX_MAGNITUDE:g} and {MAX_MAGNITUDE:g}; got {weights.max():g}. "
            "Rescale the weights: only their ratios matter."
        )
    if np.fmax.reduce(np.abs(targets), initial=0) > MAX_MAGNITUDE:
        raise NearkinError(
            f"A target is beyond {MAX_MAGNITUDE:g} in magnitude, too large to square; "
            f"got {np.nanmax(np.abs(targets)):g}. Use a larger unit, or its logarithm."
        )
    skip_masks = {"without a target": np.isnan(targets), "with a weight of zero": weights == 0}
    if time_index is not None:
        skip_masks["without a time"] = np.isnan(encoded.features[:, time_index])
    is_usable, skipped_counts = np.ones(row_count, np.bool_), {}
    for reason, is_skipped in skip_masks.items():
        if skipped_count := int(np.count_nonzero(is_usable & is_skipped)):
            skipped_counts[reason] = skipped_count
            is_usable &= ~is_skipped
    row_labels = None if encoded.row_labels is None else np.array(encoded.row_labels, dtype=object)
    rows = StoredRows(
        features=encoded.features,
        targets=targets,
        weights=weights,
        row_ids=first_row_id + np.arange(row_count),
        groups=encoded.groups,
        row_labels=row_labels,
    )
    return rows.take(is_usable) if skipped_counts else rows, skipped_counts


def sum_weights_by_class(rows: StoredRows, class_count: int) -> FloatArray:
    return np.bincount(rows.targets.astype(np.int64), rows.weights, class_count).astype(np.float64)


def compute_class_weights(class_weight: ClassWeight, labels: list[Any], total_weights: FloatArray) -> FloatArray:
    """Return the weight of each class in `labels`, from "balanced" or a mapping by label that defaults to 1.

    `total_weights` (n_classes,) has the sum of each class's sample weights.
    """
    if isinstance(class_weight, str) and class_weight == "balanced":
        return np.divide(total_weights.mean(), total_weights, out=np.ones(len(total_weights)), where=total_weights > 0)
    if not isinstance(class_weight, Mapping):
        raise NearkinError(
            f"class_weight must be None, 'balanced' or a dict of weights by class, not {class_weight!r}."
        )
    for label, weight in class_weight.items():
        # An unknown label is allowed if every class has a weight, since a cross-validation fold may lack a class.
        if label not in labels and any(class_label not in class_weight for class_label in labels):
            name = build_variant_message(python_text="class_weight", cli_text="--class-weight")
            raise NearkinError(Message(name, f" names {label!r}, which is not a class. {suggest_name(label, labels)}"))
        if not isinstance(weight, Real) or not 0 <= float(weight) < np.inf:
            raise NearkinError(f"The weight of class {label!r} must be a number, 0 or more, not {weight!r}.")
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)

"""The settings of a model comparison, the preparation of its rows, and the choice of column sets and learners."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from nearkin._core.settings import KNNSettings, LearnedSettings
from nearkin._core.training_data import TrainingData, select_usable_rows
from nearkin._errors import Message, NearkinError, format_option
from nearkin._evaluation.columns import (
    ColumnSet,
    compute_explained_variance_ratios,
    resolve_column_sets,
    select_column_sets,
)
from nearkin._evaluation.comparison.learners import (
    BaselineLearner,
    EnsembleLearner,
    KNNLearner,
    Learner,
    PolynomialLearner,
)
from nearkin._evaluation.splits import DataSplit, split_data
from nearkin._methods.knn.tuning import DEFAULT_PARAM_GRID
from nearkin._runtime.parallel import resolve_thread_count
from nearkin._schema.schema import TableOptions
from nearkin._schema.target import infer_target
from nearkin._store.duplicate_records import DuplicateRecordRule
from nearkin._store.metric import resolve_column_weights
from nearkin._store.records import StoredRows
from nearkin._table.table import Table
from nearkin._text.formatting import format_count
from nearkin._training.fit import encode_training_table

MAX_DEGREE = 50
MAX_TERMS = 1000
NON_SEPARABLE_METRICS = ("cosine", "dtw", "haversine")  # These are meaningless on a single column.


@dataclass(frozen=True)
class LabeledTable:
    """A table split into features `X`, target `y` and optional sample weights."""

    X: Table
    y: object
    weights: object = None


@dataclass(frozen=True)
class StudySettings:
    """The arguments of `compare`. `classic` configures kNN; `learned=None` omits the learned model."""

    table: LabeledTable
    holdout_tables: dict[str, LabeledTable] = field(default_factory=dict)  # keyed by "validation" and "test"
    options: TableOptions = field(default_factory=TableOptions)
    task: str | None = None
    column_sets: Sequence[Sequence[str]] | None = None
    split: Sequence[float] | None = None
    fold_count: int | None = None
    seed: int = 0
    classic: KNNSettings = field(default_factory=lambda: KNNSettings("auto"))
    learned: LearnedSettings | None = field(default_factory=LearnedSettings)
    degrees: Sequence[int] | None = None
    queries: Any = None  # the `at` argument
    n_jobs: int | None = None


def prepare_data_split(config: StudySettings) -> DataSplit:
    """Validate `config`, encode its tables, and split the rows into training, validation and test parts.

    Duplicate records of the main table are grouped so that they stay in one part. Row IDs of the holdout tables
    continue after those of the main table.
    """
    resolve_thread_count(config.n_jobs)
    if config.column_sets is not None and not (config.column_sets and all(config.column_sets)):
        raise NearkinError(
            f"columns needs at least one set, and each set at least one column; got {config.column_sets!r}."
        )
    if config.options.text is not None:
        raise NearkinError(Message("A comparison takes no text columns. Leave out ", format_option("text"), "."))
    column_names = (
        None
        if config.column_sets is None
        else list(dict.fromkeys(name for names in config.column_sets for name in names))
    )
    encoded = encode_training_table(
        config.table.X, config.classic, replace(config.options, columns=column_names), config.n_jobs
    )
    target, targets = infer_target(config.table.y, config.task)
    full_data = TrainingData.from_encoded(encoded, target, targets, config.table.weights, n_jobs=config.n_jobs)
    duplicate_rule = DuplicateRecordRule.from_feature_sets(full_data.store.feature_sets)
    if duplicate_rule:  # Duplicate records share a group; every other row is a group of its own.
        full_data = replace(
            full_data,
            rows=replace(full_data.rows, groups=duplicate_rule.assign_groups(full_data.rows).compute_group_indices()),
        )
    holdout_parts: dict[str, StoredRows] = {}
    next_row_id, schema = full_data.input_row_count, full_data.schema
    for name, holdout_table in config.holdout_tables.items():
        encoded, (target, targets) = schema.encode(holdout_table.X), target.encode(holdout_table.y)
        holdout_parts[name] = select_usable_rows(
            encoded, targets, holdout_table.weights, class_weights=None, first_row_id=next_row_id
        )[0]
        if duplicate_rule:
            holdout_parts[name] = replace(holdout_parts[name], groups=holdout_parts[name].row_ids)
        next_row_id, schema = next_row_id + len(targets), encoded.schema
    return split_data(
        replace(full_data, schema=schema, target=target),
        holdout_parts,
        split=config.split,
        fold_count=config.fold_count,
        seed=config.seed,
    )


class ComparisonPlan:
    """The column sets and learners of a comparison, chosen from the training rows alone.

    `notes` collects a sentence for each learner or degree that `build_learners` omits.
    """

    def __init__(self, config: StudySettings, data_split: DataSplit) -> None:
        self.config, self.data_split, self.data, self.notes = config, data_split, data_split.data, list[str]()
        schema, settings = self.data.schema, config.classic
        self.all_columns = ColumnSet.from_indices(schema, range(len(schema.columns)))
        self.degrees = None if config.degrees is None else _validate_degrees(config.degrees)
        self._column_weights = np.ones(len(schema.columns))
        if settings.feature_weights is not None:
            self._column_weights = resolve_column_weights(schema, settings.feature_weights)
        self.explained_variance_ratios = compute_explained_variance_ratios(
            schema, self.data.rows, self.data.class_count
        )
        self.column_ranking: list[int] = np.argsort(-self.explained_variance_ratios, kind="stable").tolist()
        self._metrics = set(np.atleast_1d(settings.metric).tolist())
        self._is_separable = self._metrics.isdisjoint(NON_SEPARABLE_METRICS)
        self._weighted_column_indices = [
            column_index for column_index in self.column_ranking if self._column_weights[column_index] > 0
        ]
        if config.column_sets is not None:
            self.column_sets = resolve_column_sets(schema, config.column_sets)
        else:
            self.column_sets = select_column_sets(schema, self._weighted_column_indices if self._is_separable else [])
        self.knn_learners = [self.build_knn_learner(columns) for columns in self.column_sets]
        self.largest_knn = max(self.knn_learners, key=lambda knn: knn.columns.feature_count)
        self.rescaled_knn = self._build_rescaled_learner(self.largest_knn.columns)

    def build_learners(self) -> list[Learner]:
        """Return the baseline, kNN, polynomial and learned learners, in the order that breaks ties in score.

        This fits the learned model.
        """
        learners: list[Learner | None] = [
            *self.knn_learners,
            self.rescaled_knn,
            *map(self._build_polynomial_learner, self.column_sets),
        ]
        if self.config.learned is not None:
            learners.append(EnsembleLearner(self.all_columns, self.data, self.config.learned))
        return [BaselineLearner(self.all_columns, self.data), *(learner for learner in learners if learner is not None)]

    def build_knn_learner(self, columns: ColumnSet, name_suffix: str = "", **overrides: Any) -> KNNLearner:
        """Return a kNN learner on `columns`, with `overrides` replacing fields of the configured `KNNSettings`.

        `n_neighbors="auto"` becomes the default values of k that are below the smallest training set size.
        """
        settings = replace(self.config.classic, **overrides)
        if settings.feature_weights is not None:
            source_indices = [
                column_index
                for column_index in columns.column_indices
                if not columns.full_schema.columns[column_index].is_derived
            ]
            weights = dict(zip(columns.names, self._column_weights[source_indices].tolist(), strict=True))
            settings = replace(settings, feature_weights=weights)
        if isinstance(settings.n_neighbors, str) and settings.n_neighbors == "auto":
            training_size = len(self.data.rows) - (
                0 if self.data_split.folds is None else np.bincount(self.data_split.folds).max()
            )
            settings = replace(
                settings, n_neighbors=[k for k in DEFAULT_PARAM_GRID["n_neighbors"] if k < max(training_size, 2)]
            )
        return KNNLearner(columns, self.data, settings, name_suffix)

    def select_column_pair(self) -> ColumnSet | None:
        """Return the two highest-ranked continuous columns with positive weight, for a decision surface plot.

        Return None if there are fewer than two, if their set would include another column, or for a non-separable
        metric.
        """
        pair = [
            column_index
            for column_index in self._weighted_column_indices
            if self.data.schema.columns[column_index].is_continuous
        ][:2]
        columns = ColumnSet.from_indices(self.data.schema, pair)
        return columns if len(pair) == len(columns.column_indices) == 2 and self._is_separable else None

    def _build_rescaled_learner(self, columns: ColumnSet) -> KNNLearner | None:
        """Return a kNN learner on `columns` with scaling toggled, or None if scaling is tuned or has no effect."""
        scale = self.config.classic.scale
        has_numeric_column = any(not column.is_categorical for column in columns.columns)
        if not isinstance(scale, str) or scale == "auto" or columns.feature_count < 2 or not has_numeric_column:
            return None
        toggled_scale = "standard" if scale == "none" else "none"
        return (
            None
            if self._metrics & {"dtw", "gower"}
            else self.build_knn_learner(
                columns, " unscaled" if toggled_scale == "none" else " scaled", scale=toggled_scale
            )
        )

    def _build_polynomial_learner(self, columns: ColumnSet) -> PolynomialLearner | None:
        """Return polynomials of the requested degrees for one numeric column, or else a linear or logistic fit.

        Degrees that the data cannot determine, and fits with too many terms, are omitted and recorded in `notes`.
        Return None if nothing remains, or for a linear fit on one feature when there are other column sets.
        """
        if columns.is_single_numeric and self.degrees is not None:
            feature_values = self.data.rows.features[:, columns.column_indices[0]]
            distinct_count = len(np.unique(feature_values[~np.isnan(feature_values)]))
            if max(self.degrees) >= distinct_count:
                reason = f"it has {format_count(distinct_count, 'different value')}"
                self.notes.append(f"Polynomials in {columns.label} stop below degree {distinct_count}: {reason}.")
            degrees = [degree for degree in self.degrees if degree < distinct_count]
            return PolynomialLearner(columns, self.data, degrees) if degrees else None
        if columns.feature_count == 1 and len(self.column_sets) > 1:
            return None
        learner = PolynomialLearner(columns, self.data, degrees=None)
        if (term_count := len(learner.designs[0])) < min(len(self.data.rows), MAX_TERMS):
            return learner
        limit = f"at most {MAX_TERMS:,} are fitted" if term_count >= MAX_TERMS else "that takes more rows"
        self.notes.append(f"Left out {learner.name}: it has {term_count:,} terms, and {limit}.")
        return None


def _validate_degrees(degrees: Sequence[int]) -> list[int]:
    """Return `degrees` sorted and deduplicated; raise unless it is non-empty with integers from 0 to `MAX_DEGREE`."""
    if not degrees or not all(isinstance(degree, Integral) and 0 <= degree <= MAX_DEGREE for degree in degrees):
        raise NearkinError(
            f"A polynomial's degree is a whole number from 0 to {MAX_DEGREE}, such as 3 or 1-4; got {degrees!r}."
        )
    return sorted(set(map(int, degrees)))

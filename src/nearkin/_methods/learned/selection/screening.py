"""Univariate screening of the columns of a very wide or noisy table.

Among many columns, some correlate with any target by chance, and a model of those would score well on every row used to
select them. Each split therefore screens on its own training rows, which keeps its validation error unbiased.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csc_array
from scipy.special import ndtr

from nearkin._core.training_data import TrainingData
from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.link_functions import encode_targets
from nearkin._methods.learned.parallel_fitting import run_jobs
from nearkin._methods.learned.training_sample import MAX_UNSCREENED_COLUMNS, LearningSet
from nearkin._schema.column import Column
from nearkin._schema.schema import Schema
from nearkin._serialization import BoolArray, FloatArray, IntArray

MIN_SELECTED_COLUMNS, MAX_SELECTED_COLUMNS = 50, 1000
FALSE_DISCOVERY_RATE = 0.5  # lenient, since the GAM then shrinks uninformative columns
QUANTILE_BIN_COUNT, MAX_LEVEL_BINS = 4, 32  # for numeric and categorical columns; rarer levels are pooled
CHUNK_VALUES = 1 << 19
SCREENING_Z_THRESHOLD = 2.5  # standard errors; about one noise column in 40 reaches it
MIN_NOISE_COLUMNS, MIN_NOISE_FRACTION = 5, 0.2  # Noise columns are dropped only if they reach both limits.


@dataclass(frozen=True)
class ColumnScreening:
    """Masks `(n_columns,)` of the columns that pass screening, on all rows and on each split's training rows."""

    final_mask: BoolArray
    split_masks: list[BoolArray]

    @classmethod
    def from_wide_table(cls, training: TrainingData, learning_set: LearningSet) -> Self | None:
        """Screen by false discovery rate; return None if at most `MAX_UNSCREENED_COLUMNS` columns are candidates."""
        candidates = _find_candidate_columns(training.schema)
        if len(candidates) <= MAX_UNSCREENED_COLUMNS:
            return None
        scores = _score_columns(training, learning_set, candidates)
        return cls._from_candidate_masks(training.schema, candidates, [_select_by_fdr(z_scores) for z_scores in scores])

    @classmethod
    def from_noisy_table(
        cls, training: TrainingData, learning_set: LearningSet, basis: SplineBasis, gams: list[AdditiveModel]
    ) -> Self | None:
        """Screen out the columns that test as noise; return None if they are too few to matter.

        A column is kept if it is associated with the target, or with the residuals of the columns so associated. `gams`
        holds the final GAM, then each split's. The result is also None if any mask would keep no candidate.
        """
        candidates = _find_candidate_columns(training.schema)
        min_noise_count = max(MIN_NOISE_COLUMNS, MIN_NOISE_FRACTION * len(training.schema.source_indices))
        if len(candidates) < min_noise_count or not learning_set.splits:
            return None
        is_selected = _score_columns(training, learning_set, candidates) > SCREENING_Z_THRESHOLD
        if np.count_nonzero(~is_selected[0]) < min_noise_count:
            return None
        knots, predictions = basis.knots, []
        table_row_columns = knots.term_encoder.columns[knots.get_table_row_terms()]
        for gam, mask in zip(gams, is_selected, strict=True):
            effects = gam.effects * ~np.isin(table_row_columns, candidates[~mask])[:, None]
            predictions.append(gam.predict_from_effect_sums(basis.knot_positions.sum_terms(effects)))
        is_selected |= _score_columns(training, learning_set, candidates, predictions) > SCREENING_Z_THRESHOLD
        if np.count_nonzero(~is_selected[0]) < min_noise_count or not is_selected.any(axis=1).all():
            return None
        return cls._from_candidate_masks(training.schema, candidates, list(is_selected))

    @classmethod
    def _from_candidate_masks(cls, schema: Schema, candidates: IntArray, candidate_masks: list[BoolArray]) -> Self:
        """Expand masks over `candidates` (the final one, then each split's) to all columns; others are kept."""
        masks = np.ones((len(candidate_masks), len(schema.columns)), np.bool_)
        masks[:, candidates] = candidate_masks
        return cls(masks[0], list(masks[1:]))

    def include_columns(self, columns: list[int]) -> Self:
        """Return a screening in which every mask also keeps `columns`."""
        is_included = np.isin(np.arange(len(self.final_mask)), columns)
        return type(self)(self.final_mask | is_included, [mask | is_included for mask in self.split_masks])

    def get_mask(self, split_index: int | None) -> BoolArray:
        """Return the mask of a split, or the final mask if `split_index` is None."""
        return self.final_mask if split_index is None else self.split_masks[split_index]

    @property
    def union_mask(self) -> BoolArray:
        """The mask of the columns that any split or the final screening keeps."""
        return np.any([self.final_mask, *self.split_masks], axis=0)


def _find_candidate_columns(schema: Schema) -> IntArray:
    """Return the indices of the columns that may be screened out: plain numeric and categorical ones.

    Times, locations, texts and vectors are few, and too complex for these tests.
    """

    def is_candidate(column: Column) -> bool:
        is_complex = column.is_date or column.is_text or column.is_vector
        return (column.is_linear or column.is_unordered) and not is_complex

    return np.array(
        [
            column_index
            for column_index in schema.source_indices
            if column_index != schema.time_index and is_candidate(schema.columns[column_index])
        ],
        np.int64,
    )


def _score_columns(
    training: TrainingData,
    learning_set: LearningSet,
    candidates: IntArray,
    split_predictions: list[FloatArray] | None = None,
) -> FloatArray:
    """Return z-scores `(1 + n_splits, n_candidates)` of each candidate column's association with the target.

    Row 0 uses the whole sample, and each further row one split's training rows. `split_predictions`, in the same order,
    are subtracted from the target first.
    """
    schema, sample_indices = training.schema, learning_set.sample_indices
    train_masks = [
        np.ones(len(sample_indices), np.bool_),
        *(split.train_mask[sample_indices] for split in learning_set.splits),
    ]
    y_true = encode_targets(learning_set.rows.targets[sample_indices], training.class_count)
    residuals = [
        _compute_standardized_residuals(
            y_true[train_mask], split_predictions[index][train_mask] if split_predictions else 0.0
        )
        for index, train_mask in enumerate(train_masks)
    ]

    def score_chunk(columns: IntArray) -> FloatArray:
        is_unordered = [schema.columns[column].is_unordered for column in columns]
        ranks, bins = _compute_ranks_and_bins(learning_set.rows.features[np.ix_(sample_indices, columns)], is_unordered)
        return np.array(
            [
                _compute_association_z_scores(ranks[train_mask], bins[train_mask], split_residuals)
                for train_mask, split_residuals in zip(train_masks, residuals, strict=True)
            ]
        )

    chunk_size = max(1, CHUNK_VALUES // max(len(sample_indices), 4 * training.class_count))
    jobs = [(candidates[start : start + chunk_size],) for start in range(0, len(candidates), chunk_size)]
    return np.concatenate(run_jobs(score_chunk, jobs, "Screening the columns", training.n_jobs), axis=1)


def _compute_standardized_residuals(y_true: FloatArray, y_pred: FloatArray | float = 0.0) -> FloatArray:
    """Return centred residuals `(n_rows, n_outputs)`, scaled to a total variance equal to their degrees of freedom.

    They are Pearson residuals of the classes present, or for regression the ranks of the errors, which resist outliers.
    """
    errors, class_frequencies = y_true - y_pred, y_true.mean(axis=0)
    residuals = (
        _compute_midranks(errors[:, 0])[:, None]
        if len(class_frequencies) == 1
        else errors[:, class_frequencies > 0] / class_frequencies[class_frequencies > 0] ** 0.5
    )
    residuals -= residuals.mean(axis=0)
    degrees_of_freedom = max(residuals.shape[1] - 1, 1)
    return residuals * np.sqrt(degrees_of_freedom / (residuals.var(axis=0).sum() or 1))


def _compute_midranks(values: FloatArray) -> FloatArray:
    """Return the rank of each of `values`, scaled to (0, 1). Ties share their midrank."""
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[levels] / max(len(values), 1)


def _compute_ranks_and_bins(features: FloatArray, is_unordered: list[bool]) -> tuple[FloatArray, IntArray]:
    """Return the midrank and the bin (quantile or level) of each value, both with the shape of `features`.

    A missing value has rank 0.5 and bin 0. Columns with `is_unordered` have rank 0.5 throughout.
    """
    ranks, bins = np.full(features.shape, 0.5), np.zeros(features.shape, np.int64)
    for column, values in enumerate(features.T):
        is_present = ~np.isnan(values)
        if is_unordered[column]:
            _, levels, counts = np.unique(values[is_present], return_inverse=True, return_counts=True)
            frequency_ranks = np.argsort(np.argsort(-counts, kind="stable"))
            bins[is_present, column] = 1 + np.minimum(frequency_ranks, MAX_LEVEL_BINS)[levels]
        else:
            ranks[is_present, column] = column_ranks = _compute_midranks(values[is_present])
            bins[is_present, column] = 1 + column_ranks * QUANTILE_BIN_COUNT
    return ranks, bins


def _compute_association_z_scores(ranks: FloatArray, bins: IntArray, residuals: FloatArray) -> FloatArray:
    """Return, per column, the larger z-score of two chi-square tests: for a trend in `ranks`, and across `bins`."""
    (row_count, column_count), degrees_of_freedom = bins.shape, max(residuals.shape[1] - 1, 1)
    centered_ranks = ranks - ranks.mean(axis=0)
    trend_chi_squares = ((centered_ranks.T @ residuals) ** 2).sum(axis=1) / ((centered_ranks**2).sum(axis=0) + 1e-12)
    bin_count = int(bins.max()) + 1
    keys = (bins + bin_count * np.arange(column_count)).ravel()
    bin_indicators = csc_array(
        (np.ones(len(keys)), keys, column_count * np.arange(row_count + 1)), (column_count * bin_count, row_count)
    )
    counts = np.bincount(keys, minlength=column_count * bin_count).reshape(column_count, bin_count)
    squared_bin_sums = ((bin_indicators @ residuals) ** 2).sum(axis=1).reshape(column_count, bin_count)
    bin_chi_squares = (squared_bin_sums / np.maximum(counts, 1)).sum(axis=1)
    nonempty_bin_counts = np.count_nonzero(counts, axis=1)
    return np.maximum(
        _convert_chi_square_to_z(trend_chi_squares, degrees_of_freedom),
        _convert_chi_square_to_z(bin_chi_squares, degrees_of_freedom * np.maximum(nonempty_bin_counts - 1, 1)),
    )


def _convert_chi_square_to_z(chi_squares: FloatArray, degrees_of_freedom: IntArray | int) -> FloatArray:
    """Convert `chi_squares` to z-scores by the Wilson-Hilferty transform; unlike p-values, these do not underflow."""
    variance = 2 / (9 * degrees_of_freedom)
    return (np.cbrt(chi_squares / degrees_of_freedom) - 1 + variance) / np.sqrt(variance)


def _select_by_fdr(z_scores: FloatArray) -> BoolArray:
    """Return a mask of the top `z_scores`, as many as the Benjamini-Hochberg procedure accepts.

    That count is clipped to the range from `MIN_SELECTED_COLUMNS` to `MAX_SELECTED_COLUMNS`.
    """
    from scipy.stats import false_discovery_control  # Slow to import, and only very wide tables need it.

    p_values = np.minimum(2 * ndtr(-z_scores), 1)  # Bonferroni correction: each z-score is the larger of two tests.
    discovery_count = np.count_nonzero(false_discovery_control(p_values) <= FALSE_DISCOVERY_RATE)
    order = np.argsort(-z_scores, kind="stable")
    is_selected = np.zeros(len(order), np.bool_)
    is_selected[order[: np.clip(discovery_count, MIN_SELECTED_COLUMNS, MAX_SELECTED_COLUMNS)]] = True
    return is_selected

"""Greedy forward selection of the columns of the adjustment grid, by validation loss.

Refitting a GAM for every subset would be slow. Each column instead contributes two precomputed features, its effect in
the full GAM and a linear term, and a subset is scored by a small weighted ridge regression on its columns' features.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.basis import SplineBasis
from nearkin._methods.learned.gam.link_functions import apply_inverse_link, encode_targets
from nearkin._methods.learned.gam.lookup_tables import FIRST_KNOT_OFFSET, KnotPositions
from nearkin._methods.learned.metric.fitting import MetricTrainingData
from nearkin._methods.learned.splits import Split
from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.records import sample_evenly

MAX_ADJUSTED_COLUMNS = 12
MAX_CANDIDATES = 100
MAX_SAMPLE_VALUES = 20_000  # rows x outputs
MIN_RELATIVE_GAIN = 0.001  # fraction of the validation squared error that a new column must remove
AIC_PENALTY = 2.0  # AIC_PENALTY / n_rows is added to that fraction, since chance alone gains about as much.
# Correlated columns get adjustments that cancel. So the required gain grows with the fourth power of a column's
# Spearman correlation with a selected one, to MIN_COLLINEAR_GAIN at FULL_COLLINEARITY.
MIN_COLLINEAR_GAIN, FULL_COLLINEARITY = 0.02, 0.75


def select_adjusted_columns(
    schema: Schema,
    metric_data: MetricTrainingData,
    final_gam: AdditiveModel,
    required_columns: list[int],
    fixed_rate_columns: list[int],
) -> list[int]:
    """Select the columns to adjust for by forward selection, and return their sorted indices.

    Candidates are the columns with the largest effects in `final_gam`. The result includes `required_columns`.
    `fixed_rate_columns` count as selected, but are not returned. A feature group is represented by its first column.
    """
    basis = metric_data.layout.basis
    table_row_columns = get_table_row_columns(schema, basis)
    effect_variances = np.bincount(
        table_row_columns, basis.frequencies * (final_gam.effects**2).sum(axis=1), len(schema.columns)
    )
    strongest_columns = [
        index
        for index in np.argsort(-effect_variances, kind="stable")[:MAX_CANDIDATES].tolist()
        if effect_variances[index] > 0
    ]
    candidates = list(dict.fromkeys([*required_columns, *fixed_rate_columns, *strongest_columns]))
    if not metric_data.splits or not candidates:
        return sorted(
            {*candidates[: max(MAX_ADJUSTED_COLUMNS, len(required_columns) + len(fixed_rate_columns))]}
            - {*fixed_rate_columns}
        )
    sample_indices = sample_evenly(
        np.arange(len(metric_data.rows)), MAX_SAMPLE_VALUES // max(metric_data.class_count, 2)
    )
    split_grams = [
        _SplitGramMatrices.from_split(metric_data, *split_and_gam, sample_indices, table_row_columns, candidates)
        for split_and_gam in zip(metric_data.splits, metric_data.gams, strict=True)
    ]
    correlations = _compute_spearman_correlations(schema, metric_data.rows.features[sample_indices], candidates)
    required_gains = MIN_COLLINEAR_GAIN * np.minimum(correlations / FULL_COLLINEARITY, 1) ** 4

    def compute_loss(selected: list[int]) -> float:
        return sum(grams.compute_validation_loss(selected) for grams in split_grams)

    selected = list(range(len(required_columns) + len(fixed_rate_columns)))
    # A location always takes a line of the grid, whether or not it is adjusted for.
    location_columns = {index for index, column in enumerate(schema.columns) if column.is_latitude}
    while len(location_columns | {candidates[index] for index in selected}) < MAX_ADJUSTED_COLUMNS and (
        remaining := [index for index in range(len(candidates)) if index not in selected]
    ):
        gains = 1 - np.array([compute_loss([*selected, index]) for index in remaining]) / (
            compute_loss(selected) or np.inf
        )
        min_gains = required_gains[remaining][:, selected].max(axis=1, initial=MIN_RELATIVE_GAIN)
        gains[gains < min_gains + AIC_PENALTY / len(sample_indices)] = 0
        if not gains.any() or not compute_loss(selected):
            break
        selected.append(remaining[gains.argmax()])
    return sorted({candidates[index] for index in selected} - {*fixed_rate_columns})


def get_table_row_columns(schema: Schema, basis: SplineBasis) -> IntArray:
    """Return, for each lookup table row, the index of the first column of the feature group that it belongs to."""
    first_columns = [schema.get_span(column).start for column in basis.knots.term_encoder.columns.tolist()]
    return np.array(first_columns)[basis.knots.get_table_row_terms()]


@dataclass(frozen=True)
class _SplitGramMatrices:
    """Weighted Gram matrices of one split's training and validation rows.

    Candidate `i` has variables `2 * i` (its GAM effect) and `2 * i + 1` (its linear term). The last variable is the
    IRLS working response.
    """

    train_gram: FloatArray
    validation_gram: FloatArray

    @classmethod
    def from_split(
        cls,
        metric_data: MetricTrainingData,
        split: Split,
        gam: AdditiveModel,
        sample_indices: IntArray,
        table_row_columns: IntArray,
        candidates: list[int],
    ) -> Self:
        """Compute the Gram matrices of the `candidates` columns on the rows `sample_indices` of `split`.

        `gam` was fitted on the split's training rows. `table_row_columns` comes from `get_table_row_columns`.
        """
        basis, rows, split = metric_data.layout.basis, metric_data.rows.take(sample_indices), split.take(sample_indices)
        knot_positions, linear_table = basis.knot_positions.take(sample_indices), _build_linear_table(basis)
        features = []
        for column in candidates:
            term_indices = np.flatnonzero(table_row_columns[basis.knots.term_offsets[:-1]] == column)
            column_positions = KnotPositions(
                knot_positions.table_rows[:, term_indices], knot_positions.fractions[:, term_indices]
            )
            effects = column_positions.evaluate_terms(gam.effects).sum(axis=1)
            linear_term = column_positions.evaluate_terms(linear_table)[:, 0]
            # With several outputs, the linear term gets a slope for each, proportional to its covariance with the
            # effects.
            output_slopes = (linear_term * effects).sum(axis=0)
            features += [effects, linear_term * output_slopes / (np.abs(output_slopes).max() or 1)]
        effect_sums = knot_positions.sum_terms(gam.effects)
        y_pred = apply_inverse_link(gam.intercept + effect_sums, gam.link)
        curvature_by_link = {"identity": np.ones_like(y_pred), "log": y_pred, "softmax": y_pred * (1 - y_pred)}
        weights = np.maximum(curvature_by_link[gam.link], 0.02 / max(metric_data.class_count, 1))
        working_response = (
            effect_sums + (encode_targets(rows.targets, metric_data.class_count) / gam.target_scale - y_pred) / weights
        )
        variables = np.stack([*features, working_response], axis=2)
        weights = (weights * rows.weights[:, None])[:, :, None]
        variables -= (weights * variables)[split.train_mask].sum(axis=0) / (
            weights[split.train_mask].sum(axis=0) + 1e-300
        )
        variables *= np.sqrt(weights)
        train_matrix, validation_matrix = (variables[mask].reshape(-1, variables.shape[2]) for mask in split)
        return cls(train_matrix.T @ train_matrix, validation_matrix.T @ validation_matrix)

    def compute_validation_loss(self, candidate_indices: list[int]) -> float:
        """Return the validation squared error of a ridge regression fitted on these candidates' features."""
        variable_indices = np.array([2 * index + feature for index in candidate_indices for feature in (0, 1)] + [-1])
        train_gram = self.train_gram[variable_indices][:, variable_indices]
        validation_gram = self.validation_gram[variable_indices][:, variable_indices]
        ridge = np.diag(1e-3 * train_gram.diagonal()[:-1] + 1e-100)
        coefficients = np.r_[-np.linalg.solve(train_gram[:-1, :-1] + ridge, train_gram[:-1, -1]), 1]
        return max(float(coefficients @ validation_gram @ coefficients), 0.0)


def _build_linear_table(basis: SplineBasis) -> FloatArray:
    """Return a lookup table `(n_table_rows, 1)` with the z-score of each numeric term's knots, and 0 elsewhere."""
    table = np.zeros((len(basis.frequencies), 1))
    for term in basis.terms:
        if term.z_scores is not None:
            table[term.table_rows][FIRST_KNOT_OFFSET:, 0] = term.z_scores
    return table


def _compute_spearman_correlations(schema: Schema, features: FloatArray, columns: list[int]) -> FloatArray:
    """Return the matrix of absolute Spearman correlations among `columns`; 0 for columns without a linear order."""
    from scipy.stats import rankdata  # Imported lazily: it is slow to import, and every learned fit loads this module.

    ranks = rankdata(features[:, columns], axis=0, nan_policy="omit")
    ranks = np.nan_to_num(ranks - (np.count_nonzero(~np.isnan(ranks), axis=0) + 1) / 2)
    ranks *= [
        schema.columns[column_index].is_linear and schema.columns[column_index].span_length == 1
        for column_index in columns
    ]
    ranks /= np.linalg.norm(ranks, axis=0) + 1e-300
    return np.abs(ranks.T @ ranks)

"""The last stage of a learned fit: validation of how queries' exact matches and missing values are handled."""

import math
from dataclasses import replace

import numpy as np

from nearkin._core.exact_matches import MAX_MATCH_WEIGHT, get_match_weights
from nearkin._core.model import Model
from nearkin._core.predictions import MATCH_COUNT
from nearkin._core.scores import get_scorers
from nearkin._core.validation import PrecomputedValidation
from nearkin._runtime.parallel import map_in_pool
from nearkin._store.imputation.donors import find_missing_spans
from nearkin._store.imputation.imputer import MIN_IMPORTANCE, ImputationPolicy

PRIOR_COUNT_GRID = np.r_[math.inf, 2.0 ** np.arange(8, -10.5, -0.5)]  # for exact matches; inf ignores them
VALIDATION_ROWS_PER_COLUMN, MAX_VALIDATION_ROWS = 150, 450  # incomplete rows on which imputation is validated
# A column missing in n validation rows is imputed if the paired z-score of the gain exceeds MAX_Z_SCORE -
# IMPUTATION_PRIOR / sqrt(n). With few rows imputation is thus the default, since they cannot show that missingness is
# informative; with many, it must be significantly better to justify its cost.
MAX_Z_SCORE, IMPUTATION_PRIOR = 2.5, 12.0


def fit_query_handling(model: Model) -> Model:
    """Return `model` with its `match_prior_count` and `imputation` policy chosen on validation rows."""
    model = replace(model, match_prior_count=_fit_match_prior_count(model))
    return replace(model, imputation=_choose_imputation(model))


def _fit_match_prior_count(model: Model) -> float:
    """Return the value of `PRIOR_COUNT_GRID` that best predicts validation rows that have exact matches.

    The prior count is the pseudo-count of the model's prediction against the matches' mean. It is inf, which ignores
    matches, if there are no such rows.
    """
    assert isinstance(model.validation, PrecomputedValidation)
    # With a near-zero prior count, the prediction is almost exactly the matches' mean.
    matching_model = replace(model, match_prior_count=PRIOR_COUNT_GRID[-1] / 1000)
    holdout, matched = map_in_pool(model.validation.predict_repeated_rows, [model, matching_model])
    if holdout is None or matched is None:
        return math.inf
    rows, prior_means, diagnostics = holdout
    match_offsets = (matched.values - prior_means) / MAX_MATCH_WEIGHT
    score = get_scorers(model.class_count)["log_loss" if model.class_count else "rmse"]
    candidates = (
        prior_means + get_match_weights(diagnostics[:, MATCH_COUNT], prior_count) * match_offsets
        for prior_count in PRIOR_COUNT_GRID
    )
    losses = [rows.weights @ score.compute_losses(predictions, rows.targets) for predictions in candidates]
    return float(PRIOR_COUNT_GRID[np.argmin(losses)])


def _choose_imputation(model: Model) -> ImputationPolicy:
    """Return the policy that says, for each column, whether a query's missing value is imputed.

    Incomplete rows are predicted out of fold with and without imputation, and the paired losses are compared. If the
    training rows have no missing values, every column except time is imputed.
    """
    schema, store = model.schema, model.store.with_duplicates_grouped()
    spans = [span for span in schema.spans if span.start != schema.time_index]
    is_important = np.array(
        [model.predictor.importances[span.start : span.stop].sum() > MIN_IMPORTANCE for span in spans]
    )
    columns = np.array([span.start for span in spans], np.int64)
    impute_all = ImputationPolicy(always=tuple(columns.tolist()))
    if not model.store.statistics.missing_counts.any():
        return impute_all
    assert isinstance(model.validation, PrecomputedValidation)
    # Prefer rows of the validation folds, since each further fold needs its own search index.
    order = np.argsort(~np.isin(store.rows.row_ids, model.validation.fit_holdout.rows.row_ids), kind="stable")
    order = order if store.inlier_mask is None else order[store.inlier_mask[order]]
    is_missing = find_missing_spans(store.rows.features, spans)[order]
    is_tested = is_missing & is_important
    # Take the first rows that lack each column, so that a rarely missing column has all of its rows tested.
    ranks = np.where(is_tested, np.cumsum(is_tested, axis=0), np.inf).min(axis=1, initial=np.inf)
    tested_indices = np.argsort(ranks, kind="stable")[
        : min(MAX_VALIDATION_ROWS, np.count_nonzero(ranks <= VALIDATION_ROWS_PER_COLUMN))
    ]
    missing_counts = np.where(is_important, is_tested[tested_indices].sum(axis=0), is_missing.sum(axis=0))
    evidence = IMPUTATION_PRIOR / np.sqrt(np.maximum(missing_counts, 1)) - MAX_Z_SCORE
    if len(tested_indices):
        rows = store.rows.take(order[tested_indices])
        queries, score = store.get_validation_queries(rows), next(iter(get_scorers(model.class_count).values()))

        predictions = np.empty((2, len(rows), max(model.class_count, 1)))
        for query_indices, fold_model in model.iter_fold_models(queries.constraints):
            for policy_predictions, policy in zip(predictions, (ImputationPolicy(), impute_all), strict=True):
                policy_model = replace(fold_model, imputation=policy)
                policy_predictions[query_indices] = policy_model.predict_queries(queries.take(query_indices)).values
        losses = [np.nan_to_num(score.compute_losses(values, rows.targets) * rows.weights) for values in predictions]
        gains = losses[0] - losses[1]
        gains /= np.abs(gains).max() or 1
        evidence += gains @ is_tested[tested_indices] / np.sqrt(gains**2 @ is_tested[tested_indices] + 1e-300)
    return ImputationPolicy(tuple(columns[evidence > 0].tolist()), tuple(columns[~(evidence > 0)].tolist()))

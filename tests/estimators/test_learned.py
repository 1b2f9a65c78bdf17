"""The learned estimators, through their public API."""

import numpy as np
import polars as pl
import pytest
from marks import mark_slow
from models import COLUMN_OPTIONS, compute_rmse, get_fitted_model, make_mixed_table, predict_outputs
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import KNeighborsRegressor, NearkinClassifier, NearkinError, NearkinRegressor


def make_friedman(row_count, seed, noise_column_count=0):
    """Return Friedman #1 data: an interaction, a quadratic and two linear terms, with noise of standard deviation 1."""
    rng = np.random.default_rng(seed)
    X, noise = rng.random((row_count, 5)), rng.normal(size=row_count)
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4] + noise
    return np.c_[X, rng.random((row_count, noise_column_count))], y


def has_nothing_learned_note(model):
    return any("Nothing was learned" in note for note in model.summary()["notes"])


def test_friedman_error_importances_and_error_estimate():
    errors = []
    for noise_column_count in 0, 20:
        model = NearkinRegressor().fit(*make_friedman(1500, 0, noise_column_count))
        X, y = make_friedman(2000, 1, noise_column_count)
        errors.append(compute_rmse(model.predict(X), y))
        assert model.summary()["error"]["rmse"] == pytest.approx(errors[-1], rel=0.1)
        assert model.feature_importances_.sum() == pytest.approx(1)
        assert model.feature_importances_[:5].min() > max(0.02, model.feature_importances_[5:].sum())
        assert not has_nothing_learned_note(model)
    assert errors[0] < 1.12
    assert errors[1] < 1.05 * errors[0]


@pytest.mark.parametrize(("row_count", "column_count"), [(400, 8), mark_slow(120, 150)])
def test_noise_is_not_learned(row_count, column_count):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(row_count + 2000, column_count)), rng.normal(size=row_count + 2000)
    model = NearkinRegressor().fit(X[:row_count], y[:row_count])
    assert compute_rmse(model.predict(X[row_count:]), y[row_count:]) < 1.02 * compute_rmse(
        y[:row_count].mean(), y[row_count:]
    )
    assert has_nothing_learned_note(model)


@pytest.mark.parametrize("estimator", [NearkinRegressor, mark_slow(NearkinClassifier)])
def test_fit_is_invariant_to_row_order_and_thread_count(estimator):
    table, targets, labels = make_mixed_table(300)
    y, order = targets if estimator is NearkinRegressor else labels, np.random.default_rng(0).permutation(300)
    queries = make_mixed_table(700, 1)[0]
    expected = predict_outputs(estimator(n_jobs=1, **COLUMN_OPTIONS).fit(table, y), queries)
    permuted_model = estimator(n_jobs=2, **COLUMN_OPTIONS).fit(table[order], y[order])
    assert (predict_outputs(permuted_model, queries) == expected).all()
    assert (predict_outputs(permuted_model, queries[17:18]) == expected[17]).all()
    assert (predict_outputs(estimator(random_state=1, **COLUMN_OPTIONS).fit(table, y), queries) != expected).any()


def test_positive_weights_and_unadjusted_models_beat_classic_knn():
    table, targets, _ = make_mixed_table(300)
    queries, y_true, _ = make_mixed_table(200, 1)
    positive = NearkinRegressor(weights="positive", **COLUMN_OPTIONS).fit(table, targets)
    assert positive.explain(queries[:10]).to_frame()["weight"].min() > 0
    unadjusted = NearkinRegressor(adjust=False, **COLUMN_OPTIONS).fit(table, targets)
    frame = unadjusted.explain(queries[:10]).to_frame()
    assert (frame["adjusted"] == frame["target"]).all()
    sums = frame.group_by("query", maintain_order=True).agg((pl.col("weight") * pl.col("target")).sum())
    assert sums["weight"].to_numpy() == pytest.approx(unadjusted.predict(queries[:10]))
    classic = KNeighborsRegressor("auto", scale="standard", **COLUMN_OPTIONS).fit(table, targets)
    classic_rmse = compute_rmse(classic.predict(queries), y_true)
    assert max(compute_rmse(model.predict(queries), y_true) for model in (positive, unadjusted)) < classic_rmse


def test_extrapolation_is_bounded():
    years = np.arange(1790, 2000, 10)[:, None]
    population = 400 / (1 + np.exp((1970 - years[:, 0]) / 41))  # a logistic fit of the US population, in millions
    model = NearkinRegressor().fit(years, population)
    near_prediction, far_prediction = model.predict([[2022], [1e300]])
    assert population[-1] < near_prediction <= far_prediction <= 1.5 * population[-1]


@pytest.mark.slow
def test_fit_and_prediction_are_robust_to_one_extreme_feature_value():
    (X, y), (queries, y_true) = make_friedman(500, 0), make_friedman(500, 1)
    clean_rmse = compute_rmse(NearkinRegressor().fit(X, y).predict(queries), y_true)
    X[0, 3] = 1e12
    model = NearkinRegressor().fit(X, y)
    assert compute_rmse(model.predict(queries), y_true) < 1.1 * clean_rmse
    queries[:, 4] = -1e12
    assert np.abs(model.predict(queries) - y_true).max() < 15


@pytest.mark.slow
def test_probabilities_are_calibrated_and_strictly_between_0_and_1():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 3))
    true_probabilities = 1 / (1 + np.exp(2 - 2 * X[:, 0] * X[:, 1] - X[:, 2]))
    y = rng.random(len(X)) < true_probabilities
    probabilities = NearkinClassifier().fit(X[:8000], y[:8000]).predict_proba(X[8000:])[:, 1]
    for bin_indices in np.array_split(np.argsort(probabilities), 5):
        expected = true_probabilities[8000:][bin_indices].mean()
        assert probabilities[bin_indices].mean() == pytest.approx(expected, abs=0.04)
    separable_probabilities = NearkinClassifier().fit(X[:200] + 50 * y[:200, None], y[:200]).predict_proba(X)
    assert 0 < separable_probabilities.min() < separable_probabilities.max() < 1


@pytest.mark.slow
def test_repeats_predict_their_weighted_class_frequencies():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(20_000, 2))
    y = rng.random(len(X)) < np.where(X[:, 0] == X[:, 1], 0.9, 0.2)
    for class_weight, expected in (None, [0.9, 0.2]), ({True: 4, False: 1}, [3.6 / 3.7, 0.5]):
        model = NearkinClassifier(class_weight=class_weight).fit(X, y)
        assert model.predict_proba([[0, 0], [0, 1]])[:, 1] == pytest.approx(expected, abs=0.025)


@pytest.mark.slow
def test_high_cardinality_category_is_learned():
    rng = np.random.default_rng(0)
    levels, effects = rng.integers(1000, size=7000), rng.normal(size=1000)
    table, y = pl.DataFrame({"shop": levels, "x": rng.normal(size=7000)}), effects[levels] + 0.5 * rng.normal(size=7000)
    model = NearkinRegressor(categorical=["shop"]).fit(table[:6000], y[:6000])
    assert compute_rmse(model.predict(table[6000:]), y[6000:]) < 0.6  # The true effects give 0.5; the mean gives 1.12.


@pytest.mark.parametrize("row_count", [1, 2, mark_slow(5)])
@pytest.mark.parametrize("options", [{}, {"time": 0}, {"group": 1}, {"time": 0, "group": 1}])
def test_fit_accepts_tiny_tables(row_count, options):
    X, y = np.c_[np.arange(row_count), np.arange(row_count) // 3], np.arange(row_count) * 2.0
    assert -4 <= NearkinRegressor(**options).fit(X, y).predict([[9, 0]])[0] <= 12
    assert NearkinClassifier(**options).fit(X, y > 3).predict_proba([[9, 0]]).sum() == pytest.approx(1)


@pytest.mark.parametrize(("scale", "offset"), [mark_slow(1e-100, 0), mark_slow(1e90, 0), mark_slow(1, 1e9), (0, 3)])
def test_accuracy_is_invariant_to_target_scale_and_offset(scale, offset):
    (X, y), (queries, y_true) = make_friedman(200, 0), make_friedman(200, 1)
    predictions = NearkinRegressor().fit(X, y * scale + offset).predict(queries)
    assert compute_rmse(predictions - offset, y_true * scale) <= 1.6 * scale + 1e-12 * (not scale)


@pytest.mark.slow
def test_importances_are_per_input_column():
    table, targets, _ = make_mixed_table(200)
    importances = NearkinRegressor(drop=["colour"], **COLUMN_OPTIONS).fit(table, targets).feature_importances_
    assert len(importances) == table.width
    assert importances[table.columns.index("colour")] == 0
    assert (
        importances.argmax()
        == table.columns.index("size")
        == get_fitted_model("learned classifier").feature_importances_.argmax()
    )


@pytest.mark.parametrize(
    ("parameters", "column_count", "message"),
    [
        ({"weights": "postive"}, 1, "Did you mean 'positive'"),
        ({"adjust": "no"}, 1, "True or False"),
        ({"random_state": -1}, 1, "whole number"),
        ({}, 25_001, "at most 25,000 columns"),
    ],
)
def test_fit_rejects_invalid_parameters(parameters, column_count, message):
    with pytest.raises(NearkinError, match=message):
        NearkinRegressor(**parameters).fit(np.random.default_rng(0).random((6, column_count)), np.arange(6.0))


@pytest.mark.slow
@parametrize_with_checks(
    [NearkinRegressor(), NearkinClassifier()],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "a repeated row is held out once per copy, a weighted one once"
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)

"""Conformal prediction intervals and prediction sets."""

import numpy as np
import pytest
from marks import mark_learned_slow
from models import CLASSIFIERS, REGRESSORS, fit_named_estimator, make_mixed_table

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError


@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS))
def test_intervals_reach_nominal_coverage(name):
    model, (table, y_true, _) = fit_named_estimator(name, *make_mixed_table(1500)), make_mixed_table(2000, 1)
    for coverage in (0.5, 0.9):
        lower, upper = model.predict_interval(table, coverage).T
        assert np.mean((lower <= y_true) & (y_true <= upper)) == pytest.approx(coverage, abs=0.05)
        assert ((lower < model.predict(table)) & (model.predict(table) < upper)).all()


@pytest.mark.parametrize("name", mark_learned_slow(CLASSIFIERS))
def test_sets_reach_nominal_coverage_and_contain_the_prediction(name):
    model, (table, _, y_true) = fit_named_estimator(name, *make_mixed_table(1500)), make_mixed_table(2000, 1)
    sets = model.predict_set(table)
    assert sets[model.classes_ == y_true[:, None]].mean() > 0.87
    assert sets.sum(axis=1).mean() < 2.5
    assert model.predict_set(table, 0.05)[model.classes_ == model.predict(table)[:, None]].all()


def test_intervals_widen_with_noise_and_neighbor_distance():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 2000)
    model = KNeighborsRegressor(25).fit(x[:, None], 10 + rng.normal(0, np.where(x > 0, 1, 0.1)))
    low_noise_width, high_noise_width, distant_width = np.diff(model.predict_interval([[-0.5], [0.5], [-5]]))[:, 0]
    assert high_noise_width > 3 * low_noise_width
    assert distant_width > 3 * low_noise_width


def test_too_few_calibration_rows_warn_and_give_unbounded_results():
    X = np.arange(8.0)[:, None]
    with pytest.warns(UserWarning, match="Too few rows for 90% coverage: it takes 9 rows .* there are 8"):
        assert KNeighborsRegressor(2).fit(X, X[:, 0]).predict_interval([[3]]).tolist() == [[-np.inf, np.inf]]
    with pytest.warns(UserWarning, match="Too few rows"):
        assert KNeighborsClassifier(2).fit(X, X[:, 0] > 3).predict_set([[0]]).all()
    assert np.isfinite(KNeighborsRegressor(2).fit(X, X[:, 0]).predict_interval([[3]], 0.8)).all()


def test_constant_target_gives_zero_width_intervals():
    model = KNeighborsRegressor().fit(np.ones((30, 1)), np.full(30, 7.0))
    assert model.predict_interval([[1]]).tolist() == [[7, 7]]


@pytest.mark.parametrize("coverage", [0, 1, 90, "0.9", float("nan")])
def test_coverage_must_be_between_0_and_1(coverage):
    with pytest.raises(NearkinError, match="between 0 and 1"):
        KNeighborsRegressor(1).fit([[0], [1]], [0, 1]).predict_interval([[0]], coverage)


@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS))
def test_intervals_cover_with_missing_values_unseen_in_training(name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 2))
    y = X.sum(axis=1) + rng.normal(0, 0.1, 1500)
    model = REGRESSORS[name]().fit(X[:500], y[:500])
    for nan_offsets in ([np.nan, 0], [np.nan, np.nan]):
        lower, upper = model.predict_interval(X[500:] + nan_offsets).T
        assert np.mean((lower < y[500:]) & (y[500:] < upper)) > 0.85


def test_nonnegative_target_has_a_nonnegative_lower_bound():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 1)), rng.lognormal(size=300)
    assert KNeighborsRegressor().fit(X, y).predict_interval([[0], [50]])[:, 0].min() == 0
    assert KNeighborsRegressor().fit(X, y - 0.5).predict_interval([[50]])[0, 0] < -0.5

"""Tables with many classes, and with many columns."""

import numpy as np
import pytest
from scipy.stats import chi2, chi2_contingency, false_discovery_control, norm

from nearkin import NearkinClassifier, NearkinError, NearkinRegressor, load
from nearkin._methods.learned.gam import fitting as gam_fitting
from nearkin._methods.learned.metric.principal_axes import MAX_EXACT_DIMENSIONS, PrincipalAxes
from nearkin._methods.learned.selection import screening
from nearkin._runtime.blas_threads import limit_blas_threads

WIDE_COLUMN_COUNT = 2100


@pytest.mark.slow
def test_float32_for_many_classes_keeps_the_brier_score(monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.integers(40, size=2000)
    X = rng.normal(size=(40, 4))[y] * 2 + rng.normal(size=(2000, 4))

    def compute_brier_score():
        model = NearkinClassifier(weights="positive").fit(X[:700], y[:700])
        return ((model.predict_proba(X[700:]) - np.eye(40)[y[700:]]) ** 2).sum(axis=1).mean()

    float32_score = compute_brier_score()
    monkeypatch.setattr(gam_fitting, "MIN_FLOAT32_CLASSES", 1000)
    assert float32_score == pytest.approx(compute_brier_score(), rel=0.01)


def test_wide_table_selects_informative_columns_and_round_trips(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, WIDE_COLUMN_COUNT))
    y = 2 * X[:, 7] + 1.5 * X[:, 2050] ** 2 + 0.3 * rng.normal(size=500)
    X[rng.random(X.shape) < 0.01] = np.nan
    model = NearkinRegressor(weights="positive").fit(X[:200], y[:200])
    assert model.score(X[200:], y[200:]) > 0.75
    assert set(np.argsort(model.feature_importances_)[-2:]) == {7, 2050}
    model.save(tmp_path / "wide.nearkin")
    assert np.array_equal(load(tmp_path / "wide.nearkin").predict(X[200:]), model.predict(X[200:]))


@pytest.mark.slow
def test_screening_does_not_make_noise_look_predictable():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(400, WIDE_COLUMN_COUNT)), np.arange(400) % 2
    model = NearkinClassifier().fit(X[:100], y[:100])
    assert model.summary()["error"]["brier"] > 0.47  # Predicting 0.5 for both classes scores 0.5.
    assert np.abs(model.predict_proba(X[100:]) - 0.5).mean() < 0.1


def test_comparables_reject_a_table_that_needs_screening():
    with pytest.raises(NearkinError, match="at most 2,000 columns"):
        NearkinRegressor(comparables=3).fit(np.random.default_rng(0).random((6, WIDE_COLUMN_COUNT)), np.arange(6.0))


def test_category_screening_matches_pearson_chi_squared():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    levels = np.where(rng.random(300) < 0.15, labels, rng.integers(5, size=300))
    counts = np.histogram2d(levels, labels, bins=(5, 3))[0]
    chi2_result = chi2_contingency(counts)
    ranks, bins = screening._compute_ranks_and_bins(1.0 * levels[:, None], [True])
    actual = screening._compute_association_z_scores(
        ranks, bins, screening._compute_standardized_residuals(np.eye(3)[labels])
    )
    assert actual == pytest.approx(norm.isf(chi2.sf(chi2_result.statistic, chi2_result.dof)), abs=0.05)


def test_selection_matches_benjamini_hochberg():
    scores = np.random.default_rng(0).normal(size=3000) + 3.0 * (np.arange(3000) < 200)
    adjusted = false_discovery_control(np.minimum(2 * norm.sf(scores), 1))
    assert np.array_equal(screening._select_by_fdr(scores), adjusted <= screening.FALSE_DISCOVERY_RATE)
    # The step-up procedure itself, as a reference that does not call SciPy's implementation.
    p_values, ranks = 2 * norm.sf(scores), np.arange(1, len(scores) + 1)
    sorted_p_values = np.sort(p_values)
    threshold = sorted_p_values[sorted_p_values <= screening.FALSE_DISCOVERY_RATE * ranks / len(scores)].max()
    assert np.array_equal(screening._select_by_fdr(scores), p_values <= threshold)


@limit_blas_threads()
def test_high_dimensional_principal_axes_match_svd():
    rng, dimension_count = np.random.default_rng(0), MAX_EXACT_DIMENSIONS + 50
    sample = rng.normal(size=(200, 5)) @ rng.normal(size=(5, dimension_count)) + rng.normal(size=(200, dimension_count))
    scales = rng.uniform(0, 2, dimension_count)
    exact = np.linalg.svd((sample - sample.mean(axis=0)) * scales, full_matrices=False)[2][:5]
    assert np.abs(exact[::-1] @ PrincipalAxes(sample).compute_top_components(5, scales)) == pytest.approx(
        np.eye(5), abs=1e-4
    )


def test_noise_columns_are_excluded():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (1500, 23))
    y = np.sin(2 * X[:, 0]) * (1 + X[:, 1] / 2) + X[:, 1] + X[:, 2] / 10 + rng.normal(0, 0.05, 1500)
    noisy, clean = (NearkinRegressor().fit(X[:500, :column_count], y[:500]) for column_count in (23, 3))
    assert (noisy.feature_importances_[:3] > 1e-4).all()  # The third column is detectable only in the residuals.
    assert (noisy.feature_importances_[3:] < 1e-20).sum() >= 17
    assert np.std(noisy.predict(X[500:]) - y[500:]) < 1.15 * np.std(clean.predict(X[500:, :3]) - y[500:])


@pytest.mark.slow
def test_purely_interacting_columns_are_not_excluded_as_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1200, 9))
    y = X[:, 0] + 4 * X[:, 1] * X[:, 2] + rng.normal(0, 0.1, 1200)
    assert NearkinRegressor().fit(X[:700], y[:700]).score(X[700:], y[700:]) > 0.9

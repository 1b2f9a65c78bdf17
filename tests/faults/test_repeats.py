"""A query that repeats a stored row's features, and one that does not, are each predicted and calibrated well."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from command import run_cli
from marks import mark_slow
from models import compute_coverage, compute_rmse

from nearkin import KNeighborsRegressor, NearkinClassifier, NearkinRegressor
from nearkin._store.duplicate_records import DuplicateRecordRule


@cache
def make_profiles(effect_size, noise):
    """Return 700 rows of 250 distinctive profiles, then queries that repeat those, and queries of new profiles."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(650, 4))
    means = features[:, 0] + effect_size * rng.normal(size=650)
    stored = rng.integers(250, size=700)
    return [
        (features[indices], means[indices] + noise * rng.normal(size=len(indices)))
        for indices in (stored, stored[:400], np.arange(250, 650))
    ]


@pytest.mark.parametrize("comparables", [None, mark_slow(5)])
@pytest.mark.parametrize(
    ("effect_size", "noise"), [(1, 0.2), mark_slow(0, 1)], ids=["repeats are informative", "repeats are noise"]
)
def test_repeated_and_new_queries_are_predicted_reported_and_covered(effect_size, noise, comparables):
    stored, repeated, new = make_profiles(effect_size, noise)
    model = NearkinRegressor(comparables=comparables).fit(*stored)
    reported = model.summary()["error_by_repeat"]
    for case, (queries, targets), irreducible_error in (
        ("repeated", repeated, noise),
        ("new", new, np.hypot(effect_size, noise)),
    ):
        error = compute_rmse(model.predict(queries), targets)
        assert error < 1.3 * irreducible_error
        assert reported[case]["rmse"] == pytest.approx(error, rel=0.2)
        assert 0.83 < compute_coverage(model, queries, targets) < 0.97


def test_exact_match_dominates_the_explanation():
    (X, y), (queries, _), _ = make_profiles(1, 0)
    model = NearkinClassifier().fit(X, y > 0)
    frame = model.explain(queries[:1]).to_frame()
    assert frame.filter(pl.col("distance") == 0)["weight"].sum() > 0.95
    assert (frame["weight"] * frame["adjusted_True"]).sum() == pytest.approx(model.predict_proba(queries[:1])[0, 1])
    assert model.predict_proba(queries).min() > 0


@pytest.mark.parametrize(
    "model", [mark_slow(NearkinRegressor()), KNeighborsRegressor("auto")], ids=["learned", "tuned"]
)
def test_duplicate_record_rule_changes_the_reported_error_but_not_predictions(model, monkeypatch):
    stored, repeated, new = make_profiles(1, 0)
    queries = np.vstack([repeated[0], new[0]])
    predictions_with_rule, rmse_with_rule = model.fit(*stored).predict(queries), model.summary()["error"]["rmse"]
    monkeypatch.setattr(DuplicateRecordRule, "from_feature_sets", lambda feature_sets: None)
    assert model.fit(*stored).predict(queries).tolist() == predictions_with_rule.tolist()
    assert model.summary()["error"]["rmse"] < rmse_with_rule


@pytest.mark.slow
def test_duplicating_the_table_does_not_degrade_predictions():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1400, 4))
    y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=1400)
    once, twice = (NearkinRegressor().fit(X[indices], y[indices]) for indices in (np.r_[:400], np.r_[:400, :400]))
    assert compute_rmse(twice.predict(X[400:]), y[400:]) < 1.03 * compute_rmse(once.predict(X[400:]), y[400:])
    assert once.summary()["error_by_repeat"] == {}


def test_cli_prints_errors_for_new_and_repeated_features(tmp_path):
    X, y = make_profiles(1, 0.2)[0]
    pl.DataFrame(X).with_columns(y=y).write_csv(tmp_path / "profiles.csv")
    output = run_cli("fit", tmp_path / "profiles.csv", "--target", "y", "-k", 3).out
    assert "for new features" in output
    assert "for a stored row's features" in output

"""Intervals adapt to each category's noise level, and the error is also reported for unseen entities."""

import numpy as np
import polars as pl
import pytest
from marks import mark_slow
from models import compute_coverage, compute_rmse

import nearkin
from nearkin import KNeighborsRegressor, NearkinRegressor


def make_heteroscedastic_data(row_count, seed, rare_noise):
    rng = np.random.default_rng(seed)
    x, category = rng.normal(size=row_count), rng.choice(["a", "b", "rare"], row_count, p=[0.5, 0.44, 0.06])
    table = pl.DataFrame({"x": x, "other": rng.normal(size=row_count), "kind": category})
    return table, 3 * x + rng.normal(size=row_count) * np.where(category == "rare", rare_noise, 1)


@pytest.mark.parametrize("rare_noise", [4, mark_slow(1), mark_slow(0.25)])
def test_each_category_is_covered_at_its_own_noise_level(rare_noise, tmp_path):
    NearkinRegressor().fit(*make_heteroscedastic_data(2000, 0, rare_noise)).save(tmp_path / "kinds.nearkin")
    model, (queries, targets) = nearkin.load(tmp_path / "kinds.nearkin"), make_heteroscedastic_data(6000, 1, rare_noise)
    is_rare = (queries["kind"] == "rare").to_numpy()
    for mask in is_rare, ~is_rare:
        assert 0.83 < compute_coverage(model, queries.filter(mask), targets[mask]) < 0.985
    assert bool(model.model_.calibration.scale.noise_effects) == (rare_noise != 1)


@pytest.mark.parametrize("estimator", [mark_slow(NearkinRegressor), KNeighborsRegressor])
def test_lower_bound_is_negative_only_for_a_signed_target(estimator):
    rng = np.random.default_rng(0)
    X, prices = rng.normal(size=(40, 2)), rng.lognormal(10, 1, 40)
    assert estimator().fit(X, prices).predict_interval(X + 0.1).min() == 0
    assert estimator().fit(X, prices - np.sort(prices)[2]).predict_interval(X + 0.1).min() < 0


def make_visits(first_id, effect_size, id_format):
    rng, patients = np.random.default_rng(first_id), np.repeat(np.arange(120), 5)
    traits = rng.normal(size=(120, 3))
    table = pl.DataFrame(traits[patients] + 0.02 * rng.normal(size=(600, 3)))
    targets = (traits[:, 0] + effect_size * rng.normal(size=120))[patients] + 0.1 * rng.normal(size=600)
    patient_ids = pl.Series([id_format(first_id + patient) for patient in patients.tolist()])
    return table.with_columns(patient_id=patient_ids), targets


@pytest.mark.parametrize(
    ("model", "id_format"),
    [
        mark_slow(NearkinRegressor(), "P{}".format),
        mark_slow(NearkinRegressor(), int),
        (KNeighborsRegressor(3, id="patient_id"), "P{}".format),
    ],
    ids=["category", "number", "id"],
)
def test_new_entity_error_is_reported(model, id_format):
    summary, (queries, targets) = model.fit(*make_visits(0, 1, id_format)).summary(), make_visits(1000, 1, id_format)
    assert summary["new_entity_error"]["column"] == "patient_id"
    assert summary["new_entity_error"]["error"]["rmse"] == pytest.approx(
        compute_rmse(model.predict(queries), targets), rel=0.3
    )
    assert any("group='patient_id'" in note for note in summary["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(("effect_size", "group"), [(0, None), (1, "patient_id")], ids=["no effect", "grouped"])
def test_entities_without_leakage_get_no_note(effect_size, group):
    summary = NearkinRegressor(group=group).fit(*make_visits(0, effect_size, "P{}".format)).summary()
    assert summary["new_entity_error"] is None
    assert not any("group=" in note for note in summary["notes"])

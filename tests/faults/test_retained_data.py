"""A model file contains nothing of rows that the model does not store, and no group key."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from marks import mark_slow
from models import compute_flag_rate, compute_rmse

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinError, NearkinRegressor


def make_employees(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    ages, firms = rng.uniform(20, 80, row_count), rng.integers(5, size=row_count)
    X = pd.DataFrame({"age": ages, "employer": [f"Firm{firm}" for firm in firms]})
    return X, 10 * ages + 100 * firms + rng.normal(0, 20, row_count)


def serialize_model(model, directory):
    model.save(directory / "model")
    return (directory / "model").read_bytes()


@pytest.mark.parametrize("key_type", [int, float, str])
def test_group_keys_are_hashed_and_match_in_any_type(key_type, tmp_path):
    X, y = make_employees()
    keys = 123456789 + 7919 * (np.arange(len(X)) // 4)
    content = serialize_model(KNeighborsRegressor(group="ssn").fit(X.assign(ssn=keys.astype(key_type)), y), tmp_path)
    assert not any(encoded in content for encoded in (b"123456789", keys[0].tobytes(), np.float64(keys[0]).tobytes()))
    model = nearkin.load(tmp_path / "model").add(X[:2].assign(age=50, ssn=[keys[0], 1]), y[:2])
    groups = model.model_.rows.groups
    assert np.flatnonzero(groups == groups[0]).tolist() == [0, 1, 2, 3, 200]
    assert len(np.unique(groups)) == 51


@pytest.mark.parametrize("reason", ["target", "weight", "time"])
@pytest.mark.parametrize("estimator_type", [KNeighborsRegressor, mark_slow(NearkinRegressor)])
def test_skipped_rows_leave_no_category_or_text(estimator_type, reason, tmp_path):
    contents = []
    for secret in "Aclinic", "Zhospice":
        X, y = make_employees(60)
        X = X.assign(day=np.arange(60.0), note=[f"desk {row % 7} floor {row % 3}" for row in range(60)])
        weights = np.ones(60)
        X.loc[[7, 8], ["employer", "note"]] = [[secret, f"{secret} visit"], [secret, f"{secret} stay"]]
        y[7:9] = np.nan if reason == "target" else y[7:9]
        weights[7:9] = reason != "weight"
        X.loc[[7, 8], "day"] = np.nan if reason == "time" else 7
        contents.append(serialize_model(estimator_type(time="day", text="note").fit(X, y, weights), tmp_path))
    assert contents[0] == contents[1]
    assert b"Firm4" in contents[0]


def test_skipped_added_rows_leave_no_category(tmp_path):
    X, y = make_employees()
    added = pd.DataFrame({"age": [30, 40], "employer": ["Clinic", "Garage"]})
    model = KNeighborsRegressor(1).fit(X, y).add(added, [np.nan, 5000])
    assert b"Clinic" not in serialize_model(model, tmp_path)
    assert nearkin.load(tmp_path / "model").predict(added[1:]) == [5000]


def test_skipped_rows_leave_no_category_in_a_sharded_model(tmp_path):
    X, y = make_employees()
    X.loc[7, "employer"], y[7] = "Clinic", np.nan
    model = nearkin.distributed.fit(KNeighborsRegressor(), dd.from_pandas(X.assign(y=y), npartitions=2), "y")
    model.save(tmp_path / "model")
    assert not any(b"Clinic" in path.read_bytes() for path in (tmp_path / "model").iterdir())
    assert nearkin.load(tmp_path / "model").predict(X) == pytest.approx(KNeighborsRegressor().fit(X, y).predict(X))


@pytest.mark.parametrize("estimator_type", [KNeighborsRegressor, KNeighborsClassifier, mark_slow(NearkinRegressor)])
def test_condense_keeps_only_the_labels_of_stored_rows(estimator_type, tmp_path):
    (X, y), (queries, expected) = make_employees(400), make_employees(500, seed=1)
    X.loc[:19, "employer"] = [f"Solo{row:02}" for row in range(20)]
    is_classifier = estimator_type is KNeighborsClassifier
    condensed = estimator_type().fit(X, X["age"] > 50 if is_classifier else y).condense(tolerance=0.3)
    content, stored_row_ids = serialize_model(condensed, tmp_path), condensed.model_.rows.row_ids
    stored_labels = set(X["employer"][stored_row_ids])
    assert {label for label in X["employer"] if label.encode() in content} == stored_labels < set(X["employer"])
    assert compute_flag_rate(condensed, queries) < 0.1  # Each common level keeps a row.
    if not is_classifier:
        assert compute_rmse(condensed.predict(queries), expected) < 1.2 * condensed.summary()["error"]["rmse"]


@pytest.mark.slow
def test_remove_keeps_a_condensed_model_and_its_error(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 3))
    y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.3 * rng.normal(size=3000) > 0
    condensed = NearkinClassifier().fit(X[:600], y[:600]).condense(tolerance=0.1)
    accuracy, rows = condensed.score(X[600:], y[600:]), condensed.model_.rows
    condensed.remove(rows.row_ids[:1]).save(tmp_path / "model")
    condensed = nearkin.load(tmp_path / "model")
    assert condensed.summary()["rows"] == len(rows) - 1
    assert condensed.score(X[600:], y[600:]) == pytest.approx(accuracy, abs=0.03)
    assert condensed.summary()["error"]["accuracy"] == pytest.approx(accuracy, abs=0.05)
    rows = condensed.model_.rows
    with pytest.raises(NearkinError, match="last row of class True"):
        condensed.remove(rows.row_ids[rows.targets == 1])

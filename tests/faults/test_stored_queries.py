"""A query that is a stored row is predicted out of sample, like a new row."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from command import run_cli
from data import EXAMPLES
from marks import mark_learned_slow, mark_slow
from models import CLASSIFIERS, ESTIMATORS, compute_rmse, get_fitted_model, make_mixed_table, predict_outputs
from sklearn.datasets import load_digits

import nearkin
from nearkin import KNeighborsRegressor, NearkinRegressor
from nearkin._methods.learned import fit_context


def make_shop_data(row_count, seed):
    """Return data with so many `shop` levels that an additive model nearly memorizes its training targets."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(size=1000)
    shop, x = rng.integers(1000, size=row_count), rng.normal(size=row_count)
    X = pl.DataFrame({"shop": [f"s{level}" for level in shop], "x": x})
    return X, effects[shop] + x + rng.normal(size=row_count)


def test_classic_stored_prediction_equals_leave_one_out():
    rng = np.random.default_rng(0)
    X, y = rng.integers(4, size=(40, 2)), rng.normal(size=40)
    train_masks = [np.arange(40) != row for row in range(40)]
    expected = [KNeighborsRegressor(3).fit(X[mask], y[mask]).predict(X[~mask])[0] for mask in train_masks]
    assert KNeighborsRegressor(3).fit(X, y).predict(None) == pytest.approx(expected)


@pytest.mark.slow
def test_learned_stored_prediction_has_out_of_sample_error(tmp_path):
    (X, y), (queries, y_true) = make_shop_data(2500, 1), make_shop_data(5000, 2)
    NearkinRegressor().fit(X, y).save(tmp_path / "model")
    model = nearkin.load(tmp_path / "model")
    assert compute_rmse(model.predict(None), y) == pytest.approx(compute_rmse(model.predict(queries), y_true), rel=0.05)
    assert compute_rmse(model.predict(X), y) < 0.8 * compute_rmse(model.predict(None), y)
    lower, upper = model.predict_interval(None).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("model", [mark_slow(NearkinRegressor(group="house")), KNeighborsRegressor(2, group="house")])
def test_stored_prediction_excludes_the_whole_group(model):
    rng = np.random.default_rng(0)
    house = np.repeat(np.arange(200), 3)
    X = pl.DataFrame({"house": house, "x": rng.normal(size=200)[house]})
    y = rng.normal(size=200)[house] + 0.1 * rng.normal(size=600)
    assert compute_rmse(model.fit(X, y).predict(None), y) > 0.9 * y.std()


@pytest.mark.parametrize("name", mark_learned_slow(ESTIMATORS, keep="learned regressor"))
def test_every_query_method_accepts_none(name):
    model = get_fitted_model(name)
    out_of_sample = model.predict_proba(None) if name in CLASSIFIERS else model.predict(None)[:, None]
    uncertainty = model.predict_set(None) if name in CLASSIFIERS else model.predict_interval(None)
    assert len(out_of_sample) == len(uncertainty) == len(model.predict(None)) == len(model.flags(None)) == 400
    frame = model.explain(None).to_frame(by_column=False)
    assert not (frame["row"] == frame["query"]).any()
    adjusted = frame.select(pl.col("^adjusted.*$")).to_numpy() * frame["weight"].to_numpy()[:, None]
    sums = np.column_stack([np.bincount(frame["query"], output_column) for output_column in adjusted.T])
    assert sums == pytest.approx(out_of_sample, abs=1e-6)
    assert (predict_outputs(model, make_mixed_table(400)[0]) != out_of_sample).any()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_flags_identify_stored_rows(name):
    model, (table, targets, labels) = get_fitted_model(name), make_mixed_table(400)
    table = table.with_columns(target=labels if name in CLASSIFIERS else targets)[:3]
    assert "holds this row (row 0)" in model.flags(table)[0][-1]
    assert not any("holds" in flag for flags in model.flags(make_mixed_table(50, 1)[0]) for flag in flags)


@pytest.fixture(scope="module")
def homes_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("homes")
    table = pl.read_csv(EXAMPLES / "sacramento.csv").with_row_index("lot")
    table.write_csv(directory / "homes.csv")
    assert (
        run_cli("fit", directory / "homes.csv", "--target", "price", "--id", "lot", "-o", directory / "model").status
        == 0
    )
    return directory, table


def predict_with_command(directory, table, *options):
    outcome = run_cli("predict", directory / "model", "-", *options, stdin=table.write_csv().encode())
    return np.array([float(row["prediction"]) for row in outcome.rows]), outcome


@pytest.mark.slow
def test_cli_detects_stored_rows_by_target_or_id(homes_files):
    directory, table = homes_files
    model = nearkin.load(directory / "model")
    for queries in table, table.drop("lot"), table.drop("price"):
        actual, outcome = predict_with_command(directory, queries)
        assert compute_rmse(actual, table["price"].to_numpy()) == pytest.approx(
            model.summary()["error"]["rmse"], rel=0.02
        )
        assert "holds 932 rows" in outcome.err
    assert predict_with_command(directory, table[5:9])[0] == pytest.approx(model.predict(None)[5:9])


@pytest.mark.slow
def test_cli_predicts_other_rows_with_equal_features_as_new(homes_files):
    directory, table = homes_files
    expected = nearkin.load(directory / "model").predict(table[:20])
    resold = table[:20].with_columns(pl.col("price") + 1, pl.col("lot") + 5000)
    for queries, options, is_flagged in (resold, [], False), (table[:20], ["--in-sample"], True):
        actual, outcome = predict_with_command(directory, queries, *options)
        assert actual == pytest.approx(expected)
        assert "The model holds" not in outcome.err
        assert ("holds this row" in outcome.rows[0]["flags"]) == is_flagged
    assert "Add the column 'lot'" in predict_with_command(directory, table[:20].drop("lot", "price"))[1].err


@pytest.mark.slow
def test_modified_stored_row_is_not_its_own_neighbor(homes_files):
    directory, table = homes_files
    arguments = "explain", directory / "model", directory / "homes.csv", "--row", 40, "--json"
    original, changed = run_cli(*arguments).json, run_cli(*arguments, "--set", f"sqft={table['sqft'][40] + 300}").json
    assert changed["values"] == original["values"] | {"sqft": table["sqft"][40] + 300}
    assert 1 < changed["prediction"] / original["prediction"] < 1.4
    assert 40 not in [neighbor["row"] for neighbor in original["neighbours"] + changed["neighbours"]]
    assert run_cli(*arguments, "--in-sample").json["neighbours"][0]["row"] == 40
    assert "does not use" in run_cli(*arguments, "--set", "lot=3").error


def test_format_1_model_is_cross_fitted_on_demand(tmp_path):
    released_directory = Path(__file__).parents[1] / "persistence/released/format-1"
    shutil.copy(released_directory / "learned-regressor.nearkin", tmp_path / "model")
    model = nearkin.load(tmp_path / "model")
    assert compute_rmse(model.predict(None), make_mixed_table(80)[1]) == pytest.approx(
        model.summary()["error"]["rmse"], rel=0.15
    )
    assert model.model_.cross_fit is not None


@pytest.mark.slow
def test_overfitted_metric_does_not_bias_stored_predictions(monkeypatch):
    X, y = load_digits(return_X_y=True)

    def compute_stored_rmse():
        return compute_rmse(nearkin.NearkinClassifier().fit(X[:900], y[:900]).predict_proba(None), np.eye(10)[y[:900]])

    all_splits_rmse = compute_stored_rmse()
    monkeypatch.setattr(fit_context, "MIN_VALIDATION_ROWS", 100)  # One split suffices, as in a large table.
    assert compute_stored_rmse() > 0.9 * all_splits_rmse

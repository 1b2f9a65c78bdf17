"""Unknown query values are imputed from similar rows, unless missingness was informative in training."""

from functools import cache, partial

import numpy as np
import polars as pl
import pytest
from command import run_cli
from marks import mark_learned_slow, mark_slow
from models import compute_coverage, compute_rmse

import nearkin
from nearkin import Filter, KNeighborsRegressor, NearkinClassifier, NearkinError, NearkinRegressor

REGRESSORS = {
    "learned": NearkinRegressor,
    "comparables": partial(NearkinRegressor, comparables=5),
    "classic": partial(KNeighborsRegressor, 10, scale="standard"),
}


def make_homes(row_count, seed):
    """`rooms` is a noisy proxy of `area`, and `postcode` is an arbitrary number for each cell of a 4 x 4 grid."""
    rng = np.random.default_rng(seed)
    area, (north, east) = rng.lognormal(4.5, 0.4, row_count), rng.random((2, row_count))
    grid_cells = (4 * north).astype(int) * 4 + (4 * east).astype(int)
    table = pl.DataFrame(
        {
            "area": area,
            "rooms": area / 20 * rng.lognormal(0, 0.15, row_count),
            "postcode": 9000 + np.random.default_rng(0).permutation(16)[grid_cells],
            "lat": 47 + north,
            "lon": -122 + east,
        }
    )
    return table, 2 * area + 150 * north + 100 * east + rng.normal(0, 8, row_count)


@cache
def fit_homes(name, dropped=()):
    table, prices = make_homes(800, 0)
    return REGRESSORS[name](location=None if "lat" in dropped else ("lat", "lon")).fit(table.drop(dropped), prices)


def blank_columns(table, *names):
    return table.with_columns(pl.lit(None, table.schema[name]).alias(name) for name in names)


@pytest.mark.parametrize("columns", [("area",), mark_slow(("lat", "lon")), mark_slow(("area", "rooms"))], ids="+".join)
@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS, keep="learned"))
def test_empty_columns_are_about_as_accurate_as_fitting_without_them(name, columns):
    queries, prices = make_homes(600, 1)
    model, blanked = fit_homes(name), blank_columns(queries, *columns)
    reduced_error = compute_rmse(fit_homes(name, columns).predict(queries.drop(columns)), prices)
    assert compute_rmse(model.predict(blanked), prices) < 1.1 * reduced_error
    assert 0.85 < compute_coverage(model, blanked, prices) < 0.98


@pytest.mark.slow
def test_missing_trajectory_value_is_imputed_from_adjacent_rows():
    rng = np.random.default_rng(0)
    tracks, steps = np.divmod(rng.permutation(1500), 30)
    speed = np.sin(steps / 5 + rng.uniform(0, 7, 50)[tracks])
    X = np.column_stack([speed, rng.random((50, 2))[tracks], steps])
    y = 5 * speed + X[:, 1] + X[:, 2] + steps / 30 + 0.1 * rng.normal(size=1500)
    model = NearkinRegressor().fit(X[:1200], y[:1200])
    assert compute_rmse(model.predict(X[1200:] + np.array([np.nan, 0, 0, 0])), y[1200:]) < 0.7 * y.std()


def test_empty_redundant_column_barely_widens_the_interval():
    queries, model = make_homes(300, 1)[0], fit_homes("learned")
    complete_width, blanked_width = (
        np.diff(model.predict_interval(table)).mean() for table in (queries, blank_columns(queries, "postcode"))
    )
    assert blanked_width < 1.1 * complete_width


@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS, keep="learned"))
def test_explanation_reports_imputed_values_and_sums_to_the_prediction(name):
    complete, model = make_homes(2, 1)[0], fit_homes(name)
    queries = pl.concat([blank_columns(complete[:1], "area"), complete[1:]])
    explanation = model.explain(queries)
    sums = (
        explanation.to_frame()
        .group_by("query", maintain_order=True)
        .agg(total=(pl.col("weight") * pl.col("adjusted")).sum())
    )
    assert sums["total"].to_numpy() == pytest.approx(model.predict(queries))
    incomplete_query, complete_query = explanation.to_dict()["queries"]
    assert incomplete_query["values"]["area"] is None
    assert incomplete_query["assumed"]["area"] == pytest.approx(20 * complete["rooms"][0], rel=0.25)
    assert "assumed to be as in similar rows: area" in incomplete_query["flags"][0]
    assert complete_query["assumed"] == {}
    assert "\n  assumed " in str(model.explain(queries[:1]))


def test_prediction_is_independent_of_batch_and_serialization(tmp_path):
    queries, model = make_homes(40, 1)[0], fit_homes("learned")
    is_observed = np.random.default_rng(0).random(queries.shape) > 0.3
    queries = queries.select(
        pl.when(pl.Series(mask)).then(name).alias(name)
        for name, mask in zip(queries.columns, is_observed.T, strict=True)
    )
    model.save(tmp_path / "homes.nearkin")
    loaded = nearkin.load(tmp_path / "homes.nearkin")
    single_row_intervals = np.vstack(
        [loaded.predict_interval(queries[index : index + 1]) for index in range(len(queries))]
    )
    np.testing.assert_allclose(single_row_intervals, model.predict_interval(queries), rtol=1e-6)


def test_filter_never_compares_an_imputed_value():
    query = blank_columns(make_homes(1, 1)[0], "postcode")
    assert np.isnan(fit_homes("learned").predict(query, among=Filter(same=["postcode"]))).all()


def test_evaluate_measures_the_error_with_empty_columns(tmp_path):
    (queries, prices), model = make_homes(600, 1), fit_homes("learned")
    reported = model.evaluate(empty="area").to_dict()["scores"]["rmse"]["value"]
    assert reported == pytest.approx(compute_rmse(model.predict(blank_columns(queries, "area")), prices), rel=0.15)
    model.save(tmp_path / "homes.nearkin")
    assert "predicted with 'area' empty" in run_cli("evaluate", tmp_path / "homes.nearkin", "--empty", "area").out
    with pytest.raises(NearkinError, match="Did you mean 'area'"):
        model.evaluate(empty=["aera"])


def make_customers(row_count, seed):
    rng = np.random.default_rng(seed)
    tenure = rng.normal(size=row_count)
    is_monthly = tenure + rng.normal(size=row_count) < 0
    table = pl.DataFrame({"tenure": tenure, "contract": np.where(is_monthly, "monthly", "yearly")})
    return table, rng.random(row_count) < np.where(is_monthly, 0.7, 0.01)


@pytest.mark.parametrize("contract", [None, mark_slow("weekly")], ids=["empty", "unseen"])
def test_unknown_category_preserves_mean_probability_and_coverage(contract):
    model, (queries, labels) = NearkinClassifier().fit(*make_customers(1000, 0)), make_customers(2000, 1)
    queries = queries.with_columns(contract=pl.lit(contract, pl.String))
    assert model.predict_proba(queries)[:, 1].mean() == pytest.approx(labels.mean(), rel=0.1)
    assert model.predict_set(queries)[np.arange(len(labels)), labels.astype(int)].mean() > 0.87


def make_missing_data(row_count, seed, missing_rate, effect):
    rng = np.random.default_rng(seed)
    proxy, is_missing = rng.normal(size=row_count), rng.random(row_count) < missing_rate
    value = proxy + 0.2 * rng.normal(size=row_count)
    targets = np.where(is_missing & bool(effect), effect, 3 * value) + 0.3 * rng.normal(size=row_count)
    return np.column_stack([np.where(is_missing, np.nan, value), proxy]), targets


def test_informative_missingness_is_not_imputed():
    model = NearkinRegressor().fit(*make_missing_data(800, 0, missing_rate=0.15, effect=10))
    queries, targets = make_missing_data(300, 1, missing_rate=1, effect=10)
    assert np.median(np.abs(model.predict(queries) - targets)) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("missing_rate", [0.003, 0.03])
def test_rare_random_missingness_is_imputed(missing_rate):
    model = NearkinRegressor().fit(*make_missing_data(800, 0, missing_rate, effect=0))
    queries, targets = make_missing_data(300, 1, missing_rate=1, effect=0)
    assert compute_rmse(model.predict(queries), targets) < 1.15 * np.hypot(0.6, 0.3)


@pytest.mark.slow
def test_structural_missingness_applies_only_to_similar_rows():
    rng = np.random.default_rng(0)
    has_garage, size = rng.random(1000) < 0.7, rng.normal(size=1000)
    garage_area = np.where(has_garage, 5 + size + 0.2 * rng.normal(size=1000), np.nan)
    X = np.column_stack([garage_area, has_garage, size])
    y = 3 * np.nan_to_num(garage_area) + 0.3 * rng.normal(size=1000)
    model = NearkinRegressor().fit(X[:700], y[:700])
    assert compute_rmse(model.predict(X[700:] + np.array([np.nan, 0, 0])), y[700:]) < 0.9


@pytest.mark.slow
def test_empty_cell_means_absence_unless_most_of_the_row_is_empty():
    rng = np.random.default_rng(0)
    has_garage, others = rng.random(1000) < 0.7, rng.normal(size=(1000, 5))
    X = np.column_stack([np.where(has_garage, rng.normal(5, 0.2, 1000), np.nan), others])
    model = NearkinRegressor().fit(X, 10 * has_garage + others[:, 0] + 0.3 * rng.normal(size=1000))
    queries = np.tile(np.column_stack([np.full(50, np.nan), rng.normal(size=(50, 5))]), (2, 1, 1))
    queries[0, :, 5:], queries[1, :, 2:] = np.nan, np.nan
    garage_values = [(model.predict(rows) - rows[:, 1]).mean() for rows in queries]
    assert garage_values == pytest.approx([0, 7], abs=1.5)


@pytest.mark.slow
@pytest.mark.parametrize("title", ["zzzz yyyy", "???"])
def test_text_without_a_known_term_is_unknown(title):
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghijklm"), (20, 6))])
    word_indices, x = rng.integers(20, size=(700, 2)), rng.normal(size=700)
    y = 3 * rng.normal(size=20)[word_indices].sum(axis=1) + x + 0.3 * rng.normal(size=700)
    table = pl.DataFrame({"title": list(map(" ".join, words[word_indices])), "x": x})
    model = NearkinRegressor(text=["title"]).fit(table[:400], y[:400])
    queries = table[400:].with_columns(title=pl.lit(title))
    assert compute_coverage(model, queries, y[400:]) > 0.8
    assert "similar rows: title" in model.flags(queries[:1])[0][0]
    assert not any("similar rows" in flag for flags in model.flags(table[400:]) for flag in flags)


def test_scattered_empty_cells_give_the_same_predictions_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(340, 5)) + rng.normal(size=(340, 1))
    queries = np.where(rng.random((40, 5)) < 0.3, np.nan, X[300:])
    serial, parallel = (KNeighborsRegressor(5, n_jobs=n_jobs).fit(X[:300], X[:300].sum(axis=1)) for n_jobs in (1, 2))
    expected = np.vstack([serial.predict_interval(query[None]) for query in queries])
    np.testing.assert_array_equal(parallel.predict_interval(queries), expected)

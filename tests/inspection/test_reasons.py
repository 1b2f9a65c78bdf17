"""Reasons, against Shapley values computed by brute force and against known generating functions."""

from itertools import product
from math import comb

import numpy as np
import polars as pl
import pytest
from models import ESTIMATORS, get_fitted_model, make_mixed_table, make_step_table, predict_outputs

from nearkin import Filter, KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinError, NearkinRegressor
from nearkin._inspection import shapley


def get_contributions(reasons, names):
    """Return the contributions in the table `reasons` as an array of shape (n_queries, len(names))."""
    return reasons.pivot("column", index="query", values="contribution").select(names).to_numpy()


def compute_exact_shapley_values(predict, queries, background):
    """Enumerate every coalition of columns, and average each one's predictions over all the `background` rows."""
    pairs, names = queries.join(background, how="cross", maintain_order="left"), queries.columns
    values = np.zeros((len(queries), len(names)))
    for coalition in product([False, True], repeat=len(names)):
        table = pairs.select(
            **{name: name if is_member else f"{name}_right" for name, is_member in zip(names, coalition, strict=True)}
        )
        worth = predict(table).reshape(len(queries), -1).mean(axis=1)
        for index, is_member in enumerate(coalition):
            weight = 1 / (len(names) * comb(len(names) - 1, sum(coalition) - is_member))
            values[:, index] += (weight if is_member else -weight) * worth
    return values


def compute_relative_error(estimates, expected):
    return np.linalg.norm(estimates - expected) / np.linalg.norm(expected)


def assert_additive(reasons, predictions):
    totals = reasons.group_by("query", maintain_order=True).agg(pl.sum("contribution") + pl.first("average"))
    np.testing.assert_allclose(totals["contribution"], predictions, atol=1e-9)


@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsRegressor(15, scale="standard"),
        KNeighborsClassifier(15, scale="standard"),
        pytest.param(NearkinRegressor(), marks=pytest.mark.slow),
        pytest.param(NearkinClassifier(), marks=pytest.mark.slow),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_contributions_are_near_exact_shapley_values_and_beat_one_column_at_a_time(estimator):
    table, targets = make_step_table(600)
    is_classifier = hasattr(estimator, "predict_proba")
    model = estimator.fit(table, targets > 13 if is_classifier else targets)
    queries = make_step_table(15, seed=1)[0]

    def predict(rows):
        return predict_outputs(model, rows)[:, -1]

    expected = compute_exact_shapley_values(predict, queries, table[::4])
    typical_values = {name: table[name].median() for name in "abcd"} | {"kind": table["kind"].mode().min()}
    baseline = np.column_stack(
        [
            predict(queries) - predict(queries.with_columns(pl.lit(value).alias(name)))
            for name, value in typical_values.items()
        ]
    )
    error = compute_relative_error(get_contributions(model.reasons(queries, None), table.columns), expected)
    assert error < min(0.3, compute_relative_error(baseline, expected) / 2)


def test_contributions_match_a_generating_function_with_a_pure_interaction():
    rng = np.random.default_rng(0)
    table, queries = (pl.DataFrame(rng.uniform(-1, 1, (count, 4)), list("abcd")) for count in (8000, 100))
    model = KNeighborsRegressor(10, feature_weights={"d": 0}).fit(table, table["a"] + 4 * table["b"] * table["c"])
    a, b, c, _ = queries.to_numpy().T
    contributions = get_contributions(model.reasons(queries, None), table.columns)
    assert compute_relative_error(contributions[:, :3], np.column_stack([a, 2 * b * c, 2 * b * c])) < 0.25
    assert not contributions[:, 3].any()


def test_a_unanimous_vote_over_many_columns_is_attributed_to_the_informative_ones():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3 == 0
    table = np.c_[np.zeros((300, 5)), rng.normal(size=(300, 30))]
    table[:, 15:] += 4 * labels[:, None]
    model = KNeighborsClassifier(5).fit(pl.DataFrame(table), labels)
    contributions = get_contributions(model.reasons(pl.DataFrame(table[:1]), None), pl.DataFrame(table).columns)[0]
    assert not contributions[:5].any()
    assert contributions[15:].sum() == pytest.approx(2 / 3, abs=0.03)


@pytest.mark.parametrize(
    "estimator", [KNeighborsClassifier(9, scale="standard"), pytest.param(NearkinClassifier(), marks=pytest.mark.slow)]
)
def test_a_value_that_the_neighbors_share_is_the_first_reason(estimator):
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"minutes": rng.normal(180, 50, 1500), "calls": rng.poisson(1.8, 1500)})
    model = estimator.fit(table, np.where(rng.random(1500) < np.where(table["calls"] > 3, 0.8, 0.05), "left", "stayed"))
    query = {"minutes": [180.0], "calls": [5]}
    assert model.explain(query).to_frame().sort("distance")["value_calls"][:3].min() > 3
    (reason,) = model.reasons(query, 1).to_dicts()
    assert (reason["column"], reason["value"], reason["class"]) == ("calls", "5", "left")
    assert reason["contribution"] > 0.4
    assert model.reasons(query, 1, label="stayed")["contribution"][0] == pytest.approx(-reason["contribution"])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "classic" in name else pytest.mark.slow) for name in ESTIMATORS]
)
def test_contributions_add_up_and_do_not_depend_on_the_batch(name, monkeypatch):
    model, queries = get_fitted_model(name), make_mixed_table(30, seed=1, missing_fraction=0.2)[0]
    reasons = model.reasons(queries, None)
    assert set(reasons["column"]) == {"size", "colour", "grade", "garden", "sold", "hour", "location"}
    assert reasons["value"].null_count() == sum(queries.null_count().row(0))
    assert_additive(reasons, predict_outputs(model, queries).max(axis=1))
    assert (reasons.select(pl.col("contribution").abs().diff().over("query")).to_series().drop_nulls() <= 0).all()
    assert model.reasons(queries, 2).equals(reasons.filter(pl.col("rank") <= 2))
    names = reasons["column"].unique().to_list()
    monkeypatch.setattr(shapley, "MAX_BATCH_VALUES", 1000)
    reversed_contributions = get_contributions(model.reasons(queries[20::-1], None), names)
    np.testing.assert_allclose(reversed_contributions, get_contributions(reasons, names)[20::-1], atol=1e-9)


def test_results_do_not_depend_on_the_order_of_the_stored_rows():
    table, targets = make_step_table(300)
    first, second = (
        KNeighborsRegressor(7, scale="range").fit(table[::step], targets[::step]).reasons(table[:9], None)
        for step in (1, -1)
    )
    np.testing.assert_allclose(first["contribution"], second["contribution"], atol=1e-9)


@pytest.mark.parametrize(
    "estimator", [KNeighborsRegressor(1), pytest.param(NearkinRegressor(comparables=3), marks=pytest.mark.slow)]
)
def test_stored_rows_are_explained_out_of_sample(estimator):
    table, targets = make_step_table(200)
    model = estimator.fit(table, targets)
    reasons = model.reasons(None, None)
    assert_additive(reasons, model.predict(None))
    assert reasons["average"][0] == pytest.approx(targets.mean(), abs=0.3)


def test_a_filter_is_one_more_reason_and_a_row_without_a_prediction_has_none():
    model = KNeighborsRegressor(2).fit({"area": [50, 60, 80, 120]}, [100, 120, 160, 240])
    reasons = model.reasons({"area": [100, 58]}, among=Filter(within={"area": 5}))
    assert reasons.rows() == [(1, 1, "area", "58", -20.0, 130.0), (1, 2, "(filter)", None, 10.0, 130.0)]


def test_a_row_before_every_stored_time_has_no_reasons():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"day": np.arange(200.0), "size": rng.random(200)})
    model = KNeighborsRegressor(3, time="day", scale="standard").fit(table, table["day"] + 20 * table["size"])
    queries = pl.DataFrame({"day": [-1.0, 205.0, None, 1.0], "size": [0.5] * 4})
    reasons = model.reasons(queries)
    assert reasons.filter(rank=1).select("query", "column").rows() == [(1, "day"), (3, "day")]
    assert_additive(reasons, model.predict(queries)[[1, 3]])


def test_a_text_or_a_vector_is_one_reason():
    rng = np.random.default_rng(0)
    is_damaged, vectors = rng.random(300) < 0.3, rng.normal(size=(300, 3))
    words = ["roof", "garden", "kitchen", "garage", "view", "cellar", "porch"]
    notes = [" ".join([*rng.choice(words, 3), "flood damage" if damaged else "newly built"]) for damaged in is_damaged]
    table = pl.DataFrame({"notes": notes, "photo": 0.05 * vectors})
    model = KNeighborsRegressor(5, text="notes").fit(table, 100 - 50.0 * is_damaged)
    query = pl.DataFrame({"notes": ["flood damage in the attic"], "photo": np.zeros((1, 3))})
    reasons = model.reasons(query, 5)
    assert reasons.select("column", "value").rows() == [("notes", "flood damage in the attic"), ("photo", "[0, ...]")]
    assert reasons["contribution"][0] == pytest.approx(model.predict(query)[0] - (100 - 50 * is_damaged.mean()), abs=3)


def test_class_weights_do_not_change_which_class_is_rarer():
    model = KNeighborsClassifier(3, class_weight={"b": 10}).fit({"x": range(20)}, ["b"] * 5 + ["a"] * 15)
    assert model.reasons({"x": [1]})["class"].to_list() == ["b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n": 0}, "n must be a positive integer"), ({"n": 1.5}, "got 1.5"), ({"label": "cheep"}, "Did you mean 'cheap'")],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(NearkinError, match=message):
        get_fitted_model("classic classifier").reasons(None, **options)

"""What-ifs: a comparables model keeps its rows and weights, and other models predict the changed row."""

import numpy as np
import polars as pl
import pytest
from command import run_cli
from models import get_fitted_model, make_mixed_table
from sales import get_sales_model, make_sales, make_subject

from nearkin import Filter, NearkinClassifier, NearkinError, NearkinRegressor
from nearkin._core.stored_queries import StoredQueries
from nearkin._inspection.what_if import predict_changes


def explain_one(X, model=None, **options):
    (query,) = (model or get_sales_model()).explain(X, **options).to_dict()["queries"]
    return query


def get_weights(query):
    return {neighbor["row"]: neighbor["weight"] for neighbor in query["neighbours"]}


def get_predictions(explanation):
    return np.array([query["prediction"] for query in explanation.to_dict()["queries"]], float)


def sum_adjusted_targets(query):
    return sum(row["weight"] * (row["target"] + sum(row["adjustments"].values())) for row in query["neighbours"])


@pytest.mark.parametrize("unknown_values", [{}, {"baths": None}, {"zone": None, "sold": None}])
def test_what_if_keeps_rows_weights_and_assumed_values(unknown_values):
    subject = make_subject(**unknown_values)
    original, changed = explain_one(subject), explain_one(subject, changes={"sqft": 1900})
    assert get_weights(changed) == get_weights(original)
    assert changed["assumed"] == original["assumed"]
    assert changed["prediction"] == pytest.approx(sum_adjusted_targets(changed))
    assert changed["prediction"] - original["prediction"] == pytest.approx(100 * 400, rel=0.25)
    assert changed["what_if"]["changes"] == [{"name": "sqft", "from": 1500, "to": 1900}]
    assert changed["what_if"]["original_prediction"] == pytest.approx(original["prediction"])
    barely_changed = explain_one(subject, changes={"sqft": 1500.001})
    for key in ("prediction", "lower", "upper"):
        assert barely_changed[key] == pytest.approx(original[key], rel=1e-3)
    assert [row["distance"] for row in barely_changed["neighbours"]] == pytest.approx(
        [row["distance"] for row in original["neighbours"]], rel=1e-3
    )


def test_increasing_column_never_lowers_the_prediction():
    model, subjects = get_sales_model(), make_sales(40, seed=1)[15:].drop("price")
    subjects = subjects.with_columns(zone=pl.when(pl.col("beds") > 2).then("zone"))
    for column, values in {"sqft": [100, 900, 1500, 1501, 2400, 9000], "baths": [1, 2, 3, 4]}.items():
        predictions = np.array([get_predictions(model.explain(subjects, changes={column: value})) for value in values])
        assert (np.diff(predictions, axis=0) >= -1e-6).all()
        assert (predictions[-1] > predictions[0]).all()


def test_reselect_equals_the_prediction_of_the_changed_row():
    expected = explain_one(make_subject(sqft=2800))
    reselected = explain_one(make_subject(), changes={"sqft": 2800}, reselect=True)
    kept = explain_one(make_subject(), changes={"sqft": 2800})
    for key in ("prediction", "lower", "upper", "neighbours", "flags"):
        assert reselected[key] == expected[key]
    assert not reselected["what_if"]["keeps_comparables"]
    assert get_weights(kept).keys() != get_weights(expected).keys()
    assert kept["what_if"]["reselected_prediction"] == pytest.approx(expected["prediction"])
    assert kept["lower"] <= min(expected["lower"], kept["prediction"])
    assert kept["upper"] >= max(expected["upper"], kept["prediction"])


def test_change_without_an_adjustment_is_flagged():
    original, changed = explain_one(make_subject()), explain_one(make_subject(), changes={"beds": 5})
    assert changed["prediction"] == pytest.approx(original["prediction"])
    assert changed["flags"] == ["beds has no adjustment, so changing it does not move the prediction"]
    assert not explain_one(make_subject(), changes={"baths": 3})["flags"]


def test_unchanged_value_is_no_what_if():
    assert explain_one(make_subject(), changes={"sqft": 1500}) == explain_one(make_subject())
    assert explain_one(make_subject(), changes={}) == explain_one(make_subject())


def test_filling_in_and_clearing_a_value_keep_the_comparables():
    original = explain_one(make_subject(sqft=None))
    filled = explain_one(make_subject(sqft=None), changes={"sqft": 2000})
    assert "unknown values" in original["neighbours"][0]["adjustments"]
    assert "unknown values" not in filled["neighbours"][0]["adjustments"]
    assert (get_weights(filled), filled["assumed"]) == (get_weights(original), {})
    assert filled["prediction"] == pytest.approx(sum_adjusted_targets(filled))
    known, cleared = explain_one(make_subject()), explain_one(make_subject(), changes={"sqft": None})
    assert get_weights(cleared) == get_weights(known)
    assert cleared["assumed"] == original["assumed"]
    assert cleared["upper"] - cleared["lower"] > known["upper"] - known["lower"]


def test_no_comparable_is_later_than_a_changed_date():
    later = explain_one(make_subject(), changes={"sold": "2023-12-01"})
    assert get_weights(later) == get_weights(explain_one(make_subject()))
    earlier = explain_one(make_subject(), changes={"sold": "2022-04-01", "sqft": 2500})
    assert max(str(row["values"]["sold"]) for row in earlier["neighbours"]) < "2022-04-01"
    assert get_weights(earlier) == get_weights(explain_one(make_subject(sold="2022-04-01")))
    too_early = explain_one(make_subject(), changes={"sold": "2020-01-01", "sqft": 2500})
    assert too_early["prediction"] is None
    assert "no earlier rows" in " ".join(too_early["flags"])


def test_subject_without_comparables_gets_those_of_the_changed_row():
    changed = explain_one(make_subject(sold="2020-01-01"), changes={"sold": "2023-09-01"})
    assert changed["prediction"] == explain_one(make_subject())["prediction"]
    assert changed["what_if"]["original_prediction"] is None


def test_filter_applies_before_the_changes():
    struck_out = list(get_weights(explain_one(make_subject())))[:1]
    among = Filter(within={"sqft": 200}, exclude=struck_out)
    explanation = get_sales_model().explain(make_subject(), among=among, changes={"sqft": 3500})
    (changed,) = explanation.to_dict()["queries"]
    assert get_weights(changed) == get_weights(explain_one(make_subject(), among=among))
    assert changed["lower"] < changed["prediction"] < changed["upper"]
    assert changed["what_if"]["reselected_prediction"] is None
    assert "of this sqft (1500). The filter was applied before the changes." in " ".join(str(explanation).split())


def test_batch_of_what_ifs_equals_single_ones():
    estimator, subject, sizes = get_sales_model(), make_subject(baths=None), [900.0, 1500.0, 2700.0]
    encoded = estimator.model_.schema.encode(subject)
    features = np.repeat(encoded.features, len(sizes), axis=0)
    features[:, [column.name for column in encoded.schema.columns].index("sqft")] = sizes
    values, intervals = predict_changes(estimator.model_, encoded, features, 0.9, StoredQueries.create_unmatched(1))
    expected = [explain_one(subject, changes={"sqft": size}) for size in sizes]
    assert np.c_[values, intervals] == pytest.approx(
        np.array([[query[key] for key in ("prediction", "lower", "upper")] for query in expected])
    )


@pytest.mark.parametrize("name", ["learned regressor", "classic regressor"])
def test_other_models_predict_the_changed_row(name):
    model, queries = get_fitted_model(name), make_mixed_table(5, 3)[0]
    explanation = model.explain(queries, changes={"size": 90.0, "colour": "pink"})
    changed = queries.with_columns(size=90.0, colour=pl.lit("pink"))
    assert get_predictions(explanation) == pytest.approx(model.predict(changed))
    assert [query["flags"] for query in explanation.to_dict()["queries"]] == model.flags(changed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sqtf": 1}, "Did you mean 'sqft'"),
        ({"address": "x"}, "does not use"),
        ({"sqft": "big"}, "'big' is not a number"),
        ([("sqft", 1)], "changes must be a dict"),
    ],
)
def test_invalid_changes_are_rejected(changes, message):
    with pytest.raises(NearkinError, match=message):
        get_sales_model().explain(make_subject(), changes=changes)


def test_command_keeps_the_comparables_of_a_stored_row(tmp_path):
    get_sales_model().save(tmp_path / "model")
    make_sales().write_csv(tmp_path / "sales.csv")
    arguments = ["explain", tmp_path / "model", tmp_path / "sales.csv", "--row", 150, "--json"]
    original, kept = run_cli(*arguments).json, run_cli(*arguments, "--set", "sqft=3000").json
    reselected = run_cli(*arguments, "--set", "sqft=3000", "--reselect").json
    assert get_weights(kept) == get_weights(original) != get_weights(reselected)
    assert kept["prediction"] > original["prediction"]
    assert kept["what_if"]["reselected_prediction"] == pytest.approx(reselected["prediction"])


@pytest.mark.slow
def test_fixed_rate_gives_the_exact_change():
    sales = make_sales().drop("address", "sold")
    model = NearkinRegressor(rates={"sqft": 70}).fit(sales.drop("price"), sales["price"])
    subjects = make_sales(30, seed=1).select("sqft", "baths", "beds", zone=pl.when(pl.col("beds") > 2).then("zone"))
    changes = get_predictions(model.explain(subjects, changes={"sqft": 2000})) - model.predict(subjects)
    assert changes == pytest.approx(70 * (2000 - subjects["sqft"].to_numpy()), abs=1e-3)


@pytest.mark.slow
def test_classifier_probabilities_are_valid_and_monotonic():
    sales = make_sales().drop("address", "sold")
    noisy_prices = sales["price"].to_numpy() + np.random.default_rng(0).normal(0, 40_000, len(sales))
    model = NearkinClassifier(increasing=["sqft"]).fit(sales.drop("price"), noisy_prices > np.median(noisy_prices))
    subjects = make_sales(40, seed=1).select("sqft", "baths", "beds", zone=pl.when(pl.col("beds") > 2).then("zone"))
    explanations = [model.explain(subjects, changes={"sqft": size}) for size in (100, 1200, 1900, 2600, 9000)]
    probabilities = np.array(
        [[list(query["probabilities"].values()) for query in item.to_dict()["queries"]] for item in explanations]
    )
    assert probabilities.min() >= 0
    assert probabilities.sum(axis=2) == pytest.approx(1)
    assert (np.diff(probabilities[:, :, 1], axis=0) >= -1e-5).all()
    assert (probabilities[-1, :, 1] - probabilities[0, :, 1]).mean() > 0.5
    assert "Changed: sqft" in str(explanations[0])

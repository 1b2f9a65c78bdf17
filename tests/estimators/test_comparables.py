"""Comparables models: the adjustment grid reproduces the prediction and recovers the true effects."""

import re
from functools import cache

import numpy as np
import openpyxl
import polars as pl
import pytest
from command import run_cli
from data import EXAMPLES
from models import get_fitted_model, make_mixed_table

from nearkin import Filter, NearkinClassifier, NearkinError, NearkinRegressor


def make_homes(row_count, seed=0):
    """Return (X, prices): `sqm` is collinear with `sqft`, `age` has a U-shaped effect, and ten columns are noise."""
    rng = np.random.default_rng(seed)
    size, age, baths = rng.uniform(800, 3000, row_count), rng.uniform(0, 100, row_count), rng.integers(1, 4, row_count)
    table = {"sqft": size, "sqm": size / 10.76 + rng.normal(0, 15, row_count), "age": age, "baths": baths}
    table |= {"zone": rng.choice(["north", "south", "east"], row_count)} | {
        f"noise{n}": rng.random(row_count) for n in range(10)
    }
    prices = 60 * size + 20 * (age - 50) ** 2 + 9000 * baths + 20_000 * (table["zone"] == "east")
    return pl.DataFrame(table), prices + rng.normal(0, 5000, row_count)


@cache
def get_comparables_model():
    return NearkinRegressor(comparables=5).fit(*make_homes(400))


def compute_differences_and_adjustments(model, queries, column):
    """Return, for each (query, neighbor) pair, the query's `column` minus the neighbor's, and its adjustment."""
    frame = model.explain(queries).to_frame()
    differences = queries[column].to_numpy()[frame["query"]] - frame[f"value_{column}"].to_numpy()
    return differences, frame[f"adjustment_{column}"].to_numpy()


def test_prediction_is_the_weighted_mean_of_adjusted_neighbors():
    model, (table, prices), queries = get_comparables_model(), make_homes(400), make_homes(30, 1)[0]
    explanations = model.explain(queries).to_dict()["queries"]
    for query, predicted, neighbor_ids in zip(
        explanations, model.predict(queries), model.kneighbors(queries, 5)[1], strict=True
    ):
        neighbors = query["neighbours"]
        assert {neighbor["row"] for neighbor in neighbors} == set(neighbor_ids)
        assert min(neighbor["weight"] for neighbor in neighbors) > 0
        assert all(set(neighbor["adjustments"]) <= set(table.columns) for neighbor in neighbors)
        adjustments = np.array([group["adjustments"] for group in query["grid"] if group["adjustments"]])
        adjusted = prices[[neighbor["row"] for neighbor in neighbors]] + adjustments.sum(axis=0)
        weights = [neighbor["weight"] for neighbor in neighbors]
        assert np.average(adjusted, weights=weights) == pytest.approx(predicted, rel=1e-12)
        assert [neighbor["net_adjustment"] for neighbor in neighbors] == pytest.approx(adjustments.sum(axis=0))
        gross_adjustments = np.abs(adjustments).sum(axis=0)
        assert [neighbor["gross_adjustment"] for neighbor in neighbors] == pytest.approx(gross_adjustments)
        assert len(query["grid"]) == 12


def test_adjustments_recover_the_true_effects():
    model, queries = get_comparables_model(), make_homes(60, 1)[0]
    assert {"sqft", "age", "baths", "zone"} <= set(adjusted_columns := model.summary()["adjusted_columns"])
    assert "sqm" not in adjusted_columns
    assert len(adjusted_columns) <= 6
    differences, adjustments = compute_differences_and_adjustments(model, queries, "sqft")
    assert (adjustments / differences > 0).all()
    assert np.median(adjustments / differences) == pytest.approx(60, rel=0.2)
    for age_condition, sign in (pl.col("age") < 15, -1), (pl.col("age") > 85, 1):
        differences, adjustments = compute_differences_and_adjustments(model, queries.filter(age_condition), "age")
        assert np.sign(np.median(adjustments / differences)) == sign


@pytest.mark.parametrize("name", ["comparables regressor", "comparables classifier"])
def test_identical_row_is_not_adjusted(name):
    frame = get_fitted_model(name).explain(make_mixed_table(400)[0][:20]).to_frame()
    own_rows = frame.filter(pl.col("row") == pl.col("query"))
    assert own_rows.select("similarity", "distance_km").unique().rows() == [(1, 0)]
    adjustments = own_rows.select(pl.selectors.starts_with("adjustment_") - pl.selectors.ends_with("_smoothing"))
    assert adjustments.width > 0
    assert not adjustments.to_numpy().any()
    assert own_rows.height == 20


def test_adjust_decreasing_and_rates_constrain_the_adjustments():
    (table, prices), queries = make_homes(150), make_homes(20, 1)[0].with_columns(pl.col("sqft") * 2)
    model = NearkinRegressor(comparables=3, adjust=["age", "zone"], decreasing=["age"], rates={"sqft": 45})
    assert model.fit(table, prices).summary()["adjusted_columns"] == ["sqft", "age", "zone"]
    differences, adjustments = compute_differences_and_adjustments(model, queries, "sqft")
    assert adjustments == pytest.approx(45 * differences)
    differences, adjustments = compute_differences_and_adjustments(model, queries, "age")
    assert (adjustments * differences <= 1e-6).all()
    frame = model.explain(queries).to_frame().group_by("query").agg(pl.col("adjusted").dot("weight")).sort("query")
    assert frame["adjusted"].to_numpy() == pytest.approx(model.predict(queries))


def test_increasing_applies_to_the_second_class():
    table, prices = make_homes(150)
    model = NearkinClassifier(adjust=["sqft"], increasing=["sqft"]).fit(table, prices > np.median(prices))
    differences, adjustments = compute_differences_and_adjustments(model, queries := make_homes(40, 1)[0], "sqft")
    frame = model.explain(queries).to_frame()
    adjustments = adjustments * np.where(model.predict(queries)[frame["query"]], 1, -1)  # for the predicted class
    assert (adjustments * differences >= 0).all()
    assert adjustments.any()
    assert ((frame["target"] + adjustments).round(9).is_between(0, 1)).all()


def test_time_trend_is_extrapolated():
    rng = np.random.default_rng(0)
    day, size = np.arange(300.0), rng.uniform(1, 2, 300)
    table = pl.DataFrame({"day": day, "size": size})
    model = NearkinRegressor(comparables=5, time="day").fit(table, day + 50 * size + rng.normal(0, 2, 300))
    assert model.predict(pl.DataFrame({"day": [330.0], "size": [1.5]}))[0] == pytest.approx(405, abs=8)
    assert np.isnan(model.predict(None)).tolist() == [True] + [False] * 299


@pytest.mark.slow
def test_text_column_is_one_feature_group(tmp_path):
    rng = np.random.default_rng(0)
    words = rng.choice(["bright", "damp", "roomy", "quiet", "old", "near", "park", "with", "garden"], (200, 5))
    table = pl.DataFrame({"notes": [" ".join(row_words) for row_words in words], "size": rng.random(200)})
    prices = 100 + 10 * table["size"] - 30 * (words == "damp").sum(axis=1)
    model = NearkinRegressor(comparables=5, text=["notes"]).fit(table, prices)
    explanation = model.explain(pl.DataFrame({"notes": ["damp damp cellar"], "size": [0.5]}))
    explanation.save_workbook(tmp_path / "grid.xlsx")
    (query,) = explanation.to_dict()["queries"]
    assert [group["name"] for group in query["grid"]] == ["notes", "size"]
    weighted_sum = sum(neighbor["weight"] * neighbor["adjusted"] for neighbor in query["neighbours"])
    assert weighted_sum == pytest.approx(query["prediction"])


@pytest.mark.slow
def test_repeats_count_individually_and_are_selected_independently_of_targets():
    rng = np.random.default_rng(0)
    X = np.repeat(np.arange(20.0), 30)[:, None]
    model = NearkinClassifier(comparables=5, adjust=False).fit(X, rng.random(600) < 0.5)
    votes = model.explain(X[::30]).to_frame().group_by("query").agg(pl.len(), pl.col("target").n_unique())
    assert votes["len"].to_list() == [5] * 20
    assert votes["target"].mean() > 1.7


def test_all_eligible_rows_are_used_when_fewer_than_k():
    explanation = get_comparables_model().explain(make_homes(1, 1)[0], among=Filter(only=[3, 9, 12], exclude=[12]))
    assert "Only rows 3, 9, 12 could be used. Struck out: row 12." in str(explanation)
    frame = explanation.to_frame()
    assert sorted(frame["row"]) == [3, 9]
    assert frame["weight"].sum() == pytest.approx(1)
    for row_count in (1, 3):
        model = NearkinRegressor(comparables=5).fit(np.arange(row_count)[:, None], np.arange(row_count) + 1.0)
        assert model.explain([[1]]).to_frame().height == row_count


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"comparables": 0}, "whole number from 1 to 100"),
        ({"adjust": ["sqtf"]}, "Did you mean 'sqft'"),
        ({"increasing": ["zone"]}, "no order"),
        ({"increasing": ["age"], "decreasing": ["age"]}, "both"),
        ({"increasing": ["age"], "adjust": ["sqft"]}, "not among the columns to adjust for"),
        ({"rates": {"zone": 1}}, "no units"),
        ({"rates": {"sqft": float("nan")}}, "finite number"),
        ({"rates": {"sqft": 1}, "drop": ["sqft"]}, "does not use"),
    ],
)
def test_fit_rejects_invalid_parameters(parameters, message):
    with pytest.raises(NearkinError, match=message):
        NearkinRegressor(**parameters).fit(*make_homes(20))


def evaluate_cell(sheet, cell):
    """Evaluate the formula of `cell` recursively. Text and blanks in a range count as 0, as in a spreadsheet."""
    if cell.data_type != "f":
        return cell.value if isinstance(cell.value, int | float) else 0.0

    def evaluate_range(cell_range):
        return np.array(
            [evaluate_cell(sheet, member) for member in np.ravel(np.array(sheet[cell_range], dtype=object))]
        )

    functions = {"SUM": np.sum, "ABS": np.abs, "SUMPRODUCT": lambda *operands: np.prod(operands, axis=0).sum()}
    code = re.sub(r"[A-Z]+\d+(:[A-Z]+\d+)?", r"values('\g<0>')", cell.value[1:])
    return eval(code, functions | {"values": evaluate_range}).item()


@pytest.mark.parametrize(
    "name", ["comparables regressor", "comparables classifier", "learned regressor", "tuned regressor"]
)
def test_workbook_formulas_reproduce_the_prediction(name, tmp_path):
    query = make_mixed_table(1, 3)[0].with_columns(colour=pl.lit("=1+1"))
    get_fitted_model(name).explain(query).save_workbook(tmp_path / "grid.xlsx")
    sheet, cached_sheet = (
        openpyxl.load_workbook(tmp_path / "grid.xlsx", data_only=data_only).active for data_only in (False, True)
    )
    rows_by_label = {row[0].value: row for row in sheet.rows}
    assert (rows_by_label["colour"][1].value, rows_by_label["colour"][1].data_type) == ("=1+1", "s")
    formulas = [cell for row in sheet.rows for cell in row if cell.data_type == "f"]
    for cell in formulas:
        assert evaluate_cell(sheet, cell) == pytest.approx(cached_sheet[cell.coordinate].value, abs=1e-9)
    model = get_fitted_model(name)
    expected = model.predict_proba(query).max() if "classifier" in name else model.predict(query)[0]
    assert evaluate_cell(sheet, formulas[-1]) == pytest.approx(expected)
    rows_by_label["location"][3].value = (rows_by_label["location"][3].value or 0) + 100
    assert evaluate_cell(sheet, formulas[-1]) == pytest.approx(expected + 100 * rows_by_label["weight"][3].value)


def test_cli_fits_and_explains_a_comparables_model(tmp_path):
    model_path = tmp_path / "model"
    options = "--location latitude,longitude --comparables 7 --adjust location,baths --rate sqft=90"
    output = run_cli("fit", EXAMPLES / "sacramento.csv", "--target", "price", *options.split(), "-o", model_path).out
    assert re.search(r"Adjusts +baths, sqft, location", output)
    assert re.search(r"With 7 comparables, the RMSE is [\d.]+% \w+ than the full model's", output)
    output = run_cli(
        "explain", model_path, EXAMPLES / "listings.csv", "--row", 0, "--report", tmp_path / "grid.xlsx"
    ).out
    assert len(re.findall(r"^row \d+", output, re.MULTILINE)) == len(re.findall(r"[\d.]+ km", output)) == 7
    assert "latitude" not in output
    assert "more column" not in output
    assert openpyxl.load_workbook(tmp_path / "grid.xlsx").active.max_column == 2 + 2 * 7


def test_explanation_reports_great_circle_distance_in_km():
    table, query = make_mixed_table(400)[0], make_mixed_table(1, 3)[0]
    frame = get_fitted_model("learned regressor").explain(query).to_frame()
    latitudes, longitudes = np.radians(table[frame["row"]]["lat", "lon"].to_numpy().T)
    query_latitude, query_longitude = np.radians(query["lat", "lon"].to_numpy().T)
    cosines = np.sin(latitudes) * np.sin(query_latitude)
    cosines += np.cos(latitudes) * np.cos(query_latitude) * np.cos(longitudes - query_longitude)
    assert frame["distance_km"].to_numpy() == pytest.approx(6371 * np.arccos(cosines), rel=1e-4)

"""Explanations: their arithmetic, their contents and their text rendering."""

import json

import numpy as np
import polars as pl
import pytest
from marks import mark_learned_slow
from models import CLASSIFIERS, ESTIMATORS, fit_named_estimator, get_fitted_model, make_mixed_table, predict_outputs
from rich.cells import cell_len

from nearkin import KNeighborsClassifier, KNeighborsRegressor


@pytest.mark.parametrize("seed", [0, 1])  # the training rows themselves, and new ones
@pytest.mark.parametrize("name", ESTIMATORS)
def test_weighted_neighbors_sum_to_the_prediction(name, seed):
    model = get_fitted_model(name)
    queries = make_mixed_table(400, seed)[0][:40].with_columns(pl.col("colour").replace("red", "pink"))
    queries[0, "size"] = 1e9
    frame = model.explain(queries).to_frame()
    outputs = [f"adjusted_{label}" for label in model.classes_] if name in CLASSIFIERS else ["adjusted"]
    sums = frame.group_by("query").agg(pl.sum("weight"), pl.col(outputs).dot("weight")).sort("query")
    assert sums["weight"].to_numpy() == pytest.approx(np.ones(40), abs=1e-9)
    assert sums.select(outputs).to_numpy() == pytest.approx(predict_outputs(model, queries), abs=1e-9, rel=1e-12)
    assert not frame.select("query", "row").is_duplicated().any()

    table, targets, labels = make_mixed_table(400)
    assert frame["target"].to_list() == (labels if name in CLASSIFIERS else targets)[frame["row"]].tolist()
    for column in ("size", "colour", "grade", "garden", "lon"):
        assert frame[f"value_{column}"].to_list() == table[column][frame["row"]].to_list()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_adjustments_sum_to_each_adjusted_target(name):
    explanation = json.loads(
        json.dumps(get_fitted_model(name).explain(make_mixed_table(8, 2)[0]).to_dict(), allow_nan=False)
    )
    for query in explanation["queries"]:
        for neighbor in query["neighbours"]:
            target, adjusted = neighbor["target"], neighbor["adjusted"]
            if name in CLASSIFIERS:
                target, adjusted = target == query["prediction"], adjusted[query["prediction"]]
            assert target + sum(neighbor["adjustments"].values()) == pytest.approx(adjusted, abs=1e-9)
            assert sum(neighbor["distance_shares"].values()) == pytest.approx(1)


def test_distance_shares_decompose_the_distance_by_column():
    model = KNeighborsRegressor(1).fit(pl.DataFrame({"a": [3, 90], "b": [4, 90], "c": [0, 90]}), [1, 2])
    neighbor = model.explain(pl.DataFrame({"a": [0], "b": [0], "c": [0]})).to_frame().row(0, named=True)
    distance_shares = [neighbor[f"distance_share_{name}"] for name in "abc"]
    assert [neighbor["distance"], *distance_shares] == pytest.approx([5, 0.36, 0.64, 0])


def test_nearest_row_of_another_class_is_found_at_any_distance():
    model = KNeighborsClassifier(3).fit(np.arange(500.0)[:, None], ["a"] * 498 + ["b", "c"])
    other_class_neighbor = model.explain([[1]]).to_dict()["queries"][0]["nearest_of_another_class"]
    assert [other_class_neighbor[key] for key in ("row", "target", "distance")] == [498, "b", 497]
    single_class_explanation = KNeighborsClassifier(1).fit([[0], [1]], ["a", "a"]).explain([[1]])
    assert "nearest_of_another_class" not in single_class_explanation.to_dict()["queries"][0]


@pytest.mark.parametrize("name", mark_learned_slow(ESTIMATORS, keep="learned regressor"))
def test_rendering_fits_80_columns_and_escapes_cell_text(name):
    table, targets, labels = make_mixed_table(60)
    unsafe_text = "\x1b[31m<script>日本語の長い名前" * 3
    table = table.with_columns(pl.col("colour") + unsafe_text, label=pl.format("{}" + unsafe_text, pl.int_range(60)))
    explanation = fit_named_estimator(name, table, targets, np.char.add(labels, unsafe_text), id="label").explain(
        table[:7]
    )
    assert max(map(cell_len, str(explanation).splitlines())) <= 80
    assert "\x1b" not in str(explanation)
    assert "<script>" not in explanation._repr_html_()
    assert "2 more queries" in str(explanation)


def test_printed_contributions_sum_to_the_total():
    model = KNeighborsRegressor(8).fit(np.arange(20.0)[:, None], np.arange(20.0) * 100)
    _, contribution_table, _ = str(model.explain([[6.4]])).split("\n\n")
    *neighbor_lines, remainder_line, total_line = contribution_table.splitlines()[2:]
    assert remainder_line.startswith("3 more")
    assert (
        sum(float(line.split()[-1]) for line in [*neighbor_lines, remainder_line])
        == float(total_line.split()[-1])
        == 650
    )

"""The lines and notes of a printed grid."""

import re
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from models import get_fitted_model, make_mixed_table
from sales import ADDRESS_FORMAT, get_sales_model, make_sales, make_subject

from nearkin import Filter, KNeighborsRegressor, NearkinRegressor
from nearkin._inspection.rendering.layout import build_explanation_layout
from nearkin._inspection.rendering.number_format import PROBABILITY_FORMAT, NumberFormat


def build_layout(explanation):
    return build_explanation_layout(explanation.queries[0])


def parse_numbers(cells):
    return np.array([float(re.sub(r"[,%]| pts", "", cell) or 0) for cell in cells])


@pytest.mark.parametrize("name", ["comparables regressor", "learned regressor", "learned classifier"])
def test_displayed_adjustments_sum_to_the_total_and_the_adjusted_value(name):
    layout = build_layout(get_fitted_model(name).explain(make_mixed_table(1, 3)[0]))
    cells = {line.kind: line.cells for line in layout.grid}
    amounts = [parse_numbers(line.cells) for line in layout.grid if line.kind in ("adjustment", "shared")]
    tolerance = (len(amounts) + 1) * (0.05 if "classifier" in name else 0.005)
    assert np.sum(amounts, axis=0) == pytest.approx(parse_numbers(cells["total"]), abs=tolerance)
    unadjusted = parse_numbers(cells.get("vote", cells["target"]))
    assert unadjusted + parse_numbers(cells["total"]) == pytest.approx(parse_numbers(cells["adjusted"]), abs=tolerance)


def test_classifier_grid_has_units_and_explains_its_shared_adjustments():
    layout = build_layout(get_fitted_model("learned classifier").explain(make_mixed_table(1, 3)[0]))
    lines = {line.label: line for line in layout.grid}
    assert all(cell.endswith("%") for cell in lines["adjusted vote"].cells)
    assert all(cell.endswith(" pts") for cell in lines["total adjustment"].cells)
    shared_names = [line.label for line in layout.grid if line.kind == "shared"]
    assert shared_names
    assert all(f'"{name}" ' in " ".join(layout.footnotes) for name in shared_names)


def test_wide_grid_shows_the_time_and_the_changed_and_most_different_columns():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.random((100, 40))).with_columns(day=np.arange(100) / 1e4, fixed=np.arange(100) % 2 / 1e4)
    model = KNeighborsRegressor(5, time="day").fit(table, rng.random(100))
    for row in table[80:].iter_slices(1):
        grid = build_layout(model.explain(row, changes={"fixed": 2e-4})).grid
        labels = [line.label for line in grid if line.kind == "feature"]
        assert {"day", "fixed", *grid[-1].cells} - {""} <= set(labels)
        assert [line.label for line in grid if line.is_changed] == ["fixed"]
        assert len(labels) < 20


def test_date_and_changed_columns_always_have_an_adjustment_line():
    grid = build_layout(get_sales_model().explain(make_subject(), changes={"beds": 4})).grid
    next_lines = {line.label: next_line for line, next_line in pairwise(grid)}
    assert next_lines["sold"].kind == "adjustment"
    assert all(next_lines["sold"].cells)
    assert set(next_lines["beds"].cells) == {"none"}


def test_own_earlier_sale_is_shown_apart():
    sales, model = make_sales(), get_sales_model()
    explanation = model.explain(make_subject(address=ADDRESS_FORMAT.format(103), sold="2022-06-01"))
    (query,) = explanation.to_dict()["queries"]
    assert [row["row"] for row in query["subject"]["own_rows"]] == [3]
    assert f"{sales['price'][3]:,.0f} (sold 2022-01-10)" in build_layout(explanation).earlier_sales_text
    subjects = [query["subject"] for query in model.explain(None).to_dict()["queries"]]
    assert [[row["row"] for row in subject["own_rows"]] for subject in subjects] == [[]] * 190 + [
        [index] for index in range(10)
    ]
    assert [subject["target"] for subject in subjects] == sales["price"].to_list()


def test_missing_date_has_its_own_flag():
    assert get_sales_model().flags(make_subject(sold=None)) == [
        ["sold is missing, so the prediction is as of the latest row (2023-08-21)"]
    ]


@pytest.mark.parametrize(("limit", "expected"), [(1, "within 1 day of"), (2, "within 2 days of")])
def test_window_is_in_days(limit, expected):
    explanation = get_sales_model().explain(make_subject(), among=Filter(within={"sold": limit}))
    assert expected in build_layout(explanation).filter_text


@pytest.mark.parametrize(
    ("number_format", "new_value", "old_value", "expected"),
    [
        (NumberFormat(0), 499_864, 500_000, "-136 (-0.03%)"),
        (NumberFormat(0), 550_000, 500_000, "+50,000 (+10.0%)"),
        (NumberFormat(0), 499_999.9, 500_000, "0"),
        (NumberFormat(2), -1, -3, "+2.00"),
        (PROBABILITY_FORMAT, 0.531, 0.5, "+3.1 points"),
    ],
)
def test_change_and_its_percentage_have_the_same_sign(number_format, new_value, old_value, expected):
    assert number_format.format_change(new_value, old_value) == expected


def assert_flags_match_the_grids(model, queries):
    """Assert that exactly the queries whose grid has large adjustments are flagged, and return how many are."""
    explanations, flagged_count = model.explain(queries).to_dict()["queries"], 0
    for query, flags in zip(explanations, model.flags(queries), strict=True):
        fraction = sum(
            row["weight"]
            * sum(abs(amount) for name, amount in row["adjustments"].items() if name != "unknown values")
            / row["target"]
            for row in query["neighbours"]
        )
        is_large = fraction > 0.35 and fraction * query["prediction"] > model.summary()["error"]["mae"]
        percentages = [float(re.search(r"(\d+)%", flag)[1]) for flag in flags if "large adjustments" in flag]
        assert percentages == pytest.approx([100 * fraction] * is_large, abs=0.51)
        assert query["flags"] == flags
        flagged_count += is_large
    return flagged_count


def test_large_adjustments_are_flagged():
    model, queries = get_fitted_model("comparables regressor"), make_mixed_table(60, 3)[0]
    assert assert_flags_match_the_grids(model, queries) <= 6
    assert assert_flags_match_the_grids(model, queries.with_columns(pl.col("size") * 5)) > 0


def test_large_adjustments_of_a_what_if_are_flagged():
    explanations = [get_sales_model().explain(make_subject(sqft=900), changes={"sqft": size}) for size in (1000, 2900)]
    small_flags, large_flags = (explanation.queries[0].flags for explanation in explanations)
    assert not small_flags
    assert "rests on large adjustments" in large_flags[0]


@pytest.mark.slow
def test_large_adjustments_at_a_fixed_rate_are_flagged():
    sales = make_sales().drop("address", "sold")
    model = NearkinRegressor(rates={"sqft": 70}).fit(sales.drop("price"), sales["price"])
    queries = sales.drop("price")[:40].with_columns(pl.col("sqft") * 3)
    assert 0 < assert_flags_match_the_grids(model, queries) < 40

"""The page's values and chart coordinates, tested without a browser."""

import math
import re
from itertools import combinations

import numpy as np
import pytest
from serving import make_house_table, serve_in_thread
from starlette.datastructures import QueryParams

import nearkin
from nearkin._serve.form import build_form
from nearkin._serve.scenario import Scenario
from nearkin._serve.served_model import ServedModel
from nearkin._serve.view import build_view

ROW = {"sqft": 1500, "kind": "house", "sold": "2023-09-01", "latitude": 51.04, "longitude": 4.06}


def build_row_view(model, **extra_params):
    params = {f"set.{name}": str(value) for name, value in ROW.items()} | extra_params
    return build_view(ServedModel(model.model_, "homes"), Scenario.from_query_params(QueryParams(params)))


def parse_path_points(path):
    return np.array(re.findall(r"[ML]([-\d.]+) ([-\d.]+)", path), float)


def test_curve_coordinates_match_the_library_predictions(regressor):
    curve = build_row_view(regressor, curve="sqft", same="kind").curve.plot

    def to_data_coordinates(coordinates, ticks, axis):
        values = [float(tick.label.replace(",", "")) for tick in ticks]
        return np.polyval(np.polyfit([getattr(tick, axis) for tick in ticks], values, 1), coordinates)

    xs, ys = parse_path_points(curve.line_paths["price"]).T
    rows = [ROW | {"sqft": round(sqft)} for sqft in to_data_coordinates(xs, curve.x_ticks, "x")]
    among = nearkin.Filter(same=["kind"])
    predicted = [
        regressor.explain(ROW, changes={"sqft": row["sqft"]}, among=among).to_dict()["queries"][0]["prediction"]
        for row in rows
    ]
    assert len(rows) > 20
    np.testing.assert_allclose(to_data_coordinates(ys, curve.y_ticks, "y"), predicted, rtol=0.01)


def test_map_is_to_scale_with_north_up(regressor):
    chart, (explanation,) = build_row_view(regressor).map, regressor.explain(ROW).to_dict()["queries"]
    km_per_unit = float(chart.scale_bar.label.removesuffix(" km")) / chart.scale_bar.x
    for marker, neighbor in zip(chart.comparables, explanation["neighbours"], strict=True):
        assert np.hypot(marker.x - 210, marker.y - 130) * km_per_unit == pytest.approx(
            neighbor["distance_km"], rel=0.02
        )
        assert (marker.y < 130) == (neighbor["values"]["latitude"] > ROW["latitude"])
        assert (marker.x > 210) == (neighbor["values"]["longitude"] > ROW["longitude"])


def test_every_comparable_has_a_column():
    table = make_house_table(60).drop("address", "sold")
    model = nearkin.NearkinRegressor(comparables=7, n_jobs=1).fit(table.drop("price"), table["price"])
    view = build_view(ServedModel(model.model_, "homes"), Scenario.from_query_params(QueryParams("row=0")))
    neighbors = model.explain(None).to_dict()["queries"][0]["neighbours"]
    sizes = next(line.cells for line in view.layout.grid if line.label == "sqft")
    assert len(neighbors) > 5
    assert sizes == [str(neighbor["values"]["sqft"]) for neighbor in neighbors]


@pytest.mark.parametrize(
    ("query_string", "field"),
    [
        ("row=999", "row"),
        ("row=row+1&coverage=2", "coverage"),
        ("row=row+1&set.colour=red", "set.colour"),
        ("row=row+1&set.sold=01/02/03", "set.sold"),
        ("row=row+1&same=colour", "same"),
        ("row=row+1&within.kind=1", "within.kind"),
        ("row=row+1&within.sqft=nan", "within.sqft"),
        ("row=row+1&where.sqft=big", "where.sqft"),
    ],
)
def test_invalid_query_parameter_is_reported_by_field_and_the_form_still_renders(client, query_string, field):
    errors = client.get(f"view?{query_string}").json()["fields"]
    assert list(errors) == [field]
    assert "read_table" not in errors[field]
    assert 'name="set.sqft"' in client.get(f"/?{query_string}").text


def test_curve_renders_for_degenerate_columns(tmp_path):
    X = {
        "constant": [1.0] * 8,
        "huge": [1e300, -1e300, 0, 1, 2, 3, 4, 5],
        "gaps": [None, 1, None, 2, 3, None, 4, 5],
        "yes": [True, False] * 4,
        "clock": [f"{hour}:30" for hour in range(8, 16)],
        "lat": [0.0] * 8,
        "lon": [179.9, -179.9] * 4,
    }
    nearkin.KNeighborsRegressor(2, scale="range", columns=list(X)).fit(X, [5.0] * 8).save(tmp_path / "model")
    with serve_in_thread(tmp_path / "model", tmp_path) as client:
        for name in X:
            page = client.get("/", params={"row": 0, "curve": name})
            assert '"prediction">5.0000<' in page.text
            assert not re.search(r"\b(nan|inf)\b", page.text)
        assert client.get("about").is_success


def test_labels_route_suggests_matching_row_labels(client):
    assert client.get("labels?like=13 e").json() == ["13 Elm St", "113 Elm St"]


def test_pins_of_comparables_at_one_location_do_not_overlap():
    X = {"size": np.arange(20.0), "latitude": [51.0] * 19 + [52.0], "longitude": [4.0] * 19 + [5.0]}
    model = nearkin.KNeighborsRegressor(5, location=("latitude", "longitude")).fit(X, np.arange(20.0))
    view = build_view(ServedModel(model.model_, "homes"), Scenario.from_query_params(QueryParams("row=3")))
    centers = [(210, 130), *((pin.label_x, pin.label_y) for pin in view.map.comparables)]
    assert len(centers) > 5
    assert min(math.dist(*pair) for pair in combinations(centers, 2)) > 18


@pytest.fixture(scope="module")
def garage_model():
    """A model of houses of which a third have no garage, and so no garage type. A garage adds 40,000."""
    rng = np.random.default_rng(0)
    sqft, has_garage = rng.integers(700, 3000, 300), rng.random(300) < 2 / 3
    X = {
        "noise": rng.random(300),
        "sold": np.datetime64("2023-01-01") + np.arange(300),
        "garage": np.where(has_garage, rng.choice(["attached", "detached"], 300), None).tolist(),
        "sqft": sqft,
    }
    prices = 100 * sqft + 40_000 * has_garage + rng.normal(0, 2000, 300)
    model = nearkin.NearkinRegressor(comparables=5, time="sold", adjust=["sqft", "garage"], n_jobs=1).fit(X, prices)
    return ServedModel(model.model_, "homes")


def build_garage_view(garage_model, query_string):
    return build_view(garage_model, Scenario.from_query_params(QueryParams(query_string)))


@pytest.mark.slow
def test_none_is_distinct_from_unknown(garage_model):
    views = [build_garage_view(garage_model, f"set.sqft=1500&set.garage={text}") for text in ("None", "", "attached")]
    absent, unknown, present = (float(view.prediction.replace(",", "")) for view in views)
    assert (absent, present) == pytest.approx((150_000, 190_000), abs=5000)
    assert absent + 10_000 < unknown < present


@pytest.mark.slow
def test_kept_comparables_survive_a_change_from_unknown_to_none(garage_model):
    before, after = (
        build_garage_view(garage_model, f"set.sqft=1500&anchor.sqft=1500&set.garage={text}") for text in ("", "none")
    )
    assert after.comparables == before.comparables
    assert (before.anchor_action, after.anchor_action) == (None, "Choose comparables again")


@pytest.mark.slow
def test_form_starts_with_the_columns_that_matter(garage_model):
    form = build_form(garage_model, Scenario.from_query_params(QueryParams()), None)
    assert [controls.name for controls in form[:2]] == ["sqft", "garage"]
    assert [controls.name for controls in form if "none" in controls.field.options] == ["garage"]
    assert not next(controls for controls in form if controls.name == "noise").is_key


@pytest.mark.slow
def test_row_without_a_date_is_valued_as_of_the_latest_sale(garage_model):
    undated, dated = (
        build_garage_view(garage_model, f"set.sqft=1500&set.garage=attached&set.sold={date}")
        for date in ("", "2023-10-27")
    )
    assert undated.prediction == dated.prediction is not None


@pytest.mark.slow
def test_unadjusted_column_is_reported_for_the_what_if_and_its_flat_curve(garage_model):
    view = build_garage_view(garage_model, "row=200&set.noise=0.99&curve=noise")
    assert view.prediction == build_garage_view(garage_model, "row=200").prediction
    assert any("noise has no adjustment" in flag for flag in view.layout.flags)
    assert not view.curve.is_adjusted
    assert len(set(parse_path_points(*view.curve.plot.line_paths.values())[:, 1])) == 1


def test_reasons_add_up_to_the_displayed_prediction(regressor):
    view = build_row_view(regressor, **{"anchor.sqft": "2500", "anchor.kind": "house", "same": "kind"})
    average, prediction, *amounts = (
        float(text.replace(",", "")) for text in (view.average, view.prediction, *(bar.text for bar in view.reasons))
    )
    assert average + sum(amounts) == pytest.approx(prediction, abs=len(amounts))

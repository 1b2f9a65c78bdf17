import io
import json

import numpy as np
import polars as pl
import pytest
from data import EXAMPLES
from matplotlib.figure import Figure

import nearkin
from nearkin import KNeighborsRegressor, NearkinError, compare, read_table


def get_lines_by_label(figure):
    """Return the points of each line in the first axes, by legend label."""
    axes = figure.axes[0]
    entries = zip(axes.get_legend().get_texts(), axes.get_legend().get_lines(), strict=True)
    return {
        text.get_text(): next(line for line in axes.lines if line.get_color() == handle.get_color()).get_xydata()
        for text, handle in entries
    }


def test_curves_extend_to_the_query_and_the_best_k_is_labeled():
    study = compare(EXAMPLES / "census.csv", "population", k=range(1, 6), degree=[1, 2], at={"year": 2022})
    end_points = {
        name: points[-1].round(3).tolist() for name, points in get_lines_by_label(study.plot_curves()).items()
    }
    assert end_points == {"kNN, k = 1": [2022, 248.7], "degree 1": [2022, 246.205], "degree 2": [2022, 336.193]}
    trials = study.to_dict()["models"][0]["tried"]
    assert get_lines_by_label(study.plot_error_by_k())["year: k = 1"].tolist() == [
        list(trial.values()) for trial in trials
    ]
    with pytest.raises(NearkinError, match="needs validation or test rows"):
        study.plot_split()
    assert "lies outside the data" in repr(study)
    assert "srcdoc" in study._repr_html_()


def test_every_study_plot_has_a_method():
    homes = read_table(EXAMPLES / "sacramento.csv")[::6]
    options = {"columns": ["sqft", ["sqft", "latitude"], ["sqft", "latitude", "longitude"]], "split": (0.7, 0.3)}
    methods = {name.removeprefix("plot_") for name in dir(nearkin.Study) if name.startswith("plot_")}
    seen = set()
    for target in ("price", "type"):
        study = compare(homes, target, k=[1, 5], at=homes[:1], learned=False, **options)
        for name in {plot.name for section in study.iter_sections() for plot in section.plots} - seen:
            assert isinstance(figure := getattr(study, f"plot_{name}")(), Figure)
            assert figure.axes[0].has_data()
            seen.add(name)
    assert seen == methods


def test_surface_axes_are_oriented_correctly():
    a, b = np.random.default_rng(0).random((2, 200))
    for options, names in (({}, ("x", "y")), ({"location": ("lat", "lon")}, ("lon", "lat"))):
        table = pl.DataFrame(dict(zip(names, (a, b), strict=True))).with_columns(z=10 * a + 100 * b)
        axes = compare(table, "z", columns=[names], k=1, learned=False, **options).plot_surface().axes[0]
        assert (axes.get_xlabel(), axes.get_ylabel()) == names
        grid = np.asarray(axes.images[0].get_array())
        assert [grid[0, 0], grid[0, -1], grid[-1, 0]] == pytest.approx([0, 10, 100], abs=15)
        assert grid[:, -1].mean() - grid[:, 0].mean() == pytest.approx(10, abs=4)


def test_dollar_signs_are_not_parsed_as_mathtext_on_savefig():
    table = pl.DataFrame({r"$\nonsense{$": [1.0, 2, 3, 5], "y": [1.5, 2, 3, 4]})
    figure = compare(table, "y", learned=False).plot_columns()
    figure.savefig(buffer := io.BytesIO(), format="png")
    assert buffer.getvalue().startswith(b"\x89PNG")


def test_estimator_reports_match_its_scores_and_predictions(tmp_path):
    homes = read_table(EXAMPLES / "sacramento.csv")
    corrupted_prices = homes["price"].scatter(17, 9_000_000)
    model = KNeighborsRegressor(range(1, 15), columns=["sqft", "latitude", "longitude"], scale="standard")
    result = model.fit(homes, corrupted_prices).report().to_dict()
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["scores"]["rmse"]["value"] == pytest.approx(model.summary()["error"]["rmse"])
    assert result["influence"]["row"][0] == 17
    assert [trial["error"] for trial in result["tuning"]["tried"]] == model.cv_results_["score"].tolist()

    model.save(tmp_path / "model")
    loaded = nearkin.load(tmp_path / "model")
    assert set(loaded.report().figures()) == {"error_by_k", "importance", "columns"}
    assert loaded.report().facts["findings"][0] in str(loaded.report())
    report = loaded.report(homes[400])
    assert f"Predicted price: {model.predict(homes[400])[0]:,.0f}" in report.to_html()
    labels = {text.get_text().split("\n")[0] for text in report.plot_map().axes[0].texts}
    assert labels == {f"row {row}" for row in model.explain(homes[400]).to_frame()["row"][:5]}
    with pytest.raises(NearkinError, match="from 1 to 10 rows"):
        model.report(homes)


@pytest.fixture(scope="module")
def study():
    return compare(read_table(EXAMPLES / "sacramento.csv")["sqft", "beds", "price"][::9], "price", learned=False)


def test_a_plot_is_drawn_on_the_given_axes(study):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert study.plot_error_by_k(ax=right) is right
    expected = [line.get_xydata().tolist() for line in study.plot_error_by_k().axes[0].lines]
    assert [line.get_xydata().tolist() for line in right.lines] == expected
    assert figure.axes == [left, right]
    assert not left.has_data()


@pytest.mark.parametrize("axes_count", [1, 2, 3])
def test_panels_take_one_axes_each_or_divide_a_single_one(study, axes_count):
    figure = Figure()
    study.plot_columns(ax=figure.subplots(1, axes_count))
    assert [axes.get_xlabel() for axes in figure.axes if axes.has_data()] == ["sqft", "beds"]


def test_invalid_ax_is_refused(study):
    with pytest.raises(NearkinError, match="ax must be a matplotlib Axes or a sequence of them; got Figure"):
        study.plot_columns(ax=Figure())
    with pytest.raises(NearkinError, match="each of the plot's 2 panels; got 1"):
        study.plot_columns(ax=Figure().add_axes((0, 0, 1, 1)))

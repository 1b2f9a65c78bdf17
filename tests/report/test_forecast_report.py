"""The printed explanation and the report of a forecaster."""

import numpy as np
import pytest
from shops import make_shop_table

import nearkin

TABLE = make_shop_table()


@pytest.fixture(scope="module")
def model():
    return nearkin.NearkinForecaster(4, series="shop").fit(TABLE.drop("sales"), TABLE["sales"])


def parse_rows(text, labels):
    lines = [line.replace(",", "").replace("%", "").replace("<", "").split() for line in text.splitlines()]
    return {words[0]: np.array(words[1:], float) for words in lines if len(words) == 6 and words[0] in labels}


@pytest.mark.parametrize("step", [1, 4])
def test_printed_explanation_adds_up_from_real_values(model, step):
    text = repr(model.explain("shop 5", step=step))
    rows = parse_rows(text, ["outcome", "level", "trend", "season", "scale", "adjusted", "weight", "adds"])
    adjusted, weights, contributions = (rows.pop(label) for label in ("adjusted", "weight", "adds"))
    np.testing.assert_allclose(sum(rows.values()), adjusted, atol=0.03)
    np.testing.assert_allclose(weights / 100 * adjusted, contributions, atol=0.001 * adjusted.max())
    prediction = model.predict().filter(shop="shop 5")["prediction"][step - 1]
    np.testing.assert_allclose([contributions[:-1].sum(), contributions[-1]], prediction, atol=0.03)
    _, *name, _, _, month = next(line for line in text.splitlines() if line.startswith("A  ")).split()
    recorded = TABLE.filter(TABLE["month"].cast(str) == month, shop=" ".join(name))["sales"].item()
    assert rows["outcome"][0] == pytest.approx(recorded, abs=0.006)


def test_explanation_is_bounded_and_escaped(model):
    explanation = model.explain()
    assert max(map(len, repr(explanation).splitlines())) <= 80
    assert "Showing 3 of 8 series" in repr(explanation)
    assert "&lt;b&gt;" in explanation._repr_html_()
    assert "<b>" not in explanation._repr_html_()


def test_report_chooses_the_largest_series_and_says_how_to_choose_others(model):
    report = model.report()
    assert [forecast["series"] for forecast in report.facts["forecasts"]] == [f"shop {n}" for n in range(8, 2, -1)]
    assert "report(series=[...])" in next(report.iter_sections()).remarks[-1]


def test_plots_show_the_forecast_and_the_adjusted_analogues(model):
    report, forecast = model.report("<b>$1$", coverage=0.8), model.predict(0.8).filter(shop="<b>$1$")
    axes = report.plot_analogues().axes[0]
    _, forecast_line, history_line, *analogue_lines = axes.lines
    np.testing.assert_allclose(forecast_line.get_ydata()[1:], forecast["prediction"])
    assert history_line.get_ydata()[-1] == TABLE["sales"][47]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(forecast["upper"].max())
    adjusted = [analogue["adjusted"] for analogue in report.facts["forecasts"][0]["analogues"]]
    assert len(analogue_lines) == 3
    for line in analogue_lines:
        assert line.get_ydata()[-4:].tolist() in adjusted
        assert line.get_ydata()[:-4].mean() == pytest.approx(history_line.get_ydata().mean())
    assert "<b>" not in report.to_html()


@pytest.mark.parametrize("values", [[3, 4], [0, 0, 0, 0, 0, 0, 0, 0], [1, 2, 3, None, -2, 5, None, 4, 1]])
def test_short_constant_and_incomplete_series_are_reported(values):
    model = nearkin.NearkinForecaster(5, season_length=2).fit({"year": range(2000, 2000 + len(values))}, values)
    for text in (repr(model.explain(step=5)), model.report().to_html()):
        assert "How they add up" in text
        assert "nan" not in text.replace("dominant", "")

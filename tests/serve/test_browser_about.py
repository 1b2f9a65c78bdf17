"""The page "The model" in Chromium."""

import numpy as np
import polars as pl
import pytest
from command import run_cli
from pages import expect

import nearkin


@pytest.mark.slow
def test_regressor_leads_with_rmse_and_lists_its_most_important_column_first(open_page, client, regressor):
    with open_page(client, "about") as page:
        expect(page.locator(".lead strong")).to_have_text(f"{regressor.summary()['error']['rmse']:,.0f}")
        expect(page.locator("#scores tbody th")).to_contain_text(["RMSE (lower is better)", "MAE (lower is better)"])
        expect(page.locator("#quality .flag")).to_have_count(0)
        expect(page.locator("#relevances tbody th").first).to_have_text("sqft")
        for link in page.locator("main a").all():
            assert link.get_attribute("href").endswith(f"model={client.get('model-id').json()}")


def test_rare_class_leads_with_the_score_of_fit_and_remarks_on_a_worse_log_loss(open_page, serve_replaceable, tmp_path):
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"noise": 1.5 * rng.normal(size=800), "calls": rng.normal(size=800)})
    labels = np.where(table["calls"] + rng.normal(size=800) > 2.2, "left", "stayed")
    client, _ = serve_replaceable(model := nearkin.KNeighborsClassifier(5).fit(table, labels))
    scores = model.summary()["error"]
    assert scores["log_loss"] > model.summary()["baseline"]["log_loss"]
    assert "held-out rows ROC AUC" in " ".join(run_cli("inspect", tmp_path / "served.nearkin").out.split())
    with open_page(client, "about") as page:
        expect(page.locator(".lead")).to_contain_text(f"its ROC AUC was {scores['auc']:.3f}")
        expect(page.locator("#quality")).to_contain_text("Its log loss is worse than that of the plain guess")
        for name in ("ROC AUC", "Average precision"):
            expect(page.locator("#scores tr", has_text=name)).to_contain_text("higher is better")
            expect(page.locator("#scores tr", has_text=name)).not_to_contain_text("worse")
        expect(page.locator("#relevances thead th")).to_have_text(["Column", "Explains alone", "Share of the distance"])
        expect(page.locator("#relevances tbody th")).to_have_text(["calls", "noise"])


@pytest.mark.slow
@pytest.mark.parametrize("path", ["about", "table"])
def test_eighty_long_names_fit_every_width(open_page, serve_replaceable, path):
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.random((100, 80)), [f"<b>{'LongName' * 8}{index}" for index in range(80)])
    labels = pl.Series("Target" * 12, rng.choice(["Label" * 15, "<i>other</i>"], 100))
    client, _ = serve_replaceable(nearkin.KNeighborsClassifier(5).fit(table, labels))
    with open_page(client, path) as page:
        page.locator("summary").click()
        expect(page.locator("main b, main i")).to_have_count(0)
        for width in (390, 1280, 1920):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width

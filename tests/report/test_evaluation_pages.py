import numpy as np
import polars as pl
import pytest
from browser import launch_chromium, open_page
from scipy.integrate import trapezoid

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError

SCRIPT = "<script>window.ran=1</script>\x1b[31m"


def make_evaluation(row_count, has_classes):
    rng = np.random.default_rng(0)
    size = rng.uniform(1e6, 9e6, row_count)
    X = pl.DataFrame({"size": size, SCRIPT: np.array([SCRIPT, r"$5 to $\9_^", "住宅"])[np.arange(row_count) % 3]})
    y = pl.Series(
        SCRIPT, np.where(size > 6e6, SCRIPT, "_low") if has_classes else size * rng.lognormal(0, 0.2, row_count)
    )
    return (KNeighborsClassifier if has_classes else KNeighborsRegressor)(2).fit(X, y).evaluate(by=SCRIPT)


def test_pages_fit_a_narrow_viewport_and_escape_user_text(tmp_path):
    with launch_chromium() as browser:
        for report in (make_evaluation(300, True), make_evaluation(300, False), make_evaluation(3, False)):
            report.save_report(tmp_path / "page.html")
            with open_page(browser, tmp_path / "page.html", 375) as (page, problems):
                assert (problems, page.locator("script").count()) == ([], 0)
            assert "\x1b" not in str(report)
            assert max(map(len, report.to_text(72).splitlines())) <= 72


def test_plot_returns_a_figure_or_reports_its_precondition():
    report = make_evaluation(60, True)
    (_, curve) = report.plot_roc().axes[0].lines
    assert trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(report.facts["scores"]["auc"]["value"])
    with pytest.raises(NearkinError, match="targets are above 0"):
        report.plot_ratios()

import numpy as np
import polars as pl
import pytest
from browser import launch_chromium, open_page

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinRegressor, compare

SCRIPT = "<script>window.ran=1</script>"
IMAGE = '"><img src=x onerror="window.ran=1">'
MONEY = r"$5 to $\9_^"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def make_special_text_table(row_count, extra_column_count=0):
    """Return a table, targets and classes whose text resembles markup, is very long or is outside the default font."""
    rng = np.random.default_rng(0)
    size, kind = rng.normal(5e6, 1e6, row_count), np.arange(row_count) % 3
    columns = {
        SCRIPT: size,
        MONEY: rng.normal(2000, 0.01, row_count),
        "_種類": np.array([IMAGE, "住宅", "</svg>"])[kind],
    }
    columns |= {"lat": rng.uniform(-18, -16, row_count), "lon": (rng.uniform(179, 181, row_count) + 180) % 360 - 180}
    columns |= {
        f"a_very_long_name_with_no_space_in_it_at_all_{index}": rng.normal(size=row_count)
        for index in range(extra_column_count)
    }
    table = pl.DataFrame(columns).with_columns(label=pl.Series([f"{SCRIPT} {row}" for row in range(row_count)]))
    return table, size * (1 + kind), np.array([SCRIPT, MONEY, "Ελληνικά και ещё"])[np.digitize(size, [4.6e6, 5.4e6])]


def build_report(command, task, row_count, extra_column_count):
    """Return the report that `command` (compare, fit or explain) produces for `task`."""
    table, targets, classes = make_special_text_table(row_count, extra_column_count)
    options = {"id": "label", "location": ("lat", "lon")}
    y = pl.Series(IMAGE, targets if task == "regression" else classes)
    if command == "compare":
        if extra_column_count:
            options |= {"columns": None, "split": (0.6, 0.2, 0.2), "degree": [1, 2, 3]}
        return compare(table.with_columns(y), IMAGE, at=table[:1], learned=False, **options)
    if task == "regression":
        estimator = (NearkinRegressor if row_count > 50 else KNeighborsRegressor)(**options)
        queries = table[:1].with_columns(pl.col(SCRIPT) * 3)
    else:
        estimator, queries = KNeighborsClassifier([1, 2, 3], **options), table[:2]
    estimator.fit(table, y)
    return estimator.report(queries) if command == "explain" else estimator.report()


@pytest.mark.parametrize(
    ("row_count", "extra_column_count"),
    [pytest.param(7, 0, id="tiny"), pytest.param(1500, 30, id="wide", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    ("command", "task"),
    [
        pytest.param("compare", "regression", marks=pytest.mark.slow),
        pytest.param("compare", "classification", marks=pytest.mark.slow),
        pytest.param("fit", "regression", marks=pytest.mark.slow),
        ("fit", "classification"),
        ("explain", "regression"),
        pytest.param("explain", "classification", marks=pytest.mark.slow),
    ],
)
def test_report_renders_without_layout_or_escaping_errors(
    browser, tmp_path, command, task, row_count, extra_column_count
):
    build_report(command, task, row_count, extra_column_count).save_report(path := tmp_path / "report.html")
    assert path.stat().st_size < 3_000_000
    with open_page(browser, path, width=400) as (page, problems):
        assert problems == []
        assert page.evaluate("window.ran") is None
        assert page.locator("script, img").count() == 0
        assert IMAGE in page.locator("h1").inner_text()
        svg_texts = page.locator("svg text").all_text_contents()
        assert any("<script>" in text for text in svg_texts)
        if command != "explain" and not extra_column_count:
            assert {MONEY, "_種類", "住宅"} <= set(svg_texts)


def test_browser_check_detects_each_type_of_problem(browser, tmp_path):
    labels = '<text x="5" y="20">one</text><text x="9" y="22">two</text><text x="90" y="40">three</text>'
    (path := tmp_path / "bad.html").write_text(
        f'<div role="img" style="width:900px"><svg width="100" height="50">{labels}</svg></div>'
        '<img src="other.png"><script>console.error("oops")</script>'
    )
    with open_page(browser, path, width=400) as (_, problems):
        for expected in ("scrolls sideways", "no text alternative", "overlaps", "is cut", "request:", "oops"):
            assert any(expected in problem for problem in problems), expected

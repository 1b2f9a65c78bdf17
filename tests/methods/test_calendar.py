import datetime as dt

import numpy as np
import polars as pl
import pytest
from dateutil.easter import easter

import nearkin
from nearkin import NearkinClassifier, NearkinRegressor
from nearkin._methods.learned.selection.calendar_parts import _find_significant_parts
from nearkin._schema.calendar import CALENDAR_PARTS

EPOCH = dt.datetime(1970, 1, 1)


def to_epoch_days(timestamps):
    return np.array([(timestamp - EPOCH) / dt.timedelta(days=1) for timestamp in timestamps])


def make_daily_sales(years=4):
    """Return dates and daily sales that rise linearly, double on Saturdays and stop on 25 December."""
    dates = [dt.date(2019, 1, 1) + dt.timedelta(days=day) for day in range(365 * years + 1)]
    sales = np.array([(100 + 100 * (day.weekday() == 5)) * (f"{day:%m%d}" != "1225") for day in dates])
    return pl.DataFrame({"day": dates}), sales + 0.02 * np.arange(len(dates)) + np.random.default_rng(0).normal(
        0, 3, len(dates)
    )


def test_calendar_parts_match_the_standard_library():
    minutes = np.random.default_rng(0).integers(-(10**8), 10**8, 300).tolist()
    timestamps = [EPOCH + dt.timedelta(minutes=offset) for offset in minutes]
    for part, template in zip(
        CALENDAR_PARTS[:4], ("{0:%H:%M}", "{0:%A}", "{0.day} {0:%B}", "{0.day} {0:%B}"), strict=True
    ):
        assert list(map(part.format_value, to_epoch_days(timestamps))) == list(map(template.format, timestamps))
    for part in CALENDAR_PARTS:
        assert np.isnan(part.extract_values(np.array([np.nan]))).all()


def test_moving_holidays_have_one_value_in_every_year():
    holidays = {
        "weekday of month": [(2018, 11, 22), (2019, 11, 28), (2024, 11, 28), (2026, 11, 26)],
        "last weekday of month": [(2020, 5, 25), (2021, 5, 31), (2024, 5, 27)],
        "days from Easter": [(2008, 3, 21), (2019, 4, 19), (2024, 3, 29)],
    }
    for part in CALENDAR_PARTS[4:]:
        days = to_epoch_days([dt.datetime(*date) for date in holidays[part.name]])
        (value,) = set(part.extract_values(days))
        assert np.count_nonzero(part.extract_values(days[0] + np.arange(-180, 180)) == value) == 1


@pytest.mark.slow
def test_daily_forecast_follows_moving_holidays():
    table, sales = make_daily_sales(7)
    dates = table["day"].to_list()
    is_holiday = np.array(
        [(f"{day:%b%a}" == "NovThu" and 22 <= day.day <= 28) or (easter(day.year) - day).days == 2 for day in dates]
    )
    sales = sales - 90 * is_holiday
    model = NearkinRegressor(time="day").fit(table[:-365], sales[:-365])
    errors = model.predict(table[-365:]) - sales[-365:]
    assert np.abs(errors[is_holiday[-365:]]).max() < 30
    assert "Easter -2" in str(model.explain({"day": [dt.date(2025, 4, 18)]}))


@pytest.mark.parametrize(
    ("effect", "expected"),
    [
        (lambda timestamp: 0, ()),
        (lambda timestamp: (timestamp - EPOCH).days / 200, ()),  # A linear trend is not seasonal.
        (lambda timestamp: timestamp.hour in (8, 9, 17), ("time of day",)),
        (lambda timestamp: timestamp.weekday() > 4, ("weekday",)),
        (lambda timestamp: np.cos(timestamp.timetuple().tm_yday / 58.1), ("time of year",)),
        (lambda timestamp: 8 * ((timestamp.month, timestamp.day) == (7, 4)), ("yearly date",)),
    ],
)
def test_only_periodic_effects_are_selected(effect, expected):
    rng = np.random.default_rng(1)
    timestamps = [EPOCH + dt.timedelta(hours=hours) for hours in rng.integers(0, 24 * 365 * 5, 6000).tolist()]
    residuals = np.array(list(map(effect, timestamps))) + rng.normal(size=len(timestamps))
    assert _find_significant_parts(to_epoch_days(timestamps), residuals[:, None]) == expected


def test_noise_rarely_selects_a_calendar_part():
    rng = np.random.default_rng(2)
    selected_parts = [
        _find_significant_parts(rng.uniform(0, 1500, 500), rng.standard_t(3, (500, 1))) for _ in range(200)
    ]
    assert sum(map(bool, selected_parts)) <= 6


def test_forecast_combines_trend_weekdays_and_holidays(tmp_path):
    NearkinRegressor(time="day", n_jobs=1).fit(*make_daily_sales()).save(tmp_path / "shop.nearkin")
    model = nearkin.load(tmp_path / "shop.nearkin")
    friday, saturday, christmas = model.predict({"day": ["2023-06-02", "2023-06-03", "2023-12-25"]})
    assert (friday, saturday) == pytest.approx((132.3, 232.3), rel=0.04)
    assert christmas < 80

    explanation = model.explain({"day": "2023-06-03"})
    assert all(fragment in repr(explanation) for fragment in ("weekday", "Saturday", "3 June"))
    (query,) = explanation.to_dict()["queries"]
    assert sum(neighbor["weight"] * neighbor["adjusted"] for neighbor in query["neighbours"]) == pytest.approx(saturday)
    for neighbor in query["neighbours"]:
        weekday = f"{dt.date.fromisoformat(neighbor['values']['day']):%A}"
        phrase = neighbor.get("contrasts", {}).get("day", "")
        assert (f"Saturday against {weekday}" in phrase) == (weekday != "Saturday")
    assert not any("category" in flag for flag in model.add({"day": ["2023-01-01"]}, [130]).flags(None)[-1])


def test_classifier_uses_calendar_parts_and_accepts_missing_dates():
    X, sales = make_daily_sales(years=1)
    model = NearkinClassifier(n_jobs=1).fit(X, sales > 160)
    assert model.predict({"day": ["2020-02-07", "2020-02-08", None]}).tolist() == [False, True, False]

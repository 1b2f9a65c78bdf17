"""Inference of the step, the seasons and the future dates, with pandas's calendar as the oracle."""

import numpy as np
import pandas as pd
import pytest
from series import fit_series, fit_shops, make_shop_sales

from nearkin import NearkinError, NearkinForecaster


def make_noise(count):
    return np.random.default_rng(0).normal(10, 1, count)


@pytest.mark.parametrize(
    ("frequency", "count", "season_lengths"),
    [
        ("YS", 12, []),
        ("10YS", 12, []),
        ("YE-JUN", 12, []),
        ("QS", 12, [4]),
        ("QE-NOV", 12, [4]),
        ("MS", 26, [12]),
        ("ME", 26, [12]),
        ("BMS", 26, [12]),
        ("BME", 26, [12]),
        ("W-TUE", 60, [52]),
        ("4W", 30, [13]),
        ("3D", 20, []),
        ("D", 30, [7]),
        ("D", 370, [7, 365]),
        ("B", 32, [5]),
        ("6h", 60, [4, 28]),
        ("h", 170, [24, 168]),
        ("bh", 130, [8, 40]),
        ("30min", 100, [48]),
        ("s", 20, []),
    ],
)
def test_future_dates_and_seasons_follow_the_calendar(frequency, count, season_lengths):
    dates = pd.date_range("2001-01-01", periods=count + 9, freq=frequency)
    is_kept = np.arange(count) != 5  # A missing period must not change the step.
    model = fit_series(dates[:count][is_kept], make_noise(count - 1), horizon=9)
    assert pd.to_datetime(model.predict()["time"].to_list()).tolist() == dates[count:].tolist()
    assert (model.summary()["season_lengths"], model.summary()["missing_periods"]) == (season_lengths, 1)


@pytest.mark.parametrize("zone", ["Europe/London", "America/New_York", "Asia/Kolkata", "UTC"])
@pytest.mark.parametrize(("frequency", "count"), [("D", 60), ("MS", 20), ("h", 50)])
def test_zoned_dates_continue_in_their_zone(zone, frequency, count):
    dates = pd.date_range(
        "2021-09-20" if frequency != "h" else "2021-10-29", periods=count + 9, freq=frequency, tz=zone
    )
    times = fit_series(dates[:count], make_noise(count), horizon=9).predict()["time"]
    assert (times.dtype.time_zone, times.to_list()) == (zone, dates[count:].tolist())


def test_daily_text_with_changing_offsets_continues_in_local_dates():
    dates = pd.date_range("2021-03-01", periods=60, freq="D", tz="Europe/Berlin")
    assert str(fit_series(dates.astype(str), make_noise(60)).predict()["time"][0]) == "2021-04-30"


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([1950, 1960, 1970, 1990, 2000], [2010, 2020, 2030]),
        ([2000, 2002, 2004, 2006, 2007, 2008], [2009, 2010, 2011]),
        ([0.1, 0.2, 0.3, 0.4, 0.5], [0.6, 0.7, 0.8]),
        ([-7, -5, -3, -1, 1], [3, 5, 7]),
        (["1991", "1992", "1993", "1994", "1995"], [1996, 1997, 1998]),
    ],
)
def test_evenly_spaced_numbers_are_continued(times, expected):
    assert fit_series(times, make_noise(len(times))).predict()["time"].to_list() == expected


def test_weekly_series_keep_their_own_weekdays():
    dates = [pd.date_range("2021-01-01", periods=11, freq=day) for day in ("W-MON", "W-FRI")]
    table = {"shop": np.repeat([1, 2], 10), "week": np.concatenate([days[:10] for days in dates])}
    forecast = NearkinForecaster(1, series="shop").fit(table, make_noise(20)).predict()
    assert forecast.select("shop", "week").rows() == [(1, dates[0][10].date()), (2, dates[1][10].date())]


def test_a_weekday_that_is_missing_by_chance_is_still_forecast():
    dates = pd.date_range("2021-01-04", periods=21, freq="D")
    dates = dates[(dates.day_of_week != 1) & ~np.isin(np.arange(21), [3, 4, 11, 12, 17])]
    assert fit_series(dates, make_noise(len(dates)), horizon=7).summary()["season_lengths"] == [7]


def test_two_rows_for_one_date_are_named():
    sales = make_shop_sales(3, 12)
    with pytest.raises(NearkinError, match=r"Row 36.*'2018-03-01'.*row 14, for shop 'S001'") as error:
        fit_shops(pd.concat([sales, sales[14:15]], ignore_index=True))
    assert (error.value.row, error.value.column) == (36, "month")
    with pytest.raises(NearkinError, match="series="):
        fit_series(sales["month"], sales["sales"])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2020-01-01", "2020-02-01", "2020-03-17", "2020-04-01", "2020-05-01"], r"Row 2.*2020-03-17.*1 month"),
        (["2020-01-02", "2020-01-08", "2020-01-15", "2020-01-22", "2020-01-29"], r"Row 0.*2020-01-02.*1 week"),
        (["2020-01-01", "2020-01-04", "2020-01-12", "2020-01-14", "2020-01-27"], "irregular"),
        ([2000, 2002, 2005, 2006, 2008], r"Row 2.*2005"),
        ([2016, 2017, 2018, 2019, 20200], r"Row 4.*20200"),
        (["2020-01-01", None, "2020-03-01", "2020-04-01", "2020-05-01"], r"Row 1.*not a time"),
        (["red", "green", "blue", "red", "green"], "dates or numbers"),
    ],
)
def test_unusable_times_are_named(times, message):
    with pytest.raises(NearkinError, match=message):
        fit_series(times, make_noise(5))

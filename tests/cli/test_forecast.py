"""`nearkin forecast`, and `nearkin inspect` of a forecaster."""

import subprocess
import sys

import polars as pl
import pytest
from command import run_cli
from polars.testing import assert_frame_equal
from shops import make_shop_table

import nearkin

TABLE = make_shop_table()
OPTIONS = ("--target", "sales", "--series", "shop", "--horizon", 3)


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    TABLE.write_csv(path := tmp_path_factory.mktemp("forecast") / "shops.csv")
    return path


@pytest.fixture(scope="module")
def model_path(table_path):
    path = table_path.with_suffix(".nearkin")
    assert run_cli("forecast", table_path, *OPTIONS, "--save", path).status == 0
    return path


def test_output_equals_the_estimator_forecast(table_path, tmp_path):
    options = ("--coverage", 0.8, "--season-length", "6,12", "--jobs", 1, "-o", tmp_path / "out.parquet")
    outcome = run_cli("forecast", table_path, *OPTIONS, *options)
    model = nearkin.NearkinForecaster(3, series="shop", season_length=[6, 12]).fit(TABLE.drop("sales"), TABLE["sales"])
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), model.predict(0.8))
    assert model.summary()["verdict"] in " ".join(outcome.out.split())
    assert "seasons of 6 and 12 periods" in outcome.out


def test_saved_forecaster_is_printed_inspected_and_explained(model_path, tmp_path):
    expected = nearkin.load(model_path).predict()["prediction"].to_list()
    assert [float(row["prediction"]) for row in run_cli("forecast", model_path, "-o", "-").rows] == expected
    facts = run_cli("forecast", model_path, "--json", "--explain", "shop 3").json
    assert [row["prediction"] for row in facts["forecast"]] == expected
    assert facts["explanation"]["forecasts"][0]["prediction"] == expected[6:9]
    assert run_cli("inspect", model_path, "--json").json["mae"] == facts["mae"]
    assert run_cli("forecast", model_path).out.startswith(run_cli("inspect", model_path).out)

    outcome = run_cli("forecast", model_path, "--explain", "shop 3", "--step", 2, "--report", tmp_path / "page.html")
    assert outcome.out.startswith("Forecast sales of shop 3 for 2024-02-01")
    assert (tmp_path / "page.html").read_text().count("<h2>shop: ") == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--series", "shop"), "with --target"),
        (("--target", "sales"), "tell the series apart with --series"),
        (("--target", "sales", "--series", "shop,sales"), "'sales' is the column to forecast"),
        ((*OPTIONS, "--horizon", 0), "--horizon must be"),
        ((*OPTIONS, "--season-length", "year"), "whole numbers"),
        ((*OPTIONS, "--jobs", 0), "--jobs"),
        ((*OPTIONS, "--explain", "shop 9"), "no series 'shop 9'"),
        ((*OPTIONS, "--explain", "shop 3", "--step", 4), "--step must be"),
        ((*OPTIONS, "--save", "out.csv"), "cannot both be written"),
        ((*OPTIONS, "-o", "out.nearkin"), "give --save"),
        ((*OPTIONS, "-o", "-", "--json"), "cannot be given with"),
    ],
)
def test_invalid_options_write_nothing(table_path, tmp_path, monkeypatch, arguments, expected):
    monkeypatch.chdir(tmp_path)
    assert expected in run_cli("forecast", table_path, "-o", "out.csv", *arguments).error
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["-o", "--save"])
def test_input_is_not_replaced(table_path, flag):
    assert "would replace the input" in run_cli("forecast", table_path, *OPTIONS, flag, table_path).error


def test_saved_forecaster_refuses_new_settings(model_path):
    assert "--horizon cannot change" in run_cli("forecast", model_path, "--horizon", 6).error


@pytest.mark.slow
def test_command_imports_neither_scikit_learn_nor_matplotlib(table_path):
    script = (
        "import sys; from nearkin._cli.main import main; assert main() == 0;"
        "assert not {'sklearn', 'matplotlib', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, "forecast", table_path, *map(str, OPTIONS)], check=True)

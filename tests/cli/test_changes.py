"""`nearkin explain`, `update` and `condense`."""

import json
import subprocess
import sys

import polars as pl
import pytest
from data import EXAMPLES

import nearkin
from nearkin._cli.main import main

HOMES = pl.read_csv(EXAMPLES / "sacramento.csv").sample(fraction=1, shuffle=True, seed=0)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """A function that runs a command line and returns its output, in a directory with a model of 800 of 932 sales."""

    def run_command(command_line, expected_status=0):
        assert main(command_line.split()) == expected_status
        captured = capsys.readouterr()
        if expected_status:
            return captured.err
        return json.loads(captured.out) if "--json" in command_line else captured.out

    monkeypatch.chdir(tmp_path)
    HOMES[:800].write_csv("old.csv")
    HOMES[800:].write_csv("new.csv")
    run_command("fit old.csv --target price -k 8 --scale standard --id city -o model")
    return run_command


def test_explain_agrees_with_predict(run):
    predicted = pl.read_csv(run("predict model new.csv").encode()).row(7, named=True)
    result = run("explain model new.csv --row 7 --json")
    assert [result[name] for name in ("prediction", "lower", "upper")] == pytest.approx(
        [predicted[name] for name in ("prediction", "lower", "upper")]
    )
    assert sum(neighbor["weight"] * neighbor["adjusted"] for neighbor in result["neighbours"]) == pytest.approx(
        result["prediction"]
    )
    assert all(HOMES[neighbor["row"], "city"] == neighbor["id"] for neighbor in result["neighbours"])
    pairs = " ".join(f"--set {name}={value}" for name, value in result["values"].items())
    HOMES[800:].drop("price").write_csv("unsold.csv")  # The grid shows a row's own target, if it has one.
    assert run(f"explain model {pairs}") == run("explain model unsold.csv --row 7")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("explain model new.csv", "from 0 to 131"),
        ("explain model new.csv --row 132", "from 0 to 131"),
        ("explain model --row 1", "Give either"),
        ("update model -o model", "nothing to do"),
        ("update model --add new.csv --remove 800 -o model", "holds no row 800"),
        ("update model --remove 0-799 -o model", "leave 0 rows"),
        ("update model --add new.csv -o new.csv", "would replace the input"),
        ("condense model --edit -o model", "classic classifiers"),
    ],
)
def test_invalid_arguments_give_one_error_and_leave_the_model_unchanged(run, tmp_path, command_line, message):
    before = (tmp_path / "model").read_bytes()
    assert message in run(command_line, expected_status=2)
    assert (tmp_path / "model").read_bytes() == before


def test_update_reports_added_and_removed_rows(run):
    residuals = nearkin.load("model").predict(HOMES[800:]) - HOMES[800:, "price"].to_numpy()
    result = run("update model --add new.csv --remove 3,10-11 -o other --json")
    assert [(removed["row"], removed["target"]) for removed in result["removed"]] == [
        (row_id, HOMES[row_id, "price"]) for row_id in (3, 10, 11)
    ]
    assert result["added"]["before_adding"]["error"]["mae"] == pytest.approx(abs(residuals).mean())
    assert not result["added"]["before_adding"]["refit_advised"]
    assert nearkin.load("other").kneighbors(HOMES[931], 1)[1] == 931
    output = run("update other --remove 931 -o other")
    assert str(HOMES[931, "price"]) in output
    assert "had 929 rows and now has 928" in output


@pytest.mark.slow
def test_update_reports_drift_and_refits_a_learned_model(run):
    HOMES[800:].with_columns(pl.col("price") * 2).write_csv("boom.csv")
    assert "the new rows differ from the old" in run("update model --add boom.csv -o other")
    run("fit old.csv --target price -o learned")
    assert "fitted again" in run("update learned --add boom.csv -o other")


def test_added_rows_take_weights_from_the_fitted_weight_column(run, tmp_path):
    (tmp_path / "one.csv").write_text("x,y,w\n1.5,10,100\n9.5,50,100\n")
    (tmp_path / "two.csv").write_text("x,y,w\n1.5,30,300\n")
    run("fit one.csv --target y --task regression -k 2 --sample-weight w -o small")
    run("update small --add two.csv -o small")
    assert nearkin.load("small").predict([[1.5]]) == [25]


def start_command(command_line, preamble=""):
    return subprocess.Popen(
        [
            sys.executable,
            "-c",
            f"{preamble}\nfrom nearkin._cli.main import main\nraise SystemExit(main({command_line.split()}))",
        ]
    )


@pytest.mark.slow
def test_concurrent_updates_all_take_effect(run):
    delay_replace = (
        "import os, time; replace = os.replace; os.replace = lambda *paths: (time.sleep(1), replace(*paths))"
    )
    processes = [start_command(f"update model --remove {row} -o model", delay_replace) for row in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert nearkin.load("model").summary()["rows"] == 797


def test_killed_update_leaves_the_old_model_and_no_lock(run, tmp_path):
    before = (tmp_path / "model").read_bytes()
    kill_on_write = "import os, numpy; numpy.lib.format.write_array = lambda *_, **__: os.kill(os.getpid(), 9)"
    assert start_command("update model --add new.csv -o model", kill_on_write).wait() in (-9, 9)  # 9 on Windows
    assert (tmp_path / "model").read_bytes() == before
    assert run("update model --add new.csv -o model --json")["rows"] == 932


def test_condense_reports_rows_size_and_error_before_and_after(run, tmp_path):
    result = run("condense model --tolerance 0.1 -o small --json")
    before, after = result["before"], result["after"]
    assert after["rows"] == nearkin.load("small").summary()["rows"] < 0.7 * before["rows"]
    assert after["bytes"] == (tmp_path / "small").stat().st_size < before["bytes"]
    assert after["error"]["rmse"] < 1.2 * before["error"]["rmse"]
    assert "Before: 800 rows" in run("condense model -o small")

"""Options that control how a file is parsed, and validation of output paths."""

import numpy as np
import polars as pl
import pytest
from command import run_cli

TABLE = pl.DataFrame({"age": [-1, 20, 999, 40], "change": [-1, 999, 3, 0], "y": [1.5, 2, 7, 4]})


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("t.csv")
    assert run_cli("fit", "t.csv", "--target", "y", "-k", 1, "-o", "m.nearkin").status == 0
    return "m.nearkin"


@pytest.mark.parametrize(
    ("value", "expected_counts"),
    [("-1", [1, 1]), ("AGE=-1", [1, 0]), ("age=-1,999", [2, 0]), ("age=20,change=-1,999", [1, 2]), ("<=5", [0, 0])],
)
def test_missing_option_accepts_column_names(value, expected_counts):
    result = run_cli("inspect", "-", "--json", f"--missing={value}", stdin=TABLE.write_csv().encode()).json
    assert [column["missing"] for column in result["columns"][:2]] == expected_counts


def test_missing_option_rejects_an_unknown_column():
    assert "Did you mean 'age'" in run_cli("inspect", "-", "--missing", "aeg=1", stdin=TABLE.write_csv().encode()).error


@pytest.mark.parametrize(("option", "row_count"), [(("--skip", 2), 4), (("--cells", "A3:C5"), 2)])
def test_skip_and_cells_options_locate_the_table(option, row_count):
    result = run_cli("inspect", "-", "--json", *option, stdin=b"p,q,r\ns,t,u\n" + TABLE.write_csv().encode()).json
    assert (result["rows"], result["dialect"]["header_line"]) == (row_count, 3)


def test_compare_detects_a_numeric_header_from_the_target_name():
    table = pl.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), schema=["850", "852"], orient="row")
    assert run_cli("compare", "-", "--target", "852", "--no-learned", stdin=table.write_csv().encode()).status == 0


@pytest.mark.parametrize(
    "command",
    [("fit", "t.csv", "--target", "y"), ("compare", "t.csv", "--target", "y"), ("explain", "m.nearkin", "t.csv")],
)
def test_report_path_must_end_in_html(command, model_path, tmp_path):
    assert "End its name with .html" in run_cli(*command, "--report", "a.pdf").error
    assert not (tmp_path / "a.pdf").exists()


@pytest.mark.parametrize("output", ["d/part/a.parquet", "d/new.csv", "d/part/../new.parquet", "linked.parquet"])
def test_output_inside_an_input_directory_is_rejected(output, model_path, tmp_path):
    (tmp_path / "d/part").mkdir(parents=True)
    TABLE.write_parquet("d/part/a.parquet")
    (tmp_path / "linked.parquet").hardlink_to("d/part/a.parquet")
    assert "the input" in run_cli("predict", model_path, "d", "-o", output).error
    assert run_cli("predict", model_path, "d", "-o", "d.parquet").status == 0

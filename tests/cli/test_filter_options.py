"""Command-line options for filters, row labels and top neighbours."""

import polars as pl
import pytest
from command import run_cli
from data import EXAMPLES

LOTS = """\
lot,sqft,kind,sold,price
2,900,"Flat, top floor",2020-01-10,90.5
0,1000,House,2020-03-01,100.5
A-7,1000,House,2020-03-01,120.5
007,1500,Villa,2021-01-01,150.5
20-29,2000,Villa,2021-02-01,200.5
9001,2100,,2021-02-01,210.5
"""
QUERY_OPTIONS = ["--set", "sqft=1010", "--set", "kind=House", "--set", "sold=2020-02-01"]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("lots") / "model"
    assert run_cli("fit", "-", "--target", "price", "-k", 6, "--id", "lot", "-o", path, stdin=LOTS.encode()).status == 0
    return path


@pytest.mark.parametrize(
    ("options", "expected_row_ids"),
    [
        (["--same", "Kind"], {1, 2}),
        (["--within", "sqft=490,sold=22"], {0}),
        (["--where", "kind=Flat, top floor"], {0}),
        (["--where", "kind=house,villa", "--exclude", "1"], {2, 3, 4}),
        (["--where", "kind=", "--where", "kind=House"], {1, 2, 5}),
        (["--where", "sqft=900,1500"], {0, 3}),
        (["--where", "sold=2021-01-01"], {3}),
        (["--only", "A-7,007,20-29"], {2, 3, 4}),
        (["--only", "2-4"], {2, 3, 4}),
        (["--only", "id:2", "--only", "9001"], {0, 5}),
    ],
)
def test_filter_options_restrict_the_neighbors(model_path, options, expected_row_ids):
    neighbors = run_cli("explain", model_path, *QUERY_OPTIONS, *options, "--json").json["neighbours"]
    assert {neighbor["row"] for neighbor in neighbors} == expected_row_ids
    (output_row,) = run_cli("predict", model_path, *QUERY_OPTIONS, *options, "--neighbours", 6).rows
    assert {
        int(output_row[f"neighbour_{rank}"]) for rank in range(1, 7) if output_row[f"neighbour_{rank}"]
    } == expected_row_ids
    assert f"only {len(expected_row_ids)} row" in output_row["flags"]


def test_prediction_is_empty_when_no_row_passes_the_filter(model_path):
    options = ["--where", "kind=Villa", "--within", "sold=30"]
    (output_row,) = run_cli("predict", model_path, *QUERY_OPTIONS, *options).rows
    assert output_row["prediction"] == ""
    assert "no row is within 30 days of this sold (2020-02-01), of those" in output_row["flags"]
    assert "within 30 days" in " ".join(run_cli("explain", model_path, *QUERY_OPTIONS, *options).out.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--same", "lot"], "--same names 'lot', which is not a feature"),
        (["--where", "sqft=1,000"], "without commas"),
        (["--within", "kind=1"], "Use --same or --where"),
        (["--exclude", "B-9"], "no row whose 'lot' is 'B-9'"),
    ],
)
def test_invalid_filter_options_are_rejected(model_path, options, message):
    assert message in run_cli("predict", model_path, *QUERY_OPTIONS, *options).error


def test_remove_accepts_labels_and_warns_of_a_row_id_that_is_also_a_label(model_path, tmp_path):
    resales = LOTS.replace("A-7", "A-8").replace(",202", ",203")
    assert run_cli("update", model_path, "--add", "-", "-o", tmp_path / "more", stdin=resales.encode()).status == 0
    outcome = run_cli("update", tmp_path / "more", "--remove", "A-7,0", "-o", tmp_path / "fewer", "--json")
    assert [removed["row"] for removed in outcome.json["removed"]] == [0, 2]
    assert "--remove id:0" in outcome.err


@pytest.mark.parametrize(
    "settings", [pytest.param([], marks=pytest.mark.slow), ["-k", 4, "--weights", "distance", "--columns", "beds,type"]]
)
def test_top_neighbor_columns_match_the_explanation(settings, tmp_path):
    homes = pl.read_csv(EXAMPLES / "sacramento.csv").drop("city", "zip").with_row_index("lot")
    homes = homes.with_columns(pl.format("L{}", "lot").alias("lot"), weight=1 + pl.col("price") % 7)
    homes[:300].write_csv(tmp_path / "old.csv")
    homes[296:304].write_csv(tmp_path / "some.csv")  # Half of these are stored rows.
    role_options = ["--target", "price", "--id", "lot", "--sample-weight", "weight"]
    assert run_cli("fit", tmp_path / "old.csv", *role_options, *settings, "-o", tmp_path / "model").status == 0
    arguments = tmp_path / "model", tmp_path / "some.csv", "--exclude", "0-40"
    for row_index, output_row in enumerate(run_cli("predict", *arguments, "--neighbours", 3).rows):
        explanation = run_cli("explain", *arguments, "--row", row_index, "--json").json
        weights = {neighbor["row"]: neighbor["weight"] for neighbor in explanation["neighbours"]}
        assert float(output_row["prediction"]) == pytest.approx(explanation["prediction"])
        for rank, neighbor in enumerate(explanation["neighbours"][:3], 1):
            row_id, label, weight = (output_row[f"neighbour_{rank}{suffix}"] for suffix in ("", "_id", "_weight"))
            assert (float(weight), weights[int(row_id)]) == pytest.approx((neighbor["weight"], neighbor["weight"]))
            assert label == f"L{row_id}"


def test_evaluate_applies_the_filter(model_path):
    result = run_cli("evaluate", model_path, "--same", "kind", "--json").json
    assert result["scores"]["mae"]["value"] == pytest.approx((20 + 20 + 50 + 50) / 4)
    assert "with no row that meets the filter" in str(result)

import json
import zipfile

import polars as pl
import pytest
from command import run_cli

from nearkin import read_table
from nearkin._io import decoding

TRAIN = "size,kind,price\n" + "".join(f"{size},{'ab'[size % 2]},{size * 10}.5\n" for size in range(1, 31))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A directory with a regressor named `price` and a classifier named `kind`."""
    directory = tmp_path_factory.mktemp("models")
    for target, drop in ("price", []), ("kind", ["--drop", "price"]):
        assert (
            run_cli(
                "fit", "-", "--target", target, *drop, "-k", 1, "-o", directory / target, stdin=TRAIN.encode()
            ).status
            == 0
        )
    return directory


def test_input_cells_are_echoed_verbatim(model_directory):
    table = "note;KIND;size;prediction;^a$;\n=1+1; B ;3,0;-5;007;\n;a;4;x;;\n"
    outcome = run_cli("predict", model_directory / "price", "-", "--encoding", "utf-16", stdin=table.encode("utf-16"))
    header, first, second = outcome.out.splitlines()
    assert header == "note,KIND,size,prediction,^a$,prediction_2,lower,upper,flags"
    assert first.startswith('\'=1+1, B ,"3,0",-5,007,30.5,')
    assert second.startswith(",a,4,x,,40.5,")


def test_classifier_outputs_one_probability_per_class(model_directory):
    (row,) = run_cli("predict", model_directory / "kind", "--set", "Size=3").rows
    assert row == {"size": "3", "prediction": "b", "probability_a": "0.0", "probability_b": "1.0", "flags": ""}


def test_coverage_sets_the_interval_or_reports_too_few_rows(model_directory):
    def run_with_coverage(coverage):
        return run_cli(
            "predict", model_directory / "price", "--set", "size=3", "--set", "kind=", "--coverage", coverage
        )

    (row,) = run_with_coverage(0.95).rows
    assert float(row["lower"]) < float(row["prediction"]) < float(row["upper"])
    assert (run_with_coverage(0.999).rows[0]["lower"], "Too few rows" in run_with_coverage(0.999).err) == ("", True)
    assert "between 0 and 1" in run_with_coverage(90).error


def test_out_of_range_query_is_flagged(model_directory):
    outcome = run_cli("predict", model_directory / "price", "-", stdin=b"size,kind\n3,b\n500,c\n")
    assert outcome.rows[0]["flags"] == ""
    assert "outside the training range" in outcome.rows[1]["flags"]
    assert "1 of 2 predictions" in outcome.err


def test_empty_table_gives_only_a_header(model_directory):
    for target, added_columns in ("price", "lower,upper"), ("kind", "probability_a,probability_b"):
        assert (
            run_cli("predict", model_directory / target, "-", stdin=b"size,kind\n").out
            == f"size,kind,prediction,{added_columns},flags\n"
        )


def test_headerless_file_is_matched_by_column_position(tmp_path):
    assert (
        run_cli("fit", "-", "--target", "0", "-k", 1, "-o", tmp_path / "m", stdin=b"1.5,1,10\n2.5,2,20\n").status == 0
    )
    for table in (b"9,2,20\n", b"2,20\n"):
        assert run_cli("predict", tmp_path / "m", "-", stdin=table).rows[0]["prediction"] == "2.5"


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_streaming_gives_the_same_output_and_a_late_error_keeps_the_old_file(
    model_directory, tmp_path, monkeypatch, suffix
):
    table, output = TRAIN + TRAIN.partition("\n")[2] * 30, tmp_path / f"out.{suffix}"
    unstreamed = [
        float(row["prediction"])
        for row in run_cli("predict", model_directory / "price", "-", "--in-sample", stdin=table.encode()).rows
    ]
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2000)
    assert (
        run_cli("predict", model_directory / "price", "-", "--in-sample", "-o", output, stdin=table.encode()).status
        == 0
    )
    assert read_table(output)["prediction"].to_list() == unstreamed == [size * 10 + 0.5 for size in range(1, 31)] * 31
    before = output.read_bytes()
    failed = run_cli("predict", model_directory / "price", "-", "-o", output, stdin=f"{table}big,a,1\n".encode())
    assert "line 932, column 'size'" in failed.error
    assert (output.read_bytes(), list(tmp_path.iterdir())) == (before, [output])


def test_parquet_columns_keep_their_types(model_directory, tmp_path):
    table = pl.DataFrame({"size": [3], "kind": ["b"], "tags": [["x"]]})
    table.write_parquet(tmp_path / "in.parquet")
    assert (
        run_cli("predict", model_directory / "price", tmp_path / "in.parquet", "-o", tmp_path / "out.parquet").status
        == 0
    )
    assert pl.read_parquet(tmp_path / "out.parquet")[:, :4].equals(table.with_columns(prediction=30.5))
    assert run_cli("predict", model_directory / "price", tmp_path / "in.parquet").rows[0]["tags"] == "['x']"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either a table"),
        ("- --set size=1", "either a table"),
        ("-", "missing 'kind'"),
        ("--set size=1", "no value for 'kind'"),
        ("--set sise=1", "Did you mean 'size'?"),
        ("--set size=1 --set size=2", "twice"),
        ("--set size=big --set kind=a", "--set, column 'size': 'big' is not a number"),
    ],
)
def test_invalid_queries_are_rejected(model_directory, arguments, message):
    assert message in run_cli("predict", model_directory / "price", *arguments.split(), stdin=b"size\n1\n").error


def test_invalid_model_files_are_rejected(model_directory, tmp_path):
    (tmp_path / "cut").write_bytes((model_directory / "price").read_bytes()[:-50])
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("nearkin.json", json.dumps({"format": 999}))
    for name, message in ("cut", "damaged"), ("newer", "newer version"), ("absent", "No such file"):
        assert message in run_cli("predict", tmp_path / name, "--set", "size=1").error
        assert message in run_cli("inspect", tmp_path / name).error

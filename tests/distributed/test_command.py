"""The `--scheduler` option. Most of these tests run tasks in process; test_cluster.py uses a real cluster."""

import socket
import subprocess
import sys
from contextlib import nullcontext

import polars as pl
import pytest
from command import run_cli
from polars.testing import assert_frame_equal
from sharding import make_tied_table

from nearkin._cli import cluster

TABLE = pl.from_pandas(make_tied_table(600))
FIT_OPTIONS = ("--target", "price", "-k", 4, "--scale", "range", "--drop", "kind", "--time", "day", "--group", "house")
ON_CLUSTER = ("--scheduler", "ADDRESS")


@pytest.fixture
def mock_cluster(monkeypatch, synchronous_scheduler):
    monkeypatch.setattr(cluster, "connect_to_cluster", lambda scheduler: nullcontext())
    monkeypatch.setattr(cluster, "MAX_SHARD_VALUES", 1500)
    monkeypatch.setattr(cluster, "MAX_QUERY_PARTITION_VALUES", 3000)


@pytest.fixture
def table_directory(tmp_path):
    directory = tmp_path / "table"
    directory.mkdir()
    for index, (start, stop) in enumerate([(0, 0), (0, 250), (250, 251), (251, 251), (251, 600)]):
        TABLE[start:stop].write_parquet(directory / f"part.{index}.parquet")
    return directory


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.usefixtures("mock_cluster")
def test_command_results_match_single_machine(table_directory, tmp_path):
    single, sharded, output_directory = tmp_path / "single", tmp_path / "sharded", tmp_path / "out"
    single_summary = run_cli("fit", table_directory, *FIT_OPTIONS, "--json", "-o", single).json
    sharded_summary = run_cli("fit", table_directory, *FIT_OPTIONS, "--json", "-o", sharded, *ON_CLUSTER).json
    assert sharded_summary | {"baseline_guess": 0} == single_summary | {"baseline_guess": 0, "shards": 3}
    expected = run_cli("predict", single, table_directory)
    run_cli("predict", single, table_directory, "-o", tmp_path / "expected.parquet")
    for model in single, sharded:
        assert run_cli("predict", model, table_directory, *ON_CLUSTER) == expected
        assert run_cli("predict", model, table_directory, "-o", output_directory, *ON_CLUSTER) == (0, "", expected.err)
        assert len(list_file_names(output_directory)) == 4
        assert_frame_equal(
            pl.read_parquet(output_directory), pl.read_parquet(tmp_path / "expected.parquet"), check_exact=True
        )
    query_options = [f"--set={pair}" for pair in ("a=3", "b=", "colour=pink", "day=5")]
    assert run_cli("predict", sharded, *query_options, *ON_CLUSTER) == run_cli("predict", single, *query_options)
    assert "--scheduler" in run_cli("predict", sharded, table_directory).error


@pytest.mark.usefixtures("mock_cluster")
@pytest.mark.slow
def test_reasons_and_sorting_match_single_machine(table_directory, tmp_path):
    run_cli("fit", table_directory, *FIT_OPTIONS, "-o", tmp_path / "single")
    run_cli("fit", table_directory, *FIT_OPTIONS, "-o", tmp_path / "sharded", *ON_CLUSTER)
    options = (table_directory, "--reasons", 2, "--sort")
    expected = run_cli("predict", tmp_path / "single", *options).rows
    actual = run_cli("predict", tmp_path / "sharded", *options, *ON_CLUSTER).rows
    assert [row["prediction"] for row in actual] == [row["prediction"] for row in expected]
    assert [row["reason_1"] for row in actual] == [row["reason_1"] for row in expected]
    assert "one file" in run_cli("predict", tmp_path / "sharded", *options, "-o", tmp_path / "out", *ON_CLUSTER).error


@pytest.mark.usefixtures("mock_cluster")
def test_failed_command_keeps_the_previous_output(table_directory, tmp_path):
    model, output_directory = tmp_path / "model", tmp_path / "out"
    run_cli("fit", table_directory, *FIT_OPTIONS, "-o", model, *ON_CLUSTER)
    run_cli("predict", model, table_directory, "-o", output_directory, *ON_CLUSTER)
    before = pl.read_parquet(output_directory), list_file_names(model), list_file_names(tmp_path)
    TABLE[:1].with_columns(a=float("inf")).write_parquet(table_directory / "part.9.parquet")
    for command in (
        ("predict", model, table_directory, "-o", output_directory),
        ("predict", model, table_directory, "-o", tmp_path / "new"),
    ):
        assert "row 600, column 'a'" in run_cli(*command, *ON_CLUSTER).error
    assert "row 600, column 'a'" in run_cli("fit", table_directory, *FIT_OPTIONS, "-o", model, *ON_CLUSTER).error
    assert_frame_equal(pl.read_parquet(output_directory), before[0])
    assert (list_file_names(model), list_file_names(tmp_path)) == before[1:]


@pytest.mark.usefixtures("mock_cluster")
def test_invalid_input_and_output_paths_are_rejected(table_directory, tmp_path):
    model = tmp_path / "model"
    run_cli("fit", table_directory, *FIT_OPTIONS, "-o", model)
    TABLE.write_csv(tmp_path / "table.csv")
    assert "is not Parquet" in run_cli("fit", tmp_path / "table.csv", *FIT_OPTIONS, *ON_CLUSTER).error
    assert "does not exist" in run_cli("fit", tmp_path / "absent", *FIT_OPTIONS, *ON_CLUSTER).error
    assert (
        "something else is there"
        in run_cli("fit", table_directory, *FIT_OPTIONS, "-o", table_directory, *ON_CLUSTER).error
    )
    assert (
        "would replace the input"
        in run_cli("predict", model, table_directory, "-o", table_directory, *ON_CLUSTER).error
    )
    TABLE.rename({"b": "c"}).write_parquet(table_directory / "part.9.parquet")
    assert "part.9.parquet lacks 'b' and adds 'c'" in run_cli("fit", table_directory, *FIT_OPTIONS, *ON_CLUSTER).error
    (table_directory / "part.9.parquet").write_bytes(b"PAR1 cut short")
    assert "part.9.parquet as Parquet" in run_cli("predict", model, table_directory, *ON_CLUSTER).error


@pytest.mark.parametrize("listening", [False, True])
def test_unreachable_scheduler_gives_one_error(listening, table_directory, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unserved_socket:
        unserved_socket.bind(("127.0.0.1", 0))
        if listening:
            unserved_socket.listen()
        address = "tcp://{}:{}".format(*unserved_socket.getsockname())
        assert (
            f"Cannot reach a Dask scheduler at '{address}'"
            in run_cli("fit", table_directory, *FIT_OPTIONS, "--scheduler", address).error
        )


def test_missing_dask_gives_an_installation_hint(table_directory):
    script = "import sys; sys.modules['dask'] = None; from nearkin._cli.main import main; sys.exit(main())"
    arguments = [sys.executable, "-c", script, "fit", table_directory, "--target", "price", "--scheduler", "local"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert process.stderr == "Error: Working on a cluster needs Dask. Install it with: pip install 'nearkin[dask]'\n"

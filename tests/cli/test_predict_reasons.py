"""`nearkin predict --reasons` and `--sort`."""

import numpy as np
import polars as pl
import pytest
from command import run_cli

from nearkin import KNeighborsClassifier, KNeighborsRegressor, load, read_table
from nearkin._io import decoding
from nearkin._io.sort import sort_chunks


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    return pl.DataFrame({"day": rng.integers(100, size=row_count) - 10 * seed, "size": rng.random(row_count).round(3)})


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A directory with the regressor `price` and the classifier `grade`, which cannot predict the earliest days."""
    directory, table = tmp_path_factory.mktemp("models"), make_table(200, 0)
    options = {"n_neighbors": 3, "time": "day", "scale": "range"}
    KNeighborsRegressor(**options).fit(table, table["day"] + 100 * table["size"]).save(directory / "price")
    grades = np.array([7, 8, 9])[np.digitize(table["size"], [0.5, 0.6])]
    KNeighborsClassifier(**options).fit(table, grades).save(directory / "grade")
    return directory


@pytest.mark.parametrize("name", ["price", "grade"])
def test_reason_columns_equal_the_estimators_reasons(model_directory, name):
    table = make_table(40, 1)
    rows = run_cli("predict", model_directory / name, "-", "--reasons", 5, stdin=table.write_csv().encode()).rows
    reasons = load(model_directory / name).reasons(table)
    assert list(rows[0])[-4:] == ["reason_2", "reason_2_value", "reason_2_contribution", "flags"]
    for reason in reasons.iter_rows(named=True):
        row, prefix = rows[reason["query"]], f"reason_{reason['rank']}"
        assert (row[prefix], row[f"{prefix}_value"]) == (reason["column"], reason["value"])
        assert (float(row[f"{prefix}_contribution"]), float(row["average"])) == (
            reason["contribution"],
            reason["average"],
        )
        assert row.get("explained_class", row["prediction"]) == row["prediction"]
    assert {row["reason_1"] + row["average"] for row in rows if not row["prediction"]} == {""}


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [("price", [], "prediction"), ("grade", [], "probability_8"), ("grade", ["--class", "9"], "probability_9")],
)
def test_sort_orders_all_chunks_and_keeps_rows_without_a_prediction_last(
    model_directory, monkeypatch, name, options, key
):
    content = make_table(600, 1).with_row_index("^prediction$").write_csv().encode()
    arguments = ["predict", model_directory / name, "-", "--reasons", 1, *options]
    unsorted = run_cli(*arguments, stdin=content)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2000)
    outcome = run_cli(*arguments, "--sort", stdin=content)
    assert outcome.rows == sorted(unsorted.rows, key=lambda row: -float(row[key] or "-inf"))
    assert (outcome.rows[-1][key], outcome.err) == ("", unsorted.err)


def test_sort_keeps_a_workbooks_text_cells_and_an_empty_tables_header(model_directory, tmp_path):
    table = pl.DataFrame({"code": ["007", "12"], "day": [90, 90], "size": [0.1, 0.9]})
    table.write_excel(tmp_path / "in.xlsx")
    arguments = ["predict", model_directory / "price", "--sort", "--reasons", 1]
    assert run_cli(*arguments, tmp_path / "in.xlsx", "-o", tmp_path / "out.xlsx").status == 0
    assert read_table(tmp_path / "out.xlsx")["code"].to_list() == ["12", "007"]
    assert run_cli(*arguments, "-", stdin=b"day,size\n").out.endswith(",reason_1_contribution,flags\n")


@pytest.mark.parametrize("seed", range(5))
def test_sort_chunks_equals_a_stable_sort_in_memory(seed):
    rng = np.random.default_rng(seed)
    table = pl.DataFrame({"key": rng.choice([np.nan, *range(-5, 5)], 200)}, nan_to_null=True).with_row_index()
    bounds = np.sort(np.r_[0, 200, rng.integers(200, size=8).repeat(2)])
    chunks = [table[start:stop] for start, stop in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)]
    result = pl.concat(sort_chunks((chunk, chunk["key"].to_numpy()) for chunk in chunks))
    assert result.equals(table.sort("key", descending=True, nulls_last=True, maintain_order=True))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("grade", "--class 9", "Give one of those too"),
        ("grade", "--sort --class 6", "6 is not a class"),
        ("price", "--sort --class 9", "is predicted as a number"),
    ],
)
def test_invalid_class_is_rejected(model_directory, name, options, message):
    assert message in run_cli("predict", model_directory / name, "-", *options.split(), stdin=b"day,size\n1,1\n").error

import pytest
from command import run_cli
from data import EXAMPLES, get_shared_path


def get_knn_predictions(query):
    return [prediction for prediction in query["predictions"] if prediction["model"].startswith("kNN")]


def test_compare_reproduces_the_advertising_tutorial():
    arguments = (
        "compare",
        get_shared_path("tutorials/Advertising.csv"),
        "--target",
        "Sales",
        "--split",
        "120,40,40",
        "-k",
        "1-10",
    )
    result, output = run_cli(*arguments, "--json").json, run_cli(*arguments).out
    models = {model["name"]: model for model in result["models"]}
    for name, expected_errors, k, test_rmse in (
        ("TV", [3.6711, 3.4759, 3.1259, 3.0197, 3.0881, 3.1773, 3.2907, 3.2639, 3.3203, 3.3109], 4, 3.9426),
        ("all 3 columns", [2.1433, 1.9858, 1.9295, 2.0056, 1.9014, 1.9357, 2.0294, 2.0906, 2.1642, 2.1092], 5, 2.0728),
    ):
        model = models[f"kNN on {name}"]
        assert [round(entry["error"], 4) for entry in model["tried"]] == expected_errors
        assert (model["setting"], round(model["scores"]["rmse"]["value"], 4)) == ({"n_neighbors": k}, test_rmse)
        assert all(f"{entry:.4f}" in output for entry in [*expected_errors, test_rmse])
    assert [round(entry["correlation"], 4) for entry in result["columns"]] == [0.7822, 0.5762, 0.2283]
    first_tie_result = run_cli(*arguments, "--ties", "first", "--columns", "TV", "--no-learned", "--json").json
    assert round(first_tie_result["models"][0]["tried"][0]["error"], 4) == 3.6744


def test_compare_reproduces_the_census_tutorial():
    options = "--target", "population", "-k", "1-5", "--degree", "1-4", "--at", "year=2022", "--json"
    [query] = run_cli("compare", EXAMPLES / "census.csv", *options).json["at"]
    expected = [248.7, 237.6, 226.733, 214.8, 201.98, 246.205, 336.193, 341.712, 348.878]
    assert [round(prediction["prediction"], 3) for prediction in query["predictions"][:9]] == expected
    assert all("outside the training range" in prediction["flags"][0] for prediction in get_knn_predictions(query))


def test_compare_reproduces_the_book_sales_tutorial():
    query_options = "--at", "pages=93", "--at", "pages=263", "--at", "pages=264"
    result = run_cli("compare", EXAMPLES / "books.csv", "--target", "sales", "-k", 1, *query_options, "--json").json
    assert [get_knn_predictions(query)[0]["prediction"] for query in result["at"]] == ["High", "High", "Low"]
    assert result["boundaries"][0]["values"] == [263.5]
    options = "--target", "sales", "-k", "1-3", "--at", "pages=257", "--json"
    k1, k2, k3 = get_knn_predictions(run_cli("compare", EXAMPLES / "more_books.csv", *options).json["at"][0])
    assert (k1["prediction"], k3["prediction"]) == ("High", "Low")
    assert k2["drawn"] == {"nearest": "High", "next": "Low", "weighted": "High"}


def test_output_fits_80_columns_and_escapes_control_characters(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = [f"{row % 7},{row * row % 11},{'yes' if row % 7 > 3 else 'no'}\x1b[2J" for row in range(40)]
    (table := tmp_path / "t.csv").write_text("\n".join(["a rather long name for a first column,b,y", *lines]))
    outcome = run_cli("compare", table, "--target", "y", "--scale", "none,robust", "--no-learned", "--at", "b=1")
    assert outcome.status == 0
    assert "\x1b" not in outcome.out
    assert max(map(len, outcome.out.splitlines())) <= 80
    assert "..." not in outcome.out.partition("Brier score of each model")[2]


def test_compare_reads_validation_and_test_files(tmp_path):
    header, *lines = (EXAMPLES / "sacramento.csv").read_text().splitlines()
    for offset, name in enumerate(("data", "validation", "test")):
        (tmp_path / name).write_text("\n".join([header, *lines[offset::3]]))
    file_arguments = tmp_path / "data", "--validation", tmp_path / "validation", "--test", tmp_path / "test"
    column_options = "--columns", "SQFT", "--columns", "sqft,beds"
    result = run_cli("compare", *file_arguments, "--target", "price", *column_options, "--no-learned", "--json").json
    assert result["rows"] == {"data": 311, "validation": 311, "test": 310}
    assert [model["columns"] for model in result["models"][:2]] == [["sqft"], ["beds", "sqft"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--split", "half"], "--split cannot be 'half'"),
        (["--degree", "x"], "--degree cannot be 'x'"),
        (["--at", "yaer=1"], "Did you mean 'year'?"),
        (["--at", "year=soon"], "'soon'"),
        (["--columns", "population"], "is the target"),
        (["--report", "nowhere/page.html"], "no such folder"),
    ],
)
def test_invalid_options_give_one_error(options, message):
    assert message in run_cli("compare", EXAMPLES / "census.csv", "--target", "population", *options).error


def test_report_never_overwrites_the_table_or_the_model(tmp_path):
    (table := tmp_path / "t.html").write_bytes(original := (EXAMPLES / "census.csv").read_bytes())
    model, options = tmp_path / "model.html", (table, "--target", "population", "-k", 2)
    assert "would replace the input" in run_cli("compare", *options, "--report", table).error
    assert "cannot both be written" in run_cli("fit", *options, "-o", model, "--report", model).error
    assert run_cli("fit", *options, "-o", model).status == 0
    assert "would replace the input" in run_cli("explain", model, "--set", "year=1900", "--report", model).error
    assert table.read_bytes() == original

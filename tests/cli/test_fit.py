import json
import random

import numpy as np
import polars as pl
import pytest
from command import run_cli
from data import EXAMPLES, get_shared_path

from nearkin import KNeighborsRegressor, load, read_table

HOUSES = EXAMPLES / "sacramento.csv"
HOBBY = """gender,age,income,children,spent
Male,35,65.000,1,6.500
Female,24,25.000,0,2.000
Female,60,60.000,4,380
Male,48,45.000,2,2.100
Female,39,60.000,0,6.000
Male,49,75.000,2,7.500
Male,18,800,0,670
"""


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.nearkin"


@pytest.mark.parametrize("income", ["66.000", "66000", "66,000"])
@pytest.mark.parametrize(("scale", "spent"), [("none", 6500), ("range", 380)])
def test_fit_reproduces_the_hobby_spending_tutorial(model_path, scale, spent, income):
    options = f"--target spent --task regression --drop gender -k 1 --metric manhattan --scale {scale}".split()
    weights = "--feature-weights", "age=7,income=10,children=1"
    assert run_cli("fit", "-", *options, *weights, "-o", model_path, stdin=HOBBY.encode()).status == 0
    (row,) = run_cli("predict", model_path, "--set", "age=55", "--set", f"income={income}", "--set", "children=3").rows
    assert (row["income"], float(row["prediction"])) == (income, spent)


def test_command_matches_the_estimator(model_path):
    options = "-k 1-8 --weights uniform,distance --scale standard --location latitude,longitude --drop zip --drop city"
    result = run_cli(
        "fit", HOUSES, "--target", "PRICE", *options.split(), "--categorical", "beds", "-o", model_path, "--json"
    ).json
    table = read_table(HOUSES).drop("zip", "city")
    estimator = KNeighborsRegressor(
        range(1, 9),
        weights=["uniform", "distance"],
        scale="standard",
        location=("latitude", "longitude"),
        categorical=["beds"],
    ).fit(table.drop("price"), table["price"])
    assert (result["model"], result["settings"]["n_neighbors"]) == ("classic", estimator.n_neighbors_)
    cli_predictions = [float(row["prediction"]) for row in run_cli("predict", model_path, HOUSES, "--in-sample").rows]
    assert cli_predictions == estimator.predict(table).tolist() == load(model_path).predict(table).tolist()


def test_summary_describes_the_fit(tmp_path):
    table = pl.read_csv(EXAMPLES / "penguins.csv").with_row_index("id")
    table.write_csv(tmp_path / "t.csv")
    output = run_cli("fit", tmp_path / "t.csv", "--target", "sex", "-k", "auto", "--scale", "standard").out
    skipped = f"{table['sex'].null_count()} left out without a target"
    for fragment in (
        "Classic model for classification",
        skipped,
        "id (an identifier)",
        "Always the commonest",
        "Not saved",
    ):
        assert fragment in output
    assert max(map(len, output.splitlines())) <= 80


def test_weights_time_and_group_come_from_columns(model_path):
    table = b"x,day,shop,w,y\n1,2024-01-01,a,1,10.5\n1,2024-01-02,b,3,20.5\n1,2024-01-03,c,1,90\n"
    options = ["--target", "y", "-k", "2", "--time", "day", "--group", "shop", "--sample-weight", "w"]
    result = run_cli("fit", "-", *options, "-o", model_path, "--json", stdin=table).json
    assert (list(result["columns"]), result["time"], result["group"]) == (["x", "day"], "day", "shop")
    later, first = run_cli("predict", model_path, "-", stdin=b"x,day\n1,2024-01-03\n1,2024-01-01\n").rows
    assert float(later["prediction"]) == pytest.approx(18)
    assert first["prediction"] == ""
    assert "no earlier rows" in first["flags"]


def test_sentinel_is_reported_and_missing_option_is_saved_in_the_model(model_path):
    table = ("x,y\n" + "".join(f"{-200 if row % 5 == 0 else row},{row}.5\n" for row in range(40))).encode()
    assert "--missing=-200" in run_cli("fit", "-", "--target", "y", "-k", 1, stdin=table).err
    assert run_cli("fit", "-", "--target", "y", "-k", 1, "--missing", "-200", "-o", model_path, stdin=table).err == ""
    assert load(model_path).predict([[-200]]) == load(model_path).predict([[np.nan]])
    assert run_cli("inspect", model_path, "--json").json["details"][0]["missing"] == 8


@pytest.mark.parametrize("seed", range(3))
def test_predictions_are_invariant_to_row_order_column_order_and_level_names(tmp_path, model_path, seed):
    def fit_and_predict(train, queries):
        train.write_csv(tmp_path / "train.csv")
        options = ["--target", "body_mass_g", "-k", "1-6", "--metric", "gower"]
        assert run_cli("fit", tmp_path / "train.csv", *options, "-o", model_path).status == 0
        return [
            float(row["prediction"])
            for row in run_cli("predict", model_path, "-", stdin=queries.write_csv().encode()).rows
        ]

    rng, table = np.random.default_rng(seed), pl.read_csv(EXAMPLES / "penguins.csv")
    renamed = table.with_columns(pl.col(pl.String).str.reverse())[:, rng.permutation(table.width).tolist()]
    shuffled = renamed[::2].sample(fraction=1, shuffle=True, seed=seed)
    assert fit_and_predict(shuffled, renamed[1::2]) == pytest.approx(
        fit_and_predict(table[::2], table[1::2]), rel=1e-12
    )


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("", "", "is empty"),
        ("x,y\n", "", "has no rows"),
        ("y\n1.5\n", "", "no columns to predict from"),
        ("x,yy\n1,2\n", "", "no column 'y'. Did you mean 'yy'?"),
        ("x,y\n1,1.5\n2,2\n", "-k 3", "3"),
        ("x,y\n1,1.5\ninf,2\n", "", "line 3, column 'x': 'inf' is infinity"),
        ("x,y\n1,1\n2,2\n3,3\n", "", "--task"),
        ("x,y\n1,a\n2,b\n", "--task regression", "line 2, column 'y': 'a' is not a number"),
        ("x,y\n1,\n2,\n", "", "No row has a target"),
        ("x,y\n1,1.5\n", "--task regresion", "Did you mean 'regression'?"),
        ("x,y\n1,1.5\n", "-k five", "-k cannot be 'five'"),
        ("x,y\n1,1.5\n", "-k 1-99999999999", "limit"),
        ("x,y\n1,1.5\n", "-k 1 --positive", "--positive is for the learned model, but -k"),
        ("x,y\n1,1.5\n", "-k 1 --metric manhatan", "Did you mean 'manhattan'?"),
        ("x,y\n1,1.5\n", "--feature-weights x=heavy", "needs a number for 'x'"),
        ("x,y\n1,1.5\n", "--cyclic x", "COL=VALUE"),
        ("x,y\n1,1.5\n", "--columns x,y", "'y' is the target"),
        ("x,y\n1,1.5\n", "--encoding klingon", "not an encoding"),
        ("x,y\n1,1.5\n", "--delimiter ab", "one character"),
        ("x,z,y\n100,10,1.5\n", "--location x,z", "swapped"),
    ],
)
def test_invalid_input_gives_one_error_and_keeps_the_old_model(model_path, table, options, message):
    model_path.write_text("old")
    assert (
        message in run_cli("fit", "-", "--target", "y", *options.split(), "-o", model_path, stdin=table.encode()).error
    )
    assert model_path.read_text() == "old"


def test_invalid_paths_are_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,1.5\n")
    assert "No such file" in run_cli("fit", tmp_path / "absent.csv", "--target", "y").error
    for output, message in ("t.csv", "would replace the input"), ("no/m", "no such folder"), (".", "is a folder"):
        assert message in run_cli("fit", tmp_path / "t.csv", "--target", "y", "-o", tmp_path / output).error


FUZZED_OPTIONS = (
    "-k --weights --metric --scale --feature-weights --ties --tie-break -p --window --task --columns --drop --id"
)
FUZZED_OPTIONS += (
    " --categorical --location --cyclic --time --group --sample-weight --sheet --encoding --delimiter --decimal"
)
FUZZED_OPTIONS += " --date-order --missing"
VALUE_FRAGMENTS = [
    *'012,,,==-." ;\n',
    "a",
    "b",
    "c",
    "d",
    "y",
    "a=",
    "auto",
    "nan",
    "inf",
    "1e999",
    "9" * 30,
    "\u0663",
    "utf-16",
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_random_option_values_give_a_result_or_one_error(seed):
    rng, table = random.Random(seed), b"a,b,c,d,y\n" + b"1,2.5,x,2024-01-01,1.5\n3,4,z,2024-01-02,2.5\n" * 4
    for _ in range(50):
        options = [
            f"{name}={''.join(rng.choices(VALUE_FRAGMENTS, k=rng.randrange(4)))}"
            for name in rng.sample(FUZZED_OPTIONS.split(), 1)
        ]
        options = [option.replace("=", "", 1) if option[2] == "=" else option for option in options]
        outcome = run_cli("fit", "-", "--target", "y", "--ties", "share", *options, stdin=table)
        assert outcome.status == 0 or outcome.error


def test_location_neighbors_match_a_haversine_oracle(model_path):
    path = get_shared_path("geo/fiji_quakes.csv")  # It straddles the date line.
    options = ["--target", "depth", "--columns", "lat,long", "--location", "lat,long", "-k", "5"]
    assert run_cli("fit", path, *options, "-o", model_path).status == 0
    table = pl.read_csv(path)
    queries = table.select("lat", long=(pl.col("long") + 180.013) % 360 - 180)[::10]
    (lat, lon), (lats, lons) = (
        np.radians(queries.to_numpy()).T[:, :, None],
        np.radians(table["lat", "long"].to_numpy()).T,
    )
    haversine = np.sin((lat - lats) / 2) ** 2 + np.cos(lat) * np.cos(lats) * np.sin((lon - lons) / 2) ** 2
    expected = 2 * 6371.0088 * np.arcsin(np.sqrt(haversine))
    distances, indices = load(model_path).kneighbors(queries)
    np.testing.assert_allclose(distances, np.sort(expected)[:, :5], atol=1e-8)
    np.testing.assert_allclose(distances, np.take_along_axis(expected, indices, axis=1), atol=1e-8)


@pytest.mark.parametrize(
    "name",
    ["titanic", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ames", "telco_churn", "king_county"))],
)
def test_real_tables_fit_and_predict(model_path, name):
    metadata = next(
        entry for entry in json.loads(get_shared_path("tables/manifest.json").read_text()) if entry["name"] == name
    )
    path = get_shared_path(f"tables/{metadata['file']}")
    options = "--target", metadata["target"], "--task", metadata["task"], "-k", 5, "--scale", "standard"
    assert (
        run_cli("fit", path, *options, "-o", model_path, "--json").json["rows"]
        == metadata["rows"] - metadata["missing_target"]
    )
    assert sum(bool(row["prediction"]) for row in run_cli("predict", model_path, path).rows) == metadata["rows"]

import json
import re

import numpy as np
import polars as pl
import pytest
import textbook
from models import COLUMN_OPTIONS, make_mixed_table
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nearkin import NearkinError, compare


def make_table(row_count=90, seed=0):
    """Return a table where `y` depends strongly on `a`, weakly on the large-scale `b`, and not on `c`."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, row_count))
    return pl.DataFrame({"a": a, "b": 1000 * b, "c": c, "y": 3 * a + b + rng.normal(0, 0.3, row_count)})


def run_comparison(table, target="y", **options):
    """Return the JSON-serializable result of `compare`, and its models by name."""
    result = compare(table, target, **{"learned": False} | options).to_dict()
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    return result, {model["name"]: model for model in result["models"]}


def get_trial_errors(model):
    return [trial["error"] for trial in model["tried"]]


def compute_oracle_rmse(table, columns, k, get_eligible_mask):
    """Return the RMSE of brute-force kNN; `get_eligible_mask(row)` marks the rows that may be neighbours of `row`."""
    X, y = table[columns].to_numpy(), table["y"].to_numpy()
    residuals = [
        textbook.compute_weights(np.linalg.norm(X[mask] - X[row], axis=1), k) @ y[mask] - y[row]
        for row in range(len(y))
        if (mask := get_eligible_mask(row)).any()
    ]
    return np.sqrt(np.mean(np.square(residuals)))


def test_default_compares_each_column_and_all_columns_by_leave_one_out():
    table = make_table().with_columns(pl.col("a").round(1))  # with ties
    result, models = run_comparison(table, k=range(1, 6))
    assert result["selection"] == "leave-one-out"
    for columns in (["a"], ["b"], ["c"], ["a", "b", "c"]):
        model = next(candidate for candidate in models.values() if candidate["columns"] == columns)
        expected = [compute_oracle_rmse(table, columns, k, lambda row: np.arange(90) != row) for k in range(1, 6)]
        assert get_trial_errors(model) == pytest.approx(expected)
        assert model["setting"] == {"n_neighbors": np.argmin(expected) + 1}


def test_k_fold_scales_within_each_fold():
    table = make_table()
    X, y = table[:, :3].to_numpy(), table["y"].to_numpy()
    folds, predictions = np.argsort(np.random.default_rng(7).permutation(90)) % 4, np.empty(90)
    for fold in range(4):
        model = make_pipeline(StandardScaler(), KNeighborsRegressor(3)).fit(X[folds != fold], y[folds != fold])
        predictions[folds == fold] = model.predict(X[folds == fold])
    _, models = run_comparison(table, k=3, folds=4, scale="standard", random_state=7)
    assert get_trial_errors(models["kNN on all 3 columns"]) == pytest.approx([np.sqrt(np.mean((predictions - y) ** 2))])


def test_fraction_split_count_split_and_separate_tables_agree():
    table = make_table(100)
    shuffled = table[np.random.default_rng(0).permutation(100)]
    comparisons = [
        run_comparison(table, split=(0.6, 0.2, 0.2), k=range(1, 8)),
        run_comparison(shuffled, split=(60, 20, 20), k=range(1, 8)),
        run_comparison(shuffled[:60], validation=shuffled[60:80], test=shuffled[80:], k=range(1, 8)),
        run_comparison(shuffled[:80], split=(60, 20), test=shuffled[80:], k=range(1, 8)),
    ]
    for result, models in comparisons:
        assert result["rows"] == {"data": 60, "validation": 20, "test": 20}
        for name, model in models.items():
            assert get_trial_errors(model) == pytest.approx(get_trial_errors(comparisons[0][1][name]))
            assert model["scores"]["rmse"] == pytest.approx(comparisons[0][1][name]["scores"]["rmse"])


@pytest.mark.parametrize("split", [(60, 30, 30), (90, 30)])
def test_test_rows_do_not_influence_model_selection(split):
    rng = np.random.default_rng(0)
    table = make_table(120).with_columns(**{f"noise{index}": rng.normal(size=120) for index in range(5)})
    corrupted = pl.concat([table[:90], table[90:].with_columns(pl.col("a") * 50, y=pl.col("noise4") * 1e4)])

    def get_selections(input_table):
        result, models = run_comparison(
            input_table, split=split, scale="auto", k=[1, 4, 9], degree=[1, 2], learned=True, at=table[:1]
        )
        selections = {name: (model["setting"], model["tried"], model["selection"]) for name, model in models.items()}
        return (result["best"], selections, result["at"]), models["the mean"]["scores"]

    (before, scores), (after, other_scores) = get_selections(table), get_selections(corrupted)
    assert before == after
    assert scores != other_scores


def test_tuning_many_settings_does_not_bias_the_holdout_score():
    optimism = []
    for seed in range(12):
        noise = make_table(40, seed).with_columns(y=np.random.default_rng(seed + 99).normal(size=40))
        _, models = run_comparison(
            noise, columns=[["a", "b", "c"]], k=range(1, 8), weights="auto", metric="auto", scale="auto"
        )
        model = models["kNN on all 3 columns"]
        optimism.append(model["scores"]["rmse"]["value"] - model["selection"]["value"])
    assert np.mean(optimism) > 0.02


def test_time_restricts_neighbors_to_earlier_rows():
    table = make_table(50).with_columns(day=np.random.default_rng(1).permutation(50) // 2)
    days, y = table["day"].to_numpy(), table["y"].to_numpy()
    _, models = run_comparison(table, columns=["a"], time="day", k=[1, 3])
    expected = [compute_oracle_rmse(table, ["a", "day"], k, lambda row: days < days[row]) for k in (1, 3)]
    assert get_trial_errors(models["kNN on a + day"]) == pytest.approx(expected)
    X = np.column_stack([np.ones(50), table["a"], days])
    residuals = [
        X[row] @ np.linalg.lstsq(X[earlier], y[earlier])[0] - y[row]
        for row in range(50)
        if (earlier := days < days[row]).sum() >= 3
    ]
    assert get_trial_errors(models["the linear fit on a + day"]) == pytest.approx(
        [np.sqrt(np.mean(np.square(residuals)))]
    )


def test_fraction_split_with_time_tests_on_the_latest_rows():
    table = pl.DataFrame({"day": np.random.default_rng(0).permutation(100)}).with_columns(y=pl.col("day") + 0.5)
    _, models = run_comparison(table, time="day", split=(0.8, 0.2), k=1)
    assert models["kNN on day"]["scores"]["mae"]["value"] == pytest.approx(np.mean(np.arange(1, 21)))


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"folds": 5}, marks=pytest.mark.slow),
        {"split": (0.6, 0.2, 0.2)},
    ],
)
def test_group_prevents_leakage_of_a_random_per_group_target(plan):
    rng = np.random.default_rng(0)
    entities = pl.DataFrame(rng.normal(size=(50, 13)), schema=[*"abcdefghijkl", "y"]).with_row_index("who")
    table = entities[rng.permutation(np.repeat(np.arange(50), 6))]
    table = table.with_columns(pl.col("a") + rng.normal(0, 1e-6, 300))  # Exact duplicates need no `group`.
    options = {"columns": [list("abcdefghijkl")], "k": [1, 5], **plan}
    assert run_comparison(table, **options)[1]["kNN on all 12 columns"]["scores"]["r2"]["value"] > 0.9
    _, models = run_comparison(table, group="who", learned=True, **options)
    assert max(model["scores"]["r2"]["value"] for model in models.values()) < 0.15


def test_test_rows_of_a_training_group_are_excluded():
    table = make_table(60).with_columns(who=np.arange(60) // 4)
    result, _ = run_comparison(table, group="who", split=(42, 18))
    assert result["rows"] == {"data": 42, "test": 16}
    assert "Left out 2 test rows whose group or copy an earlier part has." in result["method"]


def test_findings_describe_the_results():
    result, _ = run_comparison(make_table(300), columns=["a", "c", ["a", "b"]], at={"a": 9, "b": 0})
    findings = " ".join(result["findings"])
    for expected in (
        "The best model is the linear fit on a + b",
        "Used alone, a predicts best",
        "kNN on a + b does worse than kNN on a alone",
        "Scaling matters",
        "a = 9 lies outside the data",
    ):
        assert expected in findings
    assert result["at"][0]["unanswered"] == ["kNN on c"]
    equal_scale_findings = " ".join(
        run_comparison(make_table(300).with_columns(pl.col("b") / 1000), columns=["a", ["a", "b"]])[0]["findings"]
    )
    assert "kNN on a + b beats kNN on a alone" in equal_scale_findings
    assert "Scaling makes no clear difference" in equal_scale_findings


def test_wide_table_is_screened_to_its_most_predictive_columns():
    table = pl.DataFrame(np.random.default_rng(0).normal(size=(300, 60)))
    _, models = run_comparison(table.with_columns(y=pl.col("column_41") ** 2 + pl.col("column_7")), k=5)
    single_column_sets = [model["columns"] for model in models.values() if len(model["columns"]) == 1]
    assert len(single_column_sets) == 5
    assert single_column_sets[:2] == [["column_41"], ["column_7"]]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_decision_boundaries_match_the_predicted_classes(seed):
    rng = np.random.default_rng(seed)
    x, labels = rng.uniform(0, 50, 40).round(2), rng.choice(list("pqr"), 40)
    result, _ = run_comparison(pl.DataFrame({"x": x, "y": labels}), k=[1, 2, 3, 6])
    for boundary in result["boundaries"]:
        query_values = np.r_[rng.uniform(0, 50, 100), np.add.outer(boundary["values"], [-1e-3, 1e-3]).ravel()]
        expected = [
            textbook.predict_class(abs(x - value), labels, boundary["setting"]["n_neighbors"], "nearest")
            for value in query_values
        ]
        assert np.array(boundary["classes"])[np.searchsorted(boundary["values"], query_values)].tolist() == expected


@pytest.mark.parametrize("task", ["regression", pytest.param("classification", marks=pytest.mark.slow)])
def test_compare_handles_every_column_type_and_unseen_test_labels(task):
    table, targets, classes = make_mixed_table(200)
    table = table.with_columns(y=targets if task == "regression" else classes)
    test = table[150:].with_columns(colour=pl.lit("pink"), y=pl.col("y") if task == "regression" else pl.lit("new"))
    study = compare(table[:150], "y", test=test, degree=[1, 2], at=test[:2], k=[1, 5], **COLUMN_OPTIONS)
    result = study.to_dict()
    assert result["scored_rows"] == 50
    assert "colour = 'pink' is a category not seen in training" in result["at"][0]["predictions"][-2]["flags"]
    assert {"columns", "split", "map", "importance", "calibration"} <= set(study.figures())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": (80, 40)}, "asks for 120 rows, but the table has 90"),
        ({"split": (0.5, 0.2)}, "must add up to 1"),
        ({"split": 0.8}, "three sizes"),
        ({"split": (0, 90)}, "data part has no rows"),
        ({"split": (50, 20, 20), "test": make_table()}, "both give test rows"),
        ({"split": (50, 20, 20), "folds": 3}, "two ways to choose"),
        ({"folds": 91}, "only 90 data rows"),
        ({"k": 200}, "only 90 rows can serve"),
        ({"degree": -1}, "degree is a whole number"),
        ({"columns": ["aa"]}, "Did you mean 'a'"),
        ({"columns": []}, "at least one column"),
        ({"at": {"z": 1}}, "lack 'a'"),
        ({"scal": "range"}, "Did you mean 'scale'"),
        ({"test": make_table().drop("b")}, "missing 'b'"),
        ({"scoring": "auc"}, "scoring cannot be 'auc'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(NearkinError, match=message):
        compare(make_table(), "y", learned=False, **options)


@pytest.mark.parametrize("convert", [pl.Series.clone, pl.Series.to_pandas, pl.Series.to_frame, pl.Series.to_list])
def test_target_values_give_the_same_scores_as_the_target_column(convert):
    table, test = make_table(), make_table(30, seed=1)
    expected, _ = run_comparison(table, k=[1, 3], test=test)
    actual, _ = run_comparison(
        table.drop("y"), convert(table["y"]), k=[1, 3], test=(test.drop("y"), convert(test["y"]))
    )
    assert actual["models"] == expected["models"]


def test_a_column_with_the_name_of_the_target_values_is_not_a_feature():
    table, test = make_table(), make_table(30, seed=1)
    assert run_comparison(table, table["y"], k=3, test=test)[1] == run_comparison(table, k=3, test=test)[1]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (["y", "a"], {}, "one column's name, not a list"),
        (make_table()["y", "a"], {}, "once for each target"),
        (make_table()["y"][:5], {}, "90 rows.* 5"),
        (make_table()["y"].to_numpy(), {"test": make_table()}, r"test must be a tuple \(X, y\)"),
    ],
)
def test_invalid_target_values_give_a_short_error(target, options, message):
    with pytest.raises(NearkinError, match=message) as raised:
        compare(make_table(), target, learned=False, **options)
    assert len(str(raised.value)) < 120


@pytest.mark.parametrize("k_values", [[1, 2], [1, 2, 5, 40]])
def test_findings_name_every_knn_whose_best_k_is_the_largest_tried(k_values):
    result, models = run_comparison(make_table(), k=k_values)
    text = " ".join(finding for finding in result["findings"] if "largest k tried" in finding)
    is_largest = {
        name: np.argmin(get_trial_errors(model)) == len(k_values) - 1 for name, model in models.items() if "kNN" in name
    }
    assert any(is_largest.values())
    assert {name: bool(re.search(f"{name}(,| and)", text)) for name in is_largest} == is_largest

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from command import run_cli
from data import EXAMPLES

import nearkin
from nearkin._inspection.thresholds import DecisionThresholds

HOUSES = EXAMPLES / "sacramento.csv"


def write_loans(directory, labels=("no", "yes")):
    """Write a table of loans; return its path, a model path, and the arguments that fit that model."""
    rng = np.random.default_rng(0)
    debt = rng.normal(size=300)
    late = np.array(labels)[1 * (debt + rng.normal(size=300) > 1.2)]
    pl.DataFrame({"debt": debt, "late": late, "size": rng.integers(1, 9, 300)}).write_csv(directory / "loans.csv")
    fit_arguments = (
        "fit",
        directory / "loans.csv",
        "--target",
        "late",
        "--columns",
        "debt",
        "-k",
        20,
        "-o",
        directory / "model",
    )
    return directory / "loans.csv", directory / "model", fit_arguments


def test_evaluating_the_training_table_matches_evaluating_the_stored_rows(tmp_path):
    model = tmp_path / "model"
    fit_result = run_cli(
        "fit", HOUSES, "--target", "price", "--columns", "sqft,latitude", "-k", 5, "-o", model, "--json"
    ).json
    stored_result, table_outcome = (
        run_cli("evaluate", model, "--json").json,
        run_cli("evaluate", model, HOUSES, "--by", "type", "--json"),
    )
    assert stored_result["scores"]["rmse"]["value"] == pytest.approx(fit_result["error"]["rmse"])
    assert table_outcome.json["ratio_study"]["cod"] == pytest.approx(stored_result["ratio_study"]["cod"])
    assert "The model holds 932 rows of this table" in table_outcome.err
    assert sum(group["rows"] for group in table_outcome.json["by"]["groups"]) == 932
    assert (
        run_cli("evaluate", model, HOUSES, "--in-sample", "--json").json["ratio_study"]["cod"]
        < stored_result["ratio_study"]["cod"]
    )
    assert "in --by, give a table" in run_cli("evaluate", model, "--by", "type").error
    assert "no column 'price'" in run_cli("evaluate", model, "-", stdin=b"sqft,latitude\n900,38.5\n").error

    script = "import sys; from nearkin._cli.main import main; assert main() == 0;"
    script += "assert not {'sklearn', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, "evaluate", model, HOUSES], check=True, capture_output=True)


def test_evaluate_uses_the_fitted_weight_column(tmp_path):
    table, model, fit_arguments = write_loans(tmp_path)
    run_cli(*fit_arguments, "--sample-weight", "size")
    rows = run_cli("predict", model, table).rows
    is_correct, weights = [row["prediction"] == row["late"] for row in rows], [int(row["size"]) for row in rows]
    for table_arguments in ([], [table]):
        accuracy = run_cli("evaluate", model, *table_arguments, "--json").json["scores"]["accuracy"]["value"]
        assert accuracy == pytest.approx(np.average(is_correct, weights=weights))
    assert "no column 'size'" in run_cli("evaluate", model, "-", stdin=b"debt,late\n1,no\n").out


@pytest.mark.parametrize("labels", [("no", "yes"), ("0", "1"), ("false", "true"), (">50K", "<=50K")])
def test_thresholds_and_class_weights_accept_labels_as_spelled_in_the_file(tmp_path, labels):
    table, model, fit_arguments = write_loans(tmp_path, labels)
    run_cli(*fit_arguments)
    for entry in run_cli("evaluate", model, "--json").json["curves"][0]["thresholds"][2::4]:
        rows = run_cli("predict", model, table, "--threshold", f"{labels[1]}={entry['threshold']}").rows
        assert np.mean([row["prediction"] == labels[1] for row in rows]) == pytest.approx(entry["predicted_share"])

    assert run_cli(*fit_arguments, "--class-weight", f"{labels[1]}=4,{labels[0]}=0.5").status == 0
    weighted, frame = nearkin.load(model), pl.read_csv(table)
    sample_weight = np.where(frame["late"].cast(pl.String) == labels[1], 4, 0.5)
    expected = nearkin.KNeighborsClassifier(20).fit(frame[["debt"]], frame["late"], sample_weight)
    assert weighted.predict_proba(frame) == pytest.approx(expected.predict_proba(frame[["debt"]]))


def test_balanced_class_weights_raise_minority_recall(tmp_path):
    _, model, fit_arguments = write_loans(tmp_path)
    recalls = []
    for option in ([], ["--class-weight", "balanced"]):
        run_cli(*fit_arguments, *option)
        recalls.append(run_cli("evaluate", model, "--json").json["by_class"][1]["recall"])
    assert recalls[1] > recalls[0] + 0.2


def test_choose_classes_applies_multiclass_thresholds():
    probabilities = np.array([[0.5, 0.3, 0.2], [0.5, 0.4, 0.1], [0.1, 0.8, 0.1]])
    for thresholds, expected in [
        ({"c": 0.2}, [2, 0, 1]),
        ({"a": 0.6}, [1, 1, 1]),
        ({"b": 0.3, "c": 0.1}, [2, 1, 1]),
        ({"a": 1, "b": 1, "c": 0.3}, [2, 0, 1]),
    ]:
        assert (
            DecisionThresholds.from_mapping(thresholds, ["a", "b", "c"]).choose_classes(probabilities).tolist()
            == expected
        )


def test_invalid_thresholds_and_class_weights_are_rejected(tmp_path):
    table, model, fit_arguments = write_loans(tmp_path)
    run_cli(*fit_arguments)
    for value, message in {"yess=0.3": "Did you mean 'yes'", "yes=30": "probability", "0.3": "CLASS=PROB"}.items():
        assert message in run_cli("predict", model, table, "--threshold", value).error
    for value, message in {"yess=3": "--class-weight names", "yes=-1": "0 or more", "balance": "balanced, or"}.items():
        assert message in run_cli(*fit_arguments, "--class-weight", value).error
    assert "is for classes" in run_cli("fit", HOUSES, "--target", "price", "--class-weight", "balanced").error

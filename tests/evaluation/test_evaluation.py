import json

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor as SklearnRegressor

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError, NearkinRegressor
from nearkin._evaluation import diagnostics
from nearkin._evaluation.class_curves import ThresholdCurve
from nearkin._evaluation.ratio_study import compare_with_iaao_ranges, compute_ratio_study
from nearkin._store.records import StoredRows


def make_houses(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = pl.DataFrame({"size": rng.uniform(50, 250, row_count), "age": rng.uniform(0, 80, row_count)})
    return X, pl.Series("price", (2000 * X["size"] - 500 * X["age"]) * rng.lognormal(0, 0.1, row_count))


def make_loans(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    return X, np.where(X[:, 0] + rng.normal(size=row_count) > 1.4, "bad", "good")


def get_score(result, score_name):
    return result["scores"][score_name]["value"]


def test_ratio_study_matches_assesspy():
    predictions = np.array([118.0, 131, 160, 149, 236, 228, 335, 371, 455, 640])
    prices = np.array([95.0, 120, 150, 175, 210, 260, 320, 400, 520, 800])
    study = compute_ratio_study(predictions, prices, np.ones(10))
    assesspy_2_0_2_values = {"cod": 12.56368695864872, "prd": 1.0698201574349921, "prb": -0.11452182034721282}
    assert study == pytest.approx({"rows": 10, "median_ratio": 0.9871875} | assesspy_2_0_2_values)
    assert compare_with_iaao_ranges(study) == {
        "median_ratio": "within",
        "cod": "within",
        "prd": "above",
        "prb": "below",
    }


@pytest.mark.parametrize("seed", range(8))
def test_ratio_study_weights_equal_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    predictions, prices, weights = *rng.lognormal(size=(2, 12)), rng.integers(1, 4, 12)
    repeated = compute_ratio_study(predictions.repeat(weights), prices.repeat(weights), np.ones(weights.sum()))
    assert compute_ratio_study(predictions, prices, weights / 7) == pytest.approx(repeated | {"rows": 12})
    assert repeated["median_ratio"] == pytest.approx(np.median((predictions / prices).repeat(weights)))


@pytest.mark.parametrize("seed", range(5))
def test_curves_and_thresholds_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    probabilities, weights = rng.integers(0, 11, 200) / 10, rng.uniform(0.1, 3, 200)
    is_member = rng.random(200) < probabilities / 2
    curve = ThresholdCurve.from_probabilities(probabilities, is_member, weights)
    assert curve.compute_roc_auc() == pytest.approx(
        metrics.roc_auc_score(is_member, probabilities, sample_weight=weights)
    )
    points = curve.sample_curve_points()
    false_positive_rate, recall, _ = metrics.roc_curve(
        is_member, probabilities, sample_weight=weights, drop_intermediate=False
    )
    assert points["false_positive_rate"] == pytest.approx(false_positive_rate[1:])
    assert points["recall"] == pytest.approx(recall[1:])
    precision, recall, _ = metrics.precision_recall_curve(is_member, probabilities, sample_weight=weights)
    assert points["precision"] == pytest.approx(precision[-2::-1])
    for entry in curve.build_threshold_table():
        is_predicted = probabilities >= entry["threshold"]
        expected = metrics.precision_recall_fscore_support(
            is_member, is_predicted, sample_weight=weights, average="binary"
        )
        assert (entry["precision"], entry["recall"], entry["f1"]) == pytest.approx(expected[:3])
    (best_f1,) = (entry["f1"] for entry in curve.build_threshold_table() if entry["best_f1"])
    assert best_f1 == pytest.approx(np.max(2 * precision * recall / (precision + recall)))


def test_decile_lift_splits_ties_evenly():
    rng = np.random.default_rng(0)
    probabilities, is_member = np.linspace(1, 0, 200), rng.random(200) < 0.3
    lifts = [
        decile["lift"]
        for decile in ThresholdCurve.from_probabilities(probabilities, is_member, np.ones(200)).compute_decile_lift()
    ]
    assert lifts == pytest.approx(is_member.reshape(10, 20).mean(axis=1) / is_member.mean())
    tied_deciles = ThresholdCurve.from_probabilities(
        np.full(200, 0.3), np.sort(is_member), np.ones(200)
    ).compute_decile_lift()
    assert [decile["lift"] for decile in tied_deciles] == pytest.approx([1] * 10)


def test_calibration_curve_uses_sample_weights():
    rows = StoredRows(np.zeros((2, 1)), np.array([0.0, 1]), np.array([3.0, 1]), np.arange(2))
    (point,) = diagnostics.compute_calibration_curve(np.array([[0.9, 0.1], [0.94, 0.06]]), rows)
    assert (point["stated"], point["share"], point["effective_rows"]) == pytest.approx((0.91, 0.75, 1.6))


def test_stored_rows_are_left_out_even_when_passed_as_a_table():
    X, y = make_houses(60)
    model = KNeighborsRegressor(3).fit(X, y)
    expected = metrics.mean_absolute_error(y, cross_val_predict(SklearnRegressor(3), X.to_numpy(), y, cv=LeaveOneOut()))
    for result in (
        report.to_dict() for report in (model.evaluate(), model.evaluate(X, y), model.evaluate(X.hstack([y])))
    ):
        assert (get_score(result, "mae"), result["held_rows"]) == (pytest.approx(expected), 60)
    in_sample_result = model.evaluate(X, y, in_sample=True).to_dict()
    assert get_score(in_sample_result, "mae") == pytest.approx(metrics.mean_absolute_error(y, model.predict(X)))
    assert "flatters" in in_sample_result["warnings"][0]
    assert model.evaluate(X, y + 1).to_dict()["held_rows"] == 0


def test_new_rows_are_scored_with_weights_overall_and_by_group():
    model, (X, y) = KNeighborsRegressor(5).fit(*make_houses(200)), make_houses(120, seed=1)
    weights, side = np.random.default_rng(0).uniform(0.1, 5, 120), np.array(["east", "west", None] * 40)
    result = model.evaluate(X, y, by=side, sample_weight=weights, coverage=0.8).to_dict()
    predictions, (lower, upper), y = model.predict(X), model.predict_interval(X, 0.8).T, y.to_numpy()
    assert [group["group"] for group in result["by"]["groups"]] == ["east", "west", "(missing)"]
    baseline_mae = np.average(np.abs(y - make_houses(200)[1].mean()), weights=weights)
    assert result["baseline_scores"]["mae"]["value"] == pytest.approx(baseline_mae)
    selections = slice(None), *(slice(start, None, 3) for start in range(3))
    for actual, selection in zip([result, *result["by"]["groups"]], selections, strict=True):
        assert get_score(actual, "r2") == pytest.approx(
            metrics.r2_score(y[selection], predictions[selection], sample_weight=weights[selection])
        )
        assert actual["bias"] == pytest.approx(np.average((predictions - y)[selection], weights=weights[selection]))
        is_covered = (lower <= y) & (y <= upper)
        assert actual["coverage"]["share"] == pytest.approx(
            np.average(is_covered[selection], weights=weights[selection])
        )


def test_numeric_and_date_groups_are_binned():
    X, y = make_houses(100)
    model = KNeighborsRegressor(5).fit(X, y)
    for by in ("size", "price"):
        assert [group["rows"] for group in model.evaluate(by=by).to_dict()["by"]["groups"]] == [20] * 5
    dated = X.with_columns(sold=pl.Series(np.datetime64("2024-01-01") + np.arange(100)))
    assert model.evaluate(dated, y, "sold").to_dict()["by"]["groups"][0]["group"] == "2024-01-01 to 2024-01-20"
    with pytest.raises(NearkinError, match="keeps no column 'sold'"):
        model.evaluate(by="sold")


def test_target_outliers_are_reported_and_excluded_from_the_scores():
    (X, y), (new_X, new_y) = make_houses(150), make_houses(100, seed=1)
    y[7], new_y[3] = y[7] * 1000, new_y[3] * 1000
    model = NearkinRegressor(n_jobs=1).fit(X, y)
    for report, row in ((model.evaluate(), 7), (model.evaluate(X, y), 7), (model.evaluate(new_X, new_y), 3)):
        result = report.to_dict()
        assert [outlier["row"] for outlier in result["set_aside"]["rows"]] == [row]
        assert get_score(result, "rmse") < 50_000 < 1e6 < result["set_aside"]["scores_with_them"]["rmse"]["value"]
        assert f"mistyped in row {row} " in str(report)
    errors = np.delete(model.predict(None) - y.to_numpy(), 7)
    assert get_score(model.evaluate().to_dict(), "mae") == pytest.approx(np.abs(errors).mean())
    inflated = model.evaluate(new_X[4:], new_y[4:] * 20).to_dict()  # A global shift is not an outlier.
    assert inflated["set_aside"] is None
    assert "held the truth for only 0.0%" in inflated["warnings"][0]


@pytest.mark.slow
def test_retained_outlier_that_dominates_the_error_is_reported():
    X, y = make_houses(60)
    model = NearkinRegressor(keep_extremes=True, n_jobs=1).fit(X, y)
    y[5] = 1e9
    result = model.evaluate(X, y).to_dict()
    assert (result["rows"], result["set_aside"]) == (60, None)
    assert "100% of the squared error comes from row 5 " in result["warnings"][0]


def test_classes_are_scored_without_the_class_weights():
    X, y = make_loans(400)
    model = KNeighborsClassifier(15, class_weight="balanced").fit(X, y)
    result, probabilities, prediction_sets = (
        model.evaluate().to_dict(),
        model.predict_proba(None),
        model.predict_set(None),
    )
    bad_class_scores = result["by_class"][0]
    assert [curve["class"] for curve in result["curves"]] == ["bad"]
    assert bad_class_scores["precision"] == pytest.approx(
        metrics.precision_score(y, model.predict(None), pos_label="bad")
    )
    assert bad_class_scores["average_precision"] == pytest.approx(
        metrics.average_precision_score(y == "bad", probabilities[:, 0].round(9))
    )
    assert bad_class_scores["coverage"]["share"] == pytest.approx(prediction_sets[y == "bad", 0].mean())
    json.dumps(result, allow_nan=False)


def test_unseen_class_counts_as_misclassified():
    model, (X, y) = KNeighborsClassifier(15).fit(*make_loans(200)), make_loans(100, seed=1)
    y[:10] = "lost"
    result = model.evaluate(X, y).to_dict()
    assert get_score(result, "accuracy") == pytest.approx(np.mean(model.predict(X) == y))
    assert (result["unknown_classes"], result["by_class"][2]["coverage"]["share"]) == (["lost"], 0)


def test_unscorable_rows_are_counted():
    X, y = make_houses(40)
    model = KNeighborsRegressor(1, time="age").fit(X, y)
    y[int(X["age"].arg_max())] = None
    assert model.evaluate(X, y).to_dict()["skipped_rows"] == {"without a target": 1, "with no earlier row": 1}
    with pytest.raises(NearkinError, match="No rows are left"):
        model.evaluate(X, np.full(40, np.nan))
    with pytest.raises(NearkinError, match="Pass them as y"):
        model.evaluate(X)
    with pytest.raises(NearkinError, match="condensed"):
        KNeighborsClassifier(1).fit(*make_loans(60)).condense().evaluate()

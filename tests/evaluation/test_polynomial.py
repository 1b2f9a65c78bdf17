import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from nearkin import compare
from nearkin._evaluation.comparison.polynomial import DesignMatrixBuilder, PolynomialFit
from nearkin._schema.column import Column
from nearkin._schema.schema import Schema
from nearkin._store.records import StoredRows


def fit_polynomial(table, target="y", **options):
    """Return the polynomial model of a comparison, and its predictions for each query in `at`."""
    result = compare(table, target, k=1, learned=False, **options).to_dict()
    model = next(model for model in result["models"] if model["kind"] == "polynomial")
    return model, [
        [prediction for prediction in query["predictions"] if prediction["model"] == model["name"]]
        for query in result["at"]
    ]


def test_high_degree_is_numerically_stable_on_unscaled_years():
    def evaluate_polynomial(years):
        return np.prod([(years - root) / 50 for root in range(1800, 2000, 17)], axis=0)  # of degree 12

    years = np.arange(1790.0, 1991, 5)
    model, [predictions] = fit_polynomial(
        pl.DataFrame({"year": years, "y": evaluate_polynomial(years)}), degree=[3, 12], at={"year": 2022}
    )
    assert model["setting"] == {"degree": 12}
    assert predictions[1]["prediction"] == pytest.approx(evaluate_polynomial(2022.0), rel=1e-8)


def test_coefficients_and_leave_one_out_errors_match_least_squares():
    rng = np.random.default_rng(0)
    x, weights = rng.uniform(2, 9, 80), rng.uniform(0.5, 2, 80)
    y = np.sin(x) + rng.normal(0, 0.2, 80)
    model, _ = fit_polynomial(pl.DataFrame({"x": x, "y": y, "w": weights}), degree=range(4), sample_weight="w")
    for degree, trial in enumerate(model["tried"]):
        expected = np.polyfit(x, y, degree, w=weights**0.5)[::-1]
        assert list(trial["coefficients"]["value"].values()) == pytest.approx(expected)
        training_masks = ~np.eye(80, dtype=bool)
        predictions = [
            np.polyval(np.polyfit(x[mask], y[mask], degree, w=weights[mask] ** 0.5), x[~mask])[0]
            for mask in training_masks
        ]
        assert trial["error"] == pytest.approx(np.average((predictions - y) ** 2, weights=weights) ** 0.5)


def test_linear_fit_handles_categories_and_missing_values():
    rng = np.random.default_rng(1)
    size, kind, is_missing = rng.normal(50, 9, 60), rng.choice(["a", "a", "a", "b", "c"], 60), rng.random(60) < 0.2
    y = size + 5 * (kind == "b") + rng.normal(size=60)
    model, _ = fit_polynomial(pl.DataFrame({"size": np.where(is_missing, np.nan, size), "kind": kind, "y": y}))
    terms = {
        "size": size * ~is_missing,
        "size is missing": is_missing,
        "kind = b": kind == "b",
        "kind = c": kind == "c",
    }
    X = np.column_stack(list(terms.values()))
    oracle = LinearRegression().fit(X, y)
    expected = {"(constant)": oracle.intercept_} | dict(zip(terms, oracle.coef_, strict=True))
    assert model["tried"][0]["coefficients"]["value"] == pytest.approx(expected)
    loo_predictions = cross_val_predict(oracle, X, y, cv=LeaveOneOut())
    assert model["tried"][0]["error"] == pytest.approx(np.mean((loo_predictions - y) ** 2) ** 0.5)


def test_logistic_fit_matches_scikit_learn_on_standardized_columns():
    rng = np.random.default_rng(2)
    X = rng.normal([0, 2000], [1, 30], (150, 2))
    y = np.digitize(X[:, 0] + (X[:, 1] - 2000) / 40 + rng.normal(size=150), [-0.7, 0.7])
    table = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": y})
    _, predictions = fit_polynomial(table, task="classification", at=table[:5])
    expected = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9)).fit(X, y).predict_proba(X[:5])
    assert [prediction["prediction"] for [prediction] in predictions] == expected.argmax(axis=1).tolist()
    assert [prediction["probability"] for [prediction] in predictions] == pytest.approx(expected.max(axis=1), abs=1e-3)


def test_underdetermined_degrees_are_skipped_with_a_note():
    study = compare(pl.DataFrame({"x": [1, 2, 3, 3], "y": [1.5, 2, 4, 5]}), "y", degree=[2, 3], learned=False)
    assert study.to_dict()["notes"] == ["Polynomials in x stop below degree 3: it has 3 different values."]


def test_vector_column_has_one_coefficient_per_dimension():
    vectors = np.random.default_rng(0).normal(size=(60, 3))
    model, _ = fit_polynomial(pl.DataFrame({"v": vectors, "y": vectors @ [2, 0, -1] + 5}))
    assert list(model["tried"][0]["coefficients"]["value"].values()) == pytest.approx([5, 2, 0, -1], abs=1e-9)


@pytest.mark.parametrize("present_classes", [[1], [0, 2], [0, 1, 3]])
def test_logistic_fit_minimizes_the_penalized_loss_when_some_classes_are_absent(present_classes):
    rng = np.random.default_rng(3)
    targets = rng.choice(present_classes, 40)
    features = scale(rng.normal(targets)[:, None])
    rows = StoredRows(features, targets.astype(float), rng.uniform(0.5, 2, 40), np.arange(40))
    fit = PolynomialFit.from_rows(DesignMatrixBuilder(Schema((Column("x"),), ("x",)), features, 1), rows, 4)
    probabilities = fit.predict(features)
    assert np.delete(probabilities, present_classes, axis=1).max() < 1e-4
    slopes = fit.basis_coefficients[1] * 2 / np.ptp(features)  # per standard deviation
    residuals = (probabilities - np.eye(4)[targets]) * rows.weights[:, None] / rows.weights.mean()
    assert slopes + features[:, 0] @ residuals == pytest.approx(np.zeros(4), abs=2e-3)

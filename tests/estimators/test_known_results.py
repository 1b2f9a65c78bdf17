"""Small inputs with known results: bugs reported against other libraries, textbook exercises and published figures."""

import json

import numpy as np
import polars as pl
import pytest
from data import EXAMPLES, get_shared_path
from models import compute_rmse

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError


def make_column(*values):
    return [[value] for value in values]


@pytest.mark.parametrize(
    ("x", "y", "parameters", "query", "expected"),
    [
        ([3, 7], [10, 30], {}, 5, 20),
        ([7, 3], [30, 10], {}, 5, 20),
        ([7, 3], [30, 10], {"ties": "first"}, 5, 30),
        ([0.1, 0.3], [0, 100], {}, 0.2, 50),
        ([4, 4, 6], [10, 20, 90], {"n_neighbors": 3, "weights": "distance"}, 4, 15),
        ([1, 2, 3, 50], [7.07, 8.66, 4.92, 0], {"n_neighbors": 3}, 0, 20.65 / 3),
        ([1, 3], [0, 8], {"n_neighbors": 2, "weights": "distance"}, 0, 2),
    ],
)
def test_regressor_averages_the_neighbor_targets(x, y, parameters, query, expected):
    model = KNeighborsRegressor(**{"n_neighbors": 1} | parameters).fit(make_column(*x), y)
    assert model.predict([[query]]) == pytest.approx([expected])


@pytest.mark.parametrize("repeat_count", [1, 3000])
def test_tied_repeated_rows_share_the_vote(repeat_count):
    model = KNeighborsClassifier().fit(
        np.ones((100 * repeat_count, 2)), np.repeat(["no"] * 10 + ["yes"] * 90, repeat_count)
    )
    assert model.predict_proba([[1, 1], [5, 0]]) == pytest.approx(np.array([[0.1, 0.9]] * 2))


def test_tied_distinct_rows_share_the_vote():
    angles = np.linspace(0, 2 * np.pi, 3000, endpoint=False)
    model = KNeighborsRegressor().fit(np.c_[np.cos(angles), np.sin(angles)], np.arange(3000))
    assert model.predict([[0, 0]]) == pytest.approx([1499.5])


@pytest.mark.parametrize("labels", [["a", "z"], ["z", "a"]])
def test_label_order_does_not_break_a_vote_tie(labels):
    model = KNeighborsClassifier(2).fit(make_column(1, 9), labels)
    probabilities = model.predict_proba([[2]])
    assert model.predict([[2]])[0] == labels[0] == model.classes_[probabilities.argmax()]
    assert probabilities == pytest.approx(np.array([[0.5, 0.5]]), abs=1e-11)


@pytest.mark.parametrize("parameters", [{"metric": "haversine"}, {"location": (0, 1)}])
def test_coordinates_use_great_circle_distance(parameters):
    model = KNeighborsClassifier(1, **parameters).fit([[60, 11], [60.7, 10]], ["east", "north"])
    assert model.predict([[60, 10]])[0] == "east"
    assert model.kneighbors([[60, 10]])[0] == pytest.approx(55.6, abs=0.05)
    with pytest.raises(NearkinError, match="swapped"):
        model.predict([[100, 10]])


def test_missing_value_is_not_an_exact_match():
    model = KNeighborsRegressor(1).fit([[5, np.nan, np.nan], [5.1, 5, 5], [9, 9, 9]], [0, 1, 2])
    assert model.predict([[5, 5, 5]]) == [1]


def test_gower_scales_integers_by_their_range():
    rooms = pl.DataFrame({"rooms": [1, 2, 3]})
    distances, _ = KNeighborsRegressor(3, metric="gower").fit(rooms, [0, 0, 0]).kneighbors(rooms[:1])
    assert distances.tolist() == [[0, 0.5, 1]]


def test_book_sales_exercise():
    pages, sales = [70, 127, 400], ["High", "High", "Low"]
    model = KNeighborsClassifier(1).fit(make_column(*pages), sales)
    assert model.predict(make_column(93, 263, 264)).tolist() == ["High", "High", "Low"]
    pages, sales = make_column(*pages, 250, 260, 270), [*sales, "Low", "High", "Low"]
    for k, rule, expected in [
        (1, "nearest", "High"),
        (3, "nearest", "Low"),
        (2, "nearest", "High"),
        (2, "next", "Low"),
        (2, "weighted", "High"),
    ]:
        assert KNeighborsClassifier(k, tie_break=rule).fit(pages, sales).predict([[257]])[0] == expected


@pytest.mark.parametrize(
    ("scale", "expected_spending", "expected_distance"), [("none", 6500, 10142), ("range", 380, 1.89196)]
)
def test_hobby_spending_exercise(scale, expected_spending, expected_distance):
    people = pl.DataFrame(
        {
            "age": [35, 24, 60, 48, 39, 49, 18],
            "income": [65000, 25000, 60000, 45000, 60000, 75000, 800],
            "children": [1, 0, 4, 2, 0, 2, 0],
        }
    )
    model = KNeighborsRegressor(1, metric="manhattan", scale=scale, feature_weights={"age": 7, "income": 10})
    model.fit(people, [6500, 2000, 380, 2100, 6000, 7500, 670])
    query = pl.DataFrame({"children": [3], "age": [55], "income": [66000]})
    assert model.predict(query) == [expected_spending]
    assert model.kneighbors(query)[0] == pytest.approx(expected_distance, abs=1e-5)


@pytest.mark.parametrize(
    ("columns", "ties", "expected"),
    [
        (["TV"], "share", [3.6711, 3.4759, 3.1259, 3.0197, 3.0881, 3.1773, 3.2907, 3.2639, 3.3203, 3.3109]),
        (["TV"], "first", [3.6744]),
        (["TV", "Radio", "Newspaper"], "share", [2.1433, 1.9858, 1.9295, 2.0056, 1.9014, 1.9357, 2.0294, 2.0906]),
    ],
)
def test_advertising_rmse_matches_the_tutorial(columns, ties, expected):
    table = pl.read_csv(get_shared_path("tutorials/Advertising.csv"))
    train, validation = table[:120], table[120:160]
    for k, expected_rmse in enumerate(expected, 1):
        predicted = KNeighborsRegressor(k, ties=ties).fit(train[columns], train["Sales"]).predict(validation)
        assert compute_rmse(predicted, validation["Sales"].to_numpy()) == pytest.approx(expected_rmse, abs=5e-5)


def test_census_predictions_match_the_exercise():
    years, population = pl.read_csv(EXAMPLES / "census.csv").to_numpy().T
    for k, expected in enumerate([248.7, 237.6, 226.733, 214.8, 201.98], 1):
        model = KNeighborsRegressor(k).fit(years[:, None], population)
        assert model.predict([[2022]]) == pytest.approx([expected], abs=5e-4)
        assert "x0 = 2022 is outside the training range (1790 to 1990)" in model.flags([[2022]])[0]


class TestPublished:
    @staticmethod
    def load_result(result_id):
        """Return the published value and its k."""
        results = json.loads(get_shared_path("published/results.json").read_text())
        result = next(entry for entry in results if entry["id"] == result_id)
        return result["published"], result["k"]

    def test_stock_market_confusion_matrix_and_accuracy(self):
        train, test = (
            pl.read_csv(get_shared_path("tables/smarket.csv")).with_columns(pl.col("Year") == 2005).partition_by("Year")
        )
        model_k1, model_k3 = (KNeighborsClassifier(k).fit(train["Lag1", "Lag2"], train["Direction"]) for k in (1, 3))
        predicted, y_true = model_k1.predict(test), test["Direction"].to_numpy()
        confusion = [
            [np.sum((predicted == predicted_label) & (y_true == true_label)) for true_label in model_k1.classes_]
            for predicted_label in model_k1.classes_
        ]
        assert confusion == self.load_result("islp_smarket_k1")[0]
        assert model_k3.score(test, y_true) == pytest.approx(self.load_result("islp_smarket_k3")[0], abs=1e-6)

    def test_vowel_correct_count(self):
        train, test = pl.read_csv(get_shared_path("published/vowel.csv")).partition_by("is_train")
        model = KNeighborsClassifier(1).fit(train.select(pl.selectors.starts_with("x.")), train["y"])
        assert round(model.score(test, test["y"]) * len(test)) == self.load_result("vowel_1nn")[0]

    @pytest.mark.parametrize(
        ("result_id", "path", "train_count", "decimals"),
        [
            ("optdigits_k1", "tables/optdigits.csv", 3823, 2),
            ("pendigits_k1", "tables/pendigits.csv", 7494, 2),
            ("ionosphere_1nn", "published/ionosphere.csv", 200, 1),
        ],
    )
    def test_holdout_accuracy(self, result_id, path, train_count, decimals):
        table = pl.read_csv(get_shared_path(path), infer_schema_length=None)
        X, y = table[:, :-1].to_numpy(), table[:, -1].to_numpy()
        model = KNeighborsClassifier(1, ties="first").fit(X[:train_count], y[:train_count])
        accuracy = model.score(X[train_count:], y[train_count:])
        assert round(100 * accuracy, decimals) == self.load_result(result_id)[0]

    def test_sonar_leave_one_out_accuracy(self):
        table = pl.read_csv(get_shared_path("published/sonar.csv"))
        model = KNeighborsClassifier([1], scoring="accuracy").fit(table[:, :-1], table[:, -1])
        assert round(100 * model.cv_results_["score"][0], 1) == self.load_result("sonar_loo_1nn")[0]

    def test_life_satisfaction_prediction(self):
        table = pl.read_csv(get_shared_path("published/lifesat.csv"))
        model = KNeighborsRegressor(3).fit(table[:, 1:2].to_numpy(), table["Life satisfaction"])
        assert model.predict([[37655.2]]) == pytest.approx([self.load_result("geron_lifesat_k3")[0]])

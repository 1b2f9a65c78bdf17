import doctest
import inspect
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin
from nearkin import Filter, NearkinError, NearkinNeighbors


def make_sales_table(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    sqft, kind = rng.uniform(600, 3000, row_count).round(), rng.choice(["flat", "house"], row_count)
    price = (sqft * np.where(kind == "flat", 100, 200) * rng.normal(1, 0.02, row_count)).round()
    return pd.DataFrame({"sqft": sqft, "kind": kind, "age": rng.uniform(0, 90, row_count).round(1), "price": price})


def make_people(row_count=300):
    rng = np.random.default_rng(1)

    def make_words():
        return ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 7)).title() for _ in range(row_count)]

    names = [f"{first} {last}" for first, last in zip(make_words(), make_words(), strict=True)]
    streets = [f"{rng.integers(1, 200)} {word} Street" for word in make_words()]
    return pd.DataFrame({"name": names, "address": streets, "age": rng.integers(18, 90, row_count).astype(float)})


@pytest.mark.parametrize("weights", [{}, {"sqft": 4, "kind": 0.5, "age": 0}])
def test_distances_are_euclidean_on_standardized_rows(weights):
    table = make_sales_table()
    numeric_table = table.drop(columns="kind")
    squared_distances = sum(
        weights.get(name, 1) * (np.subtract.outer(*[column.to_numpy()] * 2) / column.std(ddof=0)) ** 2
        for name, column in numeric_table.items()
    )
    squared_distances += weights.get("kind", 1) * np.not_equal.outer(*[table["kind"].to_numpy()] * 2)
    np.fill_diagonal(squared_distances, np.inf)
    distances, row_ids = NearkinNeighbors(feature_weights=weights).fit(table).kneighbors(n_neighbors=3)
    np.testing.assert_allclose(distances, np.sqrt(np.sort(squared_distances)[:, :3]))
    np.testing.assert_array_equal(row_ids, np.argsort(squared_distances, kind="stable")[:, :3])


def test_matches_report_column_agreement_and_respect_a_filter():
    table = make_sales_table()
    model = pickle.loads(pickle.dumps(NearkinNeighbors().fit(table)))
    query = table.iloc[[4]].assign(age=np.nan, sqft=table["sqft"][4] + 10, kind="barn")
    (match,) = model.matches(query, 1, among=Filter(only=[4])).to_dicts()
    assert [match[name] for name in ("row", "same", "close", "differs", "missing")] == [
        4,
        "price",
        "sqft",
        "kind",
        "age",
    ]
    assert model.kneighbors(query, 2, among=Filter(only=[4]))[1].tolist() == [[4, -1]]


@pytest.mark.parametrize("k", [0, 1.5, True, 121])
def test_invalid_n_neighbors_is_rejected(k):
    with pytest.raises(NearkinError, match="n_neighbors"):
        NearkinNeighbors().fit(make_sales_table()).kneighbors(n_neighbors=k)


def test_text_is_detected_and_compared_by_words():
    table = make_people(60)
    first, last = table["name"][17].split()
    query = {"name": f"{last}, {first}", "address": None, "age": table["age"][17] + 1}
    (match,) = NearkinNeighbors().fit(table).matches(query, 1).to_dicts()
    assert (match["row"], match["close"], match["missing"]) == (17, "name, age", "address")


def test_vector_is_treated_as_one_column():
    table = {"vector": [[0.0, 1.0], [0.0, 1.1], [5.0, 0.0], [5.0, 9.0]], "size": [1, None, 3, 4]}
    model = NearkinNeighbors().fit(pl.DataFrame(table))
    assert model.matches(n_neighbors=1).select("row", "close").row(0) == (1, "vector")
    assert np.isfinite(model.outlier_scores()).all()
    assert not nearkin.NearkinImputer().fit_transform(pl.DataFrame(table))["size"].has_nulls()


def test_missing_query_cells_do_not_affect_the_ranking():
    rng = np.random.default_rng(0)
    stored, queries = rng.lognormal(size=(80, 4)), rng.lognormal(size=(30, 4))
    queries[:, 1:][rng.random((30, 3)) < 0.4] = np.nan
    expected = np.sqrt(np.nansum(((queries[:, None] - stored) / stored.std(axis=0)) ** 2, axis=2))
    distances, row_ids = NearkinNeighbors().fit(stored).kneighbors(queries, 3)
    np.testing.assert_array_equal(row_ids, np.argsort(expected)[:, :3])
    np.testing.assert_allclose(distances, np.sort(expected)[:, :3])


def test_equal_title_is_nearest_when_the_price_is_missing():
    table = make_people(60)[["name"]].assign(price=np.random.default_rng(0).lognormal(4, 2, 60))
    row_ids = NearkinNeighbors().fit(table).kneighbors(table.assign(price=np.nan), 1)[1]
    assert row_ids[:, 0].tolist() == list(range(60))


@pytest.mark.parametrize(("location", "remote_count"), [((0, 0), 1), ((0, 0), 30), ((41.8, 87.7), 2)])
def test_remote_locations_do_not_change_other_neighbors(location, remote_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"lat": rng.uniform(41.7, 42, 100), "lon": rng.uniform(-87.9, -87.6, 100)})
    table["floors"] = np.tile([1.0, 2.0], 50)
    remote = pd.DataFrame({"lat": [location[0]] * remote_count, "lon": location[1], "floors": np.nan})
    clean, contaminated = (
        NearkinNeighbors(location=["lat", "lon"]).fit(rows) for rows in (table, pd.concat([table, remote]))
    )
    np.testing.assert_allclose(contaminated.kneighbors(table, 3), clean.kneighbors(table, 3))


def test_excluded_identifier_is_reported():
    table = {"email": [f"user{index}@example.org" for index in range(20)], "age": range(20)}
    with pytest.warns(nearkin.NearkinWarning, match="'email'"):
        NearkinNeighbors().fit(table).kneighbors()


@pytest.mark.parametrize(("row_count", "constant", "value"), [(300, 1, 1000), (300, 2020, 0), (40, 0, -7)])
def test_exception_in_a_constant_column_is_an_outlier(row_count, constant, value):
    table = make_sales_table(row_count).assign(code=constant)
    clean = NearkinNeighbors().fit(table)
    table.loc[7, "code"] = value
    assert NearkinNeighbors().fit(table).outliers()["row"][0] == 7
    assert clean.outliers(table[5:9])["odd_cells"][0].startswith(f"code is {value}")


def test_rare_flag_does_not_outrank_a_wrong_value():
    table = make_sales_table(1000).assign(flag=np.arange(1000) % 125 == 0).astype({"flag": float})
    table.loc[7, "price"] *= 3
    assert NearkinNeighbors().fit(table).outlier_scores().argmax() == 7


@pytest.mark.parametrize("copy_count", [1, 8])
@pytest.mark.parametrize("has_timestamp", [False, True])
def test_outlier_is_not_masked_by_its_duplicates(copy_count, has_timestamp):
    table = make_sales_table(300)
    table.loc[7, "price"] *= 5
    table = table.iloc[[*range(300), *[7] * copy_count]]
    if has_timestamp:
        table = table.assign(entered=pd.date_range("2024-01-01", periods=len(table), freq="h"))
    model = NearkinNeighbors().fit(table)
    for scores in model.outlier_scores(), model.outlier_scores(table):
        assert set(np.argsort(scores)[-copy_count - 1 :]) == {7, *range(300, len(table))}


def test_common_equal_rows_still_predict_each_other():
    patterns = np.repeat(np.arange(3), 100)
    table = pd.DataFrame({f"label{index}": np.array(list("abc"))[patterns] for index in range(10)})
    table.loc[0, "label3"] = "b"
    scores = NearkinNeighbors().fit(table).outlier_scores()
    assert scores[0] > 1 > scores[1:].max()


def test_unseen_ordered_level_is_an_outlier():
    table = make_sales_table().assign(grade=pd.Categorical(["low", "high"] * 60, ["low", "high"], ordered=True))
    odd_cells = NearkinNeighbors().fit(table).outliers(table[:1].assign(grade="condemned"))["odd_cells"][0]
    assert odd_cells.startswith("grade is condemned, expected ")


def test_outlier_is_a_cell_that_is_unlikely_given_its_row():
    table = make_sales_table(300)
    row = int((table["sqft"] - 1200).abs().where(table["kind"] == "flat").idxmin())
    clean = NearkinNeighbors().fit(table)
    table.loc[row, "price"] = 400_000  # an ordinary price, for a large house
    table.loc[5, "age"] = -40
    outliers = NearkinNeighbors().fit(table).outliers()
    assert set(outliers["row"][:2]) == {row, 5}
    assert "price is 400000, expected 1" in outliers.filter(row=row)["odd_cells"][0]
    assert outliers.filter(row=5)["odd_cells"][0].startswith("age is -40")
    assert np.mean(clean.outlier_scores() > 2) < 0.04
    assert (clean.outlier_scores(table.iloc[[row, 0]]) > 3).tolist() == [True, False]


def test_outlier_scores_wrap_around_for_locations_and_cycles():
    rng = np.random.default_rng(0)
    table = {"lat": rng.normal(-17, 0.2, 80), "lon": (rng.normal(180, 0.2, 80) + 180) % 360 - 180}
    table["hour"] = rng.normal(0, 0.5, 80) % 24
    table["hour"][1], table["lon"][2] = 12, 170
    scores = NearkinNeighbors(location=["lat", "lon"], cyclic={"hour": 24}).fit(table).outlier_scores()
    assert set(np.argsort(-scores)[:2]) == {1, 2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "table",
    [[[1.0]], [[1.0, 2], [1, 2]], [[np.nan, 1], [np.nan, 2], [np.nan, np.nan]], [[1e150, 0], [-1e150, 1e-200], [0, 0]]],
)
def test_degenerate_tables_give_valid_results(table):
    model = NearkinNeighbors().fit(table)
    assert np.isfinite(model.outlier_scores()).all()
    assert model.kneighbors(table, 1)[1].min() >= 0
    assert all(len(rows) > 1 for rows in model.duplicates())


@pytest.mark.parametrize("estimator", [nearkin.NearkinNeighbors, nearkin.NearkinImputer])
def test_docstring_examples_pass(estimator):
    results = doctest.testmod(inspect.getmodule(estimator))
    assert results.attempted
    assert not results.failed

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.impute import KNNImputer
from sklearn.utils.estimator_checks import check_estimator

from nearkin import Filter, NearkinImputer
from nearkin._unsupervised.column_model_fit import LeaveOneOutDonors, compute_loss_and_gradients
from nearkin._unsupervised.gaussian import MultivariateNormal

ROW_COUNT = 40


def make_typed_tables():
    """Return a table of two alternating rows with every column type, and a copy in which row i lacks column i."""
    is_odd = np.arange(ROW_COUNT) % 2

    def alternate_values(first, second, dtype):
        return pl.Series([first, second], dtype=dtype).gather(is_odd)

    complete = pl.DataFrame(
        {
            "float": alternate_values(1.5, 70.25, pl.Float32),
            "int": alternate_values(3, 900, pl.Int16),
            "word": alternate_values("low", "high", pl.String),
            "category": alternate_values("a", "b", pl.Categorical),
            "flag": alternate_values(True, False, pl.Boolean),
            "day": alternate_values(dt.date(2020, 1, 5), dt.date(2023, 6, 1), pl.Date),
            "moment": alternate_values(dt.datetime(2020, 1, 5, 8, 30), dt.datetime(2021, 1, 5), pl.Datetime("us")),
            "clock": alternate_values(dt.time(23, 30), dt.time(9), pl.Time),
            "wait": alternate_values(dt.timedelta(hours=2), dt.timedelta(days=3), pl.Duration("us")),
            "money": alternate_values("$1,200.50", "$35.00", pl.String),
        }
    )
    return complete, complete.select(
        pl.when(pl.int_range(ROW_COUNT) != index).then(name) for index, name in enumerate(complete.columns)
    )


@pytest.mark.filterwarnings("error")
def test_imputation_preserves_dtypes_and_container():
    complete, table = make_typed_tables()
    imputer = NearkinImputer().fit(table)
    imputed = imputer.transform(table)
    assert imputed.schema == table.schema
    assert table.null_count().sum_horizontal().item() == table.width
    np.testing.assert_allclose(imputed["float"], complete["float"], atol=0.01)
    assert imputed.drop("float", "money").equals(complete.drop("float", "money"))
    assert imputed["money"][9].startswith("$35.")

    arrow = imputer.transform(table.to_arrow())
    assert isinstance(arrow, pa.Table)
    assert arrow.schema == table.to_arrow().schema
    assert pl.DataFrame(arrow).equals(imputed)

    frame = table.to_pandas().astype({"int": "Int16", "flag": "boolean"}).set_axis([7] * ROW_COUNT)
    imputed_frame = NearkinImputer().fit_transform(frame)
    assert imputed_frame.dtypes.equals(frame.dtypes)
    assert imputed_frame.index.equals(frame.index)
    assert frame.isna().sum().sum() == table.width
    assert imputed_frame.drop(columns=["float", "money"]).astype(str).values.tolist() == (
        complete.drop("float", "money").to_pandas().astype(str).values.tolist()
    )


def test_correlated_columns_are_imputed_better_than_by_knn_imputer():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(400, 2))
    complete = np.column_stack([latent, latent.sum(axis=1), latent[:, 0] ** 2, rng.normal(size=400) * 0.5])
    is_missing = rng.random(complete.shape) < 0.15
    table = np.where(is_missing, np.nan, complete)
    actual, baseline = (imputer.fit_transform(table) for imputer in (NearkinImputer(), KNNImputer()))
    np.testing.assert_array_equal(actual[~is_missing], complete[~is_missing])
    assert np.linalg.norm(actual - complete) < 0.85 * np.linalg.norm(baseline - complete)


def test_sources_are_stored_rows_and_respect_filters():
    table = pd.DataFrame(
        {"zip": list("aabbbc"), "size": [1.0, 2, 2, 3, 4, 5], "kind": ["x", None, "y", "y", "y", None]}
    )
    imputer, among = NearkinImputer().fit(table), Filter(same=["zip"])
    assert imputer.sources(table, among=among).select("row", "value", "source_row", "weight").rows() == [(1, "x", 0, 1)]
    with pytest.warns(UserWarning, match="1 value in 'kind' could not be filled"):
        assert imputer.transform(table, among=among)["kind"].isna().tolist() == [False] * 5 + [True]
    for source in imputer.sources(table).to_dicts():
        assert source["value"] == source["source_value"] == table["kind"][source["source_row"]]


def test_cyclic_and_longitude_means_wrap_around():
    table = {"hour": [23.0, 1.0] * 5 + [None], "lat": [0.0] * 10 + [0.5], "lon": [179.0, -179.0] * 5 + [None]}
    imputed = NearkinImputer(cyclic={"hour": 24}, location=["lat", "lon"]).fit_transform(table)
    assert abs((imputed["hour"][-1] + 12) % 24 - 12) <= 1
    assert abs(imputed["lon"][-1]) >= 179
    assert imputed["lat"] == table["lat"]


def test_unseen_ordered_level_is_kept_and_records_are_accepted():
    grades = pd.Categorical(list("aabbcc"), ordered=True)
    imputer = NearkinImputer().fit(pd.DataFrame({"grade": grades, "kind": list("xxxyyy")}))
    assert imputer.transform([{"kind": "x", "grade": "z"}]) == [{"kind": "x", "grade": "z"}]
    assert imputer.transform(pd.DataFrame({"kind": [np.nan], "grade": ["c"]}))["kind"].tolist() == ["y"]


def test_identifier_column_is_not_imputed():
    table = {"email": [f"{letter}@x.org" for letter in "aabcdefg"] + [None], "age": list(range(9))}
    with pytest.warns(UserWarning, match="the other columns do not predict it"):
        assert NearkinImputer().fit_transform(table) == table


def test_time_allows_only_earlier_donors():
    table = {"day": [1, 2, 3, 4, 5], "value": [10.0, None, 50, 50, 50]}
    assert NearkinImputer(time="day").fit(table).sources(table)["source_row"].to_list() == [0]


def test_passes_scikit_learn_estimator_checks():
    results = check_estimator(NearkinImputer(), on_fail=None, on_skip=None)
    assert {result["check_name"]: str(result["exception"]) for result in results if result["status"] == "failed"} == {}


def test_gaussian_imputation_matches_the_conditional_mean():
    rng = np.random.default_rng(0)
    root, points = rng.normal(size=(4, 4)), rng.normal(size=(30, 4))
    points[rng.random(points.shape) < 0.4] = np.nan
    gaussian = MultivariateNormal(rng.normal(size=4), root @ root.T + np.eye(4))
    for point, imputed in zip(points, gaussian.impute_missing(points), strict=True):
        is_observed = ~np.isnan(point)
        coefficients = np.linalg.solve(
            gaussian.covariance[is_observed][:, is_observed], (point - gaussian.mean)[is_observed]
        )
        np.testing.assert_allclose(imputed, gaussian.mean + gaussian.covariance[:, is_observed] @ coefficients)


@pytest.mark.parametrize("is_categorical", [False, True])
def test_gradients_match_finite_differences(is_categorical):
    rng = np.random.default_rng(0)
    errors = rng.integers(-1, 2, (9, 6, 2)).astype(float)
    donors = LeaveOneOutDonors(rng.random((9, 6, 3)), rng.uniform(1, 3, (9, 6)), errors, rng.normal(size=errors.shape))
    parameters = {
        "log_weights": rng.normal(size=3),
        "log_decay_exponent": np.array([0.4]),
        "adjustment_fraction": np.array([0.6]),
    }
    loss, gradients = compute_loss_and_gradients(parameters, donors, is_categorical)
    for name, values in parameters.items():
        perturbed_losses = [
            compute_loss_and_gradients(parameters | {name: values + step}, donors, is_categorical)[0]
            for step in 1e-6 * np.eye(len(values))
        ]
        np.testing.assert_allclose(gradients[name], (np.array(perturbed_losses) - loss) / 1e-6, atol=1e-5)


def make_incomplete_table(make_column, row_count=300):
    """Return a table whose `value` depends on `size` and is missing in the first 40 rows, and its known values."""
    rng = np.random.default_rng(0)
    sizes = rng.normal(size=row_count)
    table = pd.DataFrame({"size": sizes, "value": make_column(sizes + rng.normal(0, 0.7, row_count), rng)})
    table.loc[:39, "value"] = None
    return table, set(table["value"].dropna())


@pytest.mark.parametrize(
    "make_column",
    [
        lambda latent, rng: (latent > 0) * 1.0,
        lambda latent, rng: np.round(latent * 2) / 2,
        lambda latent, rng: (latent > 0.5) * rng.integers(1960, 2015, len(latent)).astype(float),
        lambda latent, rng: pd.to_datetime(latent * 3000, unit="D").strftime("%Y%m%d").astype(float),
    ],
    ids=["binary", "halves", "zero or a year", "dates as digits"],
)
def test_discrete_column_gets_known_values(make_column):
    table, known = make_incomplete_table(make_column)
    assert set(NearkinImputer().fit_transform(table)["value"]) == known


def test_no_value_is_imputed_between_two_modes():
    table, _ = make_incomplete_table(lambda latent, rng: rng.normal(100 * (latent > 0), 1))
    assert (abs(NearkinImputer().fit_transform(table)["value"] - 50) > 45).all()


def test_precise_estimate_is_interpolated():
    sizes = np.arange(60) / 4
    values = np.where(np.arange(60) == 30, np.nan, 3 * sizes)
    assert NearkinImputer().fit_transform(np.column_stack([sizes, values]))[30, 1] == pytest.approx(22.5, abs=0.2)


def test_label_is_imputed_only_where_it_is_predictable():
    rng = np.random.default_rng(0)
    households = np.append(np.repeat(np.arange(100), 3), np.arange(100, 140))
    table = pd.DataFrame({"surname": [f"name{index}" for index in households]})
    table[["x", "y", "z"]] = rng.normal(size=(140, 3))[households]
    table["given_name"] = [f"given{index}" for index in rng.integers(60, size=len(table))]
    table.loc[[0, 3, *range(330, 340)], ["surname", "given_name"]] = None
    with pytest.warns(UserWarning, match="do not predict it"):
        imputed = NearkinImputer().fit_transform(table)
    assert imputed["surname"][[0, 3]].tolist() == ["name0", "name1"]
    assert imputed["surname"][330:].isna().sum() >= 8
    assert imputed["given_name"].isna().sum() == 12


@pytest.mark.parametrize("container", ["pandas", "polars"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, dict])
def test_set_output_keeps_each_column_under_its_name(container, convert):
    imputer = NearkinImputer().set_output(transform=container).fit(pd.DataFrame({"a": [1.0, 2], "b": [30.0, 40]}))
    output = imputer.transform(convert({"extra": [7.0], "b": [30.0], "a": [1.0]}))
    assert (list(output.columns), output.to_numpy().tolist()) == (["a", "b"], [[1, 30]])


def test_dict_with_a_vector_column_is_imputed():
    vectors = np.random.default_rng(0).normal(size=(4, 3))
    assert NearkinImputer().fit_transform({"a": [1.0, 1, None, 1], "photo": vectors})["a"] == [1, 1, 1, 1]

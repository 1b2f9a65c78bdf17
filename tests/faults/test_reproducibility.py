"""Equivalent data gives the same model, and differences from scikit-learn or textbook kNN are reported."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from data import EXAMPLES
from marks import mark_learned_slow
from models import ESTIMATORS, fit_named_estimator, make_mixed_table, predict_outputs
from threadpoolctl import threadpool_info, threadpool_limits

import nearkin
from nearkin import KNeighborsRegressor, NearkinError, NearkinRegressor


@pytest.mark.parametrize("name", mark_learned_slow(ESTIMATORS))
def test_fit_is_invariant_to_the_scale_of_sample_weights(name):
    table, queries = make_mixed_table(200), make_mixed_table(30, 1)[0]
    weights = np.random.default_rng(0).integers(1, 4, 200)
    first, second = (fit_named_estimator(name, *table, weights * scale) for scale in (1, 3.7e-5))
    assert predict_outputs(second, queries) == pytest.approx(predict_outputs(first, queries), rel=1e-5)
    assert second.summary()["error"] == pytest.approx(first.summary()["error"], rel=1e-5)


@pytest.mark.slow
def test_concurrent_fits_match_serial_fits_and_restore_blas_limits():
    def get_blas_limits():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    def fit_and_predict(row_count):
        return NearkinRegressor().fit(X[:row_count], X[:row_count, 0] * X[:row_count, 1]).predict(X[-20:]).tolist()

    X = np.random.default_rng(0).normal(size=(600, 30))
    original_limits, expected = get_blas_limits(), [fit_and_predict(row_count) for row_count in (100, 500)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit_and_predict, (100, 500))) == expected
        assert get_blas_limits() == original_limits
        with threadpool_limits(1, "blas"):
            assert set(get_blas_limits()) == {1}


def test_haversine_rejects_coordinates_in_radians():
    coordinates = np.random.default_rng(0).uniform([0.5, -2.2], [0.6, -2.1], (30, 2))
    with pytest.raises(NearkinError, match=r"radians.*location="):
        KNeighborsRegressor(metric="haversine").fit(coordinates, coordinates[:, 0])
    model = KNeighborsRegressor(metric="haversine", location=(0, 1)).fit(coordinates, coordinates[:, 0])
    assert model.kneighbors()[0].max() < 15


def test_fit_warns_of_an_automatically_dropped_column():
    table = pl.DataFrame({"index": np.arange(30), "x": np.arange(30) % 7})
    with pytest.warns(UserWarning, match=r"Left out 'index' \(a row number\)"):
        KNeighborsRegressor().fit(table, table["x"])
    with warnings.catch_warnings(action="error"):
        for options in {"drop": "index"}, {"id": "index"}, {"columns": "x"}:
            KNeighborsRegressor(**options).fit(table, table["x"])


def test_compare_reports_when_shared_ties_change_the_selected_k():
    def get_findings(**options):
        study = nearkin.compare(EXAMPLES / "census.csv", target="population", k=range(1, 6), learned=False, **options)
        return " ".join(study.to_dict()["findings"])

    assert (
        "gives k = 1. Most textbooks take the first of them, which gives k = 2: for that, give ties='first'"
        in get_findings()
    )
    assert "Ties changed" not in get_findings(ties="first")

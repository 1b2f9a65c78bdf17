"""A sharded model compared with the same estimator on a single machine."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask import delayed
from models import COLUMN_OPTIONS, make_mixed_table
from numpy.testing import assert_allclose, assert_array_equal
from sharding import (
    fit_local_and_sharded,
    make_tied_table,
    partition_table,
    predict_distributed_outputs,
    predict_outputs,
)

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinError, NearkinRegressor
from nearkin._core.stored_queries import StoredQueryPolicy
from nearkin._search.metrics.exact_distance import TermType
from nearkin.distributed._partitions import PartitionSource
from nearkin.distributed._prediction import PartitionPredictor
from nearkin.distributed._shard import Shard

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

FEATURES = ["a", "b", "colour", "day"]
TABLE, QUERIES = make_tied_table(700), make_tied_table(90, seed=1)[FEATURES]
# The distance to a missing value uses the column mean, whose rounding depends on the sharding.
COMPLETE_TABLE = TABLE.fillna({"b": 1.0})


def assert_same_predictions(single, sharded, queries, rtol=0):
    expected = predict_outputs(single, queries)
    assert_allclose(predict_outputs(sharded, queries), expected, rtol)
    assert_allclose(predict_distributed_outputs(sharded, queries), expected, rtol)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))])
def test_random_knn_settings_match_single_machine_exactly(seed):
    rng = np.random.default_rng(seed)

    def choose_randomly(*choices):
        return choices[rng.integers(len(choices))]

    settings = {
        "n_neighbors": choose_randomly(1, 2, 4, 25),
        "weights": choose_randomly("uniform", "distance", "triangular", "gaussian"),
        "metric": choose_randomly("euclidean", "manhattan", "chebyshev", "gower"),
        "scale": choose_randomly("none", "range", "robust"),
        "ties": choose_randomly("share", "share", "first"),
        "time": choose_randomly(None, "day"),
        "group": choose_randomly(None, "house"),
        "columns": FEATURES,
    }
    estimator, target = KNeighborsRegressor(**settings), "price"
    if seed % 2:
        tie_break = ("nearest", "next", "weighted")[seed % 3]
        estimator = KNeighborsClassifier(
            **settings, tie_break=tie_break, class_weight=choose_randomly(None, "balanced")
        )
        target = "kind"
    table = COMPLETE_TABLE.assign(weight=rng.integers(3, size=len(TABLE)) if seed % 4 < 2 else 1)
    single, sharded = fit_local_and_sharded(estimator, table, target, choose_randomly(3, 7), "weight")
    assert_same_predictions(single, sharded, QUERIES.dropna())
    for actual, expected in zip(
        sharded.kneighbors(QUERIES.dropna(), 6), single.kneighbors(QUERIES.dropna(), 6), strict=True
    ):
        assert_array_equal(actual, expected)


def test_tie_break_expands_across_shards():
    table = pd.DataFrame({"x": np.repeat(np.arange(300.0), 2), "kind": ["p", "q"] * 300})
    table.loc[2 * 280, "kind"] = "q"
    table = pd.concat([table, pd.DataFrame({"x": [900.0] * 5, "kind": "p"})], ignore_index=True)
    single, sharded = fit_local_and_sharded(KNeighborsClassifier(2, tie_break="next"), table, "kind", 3)
    queries = pd.DataFrame({"x": [0.0, 279.0, 900.0, 140.25]})
    assert single.predict(queries).tolist() == ["q", "q", "p", "q"]
    assert_same_predictions(single, sharded, queries)


@pytest.mark.parametrize("target", ["price", "kind"])
def test_repeats_above_the_transfer_limit_are_pooled(target, monkeypatch):
    monkeypatch.setattr("nearkin.distributed._sharded_store.MAX_REPEAT_VALUES", 1)
    fetched, fetch = [], Shard.fetch_rows
    monkeypatch.setattr(Shard, "fetch_rows", lambda *args: fetched.append(fetch(*args)) or fetched[-1])
    table = make_tied_table(6000).sample(frac=1, random_state=0)[["b", target]]
    estimator = (KNeighborsRegressor if target == "price" else KNeighborsClassifier)(3, weights="distance")
    single, sharded = fit_local_and_sharded(estimator, table, target, 3)
    fetched.clear()
    queries = pd.DataFrame({"b": [0.0, 0.4, 1.5, np.nan]})
    assert_same_predictions(single, sharded, queries, rtol=1e-12)
    # Each unique feature vector contributes at most as many rows as the largest neighbour count.
    assert max(len(rows) for rows, _ in fetched) <= 15 * 20
    assert sharded.summary()["error"] == pytest.approx(single.summary()["error"], rel=1e-9)
    assert_array_equal(sharded.kneighbors(queries, 20)[1], single.kneighbors(queries, 20)[1])


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("scale", ["standard", "range", "robust"])
def test_scales_and_flags_use_all_rows(scale):
    features, targets, _ = make_mixed_table(900)
    table = features.to_pandas().assign(y=targets)
    single, sharded = fit_local_and_sharded(
        KNeighborsRegressor(4, weights="distance", scale=scale, **COLUMN_OPTIONS), table, "y", 7
    )
    sharded_distance, single_distance = (model.model_.predictor.metric.distance for model in (sharded, single))
    has_scale = single_distance.terms != TermType.LONGITUDE  # A location uses its latitude column's scale.
    assert_allclose(sharded_distance.centers, single_distance.centers, 1e-12)
    assert_allclose(sharded_distance.factors[has_scale], single_distance.factors[has_scale], 1e-12)
    assert_allclose(sharded_distance.spreads[has_scale], single_distance.spreads[has_scale], 1e-12)
    queries = make_mixed_table(60, seed=1)[0].to_pandas()
    queries.loc[:2, ["size", "colour", "lon"]] = [[9000, "red", 179], [50, "mauve", 179], [50, "red", 10]]
    assert_same_predictions(single, sharded, queries, rtol=1e-9)
    expected_flags = single.flags(queries)[:3]
    assert [len(flags) > 0 for flags in expected_flags] == [True] * 3
    assert sharded.flags(queries)[:3] == expected_flags
    lazy_frame = nearkin.distributed.predict(sharded, partition_table(queries, 1)).compute()
    assert lazy_frame["flags"].tolist()[:3] == ["; ".join(flags) for flags in expected_flags]


@pytest.mark.usefixtures("small_sample")
def test_levels_classes_and_columns_absent_from_the_sample_are_kept():
    table = make_tied_table(3000)[["a", "colour", "kind"]].assign(sparse=np.nan)
    table.loc[[1501, 2902], ["colour", "kind"]] = [["aqua", "w"], ["zinc", "zz"]]
    table.loc[[1001, 1002], "sparse"] = [1.0, 2.0]
    single, sharded = fit_local_and_sharded(KNeighborsClassifier(1, class_weight="balanced"), table, "kind", 3)
    assert sharded.classes_.tolist() == ["w", "x", "y", "z", "zz"]
    assert sharded.summary()["columns"] == single.summary()["columns"]
    queries = table.iloc[[1501, 2902, 1001, 7]]
    assert_same_predictions(single, sharded, queries, rtol=1e-12)
    assert sharded.flags(queries) == single.flags(queries)


@pytest.mark.parametrize("options", [{}, {"group": "house"}, {"time": "day"}])
def test_tuning_and_calibration_leave_rows_out_across_shards(options):
    estimator = KNeighborsRegressor([1, 4, 12], scale=["none", "standard"], columns=FEATURES, **options)
    single, sharded = fit_local_and_sharded(estimator, TABLE, "price", 3)
    assert sharded.best_params_ == single.best_params_
    assert_allclose(sharded.cv_results_["score"], single.cv_results_["score"], 1e-12)
    assert_allclose(sharded.predict_interval(QUERIES), single.predict_interval(QUERIES), 1e-9)
    for actual, expected in zip(sharded.kneighbors(), single.kneighbors(), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("estimator_class", [NearkinRegressor, NearkinClassifier])
@pytest.mark.slow
def test_learned_model_matches_single_machine_when_the_sample_is_the_whole_table(estimator_class):
    features, targets, classes = make_mixed_table(300)
    table = features.to_pandas().assign(y=targets if estimator_class is NearkinRegressor else classes)
    single, sharded = fit_local_and_sharded(estimator_class(**COLUMN_OPTIONS), table, "y", 3)
    queries = make_mixed_table(50, seed=1)[0].to_pandas()
    assert_array_equal(predict_distributed_outputs(sharded, queries), predict_outputs(sharded, queries))
    # The two models may choose different rows among those tied at a metric's last neighbour rank.
    assert_allclose(predict_outputs(sharded, queries), predict_outputs(single, queries), rtol=1e-3, atol=0.01)
    assert sharded.summary()["error"] == pytest.approx(single.summary()["error"], rel=0.01)
    assert_allclose(sharded.feature_importances_, single.feature_importances_, atol=0.01)


@pytest.mark.parametrize("target", ["price", "kind"])
def test_explanations_match_single_machine(target):
    estimator = (KNeighborsRegressor if target == "price" else KNeighborsClassifier)(3, columns=FEATURES, id="house")
    single, sharded = fit_local_and_sharded(estimator, TABLE.assign(kind=np.where(TABLE["a"] < 9, "x", "y")), target, 3)
    assert str(sharded.explain(QUERIES[:3])) == str(single.explain(QUERIES[:3]))


def test_distant_and_later_shards_are_not_searched(monkeypatch):
    table = pd.DataFrame({"x": np.arange(5000.0), "y": 1.0})
    frame, searched, search = dd.from_pandas(table, npartitions=10), [], Shard.find_candidates

    def find_searched_shards(model, x):
        searched.clear()
        model.predict(pd.DataFrame({"x": [x]}))
        return [int(shard.get_rows().row_ids[0]) for shard, query_indices in searched if len(query_indices)]

    monkeypatch.setattr(Shard, "find_candidates", lambda *args: searched.append(args[::2]) or search(*args))
    assert sorted(find_searched_shards(nearkin.distributed.fit(KNeighborsRegressor(), frame, "y"), 1500.0)) == [
        1000,
        1500,
    ]
    assert find_searched_shards(nearkin.distributed.fit(KNeighborsRegressor(time="x"), frame, "y"), 1500.0) == [1000]


def test_predict_returns_a_lazy_frame_with_the_input_index():
    single = KNeighborsClassifier(3, time="day").fit(TABLE[FEATURES], TABLE["house"] % 3)
    queries, computed_sizes = QUERIES.assign(prediction="mine").set_index(QUERIES.index * 2), []
    frame = dd.from_pandas(queries, npartitions=4).map_partitions(
        lambda partition: computed_sizes.append(len(partition)) or partition
    )
    computed_sizes.clear()
    lazy_frame = nearkin.distributed.predict(single, frame)
    assert not any(computed_sizes)
    assert lazy_frame.divisions == frame.divisions
    result = lazy_frame.compute()
    assert result.dtypes.to_dict() == lazy_frame.dtypes.to_dict()
    assert result.columns.tolist()[4:] == ["prediction", "prediction_2", *(f"probability_{c}" for c in "012"), "flags"]
    assert result.index.equals(queries.index)
    has_prediction = queries["day"] > 1
    assert result["prediction_2"][has_prediction].tolist() == single.predict(queries[has_prediction]).tolist()
    assert result["prediction_2"][~has_prediction].isna().all()
    assert result["flags"].tolist() == ["; ".join(flags) for flags in single.flags(queries)]


def test_lazy_intervals_match_single_machine(monkeypatch):
    monkeypatch.setattr("nearkin.distributed._gather.MIN_BATCH_SIZE", 20)
    single, sharded = fit_local_and_sharded(KNeighborsRegressor(columns=FEATURES), TABLE, "price", 3)
    for model in single, sharded:
        lazy_frame = nearkin.distributed.predict(model, partition_table(QUERIES, 6), coverage=0.8)
        assert_allclose(lazy_frame[["lower", "upper"]].compute(), single.predict_interval(QUERIES, 0.8), 1e-12)


def test_model_directory_round_trips_and_rejects_foreign_files(tmp_path):
    single, sharded = fit_local_and_sharded(KNeighborsClassifier(4, columns=FEATURES, scale="range"), TABLE, "kind", 3)
    directory = tmp_path / "model"
    sharded.save(directory)
    stale_shard = (directory / "shard-00001.nearkin").read_bytes()
    sharded.save(directory)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    loaded = nearkin.load(directory)
    assert_same_predictions(single, loaded, QUERIES)
    assert loaded.summary() == sharded.summary()
    assert loaded.flags(QUERIES.assign(a=99)) == single.flags(QUERIES.assign(a=99))

    for contents, message in (stale_shard, "belongs to another model"), (stale_shard[:-40], "damaged"):
        (directory / "shard-00001.nearkin").write_bytes(contents)
        with pytest.raises(NearkinError, match=message):
            nearkin.distributed.load(directory)
    with pytest.raises(NearkinError, match="not the folder of a sharded model"):
        nearkin.distributed.load(tmp_path)
    (directory / "notes.txt").write_text("mine")
    with pytest.raises(NearkinError, match="something else is there"):
        sharded.save(directory)
    assert (directory / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("verify_meta", [False, True])
def test_partitions_with_different_columns_are_rejected(verify_meta):
    partitions = [delayed(TABLE[:300]), delayed(TABLE[300:].rename(columns={"day": "date"}))]
    frame = dd.from_delayed(partitions, meta=TABLE[:0], verify_meta=verify_meta)
    with pytest.raises(NearkinError, match="partitions disagree in their columns"):
        nearkin.distributed.fit(KNeighborsRegressor(), frame, "price")


@pytest.mark.parametrize("sample_size", [150, 10_000])
def test_invalid_cell_error_gives_the_global_row_index(sample_size, monkeypatch):
    monkeypatch.setattr("nearkin.distributed._fitting.MAX_SAMPLE_ROWS", sample_size)
    table = TABLE.copy()
    table.loc[611, "a"] = np.inf
    with pytest.raises(NearkinError, match="Row 611, column 'a'"):
        nearkin.distributed.fit(KNeighborsRegressor(), partition_table(table, 3), "price")


def test_invalid_arguments_are_rejected():
    frame, fit = partition_table(TABLE, 2), nearkin.distributed.fit
    sharded = fit(KNeighborsRegressor(columns=FEATURES), frame, "price")
    for invalid_call, message in [
        (lambda: fit(KNeighborsRegressor(), TABLE, "price"), "Expected a Dask DataFrame"),
        (lambda: fit(KNeighborsRegressor, frame, "price"), "one of nearkin's estimators"),
        (lambda: fit(KNeighborsRegressor(), frame, "prise"), "Did you mean 'price'"),
        (lambda: fit(KNeighborsRegressor(), frame, frame["price"]), "names of columns"),
        (lambda: fit(KNeighborsRegressor(), frame[frame["a"] < 0], "price"), "no rows"),
        (lambda: fit(KNeighborsRegressor(701), frame, "price"), "k = 701"),
        (lambda: nearkin.distributed.predict(KNeighborsRegressor(), frame), "Call fit first"),
        (lambda: nearkin.distributed.predict(sharded, frame[["a"]]), "is missing 'b'"),
        (lambda: nearkin.distributed.predict(sharded, frame, coverage=90), "coverage must lie"),
        (lambda: pickle.dumps(sharded), "save"),
    ]:
        with pytest.raises(NearkinError, match=message):
            invalid_call()
    with pytest.raises(AttributeError, match="fit it again"):
        sharded.add(TABLE, TABLE["price"])


@pytest.mark.parametrize("options", [{}, {"group": "house"}])
def test_stored_rows_and_duplicate_records_are_left_out_as_on_a_single_machine(options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=200), "z": rng.normal(size=200), "y": rng.normal(size=200)})
    table = table.assign(house=np.arange(200) // 4).iloc[np.r_[:200, :80]].reset_index(drop=True)
    single, sharded = fit_local_and_sharded(KNeighborsRegressor("auto", columns=["x", "z"], **options), table, "y", 3)
    assert sharded.summary()["error"] == pytest.approx(single.summary()["error"])
    predictor = PartitionPredictor(sharded.model_, 0.9, PartitionSource(), StoredQueryPolicy.LEAVE_OUT)
    result = predictor.create_prediction_task(dask.delayed(table), 0, len(table)).compute()
    assert result.left_out_count == 280
    assert_allclose(result.frame["prediction"], single.predict(None))


@pytest.mark.slow
def test_comparables_are_distinct_entities_on_a_cluster():
    """One parcel fills a shard and outnumbers the first search, so no shard can tell that it has enough."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((640, 2)), columns=["a", "b"]).assign(
        parcel=[f"P{row % 300}" for row in range(640)]
    )
    table.loc[:399, ["a", "b"]] = 0.5 + rng.normal(0, 0.002, (400, 2))
    table.loc[:399, "parcel"] = "busy"
    table["price"] = 20 + 10 * table["a"] + np.sin(6 * table["b"]) + rng.normal(0, 0.1, 640)
    single, sharded = fit_local_and_sharded(NearkinRegressor(comparables=5, id="parcel"), table, "price", 4)
    queries = table[390:430].drop(columns="price").assign(a=lambda frame: frame["a"] + 0.001)
    assert_same_predictions(single, sharded, queries, rtol=1e-5)
    predictor = PartitionPredictor(sharded.model_, 0.9, PartitionSource(), StoredQueryPolicy.LEAVE_OUT)
    result = predictor.create_prediction_task(dask.delayed(queries), 0, len(queries)).compute()
    assert_allclose(result.frame["prediction"], single.predict(queries), rtol=1e-5)
    frame = sharded.explain(queries).to_frame().to_pandas()
    assert (frame.groupby("query")["id"].nunique() == 5).all()
    assert (frame["id"].to_numpy() != queries["parcel"].to_numpy()[frame["query"]]).all()


def test_comparables_match_single_machine():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((340, 3)), columns=["a", "b", "c"])
    table["price"] = 10 * table["a"] + np.sin(6 * table["b"]) + rng.normal(0, 0.1, 340)
    single, sharded = fit_local_and_sharded(NearkinRegressor(comparables=5, rates={"a": 10}), table[:300], "price", 3)
    queries = table[300:].drop(columns="price")
    assert_same_predictions(single, sharded, queries, rtol=1e-6)
    assert_array_equal(*(model.explain(queries).to_frame()["row"] for model in (single, sharded)))

"""Stored rows are detected by their IDs or by the table as a whole, never by one row's target."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from command import run_cli

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError
from nearkin._evaluation.scored_rows import PredictedRows
from nearkin._io.file_table import FileTable

# By name: the number of levels of each of six features, and the number of training rows.
DENSITIES = {"continuous": (10**6, 300), "sparse": (4, 1500), "discrete": (2, 300), "dense": (2, 5000)}


def make_table(density, seed, row_count=None):
    rng, (level_count, default_row_count) = np.random.default_rng(seed), DENSITIES[density]
    features = rng.integers(level_count, size=(row_count or default_row_count, 6))
    scores = features[:, :3].sum(axis=1) / (level_count - 1) + rng.normal(0, 0.7, len(features))
    return pl.DataFrame(features, schema=list("abcdef")).with_columns(y=(scores > 1.5).astype(int))


def fit_model(table, **options):
    return KNeighborsClassifier(**options).fit(table.drop("y"), table["y"])


def count_stored_rows(model, table):
    return int(np.count_nonzero(PredictedRows.from_table(model.model_, table).stored_row_ids >= 0))


def shuffle_rows(table):
    return table[np.random.default_rng(0).permutation(len(table))]


def predict_with_command(model, table, directory, *options):
    model.save(directory / "model")
    outcome = run_cli("predict", directory / "model", "-", *options, stdin=table.write_csv().encode())
    return [float(row["probability_1"]) for row in outcome.rows], outcome.err


@pytest.mark.parametrize("density", DENSITIES)
def test_independent_tables_have_no_stored_rows(density):
    train = make_table(density, 0)
    model = fit_model(train)
    for seed, row_count in enumerate([1, 2, 5, 20, 100, len(train), 3000] * 10, start=1):
        assert count_stored_rows(model, make_table(density, seed, row_count)) == 0
    test = make_table(density, 1, 1000)
    assert model.evaluate(test).to_dict()["scores"]["accuracy"]["value"] == pytest.approx(model.score(test, test["y"]))


@pytest.mark.parametrize("density", DENSITIES)
def test_training_table_and_its_subsets_are_detected(density):
    train = make_table(density, 0)
    model, shuffled = fit_model(train), shuffle_rows(train)
    for table in train, train[40:60], shuffled, shuffled[: len(train) * 2 // 3]:
        assert count_stored_rows(model, table) == len(table)
    overlapping = shuffle_rows(pl.concat([train, make_table(density, 1, len(train) // 10)]))
    assert count_stored_rows(model, overlapping) >= len(train)


def test_distinctive_rows_are_detected_among_new_or_duplicated_rows():
    train = make_table("continuous", 0)
    model = fit_model(train)
    assert count_stored_rows(model, pl.concat([make_table("continuous", 1, 2000), train[:7]])) == 7
    assert count_stored_rows(model, pl.concat([train] * 3)) == 900
    assert count_stored_rows(fit_model(pl.concat([train] * 2)), shuffle_rows(train)[:10]) == 10


def test_new_measurements_of_stored_features_are_new():
    train = make_table("continuous", 0)
    assert count_stored_rows(fit_model(train), train.with_columns(y=shuffle_rows(train)["y"])) == 0
    assert count_stored_rows(fit_model(make_table("discrete", 0).unique()), make_table("discrete", 1, 1000)) == 0


@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize("row_count", [1, 200])
def test_flipping_a_label_changes_no_prediction(density, row_count, tmp_path):
    train = make_table(density, 0)
    model = fit_model(train, n_neighbors=1)
    table = train[:row_count] if row_count == 1 or density == "continuous" else make_table(density, 1, row_count)
    flipped = table.clone()
    flipped[0, "y"] = 1 - table[0, "y"]
    assert predict_with_command(model, flipped, tmp_path) == predict_with_command(model, table, tmp_path)


def test_row_with_a_different_continuous_target_is_new():
    train = make_table("continuous", 0).with_columns(y=np.random.default_rng(0).normal(size=300))
    model = KNeighborsRegressor().fit(train.drop("y"), train["y"])
    assert count_stored_rows(model, train[:1]) == 1
    assert count_stored_rows(model, train[:1].with_columns(pl.col("y") + 1)) == 0


def test_short_last_chunk_is_detected_with_the_other_chunks(tmp_path, monkeypatch):
    train, iter_chunks = make_table("discrete", 0), FileTable.iter_chunks
    monkeypatch.setattr(FileTable, "iter_chunks", lambda table, max_rows: iter_chunks(table, 298))
    model, order = fit_model(train), np.random.default_rng(0).permutation(300)
    probabilities, notes = predict_with_command(model, train[order], tmp_path)
    assert "holds 300 rows" in notes
    assert probabilities == pytest.approx(model.predict_proba(None)[order, 1])


def test_explain_detects_a_stored_row_from_its_table(tmp_path):
    train = make_table("discrete", 0)
    fit_model(train).save(tmp_path / "model")
    for table, is_stored in (train, True), (pl.concat([train[:4], make_table("discrete", 1)]), False):
        outcome = run_cli("explain", tmp_path / "model", "-", "--row", 3, stdin=table.write_csv().encode())
        assert ("holds this row" in outcome.err) == is_stored


def test_ids_identify_stored_rows_individually():
    train = make_table("discrete", 0).with_row_index("id")
    model = fit_model(train, id="id")
    assert count_stored_rows(model, train[:3].with_columns(y=1 - pl.col("y"))) == 3
    assert count_stored_rows(model, train.with_columns(pl.col("id") + 1000)) == 0


@pytest.mark.parametrize("density", ["continuous", "discrete"])
def test_sharded_model_detects_the_same_rows(density):
    train = make_table(density, 0)
    sharded = nearkin.distributed.fit(KNeighborsClassifier(), dd.from_pandas(train.to_pandas(), npartitions=3), "y")
    for table, expected_count in (shuffle_rows(train), 300), (make_table(density, 1), 0):
        assert count_stored_rows(sharded, table) == expected_count
        flags = nearkin.distributed.predict(sharded, dd.from_pandas(table.to_pandas(), npartitions=1))["flags"]
        assert flags.compute().str.contains("holds this row").sum() == expected_count


@pytest.mark.parametrize("density", ["continuous", "dense"])
@pytest.mark.parametrize("has_ids", [True, False])
def test_update_never_scores_a_repeated_file(density, has_ids, tmp_path):
    table = make_table(density, 0).with_row_index("id")
    table = table if has_ids else table.drop("id")
    fit_model(table[:-50], id="id" if has_ids else None).save(path := tmp_path / "model")
    table[-50:].write_csv(tmp_path / "june.csv")
    arguments = "update", path, "--add", tmp_path / "june.csv", "-o", path, "--json"
    assert run_cli(*arguments).json["added"]["before_adding"]["rows"] == 50
    content, outcome = path.read_bytes(), run_cli(*arguments)
    if has_ids:
        assert "june.csv, line 2: the model already holds id" in outcome.error
        assert path.read_bytes() == content
    else:
        assert outcome.json["added"]["before_adding"] is None
        assert "already held 50 of the 50" in outcome.err


def test_add_accepts_a_known_id_with_new_values_or_a_chance_repeat():
    train = make_table("continuous", 0).with_row_index("id")
    model = fit_model(train, id="id")
    with pytest.raises(NearkinError, match="already holds id '5'"):
        model.add(train[5:6], train["y"][5:6])
    assert model.add(train[5:6].with_columns(a=1), train["y"][5:6]).summary()["rows"] == 301
    visits, new_visits = (make_table("discrete", seed).with_columns(id=np.arange(300) % 3) for seed in (0, 1))
    model = fit_model(visits, id="id").add(new_visits, new_visits["y"])
    assert model.summary()["rows"] == 600
    with pytest.raises(NearkinError, match="holds 300 of the 300"):
        model.add(new_visits, new_visits["y"])

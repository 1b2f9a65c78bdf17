"""Model files of every released format, which all later versions must load and predict from identically.

To add the files of a new format:  PYTHONPATH=tests python tests/persistence/test_released.py
"""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from command import run_cli
from polars.testing import assert_frame_equal

import nearkin
from nearkin._archive import FORMAT_VERSION

RELEASED = Path(__file__).with_name("released")
FIT_OPTIONS = {
    "classic-regressor": "--target price --drop band -k auto --scale standard --time sold --group street",
    "classic-classifier": "--target band --drop price -k 4 --metric gower --tie-break next",
    "learned-regressor": "--target price --drop band --sample-weight weight",
    "learned-classifier": "--target band --drop price --positive",
    "comparables-regressor": "--target price --drop band --comparables 3 --rate size=1",
}
TREES_MODEL_NAME = "learned-trees-and-text"


def get_queries_path(model_path):
    return RELEASED / ("queries-with-text.csv" if model_path.stem == TREES_MODEL_NAME else "queries.csv")


def run_predict(model_path):
    return pl.DataFrame(run_cli("predict", model_path, get_queries_path(model_path)).rows)


def assert_recorded_predictions(actual, model_path):
    expected = pl.read_csv(model_path.with_suffix(".csv"), infer_schema=False).fill_null("")
    numeric_columns = [name for name in expected.columns if name.startswith(("lower", "upper", "probability"))]
    numeric_columns += ["prediction"] * ("lower" in numeric_columns)
    actual, expected = (frame.cast(dict.fromkeys(numeric_columns, pl.Float64)) for frame in (actual, expected))
    # A learned model solves in float32, whose last bits depend on the CPU.
    assert_frame_equal(actual, expected, rel_tol=1e-3 if "classic" not in model_path.name else 1e-12, abs_tol=1e-5)


def test_current_format_has_a_file_for_each_model_type():
    assert {path.stem for path in (RELEASED / f"format-{FORMAT_VERSION}").glob("*.csv")} == {
        *FIT_OPTIONS,
        TREES_MODEL_NAME,
        "sharded",
        "forecaster",
    }


@pytest.mark.parametrize("model_path", sorted(RELEASED.glob("*/*.nearkin")), ids=lambda path: path.stem)
def test_released_file_reproduces_its_predictions_after_load_and_save(model_path, tmp_path):
    assert_recorded_predictions(run_predict(model_path), model_path)
    estimator = nearkin.load(model_path)
    assert (
        estimator.explain(nearkin.read_table(get_queries_path(model_path))[:1])
        .to_frame()["id"]
        .str.contains("home")
        .all()
    )
    estimator.save(tmp_path / model_path.name)
    assert_recorded_predictions(run_predict(tmp_path / model_path.name), model_path)


@pytest.mark.parametrize(
    "path", sorted(RELEASED.glob("*/classic-regressor.nearkin")), ids=lambda path: path.parent.name
)
def test_added_row_joins_its_group_in_a_released_file(path):
    row = nearkin.read_table(get_queries_path(path)).drop_nulls()[:1].with_columns(street=1)
    rows = nearkin.load(path).add(row, [100], refit=False).model_.rows
    assert set(rows.row_ids[rows.groups == rows.groups[-1]].tolist()) - {3, 4, 5} == {80}
    assert np.count_nonzero(rows.groups == rows.groups[-1]) > 1
    assert 1 not in rows.groups


@pytest.mark.parametrize("directory", sorted(RELEASED.glob("*/sharded")), ids=lambda path: path.parent.name)
def test_released_sharded_directory_reproduces_its_predictions(directory):
    predictions = nearkin.load(directory).predict(nearkin.read_table(RELEASED / "queries.csv"))
    np.testing.assert_allclose(predictions, pl.read_csv(directory.with_suffix(".csv"))["prediction"], rtol=1e-12)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/forecaster")), ids=lambda path: path.parent.name)
def test_released_forecaster_reproduces_its_forecast_and_explanation(path):
    forecaster, expected = nearkin.load(path), pl.read_csv(path.with_suffix(".csv"), try_parse_dates=True)
    assert_frame_equal(forecaster.predict(), expected, rel_tol=1e-12)
    analogues = forecaster.explain().to_frame().group_by("shop", "month", maintain_order=True)
    np.testing.assert_allclose(analogues.agg(pl.col("adjusted").dot("weight"))["adjusted"], expected["prediction"])


INDEX_ROWS = np.array([[0.5, 2], [3, -4], [1, 1]], np.float16)


def test_released_index_keeps_its_rows_and_metric():
    paths = sorted(RELEASED.glob("*/index"))
    assert paths[-1].parent.name == f"format-{FORMAT_VERSION}"
    for path in paths:
        distances, indices = nearkin.load(path).query([[1, 2]], 3)
        assert (distances.tolist(), indices.tolist()) == ([[0.5, 1, 8]], [[0, 2, 1]])


def fit_several_targets():
    rows = np.arange(12.0)[:, None]
    return nearkin.KNeighborsRegressor(n_neighbors=2).fit(rows, np.hstack([rows, -2 * rows]))


def test_released_multi_output_model_predicts_each_target():
    paths = sorted(RELEASED.glob("*/multi-output"))
    assert paths[-1].parent.name == f"format-{FORMAT_VERSION}"
    for path in paths:
        assert nearkin.load(path).predict([[3.4]]).tolist() == [[3.5, -7]]


def save_forecaster(directory):
    from series import fit_shops, make_shop_sales

    (forecaster := fit_shops(make_shop_sales(4, 30)[:-2], horizon=2)).save(directory / "forecaster")
    forecaster.predict().write_csv(directory / "forecaster.csv")


if __name__ == "__main__":
    import dask.dataframe as dd
    from models import make_mixed_table, make_step_table

    (directory := RELEASED / f"format-{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    save_forecaster(directory)
    fit_several_targets().save(directory / "multi-output")
    nearkin.NeighborIndex(INDEX_ROWS, "manhattan").save(directory / "index")
    table, prices, bands = make_mixed_table(80)
    rows = np.arange(80)
    table = table.with_columns(price=prices, band=bands, street=rows // 3, weight=1 + rows % 2)
    table = table.with_columns(name=pl.format("home {}", pl.Series(rows)))
    if not (RELEASED / "queries.csv").exists():
        make_mixed_table(12, 1)[0].with_columns(street=0, weight=1).write_csv(RELEASED / "queries.csv")
    for model_name, options in FIT_OPTIONS.items():
        common_options = [
            "--id",
            "name",
            "--location",
            "lat,lon",
            "--cyclic",
            "hour=24",
            "-o",
            directory / f"{model_name}.nearkin",
        ]
        assert run_cli("fit", "-", *options.split(), *common_options, stdin=table.write_csv().encode()).status == 0
        run_predict(directory / f"{model_name}.nearkin").write_csv(directory / f"{model_name}.csv")
    frame = dd.from_pandas(table.select("size", "colour", "price").to_pandas(), npartitions=2)
    (sharded := nearkin.distributed.fit(nearkin.KNeighborsRegressor(), frame, "price")).save(directory / "sharded")
    predictions = sharded.predict(nearkin.read_table(RELEASED / "queries.csv"))
    pl.DataFrame({"prediction": predictions}).write_csv(directory / "sharded.csv")

    table, prices = make_step_table(222)
    notes = np.random.default_rng(0).choice(["quiet", "sunny", "damp", "near the park", "needs work"], (222, 4))
    table = table.with_columns(note=pl.Series(list(map(" ".join, notes))), name=pl.format("home {}", pl.int_range(222)))
    table[210:].write_csv(get_queries_path(path := directory / f"{TREES_MODEL_NAME}.nearkin"))
    prices -= (notes == "damp").any(axis=1)
    estimator = nearkin.NearkinRegressor(id="name", text=["note"], weights="positive").fit(table[:210], prices[:210])
    assert estimator.model_.predictor.trees
    estimator.save(path)
    run_predict(path).write_csv(path.with_suffix(".csv"))

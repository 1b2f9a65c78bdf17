"""Balanced class weights under sample weights, and new levels of ordered categories."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from marks import mark_slow

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError, NearkinRegressor


@pytest.mark.parametrize("is_weighted", [True, False])
def test_balanced_class_weights_equalize_the_total_weights(is_weighted):
    rng = np.random.default_rng(0)
    X, y = pd.DataFrame({"x": rng.normal(size=90)}), rng.choice(3, 90, p=[0.6, 0.3, 0.1])
    weights = rng.uniform(0, 0.01, 90) * (1 + 8 * y) if is_weighted else np.ones(90)
    model = KNeighborsClassifier(3, class_weight="balanced").fit(X, y, weights)
    frame = dd.from_pandas(X.assign(y=y, w=weights), npartitions=3)
    sharded = nearkin.distributed.fit(KNeighborsClassifier(3, class_weight="balanced"), frame, "y", sample_weight="w")
    assert sharded.model_.class_weights == pytest.approx(model.model_.class_weights)
    for rows in model.model_.rows, model.remove(range(20)).model_.rows:
        totals = np.bincount(rows.targets.astype(int), rows.weights)
        assert totals == pytest.approx(np.full(3, totals.mean()))


def make_grades(grades, order, library="polars"):
    if library == "pandas":
        return pd.DataFrame({"grade": pd.Categorical(grades, order, ordered=True)})
    return pl.DataFrame({"grade": pl.Series(grades, dtype=pl.Enum(order))})


@pytest.mark.parametrize("library", ["polars", mark_slow("pandas")])
@pytest.mark.parametrize("estimator", [KNeighborsRegressor(1), NearkinRegressor()], ids=["classic", "learned"])
def test_add_ranks_a_new_level_by_the_dtype(estimator, library, tmp_path):
    old_order, new_order = ["low", "high"], ["low", "mid", "high", "top"]
    model = estimator.fit(make_grades(old_order * 50, old_order, library), [10, 30] * 50)
    model.add(make_grades(["top", "mid", "low"] * 5, new_order, library), [40, 20, 10] * 5, refit=False)
    model.save(tmp_path / "model")
    model = nearkin.load(tmp_path / "model")
    assert model.model_.schema.columns[0].levels == tuple(new_order)
    assert model.predict({"grade": new_order}) == pytest.approx([10, 20, 30, 40], abs=2)


@pytest.mark.parametrize("order", [None, ["high", "mid", "low"], ["mid", "high"]], ids=["text", "reversed", "partial"])
def test_add_rejects_a_new_level_without_a_rank(order):
    model = KNeighborsRegressor(1).fit(make_grades(["low", "high"], ["low", "high"]), [10, 30])
    added = {"grade": ["high", "mid"]} if order is None else make_grades(["high", "mid"], order)
    with pytest.raises(NearkinError, match="Row 1, column 'grade': 'mid' is a new level"):
        model.add(added, [30, 20])
    assert model.summary()["rows"] == 2
    assert model.add(added, [30, np.nan]).summary()["rows"] == 3  # The row with the new level is skipped.

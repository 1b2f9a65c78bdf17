"""Numeric columns that also act as categorical codes."""

import numpy as np
import polars as pl
import pytest
from models import compute_flag_rate, compute_rmse

from nearkin import NearkinRegressor, load


def make_shop_table(row_count, seed, spread):
    rng, shop_effects = np.random.default_rng(seed), np.random.default_rng(0).normal(0, spread, 300)
    shop, size, age = rng.integers(300, size=row_count), rng.random(row_count), rng.random(row_count)
    table = pl.DataFrame({"shop": 1000 + 7 * shop, "size": size, "age": age})
    return table, 3 * size * age + shop_effects[shop] + rng.normal(0, 0.3, row_count)


def count_shop_terms(model):
    return np.count_nonzero(model.model_.predictor.knots.term_encoder.columns == 0)


def test_numeric_code_gets_one_effect_per_value(tmp_path):
    NearkinRegressor().fit(*make_shop_table(1200, 1, spread=0.5)).save(tmp_path / "model")
    model, (table, y) = load(tmp_path / "model"), make_shop_table(1000, 2, spread=0.5)
    assert count_shop_terms(model) == 2
    assert compute_rmse(model.predict(table), y) < 0.45  # The best RMSE without shop effects is 0.58.
    assert compute_flag_rate(model, table.with_columns(pl.col("shop") + 1)) < 0.05  # Unseen values are not flagged.
    (query,) = model.explain(table[:1]).to_dict()["queries"]
    assert np.isclose(
        sum(neighbor["weight"] * neighbor["adjusted"] for neighbor in query["neighbours"]), query["prediction"]
    )


@pytest.mark.slow
def test_repeated_number_without_an_effect_is_not_a_code():
    assert count_shop_terms(NearkinRegressor().fit(*make_shop_table(1200, 1, spread=0))) == 1


@pytest.mark.slow
def test_numeric_code_is_detected_among_noise_columns():
    table, y = make_shop_table(1200, 1, spread=0.5)
    noise = pl.DataFrame(np.random.default_rng(3).random((1200, 20)))
    model = NearkinRegressor().fit(table.hstack(noise), y)
    assert count_shop_terms(model) == 2
    assert np.count_nonzero(model.feature_importances_ < 1e-20) >= 15

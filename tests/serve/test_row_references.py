"""References to stored rows, which must name the same rows in a refitted model."""

import numpy as np
import polars as pl
import pytest

import nearkin
from nearkin._serve.row_references import (
    RowLookupError,
    find_excluded_rows,
    find_row,
    format_exclusions,
    format_row_references,
)


def make_table(seed, row_count=40):
    """Return rows with distinct targets, missing values, and labels that are repeated, empty or like row numbers."""
    rng = np.random.default_rng(seed)
    columns = {
        "label": rng.choice(["", "7", "row 3", "a~0123456789", *(f"P{index}" for index in range(30))], row_count),
        "size": np.where(rng.random(row_count) < 0.2, np.nan, rng.integers(0, 4, row_count)),
        "kind": rng.choice(["flat", "house", "barn"], row_count),
        "price": rng.permutation(row_count) * 1.5,
    }
    return pl.DataFrame(columns)


def fit_model(table, is_labelled):
    features = table.drop("price") if is_labelled else table.drop("price", "label")
    return nearkin.KNeighborsRegressor(2, id="label" if is_labelled else None).fit(features, table["price"]).model_


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_labelled", [True, False])
def test_references_survive_reordered_rows_and_columns(seed, is_labelled):
    table = make_table(seed)
    model = fit_model(table, is_labelled)
    refitted = fit_model(table.sample(fraction=1, shuffle=True, seed=seed).select(table.columns[::-1]), is_labelled)
    references = format_row_references(model, model.rows)
    assert [find_row(refitted, reference).targets[0] for reference in references] == model.rows.targets.tolist()

    for exclusion, price in zip(format_exclusions(model, model.rows), model.rows.targets, strict=True):
        label = table.filter(price=price)["label"].item() * is_labelled
        expected_prices = table.filter(label=label)["price"] if label else [price]
        assert sorted(find_excluded_rows(refitted, [exclusion])[exclusion].targets) == sorted(expected_prices)


def test_removed_row_is_never_replaced_by_another():
    table = make_table(0)
    model, refitted = fit_model(table, False), fit_model(table[1:], False)
    (reference,) = format_row_references(model, model.store.get_rows_by_id(np.array([0])))
    with pytest.raises(RowLookupError, match="no longer holds it"):
        find_row(refitted, reference)
    assert not len(find_excluded_rows(refitted, [reference])[reference])


def test_equal_rows_are_struck_out_one_each():
    table = pl.concat([make_table(0)[:1]] * 3 + [make_table(1)])
    model, refitted = fit_model(table, False), fit_model(table.reverse(), False)
    exclusions = format_exclusions(model, model.store.get_rows_by_id(np.array([0, 1])))
    assert [rows.row_ids.tolist() for rows in find_excluded_rows(refitted, exclusions).values()] == [[40], [41]]

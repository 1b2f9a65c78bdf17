from contextlib import nullcontext

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from command import run_cli

from nearkin import KNeighborsRegressor, NearkinError, distributed
from nearkin._cli import cluster


@pytest.mark.parametrize("class_weight", ["balanced", "yes=4"])
def test_class_weights_and_thresholds_match_single_machine(class_weight, tmp_path, monkeypatch, synchronous_scheduler):
    monkeypatch.setattr(cluster, "connect_to_cluster", lambda scheduler: nullcontext())
    monkeypatch.setattr(cluster, "MAX_SHARD_VALUES", 200)
    rng, table = np.random.default_rng(0), tmp_path / "loans.parquet"
    debt = rng.normal(size=200)
    pl.DataFrame({"debt": debt, "late": np.where(debt + rng.normal(size=200) > 1, "yes", "no")}).write_parquet(table)
    probabilities = []
    for model, scheduler_options in ((tmp_path / "single", []), (tmp_path / "sharded", ["--scheduler", "ADDRESS"])):
        run_cli(
            "fit", table, "--target", "late", "-k", 9, "--class-weight", class_weight, "-o", model, *scheduler_options
        )
        rows = run_cli("predict", model, table, "--threshold", "yes=0.2", *scheduler_options).rows
        probabilities.append([float(row["probability_yes"]) for row in rows])
        assert [row["prediction"] == "yes" for row in rows] == [probability >= 0.2 for probability in probabilities[-1]]
    assert probabilities[1] == pytest.approx(probabilities[0])


def test_sharded_evaluation_matches_single_machine(synchronous_scheduler, small_sample):
    table = pd.DataFrame(np.random.default_rng(0).lognormal(size=(400, 2)), columns=["size", "price"])
    sharded = distributed.fit(KNeighborsRegressor(3), dd.from_pandas(table[:300], npartitions=3), "price")
    single = KNeighborsRegressor(3).fit(table[:300][["size"]], table["price"][:300])
    actual, expected = (model.evaluate(table[200:]).to_dict() for model in (sharded, single))
    assert actual["held_rows"] == 100
    assert actual["scores"]["rmse"] == pytest.approx(expected["scores"]["rmse"])
    with pytest.raises(NearkinError, match="Pass X and y"):
        sharded.evaluate()

"""Tables and partitioning functions for the tests of sharded models."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask import delayed
from sklearn.base import clone

import nearkin


def make_tied_table(row_count, seed=0):
    """Return a table with few distinct values, so that repeated rows and tied distances are common.

    Column "a" is sorted, so that shards cover different ranges of it.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "a": np.sort(rng.integers(12, size=row_count)) * 1.0,
            "b": np.where(rng.random(row_count) < 0.05, np.nan, rng.integers(4, size=row_count)),
            "colour": rng.choice(["red", "green", "blue"], row_count),
            "day": rng.integers(1, 9, size=row_count),
            "house": rng.integers(row_count // 3 + 1, size=row_count),
        }
    )
    price = table["a"] + table["day"] + rng.normal(size=row_count)
    return table.assign(price=price.mask(rng.random(row_count) < 0.03), kind=rng.choice(["x", "y", "z"], row_count))


def partition_table(table, partition_count, seed=0):
    """Split `table` into a Dask DataFrame of `partition_count` uneven partitions.

    With more than 5 partitions, one is empty and the next has at most one row.
    """
    boundaries = np.sort(np.random.default_rng(seed).integers(len(table), size=partition_count - 1))
    if partition_count > 5:
        boundaries[2:4] = boundaries[1], min(boundaries[1] + 1, boundaries[4])
    partitions = [
        table.iloc[start:stop] for start, stop in zip([0, *boundaries], [*boundaries, len(table)], strict=True)
    ]
    return dd.from_delayed([delayed(partition) for partition in partitions], meta=table.iloc[:0], verify_meta=False)


def fit_local_and_sharded(estimator, table, target, shard_count, sample_weight=None):
    """Return `estimator` fitted on one machine, and fitted on `shard_count` shards."""
    features = table.drop(columns=[target, *([sample_weight] if sample_weight else [])])
    local_model = clone(estimator).fit(features, table[target], table[sample_weight] if sample_weight else None)
    return local_model, nearkin.distributed.fit(
        estimator, partition_table(table, shard_count), target=target, sample_weight=sample_weight
    )


def predict_outputs(estimator, queries):
    """Return predictions or class probabilities, shape (n_queries, n_outputs)."""
    return estimator.predict_proba(queries) if hasattr(estimator, "classes_") else estimator.predict(queries)[:, None]


def predict_distributed_outputs(estimator, queries, partition_count=2):
    """Return `nearkin.distributed.predict`'s predictions or class probabilities, shape (n_queries, n_outputs)."""
    frame = nearkin.distributed.predict(estimator, partition_table(queries, partition_count)).compute()
    columns = [f"probability_{label}" for label in getattr(estimator, "classes_", ())] or ["prediction"]
    return frame[columns].to_numpy()

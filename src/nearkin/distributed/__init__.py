"""Distributed operation on Dask: `predict` for many queries; `fit` and `ShardedIndex` for many rows.

Dask provides scheduling, retries and transport. The shards only find the candidate rows for a batch of queries
(`_gather.py`). An ordinary model of those rows then searches, merges repeats and votes as it does on one machine.
"""

from importlib.util import find_spec

from nearkin._errors import NearkinError

if not all(map(find_spec, ("dask", "distributed", "pandas", "pyarrow"))):
    raise NearkinError("Working on a cluster needs Dask. Install it with: pip install 'nearkin[dask]'")

from nearkin.distributed._api import ShardedEstimator, fit, load, predict
from nearkin.distributed._index import ShardedIndex

__all__ = ["ShardedEstimator", "ShardedIndex", "fit", "load", "predict"]

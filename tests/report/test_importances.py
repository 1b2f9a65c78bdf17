"""A kNN model's report describes its distance, and ranks columns by their relation to the target."""

import numpy as np

from nearkin import KNeighborsRegressor
from nearkin._evaluation.diagnostics import rank_columns


def test_knn_report_gives_distance_fractions_and_ranks_columns_by_relevance():
    noise, signal = np.random.default_rng(0).normal(size=(2, 200))
    model = KNeighborsRegressor().fit({"noise": 100 * noise, "signal": signal}, signal)
    importance = model.report().to_dict()["importance"]
    assert not importance["learned"]
    assert importance["shares"]["noise"] > 0.9
    assert rank_columns(model.model_) == [1, 0]

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist

import nearkin
from nearkin import KNeighborsRegressor, NearkinError, NearkinRegressor
from nearkin._schema.inference import infer_schema

RNG = np.random.default_rng(0)
TOPICS = RNG.normal(size=(400, 3))
VECTORS = TOPICS @ RNG.normal(size=(3, 150)) + RNG.normal(size=(400, 150))
AGE = RNG.normal(size=400)
Y = TOPICS[:, 0] + np.abs(TOPICS[:, 1]) + AGE
FRAME = pl.DataFrame({"embedding": VECTORS, "age": AGE})


def test_every_container_gives_the_same_features():
    lists = [[1.0, 2.0], None, [3.0, 4.0]]
    containers = [
        {"v": lists},
        [{"v": vector} for vector in lists],
        {"v": np.array([[1, 2], [np.nan, np.nan], [3, 4]])},
        pd.DataFrame({"v": [np.array([1, 2]), np.nan, (3, 4)]}),
        pl.DataFrame({"v": lists}),
        pl.DataFrame({"v": lists}, {"v": pl.Array(pl.Float32, 2)}),
        pa.table({"v": lists}),
    ]
    for container in containers:
        np.testing.assert_array_equal(infer_schema(container).features[:, 1:], [[1, 2], [np.nan, np.nan], [3, 4]])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_classic_distance_equals_the_vector_distance(metric):
    model = KNeighborsRegressor(3, metric=metric).fit({"v": VECTORS[:50]}, Y[:50])
    expected = np.sort(cdist(VECTORS[50:60], VECTORS[:50], metric))[:, :3]
    assert model.kneighbors({"v": VECTORS[50:60]})[0] == pytest.approx(expected)


def test_learned_model_treats_a_vector_as_one_feature(tmp_path):
    original = NearkinRegressor(n_jobs=1).fit(FRAME[:300], Y[:300])
    original.save(tmp_path / "m.nearkin")
    model = nearkin.load(tmp_path / "m.nearkin")
    predicted = model.predict(FRAME[300:])
    assert np.array_equal(predicted, original.predict(FRAME[300:]))
    assert np.std(predicted - Y[300:]) < 0.3  # No linear model gets below 0.6.
    assert model.summary()["columns"] == {"embedding": "vector", "age": "number"}
    assert model.feature_importances_.sum() == pytest.approx(1)
    explanation = model.explain(FRAME[300])
    assert "axis" not in repr(explanation) + str(explanation.to_dict())
    assert np.isfinite(model.predict({"embedding": None, "age": 0})).all()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([[1, 2], [3]], "Row 1, column 'v': a column of lists must hold equally many"),
        ([[1, 2], 3], "Row 1, column 'v'"),
        ([["a", "b"], ["c", "d"]], "Row 0, column 'v'"),
        ([[1, 2], [3, np.inf]], "Row 1, column 'v': the vector has a missing or infinite"),
        ([[1, 2, 3]], "a list of 2 numbers in each row, not of 3"),
        ([1, 2], "in a list of its own"),
    ],
)
def test_invalid_vector_cells_are_rejected(column, message):
    with pytest.raises(NearkinError, match=message):
        infer_schema({"v": [[1, 2], [3, 4]]}).schema.encode({"v": column})

"""POST /explain: its limit on neighbours, and its OpenAPI schema."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
from serving import make_house_table, serve_in_thread

import nearkin
from nearkin._serve import api
from nearkin._serve.explanation_schema import Explanation

TIED_ROW = {"x0": 0, "x1": 1}


@contextmanager
def serve_estimator(estimator, directory):
    estimator.save(directory / "model")
    with serve_in_thread(directory / "model", directory) as client:
        yield client


@pytest.fixture(scope="module")
def tied_server(tmp_path_factory):
    """Yield (client, y, sample weights) for a model whose 10,000 rows are all tied neighbours of `TIED_ROW`."""
    rng = np.random.default_rng(0)
    y, weights = rng.normal(size=10_001), rng.uniform(1, 2, 10_001)
    X = np.array([[0.0, 1.0]] * 10_000 + [[1.0, 0.0]])
    estimator = nearkin.KNeighborsRegressor(5).fit(X, y, sample_weight=weights)
    with serve_estimator(estimator, tmp_path_factory.mktemp("ties")) as client:
        yield client, y[:-1], weights[:-1] / weights[:-1].sum()


def test_rows_share_the_limit_and_list_their_highest_weighted_neighbours(tied_server):
    client, y, weights = tied_server
    response = client.post("explain", json={"rows": [TIED_ROW] * 20})
    assert len(response.content) < 32 << 20
    expected_rows = np.argsort(-weights)[:2500]
    for query in response.json()["queries"]:
        assert [neighbor["row"] for neighbor in query["neighbours"]] == expected_rows.tolist()
        assert query["omitted_neighbours"] == {"count": 7500, "weight": pytest.approx(1 - weights[expected_rows].sum())}
        assert query["prediction"] == pytest.approx(weights @ y)
    Explanation.model_validate_json(response.content, strict=True, extra="forbid")


def test_single_row_lists_every_tied_neighbour(tied_server):
    (query,) = tied_server[0].post("explain", json={"rows": [TIED_ROW]}).json()["queries"]
    assert len(query["neighbours"]) == 10_000
    assert "omitted_neighbours" not in query


def test_memory_does_not_grow_with_the_omitted_neighbours(tied_server, monkeypatch):
    monkeypatch.setattr(api, "MAX_EXPLAIN_VALUES", 400)  # 200 neighbours of 2 columns
    tracemalloc.start()
    try:
        queries = tied_server[0].post("explain", json={"rows": [TIED_ROW] * 100}).json()["queries"]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert {len(query["neighbours"]) for query in queries} == {2}
    assert peak_bytes < 100 * 10_000 * 8  # Less than one float for each row's every neighbour.


def test_openapi_schema_describes_the_response(client):
    document = client.get("openapi.json").json()
    schemas = document["components"]["schemas"]

    def resolve_reference(schema):
        return schemas[schema["$ref"].removeprefix("#/components/schemas/")]

    content = document["paths"]["/explain"]["post"]["responses"]["200"]["content"]
    query_schema = resolve_reference(
        resolve_reference(content["application/json"]["schema"])["properties"]["queries"]["items"]
    )
    assert "weight" in resolve_reference(query_schema["properties"]["neighbours"]["items"])["required"]


@pytest.mark.parametrize(
    ("estimator_class", "options", "target_type"),
    [
        (nearkin.KNeighborsRegressor, {"time": "sold"}, float),
        (nearkin.KNeighborsClassifier, {}, bool),
        pytest.param(nearkin.NearkinRegressor, {}, float, marks=pytest.mark.slow),
        pytest.param(nearkin.NearkinClassifier, {}, int, marks=pytest.mark.slow),
        pytest.param(nearkin.NearkinRegressor, {"comparables": 3, "time": "sold"}, float, marks=pytest.mark.slow),
        pytest.param(nearkin.NearkinClassifier, {"comparables": 3}, str, marks=pytest.mark.slow),
    ],
)
def test_responses_of_every_model_kind_conform_to_the_schema(estimator_class, options, target_type, tmp_path):
    table, rng = make_house_table(100), np.random.default_rng(0)
    words = [first + second for first in "abcdefgh" for second in ("one", "two")]
    X = table.drop("price").with_columns(
        pl.col("sold").cast(pl.String),
        has_garage=rng.random(100) < 0.5,
        title=pl.Series([" ".join(rng.choice(words, 3)) for _ in range(100)]),
        vector=pl.Series(rng.random((100, 3)).tolist()),
        latitude=table["latitude"].scatter(range(0, 100, 9), None),
    )
    y = table["price"] if target_type is float else (table["price"] // 130_000 % 3).cast(int).cast(target_type)
    estimator = estimator_class(id="address", location=("latitude", "longitude"), text=["title"], n_jobs=1, **options)
    stored_row = X.row(1, named=True)
    rows = [stored_row, stored_row | {"sold": "2025-01-04", "kind": "castle"}]
    rows += [stored_row | {name: None} for name in stored_row]
    with serve_estimator(estimator.fit(X, y), tmp_path) as client:
        for among, has_neighbors in ((None, True), ({"same": ["kind"]}, False)):
            response = client.post("explain", json={"rows": rows, "among": among})
            explanation = Explanation.model_validate_json(response.content, strict=True, extra="forbid")
            assert bool(explanation.queries[1].neighbours) == has_neighbors

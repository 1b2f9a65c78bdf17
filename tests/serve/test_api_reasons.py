"""The `reasons` option of POST /predict."""

import json

from serving import make_house_table

import nearkin
from nearkin._serve import api

TABLE = make_house_table(3, seed=5).drop("price")
ROWS = json.loads(TABLE.write_json())


def test_reasons_match_the_library_and_the_openapi_schema(client, regressor):
    body = {"rows": ROWS, "reasons": 2, "among": {"same": ["kind"]}}
    predictions = client.post("predict", json=body).json()["predictions"]
    expected = regressor.reasons(TABLE, 2, among=nearkin.Filter(same=["kind"])).drop("query", "rank")
    assert [reason for prediction in predictions for reason in prediction["reasons"]] == expected.to_dicts()
    schema = client.get("openapi.json").json()["components"]["schemas"]["Predictions"]
    assert (
        schema["properties"]["predictions"]["items"]["properties"]["reasons"]["items"]["required"] == expected.columns
    )


def test_invalid_or_too_many_reasons_are_refused(client, monkeypatch):
    assert client.post("predict", json={"rows": ROWS, "reasons": -1}).status_code == 422
    assert client.post("explain", json={"rows": ROWS, "reasons": 1}).status_code == 422
    monkeypatch.setattr(api, "MAX_REASONS", 5)
    assert client.post("predict", json={"rows": ROWS, "reasons": 1}).status_code == 200
    assert client.post("predict", json={"rows": ROWS, "reasons": 2}).status_code == 413

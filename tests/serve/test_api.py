"""The JSON API returns the library's predictions, and its errors locate the invalid part of a request."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from serving import make_house_table, serve_in_thread

import nearkin
from nearkin._serve import api, limits

QUERY_ROWS = (
    make_house_table(6, seed=1).drop("price", "address").with_columns(pl.col("sold").cast(pl.String)).to_dicts()
)
QUERY_ROWS[1] |= {"sqft": 9000, "kind": "castle"}
QUERY_ROWS[2]["sqft"] = None


def get_prediction_field(response, name):
    assert response.status_code == 200, response.text
    return [prediction[name] for prediction in response.json()["predictions"]]


@pytest.mark.parametrize("among", [None, {"same": ["kind"], "within": {"location": 4}, "exclude": ["3 Elm St", 8]}])
def test_regression_responses_match_the_library(client, regressor, among):
    body, among = {"rows": QUERY_ROWS, "coverage": 0.8, "among": among}, among and nearkin.Filter(**among)
    response = client.post("predict", json=body)
    actual = np.array([get_prediction_field(response, name) for name in ("prediction", "lower", "upper")], float).T
    np.testing.assert_array_equal(actual[:, 0], regressor.predict(QUERY_ROWS, among=among))
    np.testing.assert_array_equal(actual[:, 1:], regressor.predict_interval(QUERY_ROWS, 0.8, among=among))
    assert get_prediction_field(response, "flags") == regressor.flags(QUERY_ROWS, among=among)
    assert get_prediction_field(response, "flags")[1]
    assert client.post("explain", json=body).json() == regressor.explain(QUERY_ROWS, 0.8, among=among).to_dict()


def test_classification_responses_match_the_library(tmp_path):
    X, y = np.random.default_rng(0).random((90, 2)), np.arange(90) % 3
    model = nearkin.KNeighborsClassifier(7).fit(X, y)
    model.save(tmp_path / "model")
    with serve_in_thread(tmp_path / "model", tmp_path) as client:
        response = client.post("predict", json={"rows": [{"x0": a, "x1": b} for a, b in X[:9] + 0.01]})
        assert "Predicted" in client.get("/?row=row+3").text
    assert get_prediction_field(response, "prediction") == model.predict(X[:9] + 0.01).tolist()
    probabilities = [[*by_class.values()] for by_class in get_prediction_field(response, "probabilities")]
    assert probabilities == model.predict_proba(X[:9] + 0.01).tolist()
    assert get_prediction_field(response, "set") == [
        np.flatnonzero(mask).tolist() for mask in model.predict_set(X[:9] + 0.01)
    ]


def test_model_summary_and_openapi_schema_list_the_columns(client, regressor):
    assert client.get("health").status_code == 200
    assert client.get("model").json() == json.loads(json.dumps(regressor.summary()))
    schema = client.get("openapi.json").json()
    assert schema["components"]["schemas"]["Row"]["required"] == list(QUERY_ROWS[0])
    assert set(schema["paths"]) == {"/predict", "/explain", "/health", "/model"}


@pytest.mark.parametrize(
    ("change", "name"),
    [({"sqft": "big"}, "sqft"), ({"sqft": [1]}, "sqft"), ({"sold": "soon"}, "sold"), ({"latitude": 400}, "latitude")],
)
def test_invalid_cell_error_gives_the_row_and_column(client, change, name):
    response = client.post("predict", json={"rows": [QUERY_ROWS[0], QUERY_ROWS[0], QUERY_ROWS[0] | change]})
    assert response.status_code == 422
    assert (response.json()["row"], response.json()["column"]) == (2, name)
    assert response.json()["detail"].startswith(f"Row 2, column '{name}': ")


def test_misspelled_column_is_not_treated_as_missing(client):
    def rename_sqft(name):
        return {name if key == "sqft" else key: value for key, value in QUERY_ROWS[0].items()}

    response = client.post("predict", json={"rows": [QUERY_ROWS[0], rename_sqft("sqtf")]})
    assert (
        response.json()["detail"]
        == "Row 1, column 'sqft': the row lacks this column. Did you mean 'sqft' instead of 'sqtf'?"
    )
    assert (
        len(
            set(
                get_prediction_field(
                    client.post("predict", json={"rows": [QUERY_ROWS[0], rename_sqft("SQFT")]}), "prediction"
                )
            )
        )
        == 1
    )


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        "[" * 5000,
        '{"rows": [1]}',
        '{"rows": [{}]}',
        json.dumps({"rows": QUERY_ROWS, "coverage": 90}),
        json.dumps({"rows": QUERY_ROWS, "covrage": 0.5}),
        json.dumps({"rows": QUERY_ROWS, "among": {"same": ["colour"]}}),
        json.dumps({"rows": QUERY_ROWS, "among": {"exclude": [10**30]}}),
        json.dumps({"rows": [QUERY_ROWS[0] | {"sqft": 10**400}]}),
        json.dumps({"rows": [QUERY_ROWS[0] | {"kind": "\ud800"}]}),
    ],
    ids=lambda body: body[-30:],
)
def test_invalid_body_returns_422(client, body):
    response = client.post("predict", content=body)
    assert response.status_code == 422
    assert response.json()["detail"]


def test_oversized_request_returns_413(client, monkeypatch):
    assert client.post("explain", json={"rows": [QUERY_ROWS[0]] * (limits.MAX_EXPLAIN_ROWS + 1)}).status_code == 413
    monkeypatch.setattr(api, "MAX_BODY_BYTES", 100)
    assert client.post("predict", json={"rows": QUERY_ROWS}).status_code == 413
    assert client.post("predict", content=iter([b" " * 60] * 3)).status_code == 413  # No Content-Length.


def test_batch_requests_do_not_block_a_small_request(client, monkeypatch):
    started, release, predict = threading.Semaphore(0), threading.Event(), api._handle_predict

    def predict_blocking_batches(served_model, body):
        if len(body.rows) > 1:
            started.release()
            assert release.wait(60)
        return predict(served_model, body)

    monkeypatch.setattr(api, "_handle_predict", predict_blocking_batches)
    with ThreadPoolExecutor(6) as pool:
        batches = [pool.submit(client.post, "predict", json={"rows": QUERY_ROWS * 5}) for _ in range(6)]
        assert all(started.acquire(timeout=60) for _ in range(2))
        assert client.post("predict", json={"rows": QUERY_ROWS[:1]}, timeout=30).status_code == 200
        assert not any(batch.done() for batch in batches)
        release.set()
        assert [batch.result().status_code for batch in batches] == [200] * 6


def test_replaced_model_file_is_reloaded_unless_corrupted(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("nearkin._serve.served_model.POLL_INTERVAL_SECONDS", 0.02)
    path = tmp_path / "model"

    def save_model(target):
        nearkin.KNeighborsRegressor(1).fit({"a": [1.0, 2.0]}, [target, 9.0]).save(path)

    def poll_predictions_until(is_done):
        seen, deadline = [], time.monotonic() + 60
        while not seen or not is_done(seen[-1]):
            assert time.monotonic() < deadline
            seen += get_prediction_field(client.post("predict", json={"rows": [{"a": 0.9}]}), "prediction")
        return set(seen)

    save_model(1.0)
    with serve_in_thread(path, tmp_path) as client:
        path.write_bytes(path.read_bytes()[:300])
        assert poll_predictions_until(lambda _: "Still serving the earlier model" in caplog.text) == {1.0}
        save_model(2.0)
        assert poll_predictions_until(lambda prediction: prediction == 2.0) <= {1.0, 2.0}


def test_api_and_page_accept_text_and_vector_columns(tmp_path):
    rng, words = np.random.default_rng(0), [first + second for first in "abcdefgh" for second in ("one", "two")]
    rows = [{"title": " ".join(rng.choice(words, 3)), "vector": rng.random(3).tolist()} for _ in range(60)]
    model = nearkin.KNeighborsRegressor(3, text=["title"]).fit(rows, rng.integers(10_000, 99_000, 60))
    model.save(tmp_path / "model")
    changed_rows = [rows[0] | {"title": "aone btwo novel"}]
    with serve_in_thread(tmp_path / "model", tmp_path) as client:
        assert (
            get_prediction_field(client.post("predict", json={"rows": changed_rows}), "prediction")
            == model.predict(changed_rows).tolist()
        )
        short_vector_response = client.post("predict", json={"rows": [rows[0], rows[1] | {"vector": [1.0]}]})
        assert short_vector_response.json()["detail"] == "Row 1, column 'vector': give 3 numbers."
        assert client.get("openapi.json").json()["components"]["schemas"]["Row"]["required"] == ["title", "vector"]
        assert "axis" not in client.get("about").text
        page = client.get("/", params={"row": 0, "set.title": changed_rows[0]["title"]}).text
    assert f'"prediction">{model.predict(changed_rows, among=nearkin.Filter(exclude=[0]))[0]:,.0f}<' in page

"""The model file lists the metadata of updates in the order of the updates."""

import json
import zipfile

import numpy as np
import pytest

import nearkin


def read_record_keys(path):
    with zipfile.ZipFile(path) as archive:
        return list(json.loads(archive.read("nearkin.json"))["model"]["record"])


@pytest.mark.parametrize(
    ("operations", "expected_keys"),
    [
        ([], []),
        (["condense"], ["added", "condensed"]),
        (["condense", "add"], ["added", "condensed", "drift"]),
        (["add", "condense"], ["added", "drift", "condensed"]),
    ],
)
def test_key_order_follows_the_updates_and_survives_a_round_trip(operations, expected_keys, tmp_path):
    X = np.random.default_rng(0).normal(size=(105, 2))
    y = X[:, 0] > 0
    model = nearkin.KNeighborsClassifier().fit(X[:100], y[:100])
    for operation in operations:
        model = model.condense() if operation == "condense" else model.add(X[100:], y[100:])
    model.save(tmp_path / "saved")
    nearkin.load(tmp_path / "saved").save(tmp_path / "resaved")
    for name in "saved", "resaved":
        assert read_record_keys(tmp_path / name) == ["parameters", "tuning", "skipped", "notes", *expected_keys]

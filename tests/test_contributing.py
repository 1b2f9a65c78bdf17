"""A new column type needs only one class and its registration, as CONTRIBUTING.md shows."""

import re

import pytest
from data import ROOT

import nearkin
from nearkin._schema import types


@pytest.mark.parametrize("estimator", [nearkin.KNeighborsRegressor(1), nearkin.NearkinRegressor()])
def test_example_column_type_fits_predicts_and_loads(estimator, monkeypatch, tmp_path):
    namespace = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.DOTALL)[1], namespace)
    monkeypatch.setitem(types.COLUMN_TYPES, "bearing", namespace["Bearing"])
    monkeypatch.setattr(types, "INFERRED_TYPES", (namespace["Bearing"], *types.INFERRED_TYPES))

    angles = range(0, 300, 5)
    estimator.fit({"wind": [f"{angle}°" for angle in angles]}, list(map(float, angles))).save(tmp_path / "model")
    model = nearkin.load(tmp_path / "model")
    assert model.summary()["columns"] == {"wind": "bearing"}
    assert model.predict({"wind": "359°"}) < 50  # 359° is next to 0°, and far from 295°.
    assert "359°" in str(model.explain({"wind": "359°"}))
    with pytest.raises(nearkin.NearkinError, match="is not a bearing"):
        model.predict({"wind": "north"})

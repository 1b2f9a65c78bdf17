"""A learned fit warns of target leakage, and of a model that does not beat the baseline."""

import numpy as np
import pytest

from nearkin import KNeighborsRegressor, NearkinClassifier, NearkinRegressor, NearkinWarning
from nearkin._core.uncertainty.calibration import Calibration

X = dict(zip("ab", np.random.default_rng(0).normal(size=(2, 120)), strict=True))
NOISE = np.random.default_rng(1).normal(size=120)


@pytest.mark.parametrize(
    ("estimator", "y", "expected"),
    [
        (NearkinRegressor(), NOISE, "Nothing was learned"),
        (NearkinClassifier(), X["a"] > 0, "Column 'a' alone all but gives 'target' away"),
    ],
)
def test_learned_fit_warns_with_the_notes_of_its_summary(estimator, y, expected):
    with pytest.warns(NearkinWarning, match=expected) as records:
        estimator.fit(X, y)
    assert [str(record.message) for record in records] == estimator.summary()["notes"]


@pytest.mark.filterwarnings("error::nearkin.NearkinWarning")
@pytest.mark.parametrize(
    ("estimator", "y"), [(NearkinRegressor(), X["a"] + NOISE / 2), (KNeighborsRegressor(5), NOISE)]
)
def test_other_fits_neither_warn_nor_calibrate(estimator, y, monkeypatch):
    monkeypatch.setattr(Calibration, "fit", None)
    estimator.fit(X, y)

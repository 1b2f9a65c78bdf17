"""The differences between classic and learned models in refitting, updating and saving."""

from collections.abc import Callable
from dataclasses import dataclass

from nearkin._core.model import Model
from nearkin._core.settings import KNNSettings, LearnedSettings
from nearkin._store.records import StoredRows
from nearkin._training.staleness import Staleness, check_error_drift, check_scale_drift


@dataclass(frozen=True)
class ModelFamily:
    """The settings class, estimator name and update policy for one kind of predictor."""

    settings_class: type[KNNSettings] | type[LearnedSettings]
    estimator_prefix: str  # the estimator's class name without "Regressor" or "Classifier"
    # If True, leave-one-out is optimistically biased: the model needs folds, and keeps its calibration until a refit.
    is_trained_on_targets: bool
    check_staleness: Callable[[Model, StoredRows], Staleness]


_FAMILIES = {
    "classic": ModelFamily(KNNSettings, "KNeighbors", is_trained_on_targets=False, check_staleness=check_scale_drift),
    "learned": ModelFamily(LearnedSettings, "Nearkin", is_trained_on_targets=True, check_staleness=check_error_drift),
    "comparables": ModelFamily(
        LearnedSettings, "Nearkin", is_trained_on_targets=True, check_staleness=check_error_drift
    ),
}


def get_model_family(model: Model) -> ModelFamily:
    """Return the family for the kind of the model's predictor."""
    return _FAMILIES[model.predictor.traits.kind]

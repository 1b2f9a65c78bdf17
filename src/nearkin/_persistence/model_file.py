"""Saving and loading models: the entries of a model file, and the migration of older formats."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nearkin._archive import read_archive, write_archive
from nearkin._core.backtest import ForecastErrors
from nearkin._core.cross_fitting import CrossFit
from nearkin._core.fit_metadata import FitMetadata
from nearkin._core.model import Model
from nearkin._core.predictor import NeighborPredictor
from nearkin._core.uncertainty.calibration import Calibration
from nearkin._core.validation import FixedCalibration
from nearkin._errors import Message, NearkinError, build_variant_message
from nearkin._schema.schema import Schema, hash_group_keys
from nearkin._schema.target import Target
from nearkin._search.index import INDEX_KIND, NeighborIndex, restore_index
from nearkin._serialization import State, read_state_array, require_valid_entry
from nearkin._store.imputation.imputer import ImputationPolicy
from nearkin._store.records import UNBOUNDED, StoredRows, is_within_bounds
from nearkin._store.row_store import RowStore

if TYPE_CHECKING:
    from nearkin._forecasting.model import ForecastModel

FORECAST_KIND, MULTI_OUTPUT_KIND = "forecast", "multi_output"
SHARD_MANIFEST_FILENAME = "shards.json"  # lists the files in a sharded model's directory


def save_model(model: "Model | list[Model] | ForecastModel", path: str | os.PathLike[str]) -> None:
    """Write `model`, or a list with one for each target, to `path` atomically. A model always gives the same bytes."""
    if isinstance(model, list):
        state: State = {"kind": MULTI_OUTPUT_KIND, "models": list(map(_to_state, model))}
    else:
        state = _to_state(model) if isinstance(model, Model) else {"kind": FORECAST_KIND} | model.to_state()
    write_archive(state, path)


def is_sharded(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a directory with a sharded model's manifest."""
    return os.path.isfile(os.path.join(path, SHARD_MANIFEST_FILENAME))


def load_model(path: str | os.PathLike[str]) -> Model:
    """Like `load_any_model`, but raise `NearkinError` for a forecaster, which predicts no rows."""
    if not isinstance(model := load_any_model(path), Model):
        alternative = build_variant_message(python_text="nearkin.load", cli_text="`nearkin forecast`")
        raise NearkinError(Message(f"{path} is a forecaster, which opens only with ", alternative, "."))
    return model


def load_any_model(path: str | os.PathLike[str]) -> "Model | ForecastModel":
    """Like `load_model_or_index`, but raise `NearkinError` for an index, or for the models of several targets."""
    if isinstance(model := load_model_or_index(path), NeighborIndex):
        raise NearkinError(f"{path} is a NeighborIndex, not a model. Open it in Python, with nearkin.load.")
    if isinstance(model, list):
        raise NearkinError(
            f"{path} has {len(model)} targets, and opens only in Python, with nearkin.load. "
            "To use one target here, save its estimator: model.estimators_[0].save(path)."
        )
    return model


def load_model_or_index(path: str | os.PathLike[str]) -> "Model | list[Model] | ForecastModel | NeighborIndex":
    """Read and validate the model file at `path`, migrating an older format.

    Raise `NearkinError` if it is unreadable, damaged, sharded or of a newer format.
    """
    if is_sharded(path):
        alternative = build_variant_message(
            python_text="nearkin.load", cli_text="`nearkin predict --scheduler ADDRESS` (or local)"
        )
        raise NearkinError(
            Message(f"{path} is a sharded model, which opens only on a cluster, with ", alternative, ".")
        )
    return read_archive(path, _build_model)


def _build_model(state: State, format_version: int) -> "Model | list[Model] | ForecastModel | NeighborIndex":
    if state["kind"] == INDEX_KIND:
        return restore_index(state)
    if state["kind"] == MULTI_OUTPUT_KIND:
        models = [_migrate_and_build(target_state, format_version) for target_state in state["models"]]
        require_valid_entry(len(models) > 1 and len({bool(model.class_count) for model in models}) == 1, "models")
        return models
    if state["kind"] == FORECAST_KIND:
        from nearkin._forecasting.model import ForecastModel

        return ForecastModel.from_state(state)
    return _migrate_and_build(state, format_version)


def _migrate_and_build(state: State, format_version: int) -> Model:
    for version, migrate in _MIGRATIONS.items():
        state = migrate(state) if format_version <= version else state
    return _from_state(state)


def _to_state(model: Model) -> State:
    """Return the state to save. Its keys are part of the file format; see docs/model-file.md."""
    return {
        "schema": model.schema.to_dict(),
        "target": model.target.to_dict(),
        "rows": model.rows.to_state(),
        "kind": model.predictor.traits.kind,
        "method": model.predictor.to_state(),
        "next_number": model.next_row_id,
        "class_weights": model.class_weights,
        "record": model.metadata.to_state(),
        "algorithm": model.store.algorithm,
        "calibration": model.calibration.to_state(),
        "plausible": model.store.target_bounds,
        "cross_fit": None if model.cross_fit is None else model.cross_fit.to_state(),
        "imputation": {"always": model.imputation.always, "if_atypical": model.imputation.if_atypical},
        "match_prior_count": model.match_prior_count,
    }


def _migrate_format_1(state: State) -> State:
    """Return a format 1 `state` with the entries that format 2 added, at values that preserve its predictions."""
    calibration = state["calibration"]
    added_entries = {
        "scores": {"values": calibration["scores"], "weights": np.ones(len(calibration["scores"])), "most_margin": 0},
        "class_scores": [],
        "ranking_lead": 0.0,
        "forecast_errors": ForecastErrors.create_empty().to_state(),
    }
    return state | {"calibration": calibration | added_entries, "plausible": UNBOUNDED, "cross_fit": None}


def _migrate_format_3(state: State) -> State:
    """Return a `state` of format 3 or lower in format 4, with new entries at values that preserve its predictions."""
    calibration = state["calibration"]
    scale = {
        "medians": np.append(calibration["typical"], 1),
        "minima": np.append(calibration["least"], 0),
        "powers": np.append(calibration["powers"], 0),
        "max_reach": calibration["longest_reach"],
        "max_horizon": 0.0,
        "noise_effects": [],
        "attenuation": 1.0,
    }
    calibration = calibration | {"scale": scale, "errors_by_horizon": [], "cases": {}}
    groups = state["rows"]["groups"]  # Earlier formats stored each key, and not its hash.
    state = state | {"rows": state["rows"] | {"groups": None if groups is None else hash_group_keys(groups)}}
    imputation: State = {"always": (), "if_atypical": ()}
    return state | {"calibration": calibration, "imputation": imputation, "match_prior_count": math.inf}


_MIGRATIONS = {1: _migrate_format_1, 3: _migrate_format_3}  # by the last format that needs each


def _from_state(state: State) -> Model:
    """Validate a `state` of the current format, and build its model."""
    schema, target = Schema.from_dict(state["schema"]), Target.from_dict(state["target"])
    class_count = 0 if target.classes is None else len(target.classes)
    rows = StoredRows.from_state(state["rows"], schema, class_count).copy_with_capacity()
    read_predictor = partial(_import_predictor_reader(state["kind"]), schema=schema, class_count=class_count)
    min_target, max_target = map(float, state["plausible"])
    require_valid_entry(is_within_bounds((min_target, max_target), rows.targets).any(), "plausible")
    require_valid_entry(
        type(state["next_number"]) is int and rows.row_ids.max() < state["next_number"] < 2**62, "next_number"
    )
    metadata = FitMetadata.from_state(state["record"], len(rows), len(schema.columns))
    imputation = ImputationPolicy(*(tuple(map(int, state["imputation"][name])) for name in ("always", "if_atypical")))
    require_valid_entry(
        {*imputation.always, *imputation.if_atypical} <= {span.start for span in schema.spans}, "imputation"
    )
    require_valid_entry(state["match_prior_count"] > 0, "match_prior_count")
    dropped_range = None if metadata.condensation is None else metadata.condensation.feature_range
    return Model(
        store=RowStore(
            schema,
            rows,
            class_count,
            state["algorithm"],
            target_bounds=(min_target, max_target),
            dropped_range=dropped_range,
        ),
        target=target,
        predictor=read_predictor(state["method"]),
        validation=FixedCalibration(Calibration.from_state(state["calibration"], len(schema.columns), class_count)),
        next_row_id=state["next_number"],
        class_weights=None
        if state["class_weights"] is None
        else read_state_array(state, "class_weights", (class_count,)),
        metadata=metadata,
        cross_fit=None if state["cross_fit"] is None else CrossFit.from_state(state["cross_fit"], read_predictor),
        imputation=imputation,
        match_prior_count=float(state["match_prior_count"]),
    )


def _import_predictor_reader(kind: str) -> Callable[..., NeighborPredictor]:
    """Return the `from_state` of the predictor class for `kind`. Only that class's module is imported."""
    if kind == "classic":
        from nearkin._methods.knn.predictor import KNNPredictor

        return KNNPredictor.from_state
    if kind == "learned":
        from nearkin._methods.learned.predictor import LearnedPredictor

        return LearnedPredictor.from_state
    require_valid_entry(kind == "comparables", "kind")
    from nearkin._methods.comparables.reconciled import read_comparables_predictor

    return read_comparables_predictor

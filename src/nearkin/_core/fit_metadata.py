"""Metadata on how a model was fitted and updated: the "record" entry of the model file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nearkin._serialization import FloatArray, State, read_state_array, require_valid_entry

_UPDATE_KEYS = ("condensed", "patience", "added", "drift")


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    """The result of a grid search over a kNN model's parameters."""

    grid: dict[str, list[Any]]  # the candidate values of each tuned parameter
    scores: list[float]  # one for each combination, in the order of `itertools.product`
    higher_is_better: bool
    best_parameters: dict[str, Any]

    def to_state(self) -> State:
        return {
            "grid": self.grid,
            "figures": self.scores,
            "higher_is_better": self.higher_is_better,
            "best": self.best_parameters,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(
            grid=state["grid"],
            scores=state["figures"],
            higher_is_better=state["higher_is_better"],
            best_parameters=state["best"],
        )


@dataclass(frozen=True, kw_only=True)
class Condensation:
    """The state of a model just before it was condensed."""

    row_count: int
    next_row_id: int
    feature_range: FloatArray  # (2, n_columns): each column's minimum and maximum, or NaN if unknown

    def to_state(self) -> State:
        return {"rows": self.row_count, "next_number": self.next_row_id, "range": self.feature_range}

    @classmethod
    def from_state(cls, state: State, column_count: int) -> Self:
        feature_range = read_state_array(state, "range", (2, column_count), allow_nan=True)
        return cls(row_count=state["rows"], next_row_id=state["next_number"], feature_range=feature_range)


@dataclass(frozen=True, kw_only=True)
class FitMetadata:
    """The parameters and diagnostics of a fit, and the state of the updates since."""

    parameters: Mapping[str, Any] = field(default_factory=dict)  # the estimator's, by their public names
    tuning: TuningResult | None = None
    skipped_row_counts: Mapping[str, int] = field(default_factory=dict)  # by reason
    notes: tuple[str, ...] = ()
    full_model_errors: Mapping[str, float] | None = None  # for comparables: the learned model's held-out scores
    weight_column: str | None = None

    # Updates set these through the `with_` methods.
    condensation: Condensation | None = None
    min_rows_before_refit: int = 0  # the `added_row_count` from which high errors can trigger a refit
    added_row_count: int = 0  # since the last fit; they are the last stored rows
    drift: float = 0.0  # the accumulated evidence that the added rows differ from the fitted ones
    update_keys: tuple[str, ...] = ()  # the file keys of the four fields above, in the order they were first set

    @property
    def is_condensed(self) -> bool:
        return self.condensation is not None

    @property
    def tuned_parameters(self) -> Mapping[str, Any]:
        """The selected value of each tuned parameter; empty if none was tuned."""
        return {} if self.tuning is None else self.tuning.best_parameters

    def with_parameters(self, changes: Mapping[str, Any]) -> Self:
        return replace(self, parameters={**self.parameters, **changes})

    def with_condensation(self, condensation: Condensation) -> Self:
        return replace(self, condensation=condensation, update_keys=self._append_key("condensed"))

    def with_feature_range(self, feature_range: FloatArray) -> Self:
        """Return a copy with another `condensation.feature_range`. The model must be condensed."""
        assert self.condensation is not None
        return self.with_condensation(replace(self.condensation, feature_range=feature_range))

    def with_min_rows_before_refit(self, row_count: int) -> Self:
        return replace(self, min_rows_before_refit=row_count, update_keys=self._append_key("patience"))

    def with_added_row_count(self, row_count: int) -> Self:
        return replace(self, added_row_count=row_count, update_keys=self._append_key("added"))

    def with_drift(self, drift: float) -> Self:
        return replace(self, drift=drift, update_keys=self._append_key("drift"))

    def _append_key(self, key: str) -> tuple[str, ...]:
        """Return `update_keys` with `key` appended if absent. The order determines the bytes of the saved file."""
        return self.update_keys if key in self.update_keys else (*self.update_keys, key)

    def to_state(self) -> State:
        state: State = {
            "parameters": self.parameters,
            "tuning": {} if self.tuning is None else self.tuning.to_state(),
            "skipped": self.skipped_row_counts,
            "notes": list(self.notes),
        }
        optional = {"full_model_error": self.full_model_errors, "weight_column": self.weight_column}
        state |= {key: value for key, value in optional.items() if value is not None}
        updates = {
            "condensed": None if self.condensation is None else self.condensation.to_state(),
            "patience": self.min_rows_before_refit,
            "added": self.added_row_count,
            "drift": self.drift,
        }
        state |= {key: updates[key] for key in self.update_keys}
        return state | {key: value for key, value in updates.items() if value}

    @classmethod
    def from_state(cls, state: State, row_count: int, column_count: int) -> Self:
        require_valid_entry(all(isinstance(state[key], dict) for key in ("parameters", "tuning", "skipped")), "record")
        require_valid_entry(all(isinstance(note, str) for note in state["notes"]), "notes")
        require_valid_entry(0 <= state.get("added", 0) <= row_count, "added")
        return cls(
            parameters=state["parameters"],
            tuning=TuningResult.from_state(state["tuning"]) if state["tuning"] else None,
            skipped_row_counts=state["skipped"],
            notes=tuple(state["notes"]),
            full_model_errors=state.get("full_model_error"),
            weight_column=state.get("weight_column"),
            condensation=Condensation.from_state(state["condensed"], column_count) if "condensed" in state else None,
            min_rows_before_refit=state.get("patience", 0),
            added_row_count=state.get("added", 0),
            drift=state.get("drift", 0.0),
            update_keys=tuple(key for key in state if key in _UPDATE_KEYS),
        )

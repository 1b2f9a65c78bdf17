"""Inference and encoding of the target `y`, and validation of `sample_weight`."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin._errors import Message, NearkinError, check_choice, format_option
from nearkin._schema import types
from nearkin._schema.column import Column, FittedColumn, require_strings
from nearkin._schema.types import deserialize_column, serialize_column
from nearkin._table.frames import to_array, to_column_values, unwrap_single_column
from nearkin._table.parsing.labels import BOOLEAN_DIGITS, NONE_LABELS, encode_labels, get_missing_tokens
from nearkin._table.table import RawColumn, Table, normalize_text
from nearkin._table.values import CellType, format_cell

TASKS = ("regression", "classification")
_DEFAULT_COLUMN = types.Number("target")
# A number in the canonical form that programs print: no padding, separators or exponent.
_PLAIN_NUMBER_PATTERN = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]*[1-9])?")
_BOOLEAN_ALIASES = BOOLEAN_DIGITS | {number: truth for truth, number in BOOLEAN_DIGITS.items()}


@dataclass(frozen=True)
class Target:
    """The fitted description of the target: its classes, or its number format for regression.

    Labels in an array, list or series are used verbatim. A `RawColumn` from a file is parsed like a feature column.
    """

    name: str
    classes: np.ndarray | None = None  # None for regression. Sorted, in the user's own dtype.
    column: Column = _DEFAULT_COLUMN  # Parses and decodes a regression target.
    missing_markers: tuple[str, ...] = ()
    invalid: str = "raise"  # Or "missing", as in `Schema`.

    def encode(self, y: Any) -> tuple["Target", np.ndarray]:
        """Return this target with any new classes appended, and `y` as float values or class codes (NaN if missing)."""
        if self.classes is None:
            return self, np.array(self.column.encode(self._apply_missing_markers(_to_raw_column(y, self.name)))[1])
        if isinstance(y, RawColumn):
            codes, levels = encode_labels(self._apply_missing_markers(y), tuple(map(format_cell, self.classes)))
            new_classes = _cast_labels(self.classes, levels[len(self.classes) :])
        else:
            labels, label_indices = _encode_classes(y, self.name)
            code_by_name = {format_cell(label): code for code, label in enumerate(self.classes)}
            names = [
                name
                if name in code_by_name or _BOOLEAN_ALIASES.get(name) not in code_by_name
                else _BOOLEAN_ALIASES[name]
                for name in map(format_cell, labels)
            ]
            label_codes = [code_by_name.setdefault(name, len(code_by_name)) for name in names]
            codes = np.array([*label_codes, np.nan])[label_indices]
            new_classes = labels[np.array(label_codes, int) >= len(self.classes)]
        if len(new_classes) and (new_classes.dtype.kind in "OU") != (self.classes.dtype.kind in "OU"):
            raise NearkinError(
                f"The new class {new_classes.tolist()[0]!r} is not of the same type as those of {self.name!r}."
            )
        return (replace(self, classes=np.concatenate([self.classes, new_classes])) if len(new_classes) else self), codes

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their model file keys."""
        labels, dtype = None, None
        if self.classes is not None:
            labels, dtype = self.classes.tolist(), "str" if self.classes.dtype.kind == "U" else self.classes.dtype.name
        return {
            "name": self.name,
            "classes": labels,
            "written": serialize_column(self.column),
            "missing": list(self.missing_markers),
            "invalid": self.invalid,
            "dtype": dtype,
        }

    @classmethod
    def from_dict(cls, state: Any) -> "Target":
        """Build a target from the output of `to_dict`. Raises NearkinError if `state` is invalid."""
        try:
            (name,), column = require_strings([state["name"]]), deserialize_column(state["written"])
            labels, classes = state["classes"], None
            if labels is not None:
                if state["dtype"].rstrip("123468") not in ("str", "object", "bool", "int", "uint", "float"):
                    raise ValueError(f"unsupported dtype {state['dtype']!r}")
                if not isinstance(labels, list) or not all(isinstance(label, str | int | float) for label in labels):
                    raise ValueError("classes must be a list of strings or numbers")
                classes = np.array(labels, dtype=state["dtype"])
                if not 0 < len(classes) == len(set(classes.tolist())):
                    raise ValueError("classes must be non-empty and distinct")
            return cls(
                name,
                classes,
                column,
                require_strings(state["missing"]),
                *require_strings([state.get("invalid", "raise")]),
            )
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise NearkinError("The description of the target is damaged.") from error

    def _apply_missing_markers(self, raw_column: RawColumn) -> RawColumn:
        """Return `raw_column` with the missing markers from fit, and the `invalid` policy unless its table has one."""
        if not self.missing_markers and self.invalid == "raise":
            return raw_column
        table = raw_column.table.with_missing_values(self.missing_markers)
        return replace(
            raw_column,
            table=replace(
                table, parse_options=replace(table.parse_options, invalid=table.parse_options.invalid or self.invalid)
            ),
        )


def infer_target(
    y: Any, task: str | None, name: str | None = None, feature_table: Table | None = None
) -> tuple[Target, np.ndarray]:
    """Fit a `Target` to `y`, and return it with `y` as float values or class codes (NaN if missing).

    If `task` is None, it is inferred from the values. Parsing uses the `invalid` policy of `feature_table`, and appends
    to its notes.
    """
    if y is None:
        raise NearkinError("Fitting requires y to be passed, but the target y is None.")
    if task is not None:
        check_choice("The task", task, TASKS)
    y = y if isinstance(y, RawColumn) else _to_1d(y)
    series_name = getattr(y, "name", None)
    name = name or (series_name if isinstance(series_name, str) and series_name else "target")
    if task == "classification" and not isinstance(y, RawColumn):
        classes, label_indices = _encode_classes(y, name)
        target, values = Target(name, classes), np.where(label_indices < 0, np.nan, label_indices)
    else:
        raw_column = _to_raw_column(y, name)
        if feature_table is not None:
            parse_options = replace(raw_column.table.parse_options, invalid=feature_table.parse_options.invalid)
            raw_column = replace(
                raw_column, table=replace(raw_column.table, parse_options=parse_options, notes=feature_table.notes)
            )
        target, values = _fit_target(raw_column, task, name)
    if len(values) and np.isnan(values).all():
        raise NearkinError(f"No row has a target: every value of {name!r} is missing (empty or NaN).")
    return target, values


def read_sample_weights(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return `sample_weight` as validated non-negative floats, shape (row_count,), that are not all zero.

    None gives ones, and a scalar is broadcast.
    """
    if sample_weight is None:
        return np.ones(row_count)
    if isinstance(sample_weight, int | float):
        sample_weight = np.full(row_count, sample_weight)
    if not isinstance(sample_weight, RawColumn) and (shape := to_array(sample_weight, "sample_weight").shape) != (
        row_count,
    ):
        raise NearkinError(
            f"sample_weight must hold one number for each of the {row_count} rows, but its shape is {shape}."
        )
    raw_column = _to_raw_column(sample_weight, "sample_weight")
    weights = np.array(types.Number(raw_column.name).fit(raw_column)[1])
    if (is_invalid := ~(weights >= 0)).any():
        raise NearkinError(
            raw_column.build_message(is_invalid, "cannot be a row's weight, which is a number of 0 or more.")
        )
    if row_count and not weights.any():
        raise NearkinError("Every sample weight is zero. At least one weight must be above zero.")
    return weights


def _to_1d(y: Any) -> Any:
    """Return `y` as a series or 1-D array, unwrapping a single column. Raises NearkinError for other shapes."""
    if hasattr(y, "toarray"):
        raise NearkinError("y is sparse, and sparse input is not supported.")
    if hasattr(y, "columns"):
        y = unwrap_single_column(y)
    if hasattr(y, "to_numpy") and not hasattr(y, "columns"):
        return y
    array = to_array(y, "y")
    if array.ndim != 1 and array.shape[1:] != (1,):
        raise NearkinError(f"y should be a 1d array, one value for each row, but its shape is {array.shape}.")
    return array.reshape(-1)


def _to_raw_column(y: Any, name: str) -> RawColumn:
    """Wrap `y` in a `RawColumn` called `name`, unless it is one already."""
    if isinstance(y, RawColumn):
        return y
    values = to_column_values(_to_1d(y), name)
    return Table((name,), len(values), lambda _: values).get_column(name)


def _fit_target(raw_column: RawColumn, task: str | None, name: str) -> tuple[Target, np.ndarray]:
    """Parse `raw_column` for `task`, which is inferred if None, and return the `Target` and its encoded values.

    Dates and times of day raise NearkinError.
    """
    missing_markers = raw_column.missing_values
    if task == "regression":
        column, values = _fit_numeric_column(raw_column)
    else:
        column, values = fit_class_column(raw_column) if task else types.infer_column(raw_column)
    if column.is_date or column.period:
        problem = f"The target {name!r} holds dates or times. A target holds numbers or classes."
        advice = Message(" If these are lengths of time, give ", format_option("task", "regression"), ".")
        raise NearkinError(Message(problem, advice) if column.period else problem)
    if column.is_continuous and task != "classification":
        if task or column.encoded_unit or _infer_task(values, name) == "regression":
            if column.encoded_unit:
                raw_column.table.notes.append(
                    Message(f"The target {name!r} is predicted as a number of {column.encoded_unit}.", column=name)
                )
            return Target(
                name,
                classes=None,
                column=replace(column, name=name),
                missing_markers=missing_markers,
                invalid=raw_column.table.parse_options.invalid or "raise",
            ), np.array(values)
        column, values = fit_class_column(raw_column)
    is_present = ~np.isnan(values)
    labels, codes = np.array(column.decode(np.unique(values[is_present]))), np.full(len(values), np.nan)
    classes, class_codes = np.unique(labels, return_inverse=True)
    codes[is_present] = class_codes[np.unique(values[is_present], return_inverse=True)[1]]
    return Target(name, classes, missing_markers=missing_markers), codes


def fit_class_column(raw_column: RawColumn) -> FittedColumn:
    """Fit a column of class labels, and return it with its encoded values.

    Text becomes numbers or booleans only if that preserves every label's spelling, so 01 and 1,000 remain labels.
    """
    if not raw_column.is_text:
        return types.infer_column(raw_column)
    missing_tokens = get_missing_tokens(raw_column) - NONE_LABELS.difference(
        map(normalize_text, raw_column.missing_values)
    )
    labels = {label for text in raw_column.factorized[0] if (label := normalize_text(text)) not in missing_tokens}
    if labels and labels <= BOOLEAN_DIGITS.keys():
        return types.Boolean(raw_column.name).fit(raw_column)
    if labels and all(map(_PLAIN_NUMBER_PATTERN.fullmatch, labels)) and not _has_ambiguous_separator(labels):
        return types.Number(raw_column.name).fit(raw_column)
    return types.fit_category(raw_column)


def _has_ambiguous_separator(labels: set[str]) -> bool:
    """Return whether the dot in any label could be a thousands separator, as in 1.234."""
    return any(re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", label) for label in labels)


def _fit_numeric_column(raw_column: RawColumn) -> FittedColumn:
    """Fit a regression target as a number or duration column. A value such as 1:23:45 is a duration here."""
    if raw_column.cell_type in (CellType.DURATION, CellType.TIME) or (
        raw_column.is_text
        and types.Number.find_invalid_cells(raw_column).any()
        and not types.Duration.find_invalid_cells(raw_column).any()
    ):
        return types.Duration(raw_column.name).fit(raw_column)
    return types.Number(raw_column.name).fit(raw_column)


def _infer_task(values: np.ndarray, name: str) -> str:
    """Return "classification" for exactly 2 distinct integers, and otherwise "regression".

    3 to 20 distinct integers are ambiguous and raise NearkinError.
    """
    distinct_values = np.unique(values[~np.isnan(values)])
    if not 2 <= len(distinct_values) <= 20 or (distinct_values % 1).any():
        return "regression"
    if len(distinct_values) == 2:
        return "classification"
    problem = (
        f"The target {name!r} holds {len(distinct_values)} different whole numbers, which may be amounts or classes."
    )
    advice = Message(
        " Give ", format_option("task", "regression"), " or ", format_option("task", "classification"), "."
    )
    raise NearkinError(Message(problem, advice), column=name)


def _encode_classes(y: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted class labels of `y`, and each row's index into them (-1 if missing)."""
    y = _to_1d(y)
    labels = np.asarray(y)
    if labels.dtype.kind not in "fiubSUO":
        raise NearkinError(
            f"Unknown label type: {labels.dtype}. The classes of {name!r} must be whole numbers or text."
        )
    if labels.dtype.kind == "S":
        labels = labels.astype(object)
    if labels.dtype.kind in "OU":
        index_by_label: dict[Any, int] = {}
        try:
            label_indices = np.array(
                [index_by_label.setdefault(label, len(index_by_label)) for label in labels.tolist()], dtype=np.intp
            )
            index_by_label = {_to_label(label): label_index for label, label_index in index_by_label.items()}
            sorted_labels = sorted(
                label for label in index_by_label if type(label).__name__ != "NAType" and format_cell(label)
            )
        except TypeError as error:
            raise NearkinError(f"Unknown label type: the classes of {name!r} mix text and other values.") from error
        if not all(isinstance(label, str | int | float | np.number | np.bool_) for label in sorted_labels):
            raise NearkinError(f"Unknown label type: the classes of {name!r} must be whole numbers or text.")
        class_codes = np.full(label_indices.max(initial=0) + 1, -1)
        class_codes[[index_by_label[label] for label in sorted_labels]] = np.arange(len(sorted_labels))
        is_text = all(isinstance(label, str) for label in sorted_labels)
        classes = np.array(sorted_labels, dtype=labels.dtype if is_text else None)
        label_indices = class_codes[label_indices]
    else:
        is_present, label_indices = labels == labels, np.full(len(labels), -1)
        classes, label_indices[is_present] = np.unique(labels[is_present], return_inverse=True)
    if classes.dtype.kind == "f" and np.isinf(classes).any():
        raise NearkinError(f"The target {name!r} holds infinity, which is not a class.")
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise NearkinError(f"Unknown label type: continuous. {name!r} holds fractions, so it calls for a regressor.")
    return classes, label_indices


def _to_label(label: Any) -> Any:
    """Convert bytes and pandas intervals to strings, and return other labels unchanged."""
    return format_cell(label) if isinstance(label, bytes) or type(label).__name__ == "Interval" else label


def _cast_labels(classes: np.ndarray, labels: tuple[str, ...]) -> np.ndarray:
    """Cast new string `labels` to the dtype of `classes` if they can be, and otherwise return them as strings."""
    if classes.dtype.kind == "b" and all(normalize_text(label) in _BOOLEAN_ALIASES for label in labels):
        return np.array([normalize_text(label) in ("true", "1") for label in labels], dtype=bool)
    try:
        return np.array(labels, dtype=str).astype(classes.dtype if classes.dtype.kind in "fiuO" else str)
    except (ValueError, OverflowError):
        return np.array(labels, dtype=str)

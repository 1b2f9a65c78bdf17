"""The two kinds of missing value in the page's form: unknown, which is imputed, and "none", which is not.

A table has only empty cells, so the model guesses what one means in each column. The form says which it is.
"""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from nearkin._core.model import MIN_VALIDATED_MISSING_COUNT, Model
from nearkin._runtime.lru_cache import LRUCache
from nearkin._store.imputation.imputer import ImputationPolicy
from nearkin._store.records import StoredRows

NONE_VALUE = "none"
MAX_CACHED_VARIANTS = 3


class MissingKind(Enum):
    UNKNOWN = auto()  # an empty field
    ABSENT = auto()  # `NONE_VALUE`
    RECORDED = auto()  # a stored row's own empty cell, which the model treats as it does in any table


def find_optional_columns(model: Model) -> dict[str, int]:
    """Return, by name, the indices of the columns that accept `NONE_VALUE`.

    These are the imputable columns that some stored rows lack, unless they have a level of that name.
    """
    columns, missing_counts = model.schema.columns, model.store.statistics.missing_counts
    return {
        columns[index].name: index
        for index in sorted(model.imputation.always + model.imputation.if_atypical)
        if missing_counts[index] >= MIN_VALIDATED_MISSING_COUNT
        and columns[index].span_length == 1
        and NONE_VALUE not in map(str.lower, columns[index].levels)
    }


def classify_missing_values(
    model: Model, stored_row: StoredRows | None, changes: dict[str, str]
) -> dict[int, MissingKind]:
    """Return the kind of each missing value in an optional column, by column index, after the form's `changes`."""
    kinds = {}
    for name, index in find_optional_columns(model).items():
        if stored_row is not None and name not in changes:
            if np.isnan(stored_row.features[0, index]):
                kinds[index] = MissingKind.RECORDED
        elif (text := changes.get(name, "").strip().lower()) in ("", NONE_VALUE):
            kinds[index] = MissingKind.ABSENT if text else MissingKind.UNKNOWN
    return kinds


def apply_missing_kinds(model: Model, kinds: dict[int, MissingKind]) -> Model:
    """Return a variant of `model` that imputes the unknown columns of `kinds`, and never the absent ones."""
    always, if_atypical = (
        tuple(index for index in indices if kinds.get(index) is not MissingKind.ABSENT)
        for indices in (model.imputation.always, model.imputation.if_atypical)
    )
    optional = tuple(index for index in if_atypical if kinds.get(index) is MissingKind.UNKNOWN)
    policy = ImputationPolicy(always + optional, tuple(sorted(set(if_atypical) - set(optional))), optional)
    if policy == model.imputation:
        return model
    return model.get_cached(_create_variant_cache).get_or_create(policy, lambda: replace(model, imputation=policy))


def _create_variant_cache(model: Model) -> LRUCache[ImputationPolicy, Model]:
    return LRUCache(MAX_CACHED_VARIANTS)

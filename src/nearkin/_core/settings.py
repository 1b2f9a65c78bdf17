"""The hyperparameters of each model family. The field names are the estimators' parameter names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from nearkin._errors import NearkinError

# scikit-learn's synonyms for our values, by parameter name.
_SKLEARN_ALIASES: dict[str, dict[Any, str]] = {
    "weights": {None: "uniform"},
    "metric": {"l1": "manhattan", "cityblock": "manhattan", "l2": "euclidean"},
    "algorithm": {"ball_tree": "kd_tree"},
}


@dataclass(frozen=True)
class KNNSettings:
    """The hyperparameters of a classic kNN model.

    A list, a range or "auto" for `n_neighbors`, `weights`, `metric` or `scale` requests a grid search over it.
    """

    n_neighbors: int | str | Sequence[int] = 5
    weights: str | Sequence[str] = "uniform"
    metric: str | Sequence[str] = "minkowski"
    p: float = 2
    scale: str | Sequence[str] = "none"
    feature_weights: Mapping[Any, float] | Sequence[float] | None = None
    algorithm: str = "auto"
    ties: str = "share"
    scoring: str | None = None
    window: int | None = None
    tie_break: str = "nearest"

    def __post_init__(self) -> None:
        for name, synonyms in _SKLEARN_ALIASES.items():
            if isinstance(value := getattr(self, name), str | None):
                object.__setattr__(self, name, synonyms.get(value, value))


@dataclass(frozen=True)
class LearnedSettings:
    """The hyperparameters of a learned or comparables model."""

    weights: str = "auto"
    adjust: bool | Sequence[str | int] = True
    random_state: int | None = 0
    keep_extremes: bool = False
    comparables: int | None = None
    increasing: Sequence[str | int] | str | None = None
    decreasing: Sequence[str | int] | str | None = None
    rates: Mapping[Any, float] | None = None

    @property
    def has_adjust_columns(self) -> bool:
        """Whether `adjust` is a list of columns rather than a boolean."""
        return isinstance(self.adjust, Iterable) and not isinstance(self.adjust, str)

    @property
    def adjusts_targets(self) -> bool:
        return self.has_adjust_columns or bool(self.adjust)

    @property
    def uses_comparables(self) -> bool:
        """Whether any option of the adjustment grid is set, which selects the comparables predictor."""
        grid_options = self.comparables, self.increasing, self.decreasing, self.rates
        return self.has_adjust_columns or any(option is not None for option in grid_options)


def resolve_seed(random_state: Any) -> int:
    """Return `random_state` after validating it, or a random seed for None."""
    seed = np.random.default_rng().integers(2**32) if random_state is None else random_state
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise NearkinError(f"random_state must be a whole number, 0 or more, or None, not {seed!r}.")
    return int(seed)

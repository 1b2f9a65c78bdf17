"""Class prediction by probability thresholds instead of the highest probability."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from nearkin._core.scores import round_probabilities
from nearkin._errors import NearkinError, suggest_name
from nearkin._inspection.prediction_columns import PredictionTable
from nearkin._serialization import FloatArray, IntArray


@dataclass(frozen=True)
class DecisionThresholds:
    """Per-class probability thresholds.

    A class with a threshold is predicted where its probability reaches it, and elsewhere only if every class has a
    threshold and none reaches it.
    """

    labels: list[Any]
    values: FloatArray  # (n_classes,); NaN for a class without a threshold

    @classmethod
    def from_mapping(cls, thresholds: Mapping[Any, float], labels: list[Any]) -> Self:
        """Validate `thresholds`, which maps some of the class `labels` to probabilities in (0, 1]."""
        for label, threshold in thresholds.items():
            if label not in labels:
                raise NearkinError(
                    f"A threshold is given for {label!r}, which is not a class. {suggest_name(label, labels)}"
                )
            if not 0 < threshold <= 1:
                raise NearkinError(
                    f"The threshold for {label!r} must be a probability above 0 and at most 1, such as 0.3; "
                    f"got {threshold:g}."
                )
        return cls(labels, np.array([thresholds.get(label, np.nan) for label in labels]))

    def choose_classes(self, probabilities: FloatArray) -> IntArray:
        """Return the predicted class index for each row of `probabilities` (n_queries, n_classes).

        Among the classes that reach their thresholds, the highest ratio of probability to threshold wins. If none does,
        the most probable class without a threshold wins or, failing that, the highest ratio.
        """
        ratios = round_probabilities(probabilities) / self.values
        # Classes that reach their thresholds rank above 1, those that fail below 0, and the others in between.
        priorities = np.where(ratios >= 1, ratios + 1, ratios - 2)
        return np.where(np.isnan(self.values), probabilities, priorities).argmax(axis=1)

    def apply_to_predictions(self, predictions: PredictionTable) -> PredictionTable:
        """Return a copy of `predictions` whose "prediction" column is chosen by these thresholds."""
        frame = predictions.frame
        probabilities = frame.select(frame.columns[1 : 1 + len(self.labels)]).to_numpy()
        class_indices = pl.Series(self.choose_classes(probabilities)).set(frame["prediction"].is_null(), None)
        return replace(predictions, frame=frame.with_columns(prediction=pl.Series(self.labels).gather(class_indices)))

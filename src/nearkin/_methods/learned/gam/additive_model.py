"""The fitted GAM, which predicts how a neighbour's target would differ if it had the query's feature values."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._core.backtest import LevelSeries
from nearkin._methods.learned.gam.link_functions import LINKS, apply_inverse_link
from nearkin._methods.learned.gam.lookup_tables import KnotPositions, Knots
from nearkin._serialization import FloatArray, State, read_state_array, require_valid_entry
from nearkin._store.records import StoredRows


@dataclass(frozen=True)
class AdditiveModel:
    """A generalised additive model: `mean = target_scale * inverse_link(intercept + sum of term effects)`.

    Effects add under the identity link, multiply under the log link, and multiply the odds under softmax.
    """

    link: str  # one of LINKS
    intercept: FloatArray  # (n_outputs,)
    effects: FloatArray  # (n_table_rows, n_outputs) lookup table
    target_scale: float  # in the target's units; 1 for classification
    prediction_bounds: FloatArray  # (2,): the minimum and maximum prediction

    def predict_mean(self, knot_positions: KnotPositions) -> FloatArray:
        """Return the predicted targets or class probabilities, of shape `(n_rows, n_outputs)`."""
        return self.predict_from_effect_sums(knot_positions.sum_terms(self.effects))

    def predict_from_effect_sums(self, effect_sums: FloatArray) -> FloatArray:
        """Add the intercept to `effect_sums` `(n_rows, n_outputs)` and apply the inverse link.

        Regression predictions are then scaled by `target_scale` and clipped to `prediction_bounds`.
        """
        means = apply_inverse_link(self.intercept + effect_sums, self.link)
        return means if self.link == "softmax" else np.clip(self.target_scale * means, *self.prediction_bounds)

    def calibrate_intercept(self, effect_sums: FloatArray, weights: FloatArray, target_mean: float) -> Self:
        """Return this regression GAM with its intercept shifted so that its mean prediction is `target_mean`.

        The mean is over the rows with `effect_sums` `(n_rows, 1)`, weighted by `weights`.
        """
        gam = self
        for _ in range(4):  # One step is exact unless `prediction_bounds` clips some rows.
            current_mean = weights @ gam.predict_from_effect_sums(effect_sums)[:, 0] / weights.sum()
            if abs(current_mean - target_mean) <= 1e-9 * self.target_scale:
                break
            step = (
                np.log((target_mean + 1e-300) / (current_mean + 1e-300))
                if self.link == "log"
                else (target_mean - current_mean) / self.target_scale
            )
            gam = replace(gam, intercept=gam.intercept + step)
        return gam

    def build_history(
        self, knots: Knots, knot_positions: KnotPositions, rows: StoredRows, time_column: int
    ) -> LevelSeries:
        """Return the time series of a regressor's targets relative to its predictions without the time term."""
        non_time_effects = self.effects.copy()
        non_time_effects[knots.get_table_rows(knots.get_term_index(time_column))] = 0
        y_pred = (
            self.target_scale
            * apply_inverse_link(self.intercept + knot_positions.sum_terms(non_time_effects), self.link)[:, 0]
        )
        return LevelSeries.from_observations(
            rows.features[:, time_column],
            rows.targets,
            rows.weights,
            baseline_predictions=y_pred,
            is_multiplicative=self.link == "log",
        )

    def compute_term_contributions(self, query_positions: KnotPositions, row_positions: KnotPositions) -> FloatArray:
        """Split `predict_mean(query) - predict_mean(rows)` exactly among the terms; `(n_rows, n_terms, n_outputs)`.

        `query_positions` holds a single row.
        """
        link_contributions = query_positions.evaluate_terms(self.effects) - row_positions.evaluate_terms(self.effects)
        return self.rescale_link_contributions(
            link_contributions, self.predict_mean(query_positions), self.predict_mean(row_positions)
        )

    def rescale_link_contributions(
        self, link_contributions: FloatArray, query_means: FloatArray, row_means: FloatArray
    ) -> FloatArray:
        """Convert `link_contributions` `(n_rows, n_terms, n_outputs)` from the link scale to the response scale.

        The result sums over terms to `query_means - row_means`. Regression uses the secant slope of the inverse link,
        or its tangent where the contributions cancel.
        """
        if self.link != "softmax":
            total, tangent = link_contributions.sum(axis=1), query_means if self.link == "log" else self.target_scale
            is_negligible = np.abs(total) <= 1e-11 * np.abs(link_contributions).sum(axis=1)
            return (
                link_contributions
                * np.where(is_negligible, tangent, (query_means - row_means) / np.where(is_negligible, 1, total))[
                    :, None
                ]
            )
        # p - q = L (log p - log q), where L is the logarithmic mean of p and q; the classes' changes sum to 0.
        query_means, row_means = np.maximum(query_means, 1e-300), np.maximum(row_means, 1e-300)
        log_ratios = -np.maximum(np.abs(np.log(query_means / row_means)), 1e-300)
        logarithmic_means = (np.maximum(query_means, row_means) * (np.expm1(log_ratios) / log_ratios))[:, None]
        return logarithmic_means * (
            link_contributions
            - (logarithmic_means * link_contributions).sum(axis=2, keepdims=True)
            / logarithmic_means.sum(axis=2, keepdims=True)
        )

    def to_state(self) -> State:
        return {
            "link": self.link,
            "intercept": self.intercept,
            "effects": self.effects,
            "unit": self.target_scale,
            "limits": self.prediction_bounds,
        }

    @classmethod
    def from_state(cls, state: State, table_row_count: int, class_count: int) -> Self:
        intercept = read_state_array(state, "intercept", (None,))
        require_valid_entry(state["link"] in LINKS and (state["link"] == "softmax") == (class_count > 0), "link")
        require_valid_entry(len(intercept) == max(class_count, 1), "intercept")
        effects = read_state_array(state, "effects", (table_row_count, len(intercept)))
        return cls(
            link=state["link"],
            intercept=intercept,
            effects=effects,
            target_scale=float(state["unit"]),
            prediction_bounds=read_state_array(state, "limits", (2,)),
        )

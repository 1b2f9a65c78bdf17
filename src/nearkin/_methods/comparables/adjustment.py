"""Adjustment of a comparable's target to the query's feature values.

The GAM gives the difference between its predictions for the query and for the comparable, split by column. These
functions turn that difference into an adjustment that keeps the target feasible and is zero for an identical row.
"""

import numpy as np

from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.lookup_tables import Knots
from nearkin._serialization import FloatArray

TINY = 1e-300  # guards against division by zero


def compute_adjustment_factors(
    gam: AdditiveModel, targets: FloatArray, query_means: FloatArray, neighbor_means: FloatArray
) -> FloatArray:
    """Return the factors that turn `query_means - neighbor_means`, the GAM's differences, into adjustments.

    The factor is `targets / neighbor_means` under the log link, so the adjustment is proportional to the comparable's
    own target, and 1 otherwise. It is reduced where the adjusted target would cross `gam.prediction_bounds`, as with a
    price below zero.
    """
    factors = np.maximum(targets, 0) / np.maximum(neighbor_means, TINY) if gam.link == "log" else np.ones(targets.shape)
    adjustments = factors * (query_means - neighbor_means)
    lower_bound, upper_bound = gam.prediction_bounds
    clipped_adjustments = np.clip(
        adjustments, np.minimum(lower_bound - targets, 0), np.maximum(upper_bound - targets, 0)
    )
    return factors * np.divide(clipped_adjustments, adjustments, out=np.ones(adjustments.shape), where=adjustments != 0)


def build_group_effect_table(gam: AdditiveModel, knots: Knots) -> FloatArray:
    """Return the lookup table of the GAM's first output, with one column for each feature group that has an effect.

    A GAM without effects gives one column of zeros.
    """
    encoder, effects = knots.term_encoder, gam.effects[:, :1]
    term_groups = np.where(encoder.latitude_columns >= 0, encoder.latitude_columns, encoder.source_columns)
    groups = term_groups[knots.get_table_row_terms()]
    return effects * (groups[:, None] == np.unique(groups[effects[:, 0] != 0])) if effects.any() else effects


def compute_vote_transfers(targets: FloatArray, query_means: FloatArray, neighbor_means: FloatArray) -> FloatArray:
    """Return the change `(..., n_classes)` in each comparable's one-hot vote, per unit drop in its class probability.

    `targets` are class indices, and the means are GAM probabilities `(..., n_classes)`. If a comparable's class is 20%
    less likely for the query than for the comparable, 20% of its vote moves to the classes that became more likely. If
    it is not less likely, the change is 0. The expected vote then equals `query_means`, and no vote is negative.
    """
    is_own_class = targets[..., None] == np.arange(query_means.shape[-1])
    gains = np.maximum(query_means - neighbor_means, 0)
    total_gain = gains.sum(axis=-1, keepdims=True)
    query_probability, neighbor_probability = (
        (means * is_own_class).sum(axis=-1, keepdims=True) for means in (query_means, neighbor_means)
    )
    transfers = (gains / np.maximum(total_gain, TINY) - is_own_class) / np.maximum(neighbor_probability, TINY)
    return np.where((query_probability < neighbor_probability) & (total_gain > 0), transfers, 0)

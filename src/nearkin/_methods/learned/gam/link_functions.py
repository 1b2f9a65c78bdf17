"""The link functions (identity, log and softmax) that the GAM, the boosted trees and the learned metrics share."""

import numpy as np

from nearkin._serialization import FloatArray
from nearkin._store.records import StoredRows

LINKS = ("identity", "log", "softmax")
MAX_EXPONENT = 50.0  # cap on the log link's linear predictor, against overflow
MIN_ROW_MAJOR_CLASSES = 8  # With fewer classes, softmax works in column-major order.
MIN_FLOAT32_EXPONENT = -30.0  # Products of smaller odds would be subnormal, which is slow.


def apply_inverse_link(raw_predictions: FloatArray, link: str) -> FloatArray:
    """Return the means or class probabilities for the linear predictors `raw_predictions` `(n_rows, n_outputs)`.

    The identity link returns its argument, not a copy.
    """
    if link == "identity":
        return raw_predictions
    if link == "log":
        return np.exp(np.minimum(raw_predictions, MAX_EXPONENT))
    # NumPy reduces slowly along short contiguous rows.
    odds = np.array(raw_predictions, order="F" if raw_predictions.shape[1] < MIN_ROW_MAJOR_CLASSES else "C")
    odds -= odds.max(axis=1, keepdims=True)
    if odds.dtype == np.float32:
        np.clip(odds, MIN_FLOAT32_EXPONENT, 0, out=odds)
    np.exp(odds, out=odds)
    odds /= odds.sum(axis=1, keepdims=True)
    return odds if raw_predictions.flags.f_contiguous else np.ascontiguousarray(odds)


def get_candidate_links(rows: StoredRows, class_count: int) -> list[str]:
    """Return the links to try: softmax for classes; else identity, and log for a non-negative, dispersed target."""
    if class_count:
        return ["softmax"]
    scaled_targets = rows.targets / (np.abs(rows.targets).max() or 1)
    return (
        ["identity", "log"]
        if scaled_targets.min() >= 0 and scaled_targets.std() > 0.3 * scaled_targets.mean()
        else ["identity"]
    )


def encode_targets(targets: FloatArray, class_count: int) -> FloatArray:
    """Return `targets` as `(n_rows, n_outputs)`: one-hot for classes, or one column if `class_count` is 0."""
    return 1.0 * (targets[:, None] == np.arange(class_count)) if class_count else targets[:, None]


def compute_null_intercept(mean: FloatArray, link: str, row_count: int) -> FloatArray:
    """Return the intercept-only linear predictor for the outcome `mean`, smoothed so that its log is finite."""
    return mean if link == "identity" else np.log(mean + 0.5 / row_count)


def compute_irls_weights(y_pred: FloatArray, link: str) -> FloatArray:
    """Return the IRLS weights `(n_rows,)`: the log-likelihood's curvature in the linear predictor at `y_pred`.

    For softmax, one average curvature serves all classes.
    """
    if link == "softmax":
        return np.maximum(1 - np.einsum("ij,ij->i", y_pred, y_pred), 0) / max(y_pred.shape[1] - 1, 1) + 1e-9
    return y_pred[:, 0] if link == "log" else np.ones(len(y_pred))

"""The scikit-learn estimators: `fit`, `predict` and related methods as thin wrappers of the internal models."""

"""Helpers that apply `pytest.mark.slow` to individual cases of a parametrized test."""

import pytest


def mark_slow(*values):
    """Return the case with the parameter values `values`, marked as slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def mark_learned_slow(names, *, keep=None):
    """Return the estimator `names` as cases, with the learned and comparables ones other than `keep` marked as slow."""
    return [mark_slow(name) if name.startswith(("learned", "comparables")) and name != keep else name for name in names]

"""Rendering of the results from `_evaluation` as tables, figures and HTML pages. Nothing here computes a result."""

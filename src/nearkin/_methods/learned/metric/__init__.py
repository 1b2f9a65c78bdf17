"""Metric learning, and the kriging weights that use the learned distance."""

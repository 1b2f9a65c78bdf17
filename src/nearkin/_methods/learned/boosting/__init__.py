"""Gradient-boosted oblivious trees."""

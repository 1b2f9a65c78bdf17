"""Neighbor search under a `Filter`."""

"""Exact nearest-neighbor search on arrays. It is independent of tables and targets."""

"""The model comparison that `compare` runs."""

"""Distance definitions and the exact float64 distance kernel."""

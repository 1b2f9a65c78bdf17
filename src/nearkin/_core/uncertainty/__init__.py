"""Conformal prediction intervals and prediction sets."""

"""Explanations, flags, influence and summaries of a model. `rendering` formats explanations for display."""

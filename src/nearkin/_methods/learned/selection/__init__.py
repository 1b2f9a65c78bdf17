"""Feature selection for the learned method."""

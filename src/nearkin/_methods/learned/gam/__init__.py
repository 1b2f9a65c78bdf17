"""The generalised additive model (GAM) that adjusts neighbour targets."""

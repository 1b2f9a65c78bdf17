"""Classic k-nearest-neighbour prediction: voting, tie breaking and hyperparameter tuning."""

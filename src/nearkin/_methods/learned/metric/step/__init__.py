"""The training step of a learned metric, as one kernel whose tasks any number of threads share."""

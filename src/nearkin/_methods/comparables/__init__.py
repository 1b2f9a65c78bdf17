"""The comparables method: a positively weighted mean of a few rows, each adjusted on an adjustment grid."""

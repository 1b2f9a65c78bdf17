"""Unsupervised tasks: similar rows, record linkage, outlier scores and imputation."""

"""Multiple imputation of missing values in queries."""

"""TF-IDF features of text columns, reduced by truncated SVD."""

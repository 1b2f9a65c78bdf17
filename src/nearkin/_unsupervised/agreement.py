"""The labels with which result tables report how two rows agree in a column."""

import numpy as np
import polars as pl

from nearkin._search.duplicates import find_duplicates
from nearkin._serialization import BoolArray

AGREEMENT_LABELS = ("same", "close", "differs", "missing")


def join_masked_names(masks: dict[str, BoolArray]) -> pl.Series:
    """Return, for each row, the comma-separated keys of `masks` whose mask is true there; null if there are none."""
    names, is_marked = np.array(list(masks), object), np.column_stack(list(masks.values()))
    pattern_indices, first_rows = find_duplicates(is_marked.astype(np.float64))
    return pl.Series(
        [", ".join(names[row_mask]) or None for row_mask in is_marked[first_rows]], dtype=pl.String
    ).gather(pattern_indices)

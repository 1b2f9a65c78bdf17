"""Appending of new columns to a frame without renaming its existing columns."""

from typing import Any

from nearkin._table.table import deduplicate_names


def append_columns(frame: Any, new_columns: Any) -> Any:
    """Return `frame` followed by `new_columns`; both are Polars frames or both pandas frames.

    A new column whose name is already in use gets a suffix.
    """
    names = deduplicate_names(list(new_columns.columns), reserved=map(str, frame.columns))
    columns = {name: new_columns[original_name] for name, original_name in zip(names, new_columns.columns, strict=True)}
    if hasattr(frame, "hstack"):
        return frame.hstack([column.alias(name) for name, column in columns.items()])
    # `.array` aligns the rows by position rather than by the pandas index.
    return frame.assign(**{name: column.array for name, column in columns.items()})

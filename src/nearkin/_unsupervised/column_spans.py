"""The source columns of a span, and its display name."""

from nearkin._schema.schema import Schema


def get_source_span(schema: Schema, span: range) -> range:
    """Return `span` without the axis columns of a text or vector: one column, or two for a location."""
    return span[: sum(not schema.columns[column_index].is_derived for column_index in span)]


def get_span_name(schema: Schema, span: range) -> str:
    """Return the names of the source columns in `span`, joined by "/"."""
    return "/".join(schema.columns[column_index].name for column_index in get_source_span(schema, span))

"""Excerpts of the text columns of a query and its top neighbors, which a terminal grid has to truncate."""

from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.subject import format_row_labels
from nearkin._text.formatting import format_value


def format_text_excerpts(explanation: QueryExplanation) -> list[list[str]]:
    """Return, for each text column, a line with the query's text and then one for each displayed neighbor."""
    labels, excerpts = format_row_labels(explanation.rows)[: explanation.displayed_neighbor_count], []
    for column_index, column in enumerate(explanation.schema.columns):
        if column.is_text:
            query_codes = explanation.given_features[[column_index]]
            neighbor_codes = explanation.rows.features[: len(labels), column_index]
            sentences = [f"{column.name} of this row: {format_value(column.decode(query_codes)[0])}"]
            for label, code, text in zip(labels, neighbor_codes, column.decode(neighbor_codes), strict=True):
                difference = column.describe_difference(query_codes[0], code)
                sentences.append(
                    f"{label} ({difference}): {format_value(text)}" if difference else f"{label}: {format_value(text)}"
                )
            excerpts.append(sentences)
    return excerpts

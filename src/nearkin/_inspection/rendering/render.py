"""Rendering of explanations as text of at most 80 columns, or as HTML."""

import html
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells

from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.rendering.layout import ExplanationLayout, TextTable, build_explanation_layout
from nearkin._inspection.rendering.text_excerpts import format_text_excerpts
from nearkin._text.aligned_table import format_text_table
from nearkin._text.formatting import escape_control_characters

MAX_LINE_WIDTH = 80
MAX_CELL_WIDTH = 20  # Longer text may be truncated.
MAX_DISPLAYED_QUERIES = 5


def render_text(queries: Sequence[QueryExplanation]) -> str:
    """Render the first `MAX_DISPLAYED_QUERIES` explanations for a terminal. A single query also gets text excerpts."""
    text = render_text_blocks(_iter_blocks(queries, _split_grid_to_fit))
    excerpts = format_text_excerpts(queries[0]) if len(queries) == 1 else []
    return "\n\n".join([text, *("\n".join(_wrap_text(excerpt, "    ") for excerpt in column) for column in excerpts)])


def render_html(queries: Sequence[QueryExplanation]) -> str:
    """Render the first `MAX_DISPLAYED_QUERIES` explanations as an HTML fragment, for a notebook."""
    return render_html_blocks(_iter_blocks(queries))


def render_text_blocks(blocks: Iterable[str | TextTable]) -> str:
    """Render paragraphs and tables for a terminal."""
    return "\n\n".join(_wrap_text(block) if isinstance(block, str) else _render_text_table(block) for block in blocks)


def render_html_blocks(blocks: Iterable[str | TextTable]) -> str:
    """Render paragraphs and tables as an HTML fragment."""

    def render_row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    def render_table(table: TextTable) -> str:
        body = "".join(render_row(cells, "td") for cells in table[1:])
        return f"<table><thead>{render_row(table[0], 'th')}</thead>{body}</table>"

    body = (f"<p>{html.escape(block)}</p>" if isinstance(block, str) else render_table(block) for block in blocks)
    # The classes stop MathJax typesetting "$".
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


def _wrap_text(text: str, indent: str = "") -> str:
    """Escape control characters, and wrap to `MAX_LINE_WIDTH` terminal cells with `indent` on continuation lines."""
    lines = textwrap.wrap(escape_control_characters(text), MAX_LINE_WIDTH, subsequent_indent=indent)
    return "\n".join(part for line in lines for part in chop_cells(line, MAX_LINE_WIDTH))


def _render_text_table(table: TextTable) -> str:
    header, *rows = table
    return format_text_table(header, rows, MAX_LINE_WIDTH, right_aligned=range(1, len(header)), underline_header=True)


def _split_grid_to_fit(layout: ExplanationLayout) -> list[TextTable]:
    """Return the grid as tables of the default number of neighbors, or of three if one exceeds `MAX_LINE_WIDTH`."""

    def compute_width(table: TextTable) -> int:
        return sum(min(max(map(cell_len, column)), MAX_CELL_WIDTH) + 1 for column in zip(*table, strict=True)) - 1

    tables = layout.split_grid()
    if max(map(compute_width, tables), default=0) <= MAX_LINE_WIDTH:
        return tables
    return [[header, *(row for row in rows if any(row[1:]))] for header, *rows in layout.split_grid(3)]


def _iter_blocks(
    queries: Sequence[QueryExplanation],
    split_grid: Callable[[ExplanationLayout], list[TextTable]] = ExplanationLayout.split_grid,
) -> Iterator[str | TextTable]:
    """Yield the paragraphs and tables of the displayed queries in order. `split_grid` gives a grid's tables."""
    for index, layout in enumerate(map(build_explanation_layout, queries[:MAX_DISPLAYED_QUERIES])):
        blocks: list[str | TextTable | None] = [
            (f"Query {index}. " if len(queries) > 1 else "") + layout.headline,
            " ".join(layout.change_sentences),
            f"Warning: {'; '.join(layout.flags)}." if layout.flags else None,
            layout.sum_table,
            *split_grid(layout),
            " ".join(layout.notes),
            layout.earlier_sales_text,
            layout.filter_text,
        ]
        yield from filter(None, blocks)
    if len(queries) > MAX_DISPLAYED_QUERIES:
        yield f"{len(queries) - MAX_DISPLAYED_QUERIES:,} more queries are not shown; to_frame() has them all."

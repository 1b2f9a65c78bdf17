"""Formatting of rows as a plain-text table with aligned columns."""

import io
from collections.abc import Collection, Iterable, Sequence

from nearkin._text.formatting import escape_control_characters

_MIN_COLUMN_WIDTH = 8  # Terminal cells. No column is truncated below this, even if the table then exceeds `max_width`.


def format_text_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    max_width: int,
    right_aligned: Collection[int] = (),
    underline_header: bool = False,
) -> str:
    """Return `header` and `rows` as aligned lines, truncating the widest columns to fit `max_width` characters.

    `right_aligned` holds the indices of the right-aligned columns. `underline_header` adds a line of dashes.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    lines = [[escape_control_characters(str(cell)) for cell in row] for row in (header, *rows)]
    column_widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    spacing = 2 if sum(column_widths) + 2 * (len(column_widths) - 1) <= max_width else 1
    min_width = sum(min(width, _MIN_COLUMN_WIDTH) + spacing for width in column_widths) - spacing

    columns = [Column(justify="right" if index in right_aligned else "left") for index in range(len(column_widths))]
    table = Table.grid(*columns, padding=(0, spacing, 0, 0))
    for line in lines:  # `Text` keeps Rich from interpreting markup or emoji codes.
        table.add_row(*(Text(cell, no_wrap=True, overflow="ellipsis") for cell in line))
    console = Console(file=io.StringIO(), force_jupyter=False, legacy_windows=False)
    rendered = console.render_lines(table, console.options.update_width(max(max_width, min_width)), pad=False)
    texts = ["".join(segment.text for segment in line).rstrip() for line in rendered]
    if underline_header:
        texts.insert(1, "-" * max(map(cell_len, texts)))
    return "\n".join(texts)

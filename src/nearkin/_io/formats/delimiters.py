"""Detection of a text file's delimiter."""

import re
from collections import Counter

import polars as pl

from nearkin._io.layout.grid import is_number_or_date

_DELIMITERS = "\t;|,"  # Ties go to the earliest: cells contain commas far more often than the others.
_SAMPLE_CHARACTERS = 30_000
_WHITESPACE_DELIMITED_CELL = r'"(?:[^"]|"")*"|[^ \t]+'
_QUOTED_CELL = re.compile(r'(^|[,;|\t] ?)"(?:[^"]|"")*+"', re.MULTILINE)
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ALIGNED_NUMBERS = re.compile(r"[0-9.] {2,}[-+.0-9]")
_DECIMAL_COMMA_COLUMN = re.compile(r'[^,;|\t\n]*\n((-?[0-9.]+(,[0-9]+)?|"")?\n)+')
# A single value that contains spaces: 1 234 567, or a date with a month name.
_VALUE_WITH_SPACES = re.compile(
    r"-?[0-9]{1,3}( [0-9]{3})+([.,][0-9]+)?|.*\b[^\W\d]{3,9}\.? ([0-9]{1,2},? )?[0-9]{4}\b.*"
)


def find_delimiter(head: str, has_quotes: bool) -> str:
    """Return the delimiter of `head`, a file's first lines, by default ",". " " means any run of spaces and tabs.

    With `has_quotes`, delimiters inside quoted cells are ignored.
    """
    if _is_whitespace_delimited(head):
        return " "
    if "," in head and _DECIMAL_COMMA_COLUMN.fullmatch(head):
        return ";"
    sample = head[: head.find("\n", _SAMPLE_CHARACTERS) + 1 or None]
    if has_quotes:
        sample = _QUOTED_CELL.sub(r"\1text", sample)
    lines = [line for line in sample.split("\n") if line and not line.startswith("# ")]
    rows_by_delimiter = {
        delimiter: [line.split(delimiter) for line in lines] for delimiter in _DELIMITERS if delimiter in sample
    }
    split_counts = {delimiter: sum(len(row) > 1 for row in rows) for delimiter, rows in rows_by_delimiter.items()}
    candidates = [delimiter for delimiter, count in split_counts.items() if 2 * count > max(split_counts.values())]
    return (
        max(candidates, key=lambda delimiter: _score_rows(rows_by_delimiter[delimiter]))
        if candidates[1:]
        else [*candidates, ","][0]
    )


def collapse_whitespace(block: bytes) -> bytes:
    """Return the lines of `block` trimmed, with one space between cells. Quoted cells are unchanged."""
    text = pl.Series([block[:-1].decode()])
    if not text.str.contains(r"(?m)  |\t|^ | $").item():
        return block
    lines = text.str.split("\n").explode()
    return (lines.str.extract_all(_WHITESPACE_DELIMITED_CELL).list.join(" ").str.join("\n").item() + "\n").encode()


def _score_rows(rows: list[list[str]]) -> tuple[float, ...]:
    """Return a sort key, higher for a better delimiter, for the `rows` that a candidate delimiter produces.

    The correct delimiter splits the header like the data, so its run of equal row lengths starts earliest. Ties are
    broken by the consistency of row lengths, then by the fraction of cells that are numbers or dates.
    """
    lengths = [len(row) for row in rows]
    modal_length, modal_count = Counter(length for length in lengths if length > 1).most_common(1)[0]
    run = [modal_length] * min(3, modal_count)
    start = next((index for index in range(len(rows)) if lengths[index : index + len(run)] == run), len(rows))
    cells = [cell.strip().replace("\t", "|") for row in rows for cell in row]
    return -start, modal_count - lengths.count(1), sum(map(is_number_or_date, cells)) / len(cells)


def _is_whitespace_delimited(head: str) -> bool:
    """Return whether `head` has whitespace-separated columns, rather than one column of values with spaces."""
    lines = [line for line in map(str.strip, head.splitlines()) if line and not line.startswith(("#", "%"))]
    if not lines or len(lines[len(lines) // 2].split()) == 1:
        return False
    rows = [re.findall(_WHITESPACE_DELIMITED_CELL, line) for line in lines]
    modal_length, modal_count = Counter(map(len, rows)).most_common(1)[0]
    line, row = next((line, row) for line, row in zip(lines[::-1], rows[::-1], strict=True) if len(row) == modal_length)
    words = [cell for cell in row if not _NUMBER.fullmatch(cell)]
    if (
        modal_length < 2
        or 3 * modal_count < 2 * len(rows)
        or any(re.fullmatch(r'[^"]*[,;|].*', word) for word in words)
    ):
        return False
    if "\t" in line:  # Tab is the delimiter, unless spaces or extra tabs align the numbers.
        has_uneven_tabs = modal_count == len(rows) and len({other_line.count("\t") for other_line in lines}) > 1
        return bool(_ALIGNED_NUMBERS.search(line)) or (has_uneven_tabs and not words)
    # Numbers, quoted cells and alignment are evidence of columns. More is needed if the first line's length differs.
    has_matching_header = len(rows[0]) == modal_length
    evidence_count = (
        modal_length
        - len(words)
        + any(word.startswith('"') for word in words)
        + ("  " in line and len(words) < modal_length)
    )
    # A number with a constant unit, such as 120 sqm.
    has_unit = (
        evidence_count == 1
        and len(words) < modal_length
        and all(set(words) <= set(other_row) for other_row in rows[1:])
    )
    is_one_value = has_unit or (
        modal_length <= 5 and _VALUE_WITH_SPACES.fullmatch(line) and (words or len(rows[0]) == 1)
    )
    return not is_one_value and evidence_count >= (1 if has_matching_header else 3)

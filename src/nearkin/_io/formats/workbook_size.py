"""Size checks on an .xlsx file, made before calamine loads a sheet.

calamine allocates every cell up to the furthest value, and copies a shared string for each cell that refers to it.
"""

import re
import zipfile
from xml.etree import ElementTree

import numpy as np

from nearkin._errors import NearkinError
from nearkin._io import limits
from nearkin._io.file_options import format_column_letters, parse_column_letters

_MIN_CELL_BYTES = 15  # <c><v>1</v></c>
_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"')
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,7})"[^<>]*(?<!/)>\s*<(?!/)')
_STRING_REFERENCE = re.compile(rb't="s"[^<>]*>\s*<(?:\w+:)?v>(\d{1,9})<')


def check_archive_size(archive: zipfile.ZipFile, file_name: str, added_bytes: int = 0) -> None:
    """Raise `NearkinError` if the decompressed size plus `added_bytes` exceeds the size or compression limit."""
    compressed_bytes = sum(entry.compress_size for entry in archive.infolist())
    decompressed_bytes = sum(entry.file_size for entry in archive.infolist()) + added_bytes
    if decompressed_bytes > limits.MAX_WORKBOOK_BYTES or limits.is_decompression_bomb(
        compressed_bytes, decompressed_bytes
    ):
        raise NearkinError(
            f"{file_name} unpacks to {decompressed_bytes:,} bytes, which is past the limit. Save it as CSV."
        )


def check_sheet_size(archive: zipfile.ZipFile, file_name: str, sheet_name: str, has_row_limit: bool) -> None:
    """Raise `NearkinError` if loading the sheet would expand too many shared strings or allocate too many cells.

    `has_row_limit` waives the sparsity limit, because the rows below the table never become Python objects.
    """
    if not (path := _find_sheet_path(archive, sheet_name)):
        return
    check_archive_size(archive, file_name, _count_shared_bytes(archive, path))
    with archive.open(path) as sheet:
        dimension = _DIMENSION.search(sheet.read(4096))
    max_cells = archive.getinfo(path).file_size / _MIN_CELL_BYTES
    if dimension and (parse_column_letters(dimension[1].decode()) + 1) * int(dimension[2]) < max_cells:
        return
    # The declared dimension includes empty formatted cells, so find the extent of the actual values.
    column_letters, row_numbers = zip(
        ("A", 1), *((text.decode(), int(row)) for text, row in _FILLED_CELL.findall(archive.read(path))), strict=True
    )
    last_column, last_row = max(map(parse_column_letters, set(column_letters))), max(row_numbers)
    sparse_limit = max(limits.MAX_SPARSE_CELLS, limits.MAX_SPARSITY * len(row_numbers))
    limit = limits.MAX_CELLS if has_row_limit else min(limits.MAX_CELLS, sparse_limit)
    if (last_column + 1) * last_row > limit:
        raise NearkinError(
            f"Sheet {sheet_name!r} of {file_name} has values as far as column {format_column_letters(last_column)} "
            f"and row {last_row}, which is past the limit of {limit:,} cells. "
            "Delete the stray values, or save it as CSV."
        )


def _find_sheet_path(archive: zipfile.ZipFile, sheet_name: str) -> str | None:
    """Return the archive path of the sheet's XML, or None if it is not found or the archive is not .xlsx."""
    if "xl/workbook.xml" not in archive.namelist():  # A binary or an OpenDocument workbook.
        return None
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = next((sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name), {})
    identifiers = [value for key, value in attributes.items() if key.endswith("}id")]
    for relation in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels")):
        if relation.get("Id") in identifiers:
            return "xl/" + relation.get("Target", "").removeprefix("/").removeprefix("xl/")
    return None


def _count_shared_bytes(archive: zipfile.ZipFile, path: str) -> int:
    """Return the bytes of the shared strings that the sheet at `path` uses, counted once per reference.

    Return 0 if all the workbook's shared strings are short.
    """
    if "xl/sharedStrings.xml" not in archive.namelist():
        return 0
    string_sizes = np.array(list(map(len, re.split(rb"<(?:\w+:)?si\b", archive.read("xl/sharedStrings.xml"))[1:])))
    if string_sizes.max(initial=0) < 10 * _MIN_CELL_BYTES:
        return 0
    return int(
        string_sizes.take(np.array(_STRING_REFERENCE.findall(archive.read(path))).astype(np.intp), mode="clip").sum()
    )

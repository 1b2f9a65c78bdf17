"""Size limits for input files. Each is well above what real tables need."""

from nearkin._errors import NearkinError

MAX_COLUMNS = 25_000  # A table of human genes has about 20,500.
MAX_CELL_CHARACTERS = 131_072  # The csv module's own limit.
MAX_LINE_BYTES = 16 << 20
MAX_CELLS = 100_000_000  # For sheets, ARFF and JSON lines, where empty cells need not take space in the file.
# A sheet of more than MAX_SPARSE_CELLS cells must have a value in at least one of every MAX_SPARSITY.
MAX_SPARSE_CELLS, MAX_SPARSITY = 200_000, 100
MAX_WORKBOOK_BYTES = 2 << 30  # Decompressed size.
MAX_PARQUET_CELLS = 4_000_000_000  # For a dataset that is read as a single table.

# The compression ratio is limited only above MAX_UNCHECKED_BYTES of decompressed data. Real tables reach about 50.
MAX_UNCHECKED_BYTES = 32 << 20
MAX_COMPRESSION_RATIO = 250


def is_decompression_bomb(compressed_bytes: int, decompressed_bytes: int) -> bool:
    """Return whether `decompressed_bytes` exceeds both `MAX_UNCHECKED_BYTES` and the allowed compression ratio."""
    return decompressed_bytes > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes)


def check_shape(file_name: str, row_count: int, column_count: int, max_cells: float = MAX_CELLS) -> None:
    """Raise `NearkinError` if the table has more than `MAX_COLUMNS` columns or more than `max_cells` cells."""
    if column_count > MAX_COLUMNS:
        raise NearkinError(f"{file_name} has {column_count:,} columns, which is past the limit of {MAX_COLUMNS:,}.")
    if row_count * column_count > max_cells:
        raise NearkinError(f"{file_name} has over {max_cells:,} cells, which is the limit for its format.")

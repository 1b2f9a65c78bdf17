"""Reader for a Parquet file or a directory of them, optionally with Hive partitions such as `city=Leeds`."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from nearkin._errors import NearkinError
from nearkin._io import limits
from nearkin._io.file_table import FileTable
from nearkin._table.table import ParseOptions

_CHUNK_CELLS = 2_000_000
_SUFFIXES = (".parquet", ".parq", ".pq")
_HIVE_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# A page header starts with three integers in Thrift's compact encoding. A fourth integer is the checksum.
_PAGE_WITH_CHECKSUM = re.compile(rb"PAR1(\x15[\x80-\xff]{0,4}[\x00-\x7f]){4}")


@dataclass(frozen=True)
class ParquetPart:
    """The metadata of one Parquet file, whose rows have not been read."""

    source: str | bytes  # The file's path, or its contents if it was read from a pipe.
    file_name: str
    # Column name -> value, from the partition directories. The values are text, and are parsed like CSV cells.
    partition_values: dict[str, str | None]
    schema: pl.Schema
    row_count: int
    has_checksums: bool

    @staticmethod
    def from_source(source: str | bytes, file_name: str, directories: Sequence[str] = ()) -> "ParquetPart":
        """Read the metadata of `source`. Each of `directories` of the form `key=value` adds a partition column."""
        with (
            _translate_errors(file_name),
            open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file,
        ):
            has_checksums = _PAGE_WITH_CHECKSUM.match(file.read(32)) is not None
            scan = _scan_parquet(source)
            schema, row_count = scan.collect_schema(), scan.select(pl.len()).collect().item()
        pairs = [list(map(unquote, directory.split("=", 1))) for directory in directories if "=" in directory]
        partition_values = {
            key: None if value == _HIVE_NULL_PARTITION else value for key, value in pairs if key not in schema
        }
        return ParquetPart(
            source,
            file_name,
            partition_values,
            schema=pl.Schema({**schema, **dict.fromkeys(partition_values, pl.String())}),
            row_count=row_count,
            has_checksums=has_checksums,
        )


@dataclass(frozen=True)
class ParquetSpan:
    """The rows `start:stop` of one Parquet file."""

    part: ParquetPart
    start: int
    stop: int

    def read_frame(self, schema: pl.Schema) -> pl.DataFrame:
        """Read the span's rows, with partition columns, ordered and cast to `schema`. Verify checksums if possible."""
        with _translate_errors(self.part.file_name):
            if self.part.has_checksums and find_spec("pyarrow"):
                self._verify_checksums()
            frame = _scan_parquet(self.part.source)[self.start : self.stop].collect()
            columns = {column.name: column for column in frame}
            for key, value in self.part.partition_values.items():
                columns[key] = pl.repeat(value, frame.height, dtype=pl.String, eager=True)
            return pl.DataFrame({name: columns[name].cast(dtype) for name, dtype in schema.items()})

    def _verify_checksums(self) -> None:
        """Verify page checksums with pyarrow, since Polars ignores them, for the row groups that start in this span."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        source = self.part.source
        try:
            with pq.ParquetFile(
                source if isinstance(source, str) else io.BytesIO(source), page_checksum_verification=True
            ) as file:
                group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
                group_starts = list(accumulate(group_sizes, initial=0))[:-1]
                group_indices = [group for group, start in enumerate(group_starts) if self.start <= start < self.stop]
                for _ in file.iter_batches(row_groups=group_indices, use_threads=False) if group_indices else ():
                    pass
        except (OSError, pa.ArrowInvalid) as error:
            raise NearkinError(
                f"{self.part.file_name} is damaged: {_get_first_line(error)}. Get a new copy of it."
            ) from error


class ParquetDataset:
    """The Parquet files of one table, in row order, with their common schema."""

    def __init__(self, source: str | os.PathLike[str] | bytes, file_name: str) -> None:
        if isinstance(source, bytes):
            parts = [ParquetPart.from_source(source, file_name)]
        elif os.path.isdir(source):
            parts = [
                ParquetPart.from_source(
                    os.path.abspath(Path(source, file)), os.path.join(file_name, file), file.parent.parts
                )
                for file in _list_parquet_files(source)
            ]
        else:
            parts = [ParquetPart.from_source(os.path.abspath(source), file_name)]
        self.parts = [part for part in parts if part.row_count] or parts[:1]
        self.row_count = sum(part.row_count for part in self.parts)
        self.schema = _compute_common_schema(self.parts, file_name)
        self.notes: list[str] = []
        if any(part.has_checksums for part in self.parts) and not find_spec("pyarrow"):
            self.notes.append(f"{file_name} has checksums. To have them verified, install pyarrow.")

    def get_spans(self, start: int, stop: int) -> list[ParquetSpan]:
        """Return the per-file spans that cover the dataset's rows `start:stop`."""
        row_offsets = accumulate((part.row_count for part in self.parts), initial=0)
        return [
            ParquetSpan(part, max(0, start - offset), min(part.row_count, stop - offset))
            for part, offset in zip(self.parts, row_offsets, strict=False)
            if max(start, offset) < min(stop, offset + part.row_count)
        ]


def read_parquet(
    source: str | os.PathLike[str] | bytes, file_name: str, parse_options: ParseOptions, as_single_table: bool
) -> Iterator[FileTable]:
    """Yield the dataset as one table if `as_single_table`, otherwise as chunks of bounded size.

    `source` is a file path, a directory path, or a file's contents.
    """
    dataset = ParquetDataset(source, file_name)
    column_count = len(dataset.schema)
    limits.check_shape(file_name, dataset.row_count if as_single_table else 0, column_count, limits.MAX_PARQUET_CELLS)
    chunk_rows = max(1, dataset.row_count) if as_single_table else max(1000, _CHUNK_CELLS // max(column_count, 10))
    format_decisions: dict[tuple[str, str], object] = {}
    for start in range(0, max(1, dataset.row_count), chunk_rows):
        table = FileTable.from_frame(
            read_spans(dataset.get_spans(start, start + chunk_rows), dataset.schema),
            file_name=file_name,
            parse_options=parse_options,
        )
        yield replace(
            table,
            row_offset=start,
            notes=dataset.notes,
            format_decisions=format_decisions,
            dialect={"format": "parquet"},
        )


def read_spans(spans: Sequence[ParquetSpan], schema: pl.Schema) -> pl.DataFrame:
    """Read and concatenate `spans` into one frame with `schema`, which is empty if there are no spans."""
    return pl.concat([span.read_frame(schema) for span in spans]) if spans else pl.DataFrame(schema=schema)


def build_column_mismatch_error(
    partition_name: str, names: Sequence[object], expected: Sequence[object]
) -> NearkinError:
    """Return an error that lists the columns by which a partition's `names` differ from `expected`."""
    missing_names = [name for name in expected if name not in names]
    extra_names = [name for name in names if name not in expected]
    differences = [
        f"{verb} {', '.join(map(repr, column_names[:8]))}"
        for verb, column_names in (("lacks", missing_names), ("adds", extra_names))
        if column_names
    ]
    return NearkinError(
        f"The table's partitions disagree in their columns: {partition_name} {' and '.join(differences)}."
    )


def _list_parquet_files(directory: str | os.PathLike[str]) -> list[Path]:
    """Return the Parquet files under `directory` as relative paths in natural order (part-2 before part-10).

    Names that start with "." or "_" are skipped, except for partition directories such as `_key=1`. Raise
    `NearkinError` if there are no files.
    """
    files = []
    for root, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if name[0] not in "._" or (name[0] == "_" and "=" in name)]
        parquet_names = [name for name in names if name[0] not in "._" and name.lower().endswith(_SUFFIXES)]
        files += [Path(root, name).relative_to(directory) for name in parquet_names]
    if not files:
        raise NearkinError(f"{os.fspath(directory)} is a folder with no Parquet files in it. Name a file.")
    return sorted(files, key=lambda file: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), file.as_posix()))


def _compute_common_schema(parts: list[ParquetPart], file_name: str) -> pl.Schema:
    """Return a schema with each column's supertype over all `parts`, such as float for integers and floats.

    Raise `NearkinError` if the parts have different columns or incompatible types.
    """
    first_schema = parts[0].schema
    schemas = [first_schema]
    for part in parts[1:]:
        if set(part.schema) != set(first_schema):
            raise build_column_mismatch_error(part.file_name, part.schema.names(), first_schema.names())
        if (schema := pl.Schema({column: part.schema[column] for column in first_schema})) not in schemas:
            schemas.append(schema)
    try:
        return pl.concat([pl.DataFrame(schema=schema) for schema in schemas], how="vertical_relaxed").schema
    except pl.exceptions.PolarsError as error:
        raise NearkinError(
            f"The files of {file_name} disagree in their columns' types: {_get_first_line(error)}"
        ) from error


def _scan_parquet(source: str | bytes) -> pl.LazyFrame:
    """Return a lazy frame for one file, without glob expansion or Hive partitioning."""
    # Polars' Hive partitioning would also use directories above the dataset, and drop the zero of zip=01067.
    return pl.scan_parquet(source, glob=False, hive_partitioning=False)


@contextmanager
def _translate_errors(file_name: str) -> Iterator[None]:
    """Convert Polars exceptions raised while reading `file_name` to `NearkinError`."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise NearkinError(f"Cannot read {file_name} as Parquet: {_get_first_line(error)}") from error


def _get_first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]

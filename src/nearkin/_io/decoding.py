"""Decompression and decoding of a byte stream into UTF-8 blocks of complete, LF-terminated lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from threading import Thread
from typing import BinaryIO

import numpy as np

from nearkin._errors import AdvicePart, Message, NearkinError, format_option
from nearkin._io import limits

BLOCK_BYTES = 4 << 20
_ENCODING_ADVICE = AdvicePart(
    " Give its encoding: try ",
    format_option("encoding", "cp1252"),
    " for Excel on Western Windows, or ",
    format_option("encoding", "utf-16"),
    " for its Unicode text (utf-16-le if it has no byte-order mark).",
)


class TextBlockReader:
    """An iterable of UTF-8 blocks of about `BLOCK_BYTES`, read from a stream that may be gzip-compressed.

    Every line of a block ends in LF. Iteration raises `NearkinError` for invalid text or an exceeded size limit.
    """

    def __init__(self, stream: BinaryIO, file_name: str, encoding: str) -> None:
        self.stream, self.file_name, self.encoding = stream, file_name, encoding
        self.line_count = 0  # Lines yielded so far.
        self._is_exhausted = False

    def __iter__(self) -> Iterator[bytes]:
        remainder = b""
        for block in self._decode_blocks():
            data = remainder + block
            if b"\0" in data:
                problem = f"the file has a NUL byte, so it is not {self.encoding.upper()} text."
                raise self._build_error(data, data.index(b"\0"), problem, _ENCODING_ADVICE)
            end = len(data) if data.endswith(b"\n") else _find_last_line_end(data)
            if len(remainder := data[end:]) > limits.MAX_LINE_BYTES:
                raise self._build_error(data, end, f"a line is past the limit of {limits.MAX_LINE_BYTES:,} bytes.")
            if self._is_exhausted and remainder:
                data, end, remainder = data + b"\n", len(data) + 1, b""
            if end:
                lines = _normalize_line_endings(data[:end])
                self.line_count += count_byte(lines, b"\n")
                yield lines

    def _read_blocks(self) -> Iterator[bytes]:
        """Yield undecoded blocks, decompressing gzip input. Set `_is_exhausted` before yielding the last one."""
        counting_stream = _CountingStream(self.stream)
        source: io.BufferedIOBase = io.BufferedReader(counting_stream)
        if source.peek(2)[:2] == b"\x1f\x8b":  # type: ignore[attr-defined]
            source = gzip.GzipFile(fileobj=source)
        decompressed_bytes = 0
        try:
            while block := source.read(BLOCK_BYTES):
                block += source.readline(limits.MAX_LINE_BYTES)  # Avoid splitting a UTF-8 character.
                decompressed_bytes += len(block)
                self._is_exhausted = not source.peek(1)  # type: ignore[attr-defined]
                if limits.is_decompression_bomb(counting_stream.byte_count, decompressed_bytes):
                    raise NearkinError(
                        f"{self.file_name} unpacks to over {limits.MAX_COMPRESSION_RATIO} times its size, "
                        "which is the limit. If it is a real table, unpack it first."
                    )
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise NearkinError(f"{self.file_name} is a damaged or incomplete gzip file.") from error

    def _decode_blocks(self) -> Iterator[bytes]:
        """Yield blocks validated as `encoding` and transcoded to UTF-8, without a byte-order mark."""
        decoder = codecs.getincrementaldecoder(self.encoding)()
        for block in self._read_blocks():
            try:
                if self.encoding != "utf-8":
                    block = decoder.decode(block, final=self._is_exhausted).encode()
                elif decoder.getstate()[0] or not block.isascii():  # ASCII is valid, unless a character is incomplete.
                    decoder.decode(block, final=self._is_exhausted)
            except UnicodeError as error:
                valid_prefix = (
                    block[: getattr(error, "start", 0)].decode(self.encoding, "ignore").encode(errors="ignore")
                )
                problem = f"the file is not {self.encoding.upper()} text."
                raise self._build_error(valid_prefix, len(valid_prefix), problem, _ENCODING_ADVICE) from error
            yield block.removeprefix(codecs.BOM_UTF8)

    def _build_error(self, block: bytes, offset: int, *problem: str) -> NearkinError:
        """Return an error that names the line containing byte `offset` of `block`, which is not yet counted."""
        line_number = self.line_count + 1 + _normalize_line_endings(block[:offset]).count(b"\n")
        return build_line_error(self.file_name, line_number, *problem)


def build_line_error(file_name: str, line_number: int, *problem: str) -> NearkinError:
    """Return an error that joins the `problem` parts after the file name and the 1-based `line_number`."""
    return NearkinError(Message(f"{file_name}, line {line_number}: ", *problem))


def prefetch_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield `blocks`, reading the next one in a background thread while the caller processes the current one."""
    results: list[bytes | Exception] = []

    def fetch_block() -> None:
        try:
            results.append(next(blocks, b""))
        except Exception as error:
            results.append(error)

    fetch_block()
    while block := results.pop():
        if isinstance(block, Exception):
            raise block
        (thread := Thread(target=fetch_block)).start()
        try:
            yield block
        finally:
            thread.join()


def count_byte(data: bytes, byte: bytes) -> int:
    """Return `data.count(byte)` for a single byte, several times faster than `bytes.count`."""
    return _count_equal(np.frombuffer(data, np.uint8), ord(byte))


def count_byte_pair(data: bytes, pair: bytes) -> int:
    """Return `data.count(pair)` for two different bytes, several times faster than `bytes.count`."""
    views = (np.frombuffer(data, "<u2", (len(data) - offset) // 2, offset) for offset in range(min(2, len(data))))
    return sum(_count_equal(view, int.from_bytes(pair, "little")) for view in views)


def _count_equal(array: np.ndarray, value: int) -> int:
    """Count the elements of the 1-D `array` that equal `value`, a slice at a time."""
    step = 1 << 19  # Elements per step, so that the temporary mask fits in the CPU cache.
    return sum(int(np.count_nonzero(array[start : start + step] == value)) for start in range(0, len(array), step))


def _find_last_line_end(data: bytes) -> int:
    """Return the offset just past the last complete line ending in `data`, or 0 if there is none."""
    search_end = len(data.rstrip(b"\r"))  # A trailing CR may be the first half of a CRLF.
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, search_end)) + 1


def _normalize_line_endings(data: bytes) -> bytes:
    """Return `data` with each CRLF, CR and CR CR LF replaced by LF.

    Python's `csv` module writes CR CR LF on Windows if the file was opened without `newline=""`.
    """
    if b"\r" not in data:
        return data
    if len(lines := data.replace(b"\r", b"")) == len(data) - count_byte_pair(data, b"\r\n"):
        return lines  # Fast path: every CR is part of a CRLF.
    return data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")


class _CountingStream(io.RawIOBase):
    """A stream wrapper that counts the bytes read. It works on pipes, which have no `tell`."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.byte_count = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = self.stream.readinto(buffer)  # type: ignore[attr-defined]
        self.byte_count += count
        return count

"""Rejection of files that are not tables, with an error that says what they are."""

import re
from collections import Counter

from nearkin._errors import AdvicePart, Message, NearkinError, format_option
from nearkin._io.file_options import FileOptions

SIGNATURE_BYTES = 64
_SAMPLE_BYTES = 32 << 10
_BINARY_SIGNATURES = {  # Description -> regular expression for the file's magic bytes.
    "a picture": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM....\0\0\0\0|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|avif|mif1)",
    "a PDF document": rb"%PDF-\d",
    "an RTF document": rb"\{\\rtf",
    "a sound file": rb"RIFF....WAVE|ID3[\2-\4]\0|\xff[\xfb\xf3\xf2]|OggS\0|fLaC|FORM....AIF|....ftypM4A",
    "a video": rb"\0...ftyp|RIFF....AVI |\x1aE\xdf\xa3",
}
_MARKUP_SIGNATURES = {  # A delimiter after a tag on the first line shows that the markup is only a cell.
    "a web page": r"<!--|<!doctype html|<(html|head|meta|body|table)\b(?!.*>[,;|\t]\S)",
    "an XML document": r"<\?xml|<svg\b(?!.*>[,;|\t]\S)",
}
# A quoted cell, or a delimiter that is neither punctuation nor a thousands separator.
_TABLE_SYNTAX = re.compile(r'^"|[\t|]|[,;](?! |$|(?<=\d,)\d{3})')
_SENTENCE = re.compile(r"( \S+){2} [^\W\d]+[.!?]( |$)")  # at least four words


def reject_binary_file(first_bytes: bytes, file_name: str) -> None:
    """Raise `NearkinError` if `first_bytes` start with the signature of a format that holds no table."""
    for description, signature in _BINARY_SIGNATURES.items():
        if re.match(signature, first_bytes, re.DOTALL):
            raise _build_error(file_name, description)


def reject_text_document(first_block: bytes, file_name: str, options: FileOptions) -> None:
    """Raise `NearkinError` if the UTF-8 `first_block` is markup or prose, unless `options` describe a table in it."""
    if options.delimiter is not None or options.header is not None or options.has_explicit_start:
        return
    text = first_block[:_SAMPLE_BYTES].decode(errors="ignore").strip()
    for description, signature in _MARKUP_SIGNATURES.items():
        if re.match(signature, text, re.IGNORECASE):
            raise _build_error(file_name, description)
    if _is_prose([line for line in map(str.strip, text.split("\n")) if line and line[0] not in "#%"]):
        advice = AdvicePart(" If each line is one cell of a column, give ", format_option("delimiter", "tab"), ".")
        raise _build_error(file_name, "a letter or other prose", advice)


def _is_prose(lines: list[str]) -> bool:
    """Return whether `lines` are sentences whose commas do not form columns, or open with a salutation.

    `lines` has no blank line or comment. Any other text is indistinguishable from a table with one column.
    """
    if not lines or any(map(_TABLE_SYNTAX.search, lines)):
        return False
    if lines[0].startswith("Dear "):
        return True
    separator_count, line_count = Counter(line.count(", ") + line.count("; ") for line in lines).most_common(1)[0]
    has_columns = separator_count > 0 and 3 * line_count > 2 * len(lines)
    is_numeric = 2 * sum(any(map(str.isdigit, line)) for line in lines) > len(lines)
    has_uneven_commas = len({line.count(",") for line in lines}) > 1
    return has_uneven_commas and not has_columns and not is_numeric and any(map(_SENTENCE.search, lines))


def _build_error(file_name: str, description: str, advice: str = "") -> NearkinError:
    formats = "CSV, Excel, Parquet, ARFF or JSON lines"
    return NearkinError(Message(f"{file_name} is {description}, not a table. Give a {formats} file.", advice))

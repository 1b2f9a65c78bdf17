"""A file that is not a table is rejected by name, and a table that resembles such a file is still read."""

import csv
import gzip
import io

import numpy as np
import pytest

from nearkin import NearkinError, read_table

HTML = "<html>\n<head><title>Sales</title></head>\n<body>\n<p>Hello</p>\n</body>\n</html>\n"
LETTER = "Hi Sam,\n\nThank you for your letter. I hope that you are well.\nWe will visit in May.\n\nYours,\nAlex\n"
SENTENCES = ["It broke after a week.", "Good, but it was not cheap.", "I would buy it again, and again!", "<p>Fine</p>"]


def read_content(directory, content, **options):
    (path := directory / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, **options)


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0", "a picture"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "a picture"),
        (b"%PDF-1.4\n1 0 obj\n", "a PDF document"),
        (b"RIFF\x24\x08\0\0WAVEfmt ", "a sound file"),
        ("{\\rtf1\\ansi\nHello\\par\n}\n", "an RTF document"),
        ("<!DOCTYPE html>\n<p>a,b</p>", "a web page"),
        ("\n" * 80 + HTML, "a web page"),
        ("<!-- saved from url=(0021)https://example.test/ -->\n" + HTML, "a web page"),
        (gzip.compress(HTML.encode(), mtime=0), "a web page"),
        ('<table border="1">\n<tr><td><b>a</b>, b</td></tr>\n</table>\n', "a web page"),
        ('<?xml version="1.0"?>\n<sales>\n<sale/>\n</sales>\n', "an XML document"),
        (LETTER, "a letter or other prose"),
        ("Dear Sir\nI am writing about the house.\nRegards\nBob\n", "a letter or other prose"),
        (
            "12 Elm St\nDavis, CA\n\nMs. Lee:\nIt is worth $310,000 to a buyer.\nAlex\n",
            "a letter or other prose",
        ),
        (
            "Bob,\nThanks for it, it was a big help.\nSee you soon, I hope.\nBest,\nAl\n",
            "a letter or other prose",
        ),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_non_table_file_error_names_the_file_type(tmp_path, content, description):
    for encoding in (None, "cp1252"):
        with pytest.raises(NearkinError, match=f"is {description}, not a table"):
            read_content(tmp_path, content, encoding=encoding)


def test_advice_of_the_prose_error_reads_each_line_as_a_cell(tmp_path):
    content = "\n".join(["review", *SENTENCES])
    with pytest.raises(NearkinError, match="delimiter='tab'"):
        read_content(tmp_path, content)
    assert read_content(tmp_path, content, delimiter="tab")["review"].to_list() == SENTENCES


@pytest.mark.parametrize("name", ["BMI", "ID3", "RIFF", "GIF", "<DATE>", "<head>", "Dear friend"])
def test_column_name_is_not_mistaken_for_a_file_signature(tmp_path, name):
    assert read_content(tmp_path, f"{name},b\n1,2\n").columns == [name, "b"]


@pytest.mark.filterwarnings("ignore::nearkin.NearkinWarning")
@pytest.mark.parametrize(
    ("content", "shape"),
    [
        ("name\nAnn\n\nBob\n", (3, 1)),
        ("What did you think of it?\nIt broke after a week.\n\nI would buy it again.\n", (3, 1)),
        ("page\n<html><body>a</body></html>\n<html><body>b</body></html>\n", (2, 1)),
        ("<html><body>a</body></html>,1\n<html><body>b</body></html>,0\n", (2, 2)),
        ("review, mood\nIt broke after a week., sad\nI would buy it again., glad\n", (2, 2)),
        ("These are the reviews of May.\n\nreview, mood\n" + "It broke after a week., sad\n" * 3, (3, 2)),
        ("Sales, as the office keeps them.\n\nsqft price rooms\n1200 310 3\n900 250 2\n1500 400 4\n", (3, 3)),
        (
            "# The sales, as they were sent to us.\nsqft price rooms\n1200 310 3\n900 250 2\n",
            (2, 3),
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_table_that_resembles_a_document_is_read(tmp_path, content, shape):
    assert read_content(tmp_path, content).shape == shape


@pytest.mark.parametrize("seed", range(12))
def test_free_text_written_by_the_csv_module_is_read_back(tmp_path, seed):
    rng, column_count = np.random.default_rng(seed), 1 + seed % 2
    rows = rng.choice([*SENTENCES, "Dear Sam, it is lovely."], (rng.integers(2, 30), column_count)).tolist()
    csv.writer(text := io.StringIO()).writerows([["Your review", "Our reply"][:column_count], *rows])
    assert read_content(tmp_path, text.getvalue()).rows() == list(map(tuple, rows))

"""The commands in the docs run and print what the docs show, and the links resolve.

To write the commands' current output into the pages:  PYTHONPATH=tests python tests/test_docs.py
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
from command import run_cli
from data import EXAMPLES, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMAND_AND_OUTPUT = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
NUMBER = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.(\d+))?")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def parametrize_pages(language):
    pages = [page for page in PAGES if find_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    return tmp_path


def capture_output(command):
    program, *arguments = shlex.split(command.replace("\\\n", ""))
    if program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
        return ""
    outcome = run_cli(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome.err + outcome.out


def assert_output_close(actual, expected):
    """Require the same words, and numbers that agree to 1% or to one unit of the last printed digit.

    A learned model is fitted partly in float32, so its last digits depend on the processor.
    """
    actual_words, expected_words = (re.sub("-{3,}", "", NUMBER.sub("#", text)).split() for text in (actual, expected))
    assert actual_words == expected_words, actual
    for pair in zip(NUMBER.finditer(actual), NUMBER.finditer(expected), strict=True):
        actual_value, expected_value = (float(match[0].replace(",", "")) for match in pair)
        last_digit = 10.0 ** -len(pair[1][1] or "")
        assert abs(actual_value - expected_value) <= max(0.01 * abs(expected_value), 1.01 * last_digit), actual


@pytest.mark.parametrize("actual", ["Error 1,300 on 90% of rows", "Error 1,200 on 80% of rows", "Error 1,200 on rows"])
def test_output_comparison_rejects_a_changed_number_or_word(actual):
    expected = "Error 1,200 on 90% of rows"
    assert_output_close("Error  1,205 on 90% of rows", expected)
    with pytest.raises(AssertionError):
        assert_output_close(actual, expected)


@parametrize_pages("console")
def test_commands_print_the_documented_output(page, working_directory):
    is_learned = False
    for command, expected in COMMAND_AND_OUTPUT.findall("".join(find_code_blocks(page, "console"))):
        actual = capture_output(command)
        is_learned |= bool(re.search("learned model|comparables model", actual.lower()))
        if expected and is_learned:
            assert_output_close(actual, expected)
        elif expected:
            assert actual == expected


@parametrize_pages("python")
def test_python_examples_run(page, working_directory):
    exec("\n".join(find_code_blocks(page, "python")), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def refresh_page(page):
    """Replace each command's output in `page`. A command that is shown without output stays so."""

    def run_step(match):
        output = capture_output(match[1])
        return f"$ {match[1]}\n{output if match[2] else ''}"

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        Path("examples").symlink_to(EXAMPLES)
        console_block = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
        page.write_text(console_block.sub(lambda block: COMMAND_AND_OUTPUT.sub(run_step, block[0]), page.read_text()))


if __name__ == "__main__":
    os.environ["COLUMNS"] = "80"
    for page in [Path(name).absolute() for name in sys.argv[1:]] or PAGES:
        refresh_page(page)

from rich.cells import cell_len

from nearkin._text.aligned_table import format_text_table


def test_columns_are_aligned():
    lines = format_text_table(
        ["name", "n"], [["東京", 5], ["a", 120]], 80, right_aligned=[1], underline_header=True
    ).splitlines()
    assert lines == ["name    n", "---------", "東京    5", "a     120"]


def test_markup_is_literal_and_control_characters_are_escaped():
    assert format_text_table(["a"], [["[red]x[/] :smile: \x1b[2J\n"]], 80) == "a\n[red]x[/] :smile: \\x1b[2J\\n"


def test_only_the_widest_column_is_truncated():
    _, line = format_text_table(
        ["words", "amount"], [["many words " * 20, "1,234,567"]], 40, right_aligned=[1]
    ).splitlines()
    assert cell_len(line) == 40
    assert line.endswith("… 1,234,567")


def test_columns_overflow_the_width_instead_of_being_dropped():
    assert format_text_table(["12345678"] * 12, [], 40).split() == ["12345678"] * 12

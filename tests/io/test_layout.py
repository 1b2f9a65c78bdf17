"""Layout detection in text files: the table's first and last lines, and its total rows."""

import random

import numpy as np
import polars as pl
import pytest

from nearkin import NearkinError, NearkinWarning, read_table
from nearkin._io import decoding
from nearkin._io.file_options import FileOptions
from nearkin._io.read import open_chunks, open_table

NAMES = [
    first + last for first in ("Al", "Ber", "Cor", "Dun", "El", "Fen") for last in ("ton", "ley", "ham", "by", "on")
]
FIRMS = ["firm,staff,sales"] + [
    f"{name},{3 + 7 * index % 23},{100 + 37.25 * index}" for index, name in enumerate(NAMES)
]
STAFF, SALES = (sum(float(line.split(",")[index]) for line in FIRMS[1:]) for index in (1, 2))


@pytest.fixture
def write_file(tmp_path):
    def write_lines(lines):
        (tmp_path / "table.csv").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return tmp_path / "table.csv"

    return write_lines


@pytest.mark.parametrize(
    "footer",
    [
        *([f"{label},{STAFF},{SALES}"] for label in ("Yhteensä", "合計", "Итого", "All firms", "")),
        [f",,{SALES}"],
        [f"Razem,{STAFF / 30:.2f},{SALES}"],
        [f'Totaal,{STAFF},"${SALES:,.0f}"'],
        ["Total,,"],
        [f"Average,{STAFF / 30:.2f},{SALES / 30:.2f}", f"Toplam,{STAFF},{SALES}"],
        [f"Toplam,{STAFF},{SALES}", f"Ortalama,{STAFF / 30:.2f},{SALES / 30:.2f}", "Max,25,1180.25"],
        ["", f"Mittel,,{SALES / 30}"],
        [f"Totale,{STAFF},{SALES}", "", "Fonte: Istat,,"],
        ["Source: an office,,", "* provisional,,"],
        ["These figures were rounded by the office,,"],
        ["Printed:,2024-01-05,"],
        ["", "Source:,an office,"],
    ],
    ids=str,
)
def test_footer_totals_and_notes_are_skipped(write_file, footer):
    table = open_table(write_file(FIRMS + footer))
    assert table.display_frame["firm"].to_list() == NAMES
    assert table.dialect["skipped_lines"] == [32 + index for index, line in enumerate(footer) if line]


@pytest.mark.parametrize(
    "lines",
    [
        ["name,a,b", "Ann,10,1", "Bob,20,2", "Cy,30,3"],
        ["name,a,b", "Ann,10,1", "Bob,20,2", ",30,3"],
        ["name,a,b", "Ann,123,7", "Bob,456,9", "Cy,579,16", *FIRMS[1:]],
        ["x,y", "1,1", "1,1", *(f"{2**power},{power}" for power in range(1, 20))],
        [*FIRMS, f"{NAMES[3]},{STAFF},{SALES}"],
        ["shop,a", *(f"shop {index},{index}" for index in range(30)), "shop 30,435"],
        ["name,won,age", *(f"{name},{int(index in (4, 29))},{20 + index}" for index, name in enumerate(NAMES))],
        [*FIRMS, "Total Wine,12,340"],
        [*FIRMS, "Max,,340"],
        [*FIRMS, "Newby,,"],
        [*FIRMS, '"Two\nlines",1,2', "Newby,,"],
        [*FIRMS, "", "Newby,12,"],
        ["grade,b", "good,1", "poor,3", "average,2"],
        ["car,year", "Ford,2020", "Ford Focus,2020", "Kia,2021"],
        [*FIRMS[:9], "Rancho Santa Margarita East,,", *FIRMS[9:]],
        ["review,stars", "fine,3", *(f"{'very ' * count}good," for count in range(9)), "bad,1"],
        ["bytes", *(str(2**power) for power in range(20))],
        ["day,a", "2024-01-01,1001", "2024-01-02,2002", "2024-01-03,3004", "2024-01-04,6007"],
    ],
    ids=range(18),
)
def test_data_row_that_resembles_a_total_is_kept(write_file, lines):
    assert read_table(write_file(lines)).height == len(list(filter(None, lines))) - 1


@pytest.mark.parametrize("seed", range(3))
def test_no_row_of_a_random_table_is_detected_as_a_total(write_file, seed):
    """Small integers, few columns and many empty cells make coincidental sums most likely."""
    rng = random.Random(seed)
    for _ in range(25):
        low, high = rng.choice([(0, 1), (1, 5), (-3, 3), (0, 40), (-500, 500)])
        column_count, names = rng.randint(1, 4), rng.sample(NAMES, rng.choice([3, 5, 12, 30]))
        draw_cell = lambda: "" if rng.random() < 0.15 else rng.randint(low, high)  # noqa: B023, E731
        lines = [",".join(map(str, [name, *(draw_cell() for _ in range(column_count))])) for name in names]
        assert read_table(write_file([",".join("abcde"[: column_count + 1]), *lines]))["a"].to_list() == names


@pytest.mark.parametrize("label", ["{} Total", "{} 集計", "Mezisoučet", ""])
@pytest.mark.parametrize("sizes", [[4, 1, 7, 2], [600, 900, 800]], ids=["short", "long"])
def test_subtotals_are_skipped_with_and_without_chunking(write_file, label, sizes, monkeypatch):
    rng, lines, prices = np.random.default_rng(0), ["town,rooms,price"], []
    for town, size in zip(NAMES, sizes, strict=False):
        rooms, town_prices = rng.integers(1, 7, size), rng.integers(50_000, 400_000, size).tolist()
        lines += [f"{town},{count},{price}" for count, price in zip(rooms, town_prices, strict=True)]
        lines.append(f"{label.format(town)},{rooms.sum()},{sum(town_prices)}")
        prices += town_prices
    path = write_file([*lines, f"Celkem,,{sum(prices)}"])
    assert read_table(path)["price"].to_list() == prices
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 5000)
    assert pl.concat(chunk.display_frame for chunk in open_chunks(path))["price"].cast(int).to_list() == prices


@pytest.mark.parametrize("label", ["{} total", "Total {}", "Subtotal", "Zwischensumme"])
def test_labelled_subtotal_is_skipped_even_if_it_is_not_the_sum(write_file, label):
    lines = ["town,rooms,price"]
    for town in NAMES[:6]:
        lines += [*(f"{town},{index},{1000 + 37 * index}" for index in range(1, 5)), f"{label.format(town)},77,9100"]
    table = open_table(write_file(lines))
    assert table.display_frame["town"].to_list() == np.repeat(NAMES[:6], 4).tolist()
    assert table.dialect["skipped_lines"] == list(range(6, 32, 5))


def test_row_labelled_total_in_mid_table_is_ambiguous(write_file):
    path = write_file([*FIRMS[:9], "Total,12,340", *FIRMS[9:]])
    with pytest.raises(NearkinError, match=r"line 10: this may be a total.*delete the line.*A1:C32"):
        read_table(path)
    assert read_table(path, cells="A1:C32").height == 31


@pytest.mark.parametrize(
    "lines",
    [
        [*FIRMS[:9], "Total Wine,,340", *FIRMS[9:]],
        ["make,item,price", *(f"Acme,{name},{7 + len(name)}" for name in [*NAMES[:9], "Acme Total", *NAMES[9:]])],
        ["brand,price", *(f"{('Shell', 'Esso', 'Total')[index % 3]},1.{index * 7 % 90 + 10}" for index in range(90))],
        ["town,sex,rate", *(f"{town},{sex},4.{len(sex)}" for town in NAMES for sex in ("Male", "Female", "Total"))],
    ],
    ids=["name", "product", "brand", "category"],
)
def test_data_rows_with_a_total_word_are_kept(write_file, lines):
    assert read_table(write_file(lines)).height == len(lines) - 1


def test_total_of_a_long_table_with_decimal_commas_is_skipped(write_file):
    amounts = np.random.default_rng(0).integers(0, 500_000, 5000)
    formatted_amounts = [
        f"{cents / 100:,.2f}".translate(str.maketrans(",.", ".,")) for cents in [*amounts, amounts.sum()]
    ]
    names = [*np.resize(NAMES, 5000), "Insgesamt"]
    assert (
        read_table(write_file(["Ort;Betrag", *map(";".join, zip(names, formatted_amounts, strict=True))])).height
        == 5000
    )


def test_exact_sum_in_a_numeric_table_is_skipped_with_a_warning(write_file):
    with pytest.warns(NearkinWarning, match="line 32"):
        assert (
            read_table(write_file(["a,b", *(f"{index},{index * index}" for index in range(30)), "435,8555"])).height
            == 30
        )


def test_no_row_of_a_ledger_is_detected_as_a_total(write_file):
    """With amounts of both signs, a value can equal the running sum by chance."""
    amounts = [4001, -3500, 2222, -1000, 1723, 17, -40, *range(20)]
    assert (
        read_table(
            write_file(["payee,amount", *(f"{name},{value}" for name, value in zip(NAMES, amounts, strict=False))])
        ).height
        == 27
    )


def test_unlabelled_subtotals_of_rounded_values_are_skipped(write_file):
    groups = {"Alton": (12001, 23002, 5004), "Berley": (7005, 8003, 9001)}
    lines = [
        line for town, sizes in groups.items() for line in (*(f"{town},{size}" for size in sizes), f",{sum(sizes) + 1}")
    ]
    assert read_table(write_file(["town,sales", *lines])).height == 6


def test_total_above_the_data_rows_is_skipped(write_file):
    assert read_table(write_file([FIRMS[0], f"Nationwide,{STAFF},{SALES}", *FIRMS[1:]]))["firm"].to_list() == NAMES


@pytest.mark.parametrize(
    ("lines", "message", "cells", "shape"),
    [
        ([*FIRMS, "Total,12,340"], "line 32: this may be a total.*A1:C31.*A1:C32", "A1:C32", (31, 3)),
        ([*FIRMS, f"Zeta,9,{SALES}"], "line 32: this may be a total", "A1:C31", (30, 3)),
        (["a,b", *(f"{index},{index * index}" for index in range(30)), "0,8560"], "may be a total", "A1:B31", (30, 2)),
        (["side,a", "north,10", "south,20", "east,35", "west,40", "All,105"], "may be a total", "A1:B5", (4, 2)),
        ([*FIRMS, "", ",Tax rate,0.2"], "line 33: this may be a total", "A1:C31", (30, 3)),
        ([*FIRMS, "", "town,people,area", "a,1,2", "b,3,4"], "line 33: another table.*A1:C31", "A33:C", (2, 3)),
        (
            [
                f"{line},,{side_cells}"
                for line, side_cells in zip(FIRMS, ["code,rate", "a,1", "b,2", *[","] * 28], strict=True)
            ],
            "side by side.*cells='A1:C'",
            "e1:f3",
            (2, 2),
        ),
        (["Made by,Ann Lee,Sales", *FIRMS], "lines 1 and 2 .* skip=1", "A2", (30, 3)),
    ],
    ids=range(8),
)
def test_ambiguous_layout_is_rejected_unless_cells_is_given(write_file, lines, message, cells, shape):
    with pytest.raises(NearkinError, match=message):
        read_table(write_file(lines))
    assert read_table(write_file(lines), cells=cells).shape == shape


def test_skip_ignores_lines_without_parsing_them(write_file, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 700)
    table = open_table(write_file(['a "stray; quote'] * 300 + FIRMS), FileOptions(skip=300))
    assert (table.names, table.line_numbers[0], table.row_count) == (("firm", "staff", "sales"), 302, 30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": "F15:A5"}, "cells= cannot be"),
        ({"cells": "5"}, "cells= cannot be"),
        ({"skip": -1}, "skip= cannot be"),
        ({"skip": 1, "cells": "A2:C5"}, "Give one of them"),
        ({"skip": 99}, "empty after skip=99"),
        ({"cells": "H1:J9"}, "empty in cells='H1:J9'"),
        ({"missing": {"staf": 3}}, "missing=: .* Did you mean 'staff'"),
    ],
)
def test_invalid_layout_options_are_rejected(write_file, options, message):
    with pytest.raises(NearkinError, match=message):
        read_table(write_file(FIRMS), **options)


def test_remark_beside_the_table_is_skipped_but_a_value_is_rejected(write_file):
    lines = [f"{line},," for line in FIRMS]
    table = open_table(write_file([*lines[:4], f"{FIRMS[4]},,check this", *lines[5:]]))
    assert (table.display_frame.shape, table.notes) == ((30, 3), ["Skipped as remarks beside the table: line 5."])
    with pytest.raises(NearkinError, match=r"line 5: '25' stands in a column without a name.*cells='A1:C'"):
        read_table(write_file([*lines[:4], f"{FIRMS[4]},25,", *lines[5:]]))


def test_rows_that_are_all_longer_than_the_header_are_rejected(write_file):
    with pytest.raises(NearkinError, match="line 2: the row has 3 cells where the table has 2"):
        read_table(write_file(["size,kind", *(f"{index},{index * 1.5},k" for index in range(9))]))


@pytest.mark.parametrize("empty_cell", ["", '""'])
@pytest.mark.parametrize("repeat_count", [1, 60])
def test_single_column_keeps_its_empty_rows(write_file, empty_cell, repeat_count):
    lines = ["x", *[empty_cell, "1", empty_cell, empty_cell, "2"] * repeat_count, '""', "", ""]
    assert read_table(write_file(lines))["x"].to_list() == [None, 1, None, None, 2] * repeat_count + [None]


@pytest.mark.parametrize(
    ("expected_columns", "names"),
    [(["Grade"], ("850", "2", "grade")), (["850"], ("850", "2", "grade")), (["2"], ("0", "1", "2"))],
)
def test_row_with_an_expected_column_name_is_the_header(write_file, expected_columns, names):
    assert (
        open_table(
            write_file(["850,2,grade", "1.5,3,a", "2.5,4,b"]), FileOptions(expected_columns=expected_columns)
        ).names
        == names
    )

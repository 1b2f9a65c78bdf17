"""Tests that messages name a setting as a Python parameter or as a CLI option, depending on the interface."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from command import run_cli

import nearkin
from nearkin import KNeighborsRegressor, NearkinError, NearkinWarning, read_table
from nearkin._errors import Message, format_for_cli, format_option, warn_notes


def test_python_and_cli_messages_survive_pickling():
    error = NearkinError(Message("'--x {y}' is odd. ", Message("Give ", format_option("date_order", "dmy")), "."))
    unpickled = pickle.loads(pickle.dumps(error))
    assert str(unpickled) == "'--x {y}' is odd. Give date_order='dmy'."
    assert format_for_cli(unpickled) == "'--x {y}' is odd. Give --date-order dmy."


def test_error_attributes_come_from_the_message_and_survive_pickling():
    error = NearkinError(Message(Message("Bad cell. ", row=0), "Give ", format_option("decimal"), "."), column="price")
    unpickled = pickle.loads(pickle.dumps(error))
    assert (unpickled.row, unpickled.column, unpickled.parameter) == (0, "price", "decimal")
    plain_error = NearkinError("Bad table.")
    assert (plain_error.row, plain_error.column, plain_error.parameter) == (None, None, None)


def test_each_distinct_note_is_one_warning_at_the_callers_line():
    note = Message("Merged. Give ", format_option("categorical"), ".", column="unit")
    with pytest.warns(NearkinWarning) as records:
        warn_notes([note, note])
    (record,) = records
    assert (record.filename, record.message.column, record.message.parameter) == (__file__, "unit", "categorical")
    assert format_for_cli(record.message) == "Merged. Give --categorical."


def test_error_names_the_parameter_in_python_and_the_option_in_the_cli(tmp_path):
    (path := tmp_path / "t.csv").write_text("decimal=;y\n1,234;1\n2,345;2\n")
    with pytest.raises(NearkinError, match=r"column 'decimal='.* Give decimal='\.' or decimal=',' in read_table"):
        read_table(path)
    error = run_cli("inspect", path).error
    assert "column 'decimal='" in error
    assert error.endswith("Give --decimal '.' or --decimal ','.")


def test_notes_name_the_cli_option_in_text_and_json_output(tmp_path):
    (path := tmp_path / "t.csv").write_text("1,2\n3,4\n5,6\n")
    assert "--header" in run_cli("inspect", path).out
    assert "--header" in run_cli("inspect", path, "--json").json["notes"][0]


def test_notes_and_reports_name_the_parameter_in_python_and_the_option_in_the_cli(tmp_path):
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"x": rng.random(300), "y": rng.random(300)}).with_columns(leak=2 * pl.col("y"))
    model = KNeighborsRegressor(3).fit(table.drop("y"), table["y"])
    assert "(drop=)" in "".join(model.summary()["notes"])
    assert "(drop=)" in model.report().to_html()
    table.write_csv(path := tmp_path / "t.csv")
    assert "(--drop)" in run_cli("fit", path, "--target", "y", "-k", 3, "--report", tmp_path / "t.html").out
    assert "(--drop)" in (tmp_path / "t.html").read_text("utf-8")


def find_cli_option_strings(source):
    """Return the string literals in `source` that name a CLI option, except docstrings and `cli_text=` arguments."""

    def iter_strings(node):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not is_docstring and not (isinstance(node, ast.keyword) and node.arg == "cli_text"):
            for child in ast.iter_child_nodes(node):
                yield from iter_strings(child)

    return [text for text in iter_strings(ast.parse(source)) if re.search(r"(?<![\w-])--[a-z]|\s-[kpo]\b", text)]


def test_no_string_outside_the_cli_package_hardcodes_a_cli_option():
    assert find_cli_option_strings('raise Error(f"{x}: give --skip 2.")')
    package = Path(nearkin.__file__).parent
    files = [file for file in package.rglob("*.py") if file.relative_to(package).parts[0] != "_cli"]
    assert len(files) > 100
    assert {file.name: strings for file in files if (strings := find_cli_option_strings(file.read_text("utf-8")))} == {}

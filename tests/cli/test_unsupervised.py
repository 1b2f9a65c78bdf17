import subprocess
import sys

import polars as pl
import pytest
from command import run_cli
from data import EXAMPLES

import nearkin
from nearkin._io.read import open_table

HOUSES = EXAMPLES / "sacramento.csv"
PEOPLE = """customer_id,name,city,spend
1,Ada Byron,London,120.5
2,Alan Turing,Leeds,88.1
3,Grace Hopper,York,310.0
4,John Backus,York,45.9
5,Emmy Noether,Leeds,201.3
6,Kurt Goedel,London,17.2
7,Alan Turnig,Leeds,88.1
"""


@pytest.fixture
def people_path(tmp_path):
    (tmp_path / "people.csv").write_text(PEOPLE)
    return tmp_path / "people.csv"


def test_similar_matches_the_python_api():
    model = nearkin.NearkinNeighbors(feature_weights={"sqft": 3}).fit(nearkin.read_table(HOUSES))
    expected = model.kneighbors(n_neighbors=3, among=nearkin.Filter(same=["zip"]))[1][10].tolist()
    options = "--row", 10, "-k", 3, "--same", "zip", "--feature-weights", "sqft=3"
    output_rows = run_cli("similar", HOUSES, *options, "-o", "-").rows
    assert [int(output_row["row"]) for output_row in output_rows] == expected
    assert all(output_row["query"] == "10" and "zip" in output_row["same"] for output_row in output_rows)
    assert all(f"row {row}" in run_cli("similar", HOUSES, *options).out for row in expected)


def test_set_compares_only_the_specified_columns(people_path):
    (match,) = run_cli("similar", people_path, "--set", "spend=46", "-k", 1, "--json").json
    assert (match["name"], match["close"], match["missing"]) == ("John Backus", "spend", None)
    assert "Paris" in run_cli("similar", people_path, "--row", 0, "--set", "city=Paris").out


def test_similar_to_another_table_outputs_its_row_labels(people_path, tmp_path):
    (tmp_path / "new.csv").write_text("customer_id,name,city,spend\nN1,G Hopper,York,300\n")
    options = "--to", tmp_path / "new.csv", "--id", "customer_id", "-k", 1, "-o", tmp_path / "out.parquet"
    assert run_cli("similar", people_path, *options).status == 0
    assert pl.read_parquet(tmp_path / "out.parquet").select("query_id", "name", "spend").rows() == [
        ("N1", "Grace Hopper", 310)
    ]


def test_duplicates_list_the_differing_columns(people_path):
    assert "Alan Turing | Alan Turnig" in run_cli("similar", people_path, "--duplicates").out
    output_rows = run_cli("similar", people_path, "--duplicates", "-o", "-").rows
    assert [(output_row["set"], output_row["row"], output_row["differs"]) for output_row in output_rows] == [
        ("1", "1", ""),
        ("1", "6", "name"),
    ]


def test_duplicates_have_a_probability_and_a_threshold(people_path):
    (probability,) = {
        float(output_row["probability"])
        for output_row in run_cli("similar", people_path, "--duplicates", "-o", "-").rows
    }
    assert 0.5 <= probability < 1
    assert "No rows" in run_cli("similar", people_path, "--duplicates", "--threshold", (1 + probability) / 2).out


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_link_writes_both_rows_side_by_side(people_path, tmp_path, suffix):
    (tmp_path / "new.csv").write_text("Name,city,spend\nHopper Grace,York,310\n=1+1,Oslo,12x\nJohn Bakus,,45.9\n")
    output = tmp_path / f"links.{suffix}"
    outcome = run_cli("link", people_path, tmp_path / "new.csv", "--id", "customer_id", "--one-to-one", "-o", output)
    assert "Linked 2 of 3 rows" in outcome.err
    links = nearkin.read_table(output, categorical="spend_right")
    assert links.select("query", "row", "customer_id_left").rows() == [(0, 2, 3), (1, None, None), (2, 3, 4)]
    assert links.select("name_left", "Name_right", "same", "close", "missing").row(2) == (
        *("John Backus", "John Bakus"),
        *("spend", "name", "city"),
    )
    assert links["Name_right"][1] == ("'=1+1" if suffix == "csv" else "=1+1")


def test_link_shows_the_least_certain_links(people_path):
    output = run_cli("link", people_path, people_path).out
    assert "Linked 7 of 7 rows" in output
    assert output.count("left row") == 3


def test_outliers_report_the_anomalous_cell(tmp_path):
    lines = (EXAMPLES / "penguins.csv").read_text().splitlines()
    lines[1] = lines[1].replace("3750.0", "37500.0")
    (tmp_path / "typo.csv").write_text("\n".join(lines))
    assert "body_mass_g is 37500, expected 3" in run_cli("outliers", tmp_path / "typo.csv", "-n", 1).out
    assert run_cli("outliers", tmp_path / "typo.csv", "-o", tmp_path / "odd.xlsx").status == 0
    written = nearkin.read_table(tmp_path / "odd.xlsx")
    assert (written.height, written["row"][0], written["body_mass_g"][0]) == (344, 0, 37500)


@pytest.mark.parametrize("command", ["impute", "similar", "outliers"])
def test_numeric_looking_text_stays_text_in_a_workbook(tmp_path, command):
    lots, codes = [f"{10 + index}E{1 + index % 3}" for index in range(30)], [str(index % 7) for index in range(30)]
    frame = pl.DataFrame({"lot": lots, "code": [None, *codes[1:]], "size": [index * 7 % 11 for index in range(30)]})
    frame.write_csv(tmp_path / "in.csv")
    frame.write_parquet(tmp_path / "in.parquet")
    for name, code_dtype in ("in.csv", pl.Int64), ("in.parquet", pl.String):
        assert run_cli(command, tmp_path / name, "-o", tmp_path / "out.xlsx").status == 0
        written = open_table(tmp_path / "out.xlsx").values
        assert written.select("lot", "code", "size").dtypes == [pl.String, code_dtype, pl.Int64]
        assert set(written["lot"]) <= set(lots)


def test_impute_keeps_observed_cells_verbatim_and_formats_imputed_cells_to_match(tmp_path):
    rows = ["007;1,50 kg;31.01.2020;small"] * 4 + ["010;20,25 kg;15.06.2021;Large"] * 4
    (tmp_path / "in.csv").write_text(
        "\n".join(["code;mass;day;size", *rows, "007;-99;;small", ";20,25 kg;15.06.2021;"])
    )
    arguments = "impute", tmp_path / "in.csv", "--missing", "-99"
    filled = [";".join(output_row.values()) for output_row in run_cli(*arguments).rows]
    assert filled[:8] == rows
    assert filled[9] == rows[-1]
    assert filled[8].startswith("007;1,")
    assert filled[8].endswith(" kg;31.01.2020;small")
    outcome = run_cli(*arguments, "-o", tmp_path / "out.parquet", "--sources", tmp_path / "sources.csv")
    assert "Filled 4 missing values" in outcome.out
    assert pl.read_parquet(tmp_path / "out.parquet").dtypes == [pl.String, pl.Float64, pl.Date, pl.String]
    assert set(pl.read_csv(tmp_path / "sources.csv").filter(column="size")["source_row"]) <= {4, 5, 6, 7}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["similar", "--row", "99"], "from 0 to 6"),
        (["similar", "--row", "1", "--duplicates"], "one thing at a time"),
        (["similar", "--threshold", "0.9"], "only with --duplicates"),
        (["similar", "--duplicates", "--threshold", "90"], "--threshold must be a probability"),
        (["link", "people.csv", "-o", "people.csv"], "would replace"),
        (["similar", "-k", "0"], "-k must be"),
        (["similar", "--set", "spent=1"], "Did you mean 'spend'"),
        (["outliers", "-n", "0"], "1 or more"),
        (["outliers", "-o", "out.pdf"], "End its name"),
        (["impute", "-o", "people.csv"], "would replace"),
        (["impute", "-o", "a.csv", "--sources", "a.csv"], "cannot both"),
    ],
)
def test_invalid_arguments_give_one_error_and_write_no_file(people_path, monkeypatch, arguments, message):
    monkeypatch.chdir(people_path.parent)
    assert message in run_cli(arguments[0], people_path, *arguments[1:]).error
    assert [path.name for path in people_path.parent.iterdir()] == ["people.csv"]


@pytest.mark.slow
def test_commands_do_not_import_scikit_learn(people_path):
    script = (
        "import sys; from nearkin._cli.main import main; table = sys.argv[1]\n"
        "for command in ['similar'], ['similar', '--duplicates'], ['link', table], ['outliers'], ['impute']:\n"
        "    assert not main([*command, table])\n"
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, people_path], check=True, capture_output=True)

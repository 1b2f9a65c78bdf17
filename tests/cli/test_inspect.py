from command import run_cli

TABLE = """Wohnungen
id;Größe;Art;Tag;leer;Preis
1;50,5;Haus;13.01.2024;;100
2;?;haus;14.01.2024;;200,5
3;70;Loft;15.01.2024;;300
4;80;haus;16.01.2024;;300
""".encode()


def test_inspect_json_describes_the_dialect_and_columns():
    result = run_cli("inspect", "-", "--json", "--target", "preis", stdin=TABLE).json
    dialect = {"format": "text", "encoding": "utf-8", "delimiter": ";", "header_line": 2, "skipped_lines": [1]}
    assert (result["rows"], result["dialect"], result["target"]) == (4, dialect, "Preis")
    assert result["left_out"] == {"id": "an identifier", "leer": "empty"}
    size, kind, day, _ = result["columns"]
    assert (size["name"], size["kind"], size["missing"], size["min"], size["max"]) == ("Größe", "number", 1, 50.5, 80)
    assert (kind["levels"], day["min"]) == (["haus", "Loft"], "2024-01-13")


def test_inspect_prints_the_columns_of_a_table_and_of_its_model(tmp_path):
    assert run_cli("fit", "-", "--target", "Preis", "-k", 1, "-o", tmp_path / "m", stdin=TABLE).status == 0
    table_output, model_output = run_cli("inspect", "-", stdin=TABLE).out, run_cli("inspect", tmp_path / "m").out
    assert "UTF-8 text, cells parted by semicolons, names on line 2" in table_output
    assert "predicts Preis" in model_output
    for output in (table_output, model_output):
        assert all(fragment in output for fragment in ("50.5 to 80", "2 levels: haus, Loft", "leer (empty)"))


def test_output_escapes_control_characters_and_fits_80_columns():
    table = f"[red]a\x1b[2J,{'幅' * 60},y\n\x1b]0;x\x07,{'w' * 200},1.5\n\x9bb,v,2\n".encode()
    outcomes = [run_cli("inspect", "-", stdin=table), run_cli("fit", "-", "--target", "y", "-k", 1, stdin=table)]
    for outcome in [*outcomes, run_cli("fit", "-", "--target", "\x1b", stdin=table)]:
        assert "[red]a" in outcome.out + outcome.err
        assert not set("\x1b\x07\x9b") & set(outcome.out + outcome.err)
    assert max(len(line) + line.count("幅") for line in outcomes[0].out.splitlines()) <= 80

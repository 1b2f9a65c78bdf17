"""Host and origin checks, upload limits, and removal of uploads at shutdown."""

import os
import signal

import pytest
from serving import make_http_client, serve_in_subprocess, serve_in_thread

from nearkin._cli.main import main
from nearkin._serve import uploads


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1234"}, 200),
        ({"host": "[::1]:1234"}, 200),
        ({"host": "localhost:1234", "origin": "http://localhost:1234"}, 200),
        ({"host": "example.test"}, 403),
        ({"host": "127.0.0.1.example.test"}, 403),
        ({"origin": "http://example.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1234", "origin": "http://localhost:4321"}, 403),
    ],
)
def test_foreign_host_or_origin_is_rejected(client, headers, status):
    assert client.get("model", headers=headers).status_code == status


def test_model_served_from_a_file_cannot_be_replaced_or_downloaded(client):
    assert {client.post("upload").status_code, client.post("fit").status_code} == {404}
    assert client.get("model.nearkin").status_code == 404


def test_upload_size_is_limited_and_its_name_is_not_used_as_a_path(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 100)
    (directory := tmp_path / "inner").mkdir()
    with serve_in_thread(None, directory) as client:
        assert client.post("upload", content=iter([b"1" * 60] * 3)).status_code == 413
        assert not list(directory.iterdir())
        table_id = client.post("upload", params={"name": "../<i>mine.csv"}, content=b"").json()["id"]
        page = client.get("start", params={"table": table_id}).text
    assert list(tmp_path.iterdir()) == [directory]
    assert "&lt;i&gt;mine.csv</h1>" in page
    assert "&lt;i&gt;mine.csv is empty" in page
    assert "<i>" not in page
    assert str(directory) not in page


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_sigterm_deletes_uploads(tmp_path):
    with (
        serve_in_subprocess(env=os.environ | {"TMPDIR": str(tmp_path)}) as (process, url),
        make_http_client(url) as client,
    ):
        assert url.startswith("http://127.0.0.1:")
        assert client.get("health").status_code == 503
        client.post("upload", content=b"a,b\n1,2\n")
        assert [path.read_bytes() for path in tmp_path.glob("*/*")] == [b"a,b\n1,2\n"]
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    assert not list(tmp_path.iterdir())


def test_port_in_use_gives_one_error(client, capsys):
    assert main(["serve", "--port", str(client.base_url.port), "--no-browser"]) == 2
    assert "Give another --port" in capsys.readouterr().err

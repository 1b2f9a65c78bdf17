"""The files that remain after a signal or an error interrupts an atomic write, when nearkin is used as a library."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nearkin import NearkinError
from nearkin._runtime.atomic_files import write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows terminates a process without a catchable signal")

WRITER_SCRIPT = """
import os, signal
from nearkin._runtime.atomic_files import write_atomically
{}
with write_atomically("model") as file:
    file.write(b"rows")
    {}
"""
TERMINATE = "signal.raise_signal(signal.SIGTERM)"


@posix_only
@pytest.mark.parametrize(
    ("setup", "interruption", "exit_code", "expected_files"),
    [
        ("", TERMINATE, -signal.SIGTERM, []),
        ("signal.signal(signal.SIGTERM, lambda *_: None)", TERMINATE, 0, ["model"]),
        ("signal.signal(signal.SIGTERM, signal.SIG_IGN)", TERMINATE, 0, ["model"]),
        ("", f"os.wait() if os.fork() else {TERMINATE}", 0, ["model"]),
    ],
    ids=["by default", "handled", "ignored", "in a forked child"],
)
def test_sigterm_removes_the_partial_file_only_if_it_terminates_the_writer(
    setup, interruption, exit_code, expected_files, tmp_path
):
    process = subprocess.run([sys.executable, "-c", WRITER_SCRIPT.format(setup, interruption)], cwd=tmp_path)
    assert (process.returncode, os.listdir(tmp_path)) == (exit_code, expected_files)


def test_signal_handlers_are_restored(tmp_path):
    original_handler = signal.getsignal(signal.SIGTERM)
    with write_atomically(tmp_path / "a"), write_atomically(tmp_path / "b"):
        pass
    assert signal.getsignal(signal.SIGTERM) == original_handler


def test_directory_is_restored_if_renaming_its_replacement_fails(tmp_path, monkeypatch):
    pytest.importorskip("dask")
    from nearkin.distributed._model_directory import write_directory_atomically

    def rename_unless_partial(path, target):
        if path.suffix == ".partial":
            raise PermissionError("in use")
        os.rename(path, target)

    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "part").write_text("old")
    monkeypatch.setattr(Path, "rename", rename_unless_partial)
    with (
        pytest.raises(NearkinError, match="in use"),
        write_directory_atomically(tmp_path / "model", "part") as directory,
    ):
        (directory / "part").write_text("new")
    assert (os.listdir(tmp_path), (tmp_path / "model" / "part").read_text()) == (["model"], "old")


@posix_only
@pytest.mark.parametrize("is_directory", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_next_save_deletes_the_partial_output_of_a_killed_process(is_directory, tmp_path):
    script = WRITER_SCRIPT
    if is_directory:
        pytest.importorskip("dask")
        script = """
import signal
from nearkin.distributed._model_directory import write_directory_atomically
{}
with write_directory_atomically("model", "part") as directory:
    (directory / "part").write_text("rows")
    {}
"""
    subprocess.run([sys.executable, "-c", script.format("", "signal.raise_signal(signal.SIGKILL)")], cwd=tmp_path)
    assert len(list(tmp_path.glob(".model.*.partial"))) == 1
    subprocess.run([sys.executable, "-c", script.format("", "pass")], cwd=tmp_path, check=True)
    assert os.listdir(tmp_path) == ["model"]


def test_save_preserves_concurrent_saves_and_unrelated_files(tmp_path):
    (tmp_path / ".model.notes.partial").touch()
    with write_atomically(tmp_path / "model") as slow_file:
        slow_file.write(b"slow")
        with write_atomically(tmp_path / "model") as fast_file:
            fast_file.write(b"fast")
    assert (tmp_path / "model").read_bytes() == b"slow"
    assert sorted(os.listdir(tmp_path)) == [".model.notes.partial", "model"]


def test_save_does_not_create_parent_directories(tmp_path):
    with pytest.raises(NearkinError, match="Cannot write"), write_atomically(tmp_path / "absent" / "model"):
        pass
    assert os.listdir(tmp_path) == []

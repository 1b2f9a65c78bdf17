"""Behaviour that needs a subprocess: imports, exit status, pipes, signals and terminals."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from command import run_cli
from data import EXAMPLES

from nearkin._cli.main import app

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, terminals or limits that Windows lacks")

MAIN = "import sys; from nearkin._cli.main import main; status = main()"
COMMAND = [sys.executable, "-c", f"{MAIN}; sys.exit(status)"]
HOUSES = EXAMPLES / "sacramento.csv"


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "houses.nearkin"
    assert run_cli("fit", HOUSES, "--target", "price", "-k", 5, "-o", path).status == 0
    return path


def get_imported_modules(*arguments, epilogue=""):
    """Run the command and then the code `epilogue` in a subprocess, and return the names of the imported modules."""
    script = f"{MAIN}; assert status == 0; {epilogue}print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(process.stderr.splitlines()[-1].split())


def run_on_terminal(script, *arguments):
    """Run `script` on a pseudo-terminal and return its output."""
    primary_fd, secondary_fd = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments], stdout=secondary_fd, stderr=secondary_fd, env=environment
    ):
        os.close(secondary_fd)
        output = b""
        with contextlib.suppress(OSError):  # Linux raises EIO when the other end is closed.
            while chunk := os.read(primary_fd, 4096):
                output += chunk
    os.close(primary_fd)
    return output.decode()


def test_every_command_has_help():
    for command in app.registered_commands:
        outcome = run_cli(name := command.name, "--help")
        assert (outcome.status, f"nearkin {name}" in outcome.out) == (0, True)


def test_help_imports_no_heavy_dependency():
    assert not {"numpy", "numba", "polars", "rich"} & get_imported_modules("fit", "--help")


def test_predict_skips_unneeded_imports_and_loads_kernels_from_the_cache(model_path):
    assert run_cli("predict", model_path, HOUSES).status == 0
    check_kernel_cache = (
        "from numba.core.dispatcher import Dispatcher; import gc;"
        "kernels = [obj for obj in gc.get_objects() if isinstance(obj, Dispatcher)];"
        "assert any(kernel.stats.cache_hits for kernel in kernels);"
        "assert not any(kernel.stats.cache_misses for kernel in kernels);"
    )
    assert not {"sklearn", "matplotlib", "pandas", "scipy.linalg"} & get_imported_modules(
        "predict", model_path, HOUSES, epilogue=check_kernel_cache
    )


def test_closed_stdout_pipe_exits_without_an_error(model_path):
    with subprocess.Popen(
        [*COMMAND, "predict", model_path, HOUSES], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a device that is always full")
@pytest.mark.parametrize(
    "arguments", [["inspect", HOUSES], ["--version"], ["--help"]], ids=lambda arguments: arguments[0]
)
def test_full_disk_gives_one_error(arguments):
    with open("/dev/full", "w") as full_device:
        process = subprocess.run([*COMMAND, *arguments], stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (2, "Error: Cannot write the output: No space left on device.\n")


@pytest.mark.slow
def test_arguments_are_not_expanded(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    environment = os.environ | {"PRICE": "table"}
    for name in "$PRICE.csv", "t*.csv":
        process = subprocess.run(
            [*COMMAND, "inspect", name], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (process.returncode, name in process.stderr) == (2, True), process.stderr


def run_with_closed_descriptor(descriptor, *arguments):
    close_descriptor = lambda: os.close(descriptor)  # noqa: E731
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, preexec_fn=close_descriptor)


@posix_only
@pytest.mark.slow
def test_closed_standard_stream_fails_only_if_it_is_used(model_path, tmp_path):
    process = run_with_closed_descriptor(0, "inspect", "-")
    assert (process.returncode, process.stderr.count("\n"), "Standard input is closed" in process.stderr) == (
        2,
        1,
        True,
    )
    process = run_with_closed_descriptor(1, "predict", model_path, HOUSES)
    assert (process.returncode, process.stderr) == (2, "Error: Cannot write the output: standard output is closed.\n")
    expected = run_cli("predict", model_path, HOUSES).out
    assert run_with_closed_descriptor(1, "predict", model_path, HOUSES, "-o", tmp_path / "out.csv").returncode == 0
    assert (tmp_path / "out.csv").read_text() == expected
    process = run_with_closed_descriptor(2, "predict", model_path, HOUSES)
    assert (process.returncode, process.stdout) == (0, expected)


@pytest.mark.slow
def test_closed_stderr_pipe_does_not_abort_the_command(model_path, tmp_path):
    header, row = HOUSES.read_text().splitlines()[:2]
    (tmp_path / "t.csv").write_text(f"{header},note\n{row},=1+1\n")
    assert "Note: " in run_cli("predict", model_path, tmp_path / "t.csv").err
    command = [*COMMAND, "predict", model_path, tmp_path / "t.csv", "-o", tmp_path / "out.csv"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        child.stderr.close()
    assert (child.returncode, len((tmp_path / "out.csv").read_text().splitlines())) == (0, 2)


@posix_only
@pytest.mark.slow
def test_write_failure_while_closing_a_workbook_gives_one_error(model_path, tmp_path):
    """The single row is within RLIMIT_FSIZE, but the XML parts written when the workbook closes exceed it."""
    import resource

    (tmp_path / "t.csv").write_text("\n".join(HOUSES.read_text().splitlines()[:2]))
    command = [*COMMAND, "predict", model_path, "t.csv", "-o", "out.xlsx"]
    limit_file_size = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # noqa: E731
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run_cli("predict", model_path, tmp_path / "t.csv").status == 0
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, preexec_fn=limit_file_size
    )
    assert (process.returncode, process.stderr.splitlines()[-1]) == (2, "Error: Cannot write out.xlsx: File too large.")
    assert os.listdir(tmp_path) == ["t.csv"]


@posix_only
@pytest.mark.parametrize(
    ("name", "signal_name"), [("out.parquet", "SIGTERM"), pytest.param("out.xlsx", "SIGHUP", marks=pytest.mark.slow)]
)
def test_termination_signal_removes_temporary_files(model_path, tmp_path, name, signal_name):
    (output := tmp_path / name).write_text("old")
    signal_number, environment = getattr(signal, signal_name), os.environ | {"TMPDIR": str(tmp_path)}
    restore_default_handler = lambda: signal.signal(signal_number, signal.SIG_DFL)  # noqa: E731
    command = [*COMMAND, "predict", model_path, "-", "-o", output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, preexec_fn=restore_default_handler) as child:
        # Wait for three entries: the old output, the temporary output and a temporary directory.
        while len(os.listdir(tmp_path)) < 3 and child.poll() is None:
            time.sleep(0.02)
        child.send_signal(signal_number)
        child.wait()
    assert (child.returncode, output.read_text(), os.listdir(tmp_path)) == (-signal_number, "old", [name])


@posix_only
def test_sigint_keeps_the_old_output(model_path, tmp_path):
    output = tmp_path / "out.csv"
    output.write_text("old")
    command = [*COMMAND, "predict", model_path, "-", "-o", output]
    restore_default_handler = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=restore_default_handler
    ) as child:
        child.stdin.write(HOUSES.read_bytes() * 4)  # Exceeds the pipe buffer, so this blocks until the child reads.
        child.stdin.flush()
        child.send_signal(signal.SIGINT)
        assert child.communicate()[1].strip() == b""
    assert (child.returncode, output.read_text(), list(tmp_path.iterdir())) == (130, "old", [output])


@posix_only
def test_progress_bar_is_shown_only_on_a_terminal():
    script = (
        "import time; from nearkin._runtime import progress; from nearkin._cli import terminal\n"
        "terminal._PROGRESS_DELAY_SECONDS = 0\n"
        "with terminal.show_progress_bars(), progress.report_progress('Tuning [k]', 4) as advance:\n"
        "    advance(2); time.sleep(1)"
    )
    output = run_on_terminal(script)
    assert "Tuning [k]" in output
    assert "50%" in output
    assert run_on_terminal(f"import os; os.environ['JPY_PARENT_PID'] = '1'\n{script}") == ""  # as in a notebook
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


@posix_only
@pytest.mark.slow
def test_predictions_on_a_terminal_escape_control_sequences(model_path, tmp_path):
    header, row = HOUSES.read_text().splitlines()[:2]
    (tmp_path / "t.csv").write_text(f"{header},note\n{row},\x1b]0;title\x07\n")
    output = run_on_terminal(MAIN, "predict", model_path, tmp_path / "t.csv")
    assert r"\x1b]0;title\x07" in output
    assert "\x1b]" not in output

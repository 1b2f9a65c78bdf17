"""Small files that expand beyond the size limits are rejected, in a subprocess with memory and CPU time limits."""

import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import xlsxwriter
from data import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA caps all memory on Linux only")

RESOURCE_LIMITED_SCRIPT = """
import resource, sys
from nearkin._cli.main import main
import nearkin._persistence.model_file, nearkin._io.read
mapped = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (mapped + (2 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
sys.exit(main())
"""


def write_compressed_text(path):
    path.write_bytes(gzip.compress(b"1,2\n" * (1 << 20)) * 2000)


def write_many_columns(path):
    path.write_bytes(b"a," * 1_000_000 + b"a\n")


def write_distant_cell(path):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "a")
        sheet.write(1_000_000, 16_000, "stray")


def write_huge_array_header(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 9)})
    model = ROOT / "tests/persistence/released/format-1/classic-regressor.nearkin"
    with zipfile.ZipFile(model) as source, zipfile.ZipFile(path, "w") as destination:
        for name in source.namelist():
            destination.writestr(name, header.getvalue() if name == "0.npy" else source.read(name))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        pytest.param(write_compressed_text, "times its size", marks=pytest.mark.slow),
        (write_many_columns, "limit"),
        pytest.param(write_distant_cell, "limit", marks=pytest.mark.slow),
        pytest.param(write_huge_array_header, "damaged", marks=pytest.mark.slow),
    ],
)
def test_oversized_input_is_rejected_with_a_specific_error(write, message, tmp_path, monkeypatch):
    monkeypatch.setenv("POLARS_MAX_THREADS", "2")  # Each thread's stack and heap count towards the cap.
    write(tmp_path / "file")
    process = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, "inspect", tmp_path / "file"], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr.count("Error: ")) == (2, 1), process.stderr
    assert message in process.stderr

"""Runs the CLI in the test process, which is much faster than a subprocess."""

import csv
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from nearkin._cli.main import main


class Outcome(NamedTuple):
    """The exit status, standard output and standard error of one CLI call."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        """Standard output parsed as JSON. Asserts that the call succeeded."""
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def rows(self):
        """Standard output parsed as CSV, one dict per row. Asserts that the call succeeded."""
        assert self.status == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out)))

    @property
    def error(self):
        """The error message. Asserts exit status 2, empty standard output and exactly one error."""
        assert (self.status, self.out) == (2, ""), self
        assert self.err.count("Error: ") == 1, self.err
        return self.err.partition("Error: ")[2].strip()


def run_cli(*arguments, stdin=b""):
    """Call the CLI with `arguments` converted to strings and the bytes `stdin`, and return its `Outcome`."""
    stdout, stderr = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
    with (
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
    ):
        status = main([str(argument) for argument in arguments])
    stdout.flush()
    return Outcome(status, stdout.buffer.getvalue().decode(), stderr.getvalue())

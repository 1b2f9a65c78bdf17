"""A fit that waits for a file, so that a test decides how long it runs. The server's child process imports it."""

import time

from nearkin._errors import NearkinError
from nearkin._serve.fit_plan import fit_and_save


def fit_after_gate(gate_path, upload, fit_request, output_path):
    """Wait until `gate_path` has content. Then fit if that is "fit", and otherwise raise it as a `NearkinError`."""
    while not (command := gate_path.read_text()):
        time.sleep(0.05)
    if command != "fit":
        raise NearkinError(command)
    fit_and_save(upload, fit_request, output_path)

"""A Python subprocess that runs function calls for its parent and exits when the parent does.

`multiprocessing` is unsuitable: it imports the user's main module again, and a daemonic process cannot start one.
"""

import io
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import Any, BinaryIO

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve_calls; _serve_calls()"


class WorkerProcess:
    """A subprocess that runs one call at a time. Functions, arguments and results are pickled through pipes."""

    def __init__(self, pickler_type: type[pickle.Pickler] = pickle.Pickler) -> None:
        self._pickler_type = pickler_type
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def submit_call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Start `function(*arguments)` without waiting for its result."""
        assert self._process.stdin is not None
        request = io.BytesIO()
        self._pickler_type(request).dump((function, arguments))
        pickle.dump(request.getvalue(), self._process.stdin)
        self._process.stdin.flush()

    def receive_result(self) -> tuple[Any, Exception | None, list[Warning]]:
        """Wait for the submitted call, and return its value, its exception and its warnings."""
        assert self._process.stdout is not None
        return pickle.load(self._process.stdout)

    def terminate(self) -> None:
        with self._process:
            self._process.terminate()


def _serve_calls() -> None:
    """Run the worker's main loop: execute each pickled call, and send back its value, exception and warnings."""
    # Move the pipes off descriptors 0 and 1: output would corrupt a result, and on Windows a pending read of standard
    # input blocks the loading of DLLs.
    request_pipe, result_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in 0, 1:
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    requests: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_receive_requests, args=(request_pipe, requests), daemon=True).start()
    while True:
        request, value, error = requests.get(), None, None
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always")
            try:
                function, arguments = pickle.loads(request)
                value = function(*arguments)
            except Exception as raised:
                error = raised
        pickle.dump((value, error, [record.message for record in records]), result_pipe)
        result_pipe.flush()


def _receive_requests(pipe: BinaryIO, requests: SimpleQueue[bytes]) -> None:
    """Move requests from `pipe` to the queue `requests`, and exit the process when the pipe closes.

    The operating system closes the pipe when the parent exits, even by SIGKILL.
    """
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)

"""Progress reporting. The command line registers a display; without one, as in library use, nothing is shown."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

ProgressCallback = Callable[[int], None]
ProgressDisplay = Callable[[str, int | None], AbstractContextManager[ProgressCallback]]

_displays: list[ProgressDisplay] = []


def report_progress(description: str, total: int | None = None) -> AbstractContextManager[ProgressCallback]:
    """Return a context manager for a task of `total` steps (None if unknown) on the current display, if any.

    It yields a callback that takes the number of steps just completed.
    """
    return _displays[-1](description, total) if _displays else nullcontext(lambda steps: None)


@contextmanager
def register_display(display: ProgressDisplay) -> Iterator[None]:
    """Send the progress reports of all threads to `display` during the block."""
    _displays.append(display)
    try:
        yield
    finally:
        _displays.pop()

"""A matplotlib figure that a notebook displays exactly once, whether or not pyplot has been imported."""

import io
import sys
from typing import Any

import matplotlib
from matplotlib.figure import Figure


class DisplayableFigure(Figure):
    """A `Figure` with IPython's display methods. A plain one is displayed only after pyplot has loaded its backend."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Remove the figure from pyplot, which would otherwise display it a second time at the end of the cell."""
        if self.canvas.manager is not None:
            from matplotlib import pyplot

            pyplot.close(self)
        return {}


def create_figure(size_inches: tuple[float, float], *, show_in_notebook: bool) -> Figure:
    """Return an empty figure. With `show_in_notebook`, a notebook displays it even if it is not the cell's value.

    Outside a notebook pyplot is never used: it would keep each figure alive, and is not thread-safe.
    """
    if show_in_notebook and "ipykernel" in sys.modules and "inline" in matplotlib.get_backend():
        from matplotlib import pyplot

        return pyplot.figure(figsize=size_inches, layout="constrained", FigureClass=DisplayableFigure)
    return DisplayableFigure(size_inches, layout="constrained")

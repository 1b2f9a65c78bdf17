"""The definition of the reports' public `plot_<name>` methods, which all have one signature."""

from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast, overload

from nearkin._errors import NearkinError
from nearkin._report.document import Report, build_plots_figure
from nearkin._report.plots.canvas import draw_on_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AxesT = TypeVar("AxesT")

_SIGNATURE_DOC = """

Parameters
----------
ax : matplotlib Axes or sequence of Axes, optional
    Where to draw: one Axes for each panel, or a single one that the panels divide. By default, a new figure.

Returns
-------
matplotlib Figure or Axes
    The new figure, or `ax` if it is given.
"""


class PlotMethod(Protocol):
    """The signature of a bound `plot_<name>` method."""

    @overload
    def __call__(self, ax: None = None) -> "Figure": ...
    @overload
    def __call__(self, ax: AxesT) -> AxesT: ...


def define_plot_method(name: str, summary: str, *, requirement: str) -> PlotMethod:
    """Return a method that draws a panel for each of a report's plots called `name`. Its docstring starts `summary`.

    If there is no such plot, the method raises `NearkinError` with `requirement`, a phrase that says what it needs.
    """

    def plot(self: Report, ax: Any = None) -> Any:
        if not (plots := self._group_plots().get(name)):
            raise NearkinError(f"There is no {name.replace('_', ' ')} plot here: it needs {requirement}.")
        if ax is None:
            return build_plots_figure(plots, show_in_notebook=True)
        draw_on_axes([plot.draw for plot in plots], ax)
        return ax

    plot.__name__ = plot.__qualname__ = f"plot_{name}"
    plot.__doc__ = summary + _SIGNATURE_DOC
    return cast(PlotMethod, plot)

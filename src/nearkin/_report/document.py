"""The document model of a report: sections of sentences, tables and plots, rendered as HTML, text or figures."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any, Self

from nearkin._errors import Message, format_for_cli
from nearkin._report.plots.canvas import PANEL_HEIGHT, build_figure, render_svg
from nearkin._runtime.atomic_files import write_atomically
from nearkin._runtime.progress import report_progress
from nearkin._serialization import State
from nearkin._text.formatting import escape_control_characters
from nearkin._version import __version__

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class ReportTable:
    """A table of formatted strings, independent of the output format."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[int] = (0,)  # indices of left-aligned columns; the others are numeric and right-aligned
    highlighted_rows: Sequence[int] = ()  # indices of rows shown in bold
    muted_rows: Sequence[int] = ()  # indices of rows shown in small type, as details of the row above
    footnotes: Sequence[str] = ()


@dataclass(frozen=True)
class ReportPlot:
    """A deferred plot: a draw function with its arguments, caption and alt text."""

    name: str  # `plot_<name>` combines all of a report's plots with this name into one figure.
    draw_function: Callable[..., None]  # called as `draw_function(axes, *arguments)`
    arguments: tuple[Any, ...]
    caption: str
    alt_text: str  # a description for screen readers
    height: float | None = None  # inches; None for PANEL_HEIGHT

    def draw(self, axes: "Axes") -> None:
        self.draw_function(axes, *self.arguments)

    def to_svg(self) -> str:
        """Draw the plot in a figure of its own and return it as inline SVG markup."""
        return render_svg(build_plots_figure([self]))


def build_plots_figure(plots: Sequence[ReportPlot], *, show_in_notebook: bool = False) -> "Figure":
    """Return a figure with one panel for each of `plots`. `show_in_notebook` is as for `create_figure`."""
    height = max(plot.height or PANEL_HEIGHT for plot in plots)
    return build_figure([plot.draw for plot in plots], height, show_in_notebook=show_in_notebook)


@dataclass(frozen=True)
class ReportSection:
    """A titled section of a report. It is falsy if it has no content, and is then omitted from the page."""

    title: str
    conclusions: Sequence[str] = ()
    warnings: Sequence[str] = ()
    definitions: Sequence[Sequence[str]] = ()  # (heading, text) pairs
    tables: Sequence[ReportTable] = ()
    plots: Sequence[ReportPlot] = ()
    remarks: Sequence[str] = ()

    def __bool__(self) -> bool:
        return any((self.conclusions, self.warnings, self.definitions, self.tables, self.plots, self.remarks))


class Report(ABC):
    """The base class of reports, which expose their results as a dict, an HTML page and matplotlib figures.

    Attributes
    ----------
    facts : dict
        The results. `to_dict` returns a copy.
    title, subtitle : str
        The page's heading.
    """

    facts: State
    title: str
    subtitle: str
    _format_message: Callable[[object], str] = str

    @abstractmethod
    def iter_sections(self) -> Iterator[ReportSection]:
        """Yield the report's sections in page order, starting with the conclusions."""

    def to_dict(self) -> State:
        """Return a JSON-serializable copy of all results."""
        return copy.deepcopy(self.facts)

    def to_html(self) -> str:
        """Return a self-contained HTML page, with no scripts or external resources."""
        from nearkin._report.templating import create_environment

        def format_expression(value: object) -> object:
            return escape_control_characters(self._format_message(value)) if type(value) in (str, Message) else value

        environment = create_environment("nearkin._report", format_expression)
        with report_progress("Drawing the report"):
            sections = [section for section in self.iter_sections() if section]
            return environment.get_template("page.html").render(report=self, sections=sections, version=__version__)

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the report as an HTML page. The page shows some of the table's rows.

        Parameters
        ----------
        path : str or path
            The HTML file to write or replace.
        """
        page = self.to_html().encode()
        with write_atomically(path) as file:
            file.write(page)

    def with_cli_wording(self) -> Self:
        """Return a shallow copy whose HTML page names command-line options instead of Python parameters."""
        return self.with_wording(format_for_cli)

    def with_wording(self, format_message: Callable[[Any], str]) -> Self:
        """Return a shallow copy whose HTML page passes each of its texts through `format_message`."""
        report = copy.copy(self)
        report._format_message = format_message
        return report

    def figures(self) -> dict[str, "Figure"]:
        """Return a matplotlib figure for each available `plot_<name>` method, keyed by name."""
        return {name: build_plots_figure(plots) for name, plots in self._group_plots().items()}

    def _group_plots(self) -> dict[str, list[ReportPlot]]:
        """Return the plots of all sections, grouped by name, in page order."""
        plots_by_name: dict[str, list[ReportPlot]] = {}
        for section in self.iter_sections():
            for plot in section.plots:
                plots_by_name.setdefault(plot.name, []).append(plot)
        return plots_by_name

    def __repr__(self) -> str:
        """Return the heading, and the conclusions and warnings of the first section."""
        section = next(self.iter_sections())
        sentences = [f"- {sentence}" for sentence in (*section.conclusions, *section.warnings)]
        return "\n".join(map(escape_control_characters, [self.title, self.subtitle, *sentences]))

    def _repr_html_(self) -> str:
        """Return the page for a notebook, in a sandboxed iframe that isolates its CSS."""
        page = escape(self.to_html()).replace("$", "&#36;")
        style = "width: 100%; height: 40em; border: 0"
        return f'<div><iframe sandbox title="Report" style="{style}" srcdoc="{page}"></iframe></div>'

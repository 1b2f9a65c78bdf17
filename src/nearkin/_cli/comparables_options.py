"""The options of `nearkin fit` that select the comparables model and constrain its adjustments."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from nearkin._cli.option_parsing import parse_column_names, parse_column_values
from nearkin._cli.options import make_option

if TYPE_CHECKING:
    from nearkin._core.settings import LearnedSettings
    from nearkin._table.table import Table


def _make_comparables_option(metavar: str, help: str) -> Any:
    """Return a Typer option whose help text has the prefix "Comparables:"."""
    return make_option(metavar=metavar, help=f"Comparables: {help}")


@dataclass(frozen=True)
class ComparablesOptionGroup:
    """The comparables options. Giving any of them selects that model, with 5 comparables by default."""

    comparables: Annotated[int | None, _make_comparables_option("K", "rest each prediction on at most K rows.")] = None
    adjust: Annotated[list[str] | None, _make_comparables_option("COLS", "adjust for these columns alone.")] = None
    increasing: Annotated[list[str] | None, _make_comparables_option("COLS", "more of these is worth more.")] = None
    decreasing: Annotated[list[str] | None, _make_comparables_option("COLS", "more of these is worth less.")] = None
    rate: Annotated[
        list[str] | None, _make_comparables_option("COL=RATE", "a fixed adjustment for each unit, such as sqft=60.")
    ] = None

    def list_given_flags(self) -> list[str]:
        """Return the flags of the options that were given."""
        values_by_flag = {
            "--comparables": self.comparables,
            "--adjust": self.adjust,
            "--increasing": self.increasing,
            "--decreasing": self.decreasing,
            "--rate": self.rate,
        }
        return [flag for flag, value in values_by_flag.items() if value is not None]

    def update_settings(self, settings: "LearnedSettings", table: "Table") -> "LearnedSettings":
        """Return a copy of `settings` with these options applied. Column names are resolved against `table`."""
        return replace(
            settings,
            comparables=self.comparables,
            adjust=_parse_feature_group_names(self.adjust, table) if self.adjust else settings.adjust,
            increasing=parse_column_names(self.increasing, table),
            decreasing=parse_column_names(self.decreasing, table),
            rates=parse_column_values(self.rate, table, "--rate"),
        )


def _parse_feature_group_names(texts: list[str], table: "Table") -> list[str]:
    """Split the comma-separated `--adjust` values, and spell each column's name as `table` does.

    Other names are returned unchanged for the fit to validate, since a feature group such as "location" is not a
    column.
    """
    names = [
        name.strip()
        for text in texts
        for name in (text.split(",") if table.find_column_index(text) is None else [text])
    ]
    return [
        name if table.find_column_index(name) is None else table.names[table.get_column_index(name)]
        for name in names
        if name
    ]

"""The options that select and configure classic kNN."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from nearkin._cli.option_parsing import parse_column_values, parse_integer_ranges
from nearkin._cli.options import make_option

if TYPE_CHECKING:
    from nearkin._core.settings import KNNSettings
    from nearkin._table.table import Table


@dataclass(frozen=True)
class KNNOptionGroup:
    """The classic kNN options. Giving any of them selects that model; a list or "auto" is tuned by leave-one-out."""

    k: Annotated[str | None, make_option("-k", metavar="K", help="Classic: neighbours. 5, 1-10, 1,3,5 or auto.")] = None
    weights: Annotated[
        str | None,
        make_option(
            metavar="NAME", help="Classic: uniform, distance, triangular, epanechnikov, gaussian; a list, or auto."
        ),
    ] = None
    metric: Annotated[
        str | None,
        make_option(
            metavar="NAME",
            help="Classic: euclidean, manhattan, chebyshev, minkowski, cosine, gower, haversine, dtw; a list, or auto.",
        ),
    ] = None
    p: Annotated[float | None, make_option("-p", metavar="P", help="Classic: the power of the minkowski metric.")] = (
        None
    )
    window: Annotated[int | None, make_option(metavar="N", help="Classic: how far dtw may warp, in samples.")] = None
    scale: Annotated[
        str | None, make_option(metavar="NAME", help="Classic: none, standard, range, robust; a list, or auto.")
    ] = None
    feature_weights: Annotated[
        list[str] | None, make_option(metavar="COL=W,...", help="Classic: columns' weights, such as age=7,income=10.")
    ] = None
    ties: Annotated[
        str | None, make_option(metavar="RULE", help="Classic: rows tied at rank k share, or the first wins.")
    ] = None
    tie_break: Annotated[
        str | None, make_option(metavar="RULE", help="Classic: nearest, next or weighted settles a drawn vote.")
    ] = None

    def list_given_flags(self) -> list[str]:
        """Return the flags of the options that were given."""
        values_by_flag = {
            "-k": self.k,
            "--weights": self.weights,
            "--metric": self.metric,
            "-p": self.p,
            "--window": self.window,
            "--scale": self.scale,
            "--feature-weights": self.feature_weights,
            "--ties": self.ties,
            "--tie-break": self.tie_break,
        }
        return [flag for flag, value in values_by_flag.items() if value is not None]

    def to_settings(self, table: "Table") -> "KNNSettings":
        """Return the `KNNSettings` for these options, with defaults for those not given.

        Column names are resolved against `table`.
        """
        from nearkin._core.settings import KNNSettings

        parameters: dict[str, Any] = {  # The keys are the estimators' public parameter names.
            "n_neighbors": _parse_n_neighbors(self.k),
            "weights": _parse_choices(self.weights),
            "metric": _parse_choices(self.metric),
            "p": self.p,
            "window": self.window,
            "scale": _parse_choices(self.scale),
            "feature_weights": parse_column_values(self.feature_weights, table, "--feature-weights"),
            "ties": self.ties,
            "tie_break": self.tie_break,
        }
        return KNNSettings(**{name: value for name, value in parameters.items() if value is not None})


def _parse_n_neighbors(text: str | None) -> int | str | list[int] | None:
    """Parse the value of -k as "auto", one count or a list of counts."""
    if text is None:
        return None
    if text.strip().lower() == "auto":
        return "auto"
    counts = parse_integer_ranges(text, "-k")
    return counts[0] if len(counts) == 1 else counts


def _parse_choices(text: str | None) -> str | list[str] | None:
    """Parse comma-separated `text` as one lower-case name, or a list if there are several."""
    if text is None:
        return None
    choices = [choice.strip().lower() for choice in text.split(",")]
    return choices[0] if len(choices) == 1 else choices

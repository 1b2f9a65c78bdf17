"""The response of /explain, as Pydantic models. They are used only to generate the OpenAPI schema.

Their names and docstrings are published in that schema.
"""

from pydantic import BaseModel, ConfigDict

Label = str | bool | int | float
Value = Label | list[float | None] | None  # A list is a vector, or a location as [latitude, longitude].


class _Documented(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class StoredRow(_Documented):
    """A row that the model holds."""

    row: int
    """Its row number."""
    id: str | None
    """Its label, if the model has an id column."""
    target: Label
    values: dict[str, Value]
    """Its features, by column."""


class NearbyRow(StoredRow):
    """A stored row, with its distance from the query."""

    distance: float | None


class Neighbour(NearbyRow):
    """A stored row that votes. The prediction is the sum of weight times adjusted over all neighbours."""

    weight: float
    adjusted: float | dict[str, float]
    """The target plus the adjustments; for a classifier, by class."""
    adjustments: dict[str, float]
    """By column, in the target's units; for a classifier, in the probability of the predicted class."""
    distance_shares: dict[str, float]
    """Each column's fraction of the distance."""
    similarity: float | None
    """From 0 to 1."""
    net_adjustment: float
    gross_adjustment: float
    distance_km: float | None = None
    """Present if the model has a location."""
    contrasts: dict[str, str] = {}
    """By column, a phrase that contrasts the neighbour with the query."""


class GridLine(_Documented):
    """One column or location of the adjustment grid. Its lists follow the order of the neighbours."""

    name: str
    columns: list[str]
    value: Value
    """The query's value."""
    values: list[Value]
    details: dict[str, list[str]]
    """By part, such as a date's weekday: the query's text, then each neighbour's."""
    assumed: Value
    """The value that was assumed in place of a missing one."""
    distances_km: list[float | None] | None
    adjustments: list[float | None] | None


class OmittedNeighbours(_Documented):
    """The neighbours of least weight, which count in the prediction but exceed the response's limit."""

    count: int
    weight: float
    """Their total weight."""


class Subject(_Documented):
    """The case that a query is about."""

    id: str | None
    """Its label, if the request or a matching stored row gives one."""
    target: Label | None
    """Its recorded target, if it is a stored row."""
    own_rows: list[StoredRow]
    """Other stored rows with its id, such as earlier sales, which are not comparables."""


class QueryExplanation(_Documented):
    """The explanation of one row's prediction."""

    query: int
    """The row's index in the request."""
    values: dict[str, Value]
    assumed: dict[str, Value]
    """The values that were assumed in place of missing ones."""
    prediction: Label | None
    """Null if no stored row is eligible as a neighbour."""
    probabilities: dict[str, float] | None = None
    """By class; present for a classifier's prediction."""
    coverage: float | None = None
    """Present for a regressor's prediction, as are lower and upper."""
    lower: float | None = None
    upper: float | None = None
    flags: list[str]
    """The reasons to distrust the prediction."""
    neighbours: list[Neighbour]
    """In descending order of absolute weight."""
    omitted_neighbours: OmittedNeighbours | None = None
    """Present only if neighbours is incomplete."""
    grid: list[GridLine]
    subject: Subject
    nearest_of_another_class: NearbyRow | None = None


class Explanation(_Documented):
    """The stored rows behind each prediction."""

    target: str
    queries: list[QueryExplanation]

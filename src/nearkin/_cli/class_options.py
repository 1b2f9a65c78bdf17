"""The options that take CLASS=NUMBER pairs: `fit --class-weight` and `predict --threshold`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nearkin._errors import NearkinError

if TYPE_CHECKING:
    from nearkin._core.training_data import ClassWeight
    from nearkin._inspection.thresholds import DecisionThresholds
    from nearkin._schema.target import Target
    from nearkin._table.table import RawColumn

ClassWeightOption = Annotated[
    list[str] | None,
    Option("--class-weight", metavar="CLASS=W", help="Make a class's rows count W times; or give: balanced."),
]
ClassThresholdOption = Annotated[
    list[str] | None,
    Option("--threshold", metavar="CLASS=P", help="Predict this class wherever its probability is at least P."),
]


def parse_class_weight(texts: Sequence[str] | None, y: "RawColumn | None", task: str | None) -> "ClassWeight":
    """Parse the `--class-weight` values as the estimators' `class_weight`: None, "balanced" or a dict by class.

    The class labels are inferred from the target column `y` and from `task`.
    """
    from nearkin._schema.target import infer_target

    if not texts:
        return None
    target = infer_target(y, task)[0]
    if target.classes is not None and [text.strip().lower() for text in texts] == ["balanced"]:
        return "balanced"
    return _parse_class_values(texts, target, "--class-weight", "balanced, or CLASS=WEIGHT")


def parse_thresholds(texts: Sequence[str] | None, target: "Target") -> "DecisionThresholds | None":
    """Parse the `--threshold` values as decision thresholds for `target`'s classes; None if `texts` is empty."""
    from nearkin._inspection.thresholds import DecisionThresholds

    if not texts:
        return None
    thresholds_by_class = _parse_class_values(texts, target, "--threshold", "CLASS=PROBABILITY")
    assert target.classes is not None
    return DecisionThresholds.from_mapping(thresholds_by_class, target.classes.tolist())


def _parse_class_values(texts: Sequence[str], target: "Target", flag: str, expected_syntax: str) -> dict[Any, float]:
    """Parse CLASS=NUMBER pairs, such as "yes=3,no=1", into a dict from class label to number.

    A label may contain a comma or an equals sign, as "<=50K" does. `flag` and `expected_syntax` are used in error
    messages.
    """
    if target.classes is None:
        raise NearkinError(f"{flag} is for classes, but {target.name!r} is predicted as a number.")
    values_by_class: dict[Any, float] = {}
    for text in texts:
        is_one_pair = (
            text.count("=") == 1 or parse_class_label(text.rpartition("=")[0], target) in target.classes.tolist()
        )
        for pair in [text] if is_one_pair else text.split(","):
            name, _, value = pair.rpartition("=")
            try:
                label, number = parse_class_label(name, target), float(value)
            except ValueError:
                label = None
            if label is None:
                raise NearkinError(f"{flag} takes {expected_syntax}, such as {target.classes[-1]}=0.3, not {pair!r}.")
            if label in values_by_class:
                raise NearkinError(f"{flag} gives {label!r} twice.")
            values_by_class[label] = number
    return values_by_class


def parse_class_label(text: str, target: "Target") -> Any:
    """Parse `text` as a class label, in the same way as a cell of the target column in a file.

    The label need not be one of `target.classes`. Return None if `text` is a missing value.
    """
    from nearkin._io.file_options import FileOptions
    from nearkin._io.read import build_single_row_table

    try:
        target, (code,) = target.encode(build_single_row_table({"class": text}, FileOptions(), "").get_column("class"))
    except NearkinError:  # The classes are numeric and `text` is not.
        return text
    assert target.classes is not None
    return None if code != code else target.classes.tolist()[int(code)]

"""Notes on a model's targets, which a fit issues as warnings."""

from nearkin._core.model import Model
from nearkin._core.target_outliers import describe_nominal_targets
from nearkin._inspection.summary import describe_target_outliers


def describe_unusual_targets(model: Model) -> list[str]:
    """Return notes on mistyped targets, unless `keep_extremes` accepts them, and on nominal ones."""
    if model.class_count:
        return []
    typo_notes = [] if model.metadata.parameters.get("keep_extremes") else describe_target_outliers(model)
    return [*typo_notes, *describe_nominal_targets(model.target.name, model.rows.targets)]

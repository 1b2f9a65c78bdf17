"""Plain-language descriptions of a model's held-out scores, for the page "The model"."""

from typing import NamedTuple

from nearkin._evaluation.formatting import format_score
from nearkin._evaluation.scorecard import HIGHER_IS_BETTER
from nearkin._serialization import State
from nearkin._text.formatting import SCORE_NAMES

_DEFINITIONS = {
    "rmse": "The typical error, with large errors counting more.",
    "mae": "The average error.",
    "accuracy": "How often the most probable class is right.",
    "auc": "How well the probabilities rank the rows. Chance is 0.5, and 1 is perfect.",
    "average_precision": "How many of the rows ranked highest for {rare_class} belong to it.",
    "brier": "The squared error of the probabilities.",
    "log_loss": "The error of the probabilities, with confident mistakes counting most.",
}
# The consequence of a score that is worse than the baseline's.
_CONSEQUENCES = {
    "rmse": "On these rows, the mean would have been the better prediction.",
    "mae": "On an ordinary row, the mean would have been nearer.",
    "accuracy": "Do not rely on the predicted class alone; look at the probabilities.",
    "auc": "It does not rank the rows better than chance.",
    "average_precision": "The rows that it ranks highest are no likelier than the others.",
    "brier": "Do not take its probabilities at face value.",
    "log_loss": "It is sometimes very sure and wrong, so do not take probabilities near 0% or 100% at face value.",
}


class ScoreDescription(NamedTuple):
    """One held-out score of a model and of the baseline, formatted."""

    key: str  # in the summary
    name: str
    definition: str
    is_higher_better: bool
    model_text: str
    baseline_text: str
    warning: str | None  # set if the model's score is worse than the baseline's


def describe_scores(summary: State) -> list[ScoreDescription]:
    """Describe the scores in a result of `summarize_model`, starting with its "chief_score"; [] if it has none."""
    errors, baseline = summary["error"], summary["baseline"]
    keys = sorted((key for key in _DEFINITIONS if key in errors), key=lambda key: key != summary["chief_score"])
    rare_class = "the rarer class" if len(summary["classes"] or ()) == 2 else "a class"
    descriptions = []
    for key in keys:
        model_text, baseline_text = (format_score(key, scores[key]) for scores in (errors, baseline))
        is_higher_better, warning = key in HIGHER_IS_BETTER, None
        if model_text != baseline_text and (errors[key] < baseline[key]) == is_higher_better:
            warning = (
                f"Its {SCORE_NAMES[key]} is worse than that of the plain guess: {model_text} against {baseline_text}. "
                f"{_CONSEQUENCES[key]}"
            )
        definition = _DEFINITIONS[key].format(rare_class=rare_class)
        descriptions.append(
            ScoreDescription(key, SCORE_NAMES[key], definition, is_higher_better, model_text, baseline_text, warning)
        )
    return descriptions

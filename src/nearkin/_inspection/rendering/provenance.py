"""What a download must state to be read alone: its subject, changes, filter, model and date."""

import re
from datetime import date

from nearkin._inspection.query_explanation import QueryExplanation
from nearkin._inspection.rendering.layout import ExplanationLayout
from nearkin._version import __version__

MAX_FILENAME_PART_LENGTH = 60  # characters


def format_title(explanation: QueryExplanation) -> str:
    """Return the heading of a download, which names the target and the subject."""
    subject = explanation.subject.label or "a new row"
    is_changed = bool(explanation.changed_group_names)
    return f"Predicted {explanation.target.name} for {subject}" + ", with changes" * is_changed


def build_filename(explanation: QueryExplanation, suffix: str) -> str:
    """Return a file name such as "price-12-Elm-St-what-if-2025-01-31.xlsx". `suffix` includes the dot."""
    parts = [
        explanation.target.name,
        explanation.subject.label or "new row",
        "what-if" * bool(explanation.changed_group_names),
        date.today().isoformat(),
    ]
    return "-".join(word for part in parts for word in re.findall(r"\w+", part[:MAX_FILENAME_PART_LENGTH])) + suffix


def list_provenance(
    explanation: QueryExplanation, layout: ExplanationLayout, model_description: str
) -> list[tuple[str, str]]:
    """Return (heading, text) pairs that say what was predicted, from which rows, by which model and when."""
    entries = [
        ("Subject", explanation.subject.label or "a new row"),
        (f"Recorded {explanation.target.name}", layout.recorded_target or "none"),
        ("Own history", layout.earlier_sales_text),
        ("Changes", " ".join(layout.change_sentences).removeprefix("Changed: ") or "none"),
        ("Filters", layout.filter_text or "none"),
        ("Model", model_description),
        ("Prepared", f"{date.today().isoformat()}, with nearkin {__version__}"),
    ]
    return [(heading, text) for heading, text in entries if text]

"""The Jinja environment of the pages. Autoescaping is on, so users' text is never interpreted as HTML."""

from typing import Any

from fastapi.responses import HTMLResponse

from nearkin._errors import format_for_cli
from nearkin._evaluation.formatting import format_score
from nearkin._report.templating import create_environment
from nearkin._serve.fields import FIELD_CHOICES, FILE_OPTION_LABELS, format_for_page
from nearkin._text.formatting import SCORE_NAMES, capitalize_first, format_count, format_value

_environment = create_environment("nearkin._serve")
_environment.globals |= {"format_count": format_count, "format_score": format_score, "score_names": SCORE_NAMES}
_environment.globals |= {"field_choices": FIELD_CHOICES, "file_option_labels": FILE_OPTION_LABELS}
_environment.filters |= {
    "capitalize_first": capitalize_first,
    "format_for_cli": format_for_cli,
    "format_for_page": format_for_page,
    "format_value": format_value,
}


def render_template(template: str, status_code: int = 200, **context: Any) -> HTMLResponse:
    """Render the template file called `template` with `context`, and return it as an HTML response."""
    return HTMLResponse(_environment.get_template(template).render(context), status_code)

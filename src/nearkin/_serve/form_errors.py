"""The exception for invalid form fields."""

from nearkin._errors import NearkinError


class FormValidationError(NearkinError):
    """Invalid input in a form. `field_errors` maps the name of each invalid field to its error message."""

    def __init__(self, field_errors: dict[str, str]) -> None:
        super().__init__(" ".join(field_errors.values()))
        self.field_errors = field_errors

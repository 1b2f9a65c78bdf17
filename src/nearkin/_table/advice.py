"""Advice for error messages about cells that cannot be parsed.

In Python, such cells may be passed to an estimator in a frame, so the advice names the function that takes the
parameter.
"""

from nearkin._errors import AdvicePart, build_variant_message, format_option

IN_READ_TABLE = build_variant_message(python_text=" in read_table", cli_text="")
INVALID_CELL_ADVICE = AdvicePart(
    " Correct it, name it with ",
    format_option("missing"),
    IN_READ_TABLE,
    ", or give ",
    format_option("invalid", "missing"),
    ".",
)


def build_correction_advice(parameter: str) -> AdvicePart:
    """Return advice to correct the cell or to set `parameter`."""
    return AdvicePart(" Correct it, or give ", format_option(parameter), IN_READ_TABLE, ".")


def build_choice_advice(parameter: str, first: object, second: object) -> AdvicePart:
    """Return advice to set `parameter` to either `first` or `second`."""
    return AdvicePart(
        " Give ", format_option(parameter, first), " or ", format_option(parameter, second), IN_READ_TABLE, "."
    )

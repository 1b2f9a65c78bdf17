"""The Jinja environment shared by the reports and the web application."""

from collections.abc import Callable

from jinja2 import Environment, PackageLoader, StrictUndefined


def create_environment(package: str, finalize: Callable[[object], object] | None = None) -> Environment:
    """Create an autoescaping environment for the `templates` directory of `package`.

    `finalize` is applied to the value of each expression before it is escaped.
    """
    return Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=finalize,
    )

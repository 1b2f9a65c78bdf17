"""Support for option groups: dataclasses that declare options once for several commands."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

from nearkin._cli.streams import suppress_broken_pipe


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for Typer, replacing each dataclass parameter in its signature with the dataclass's fields.

    The wrapper constructs the dataclasses from the parsed options and calls `command` with them.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }
    group_parameters = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat_parameters = [
        parameter
        for name in parameters
        for parameter in (group_parameters[name].values() if name in groups else [parameters[name]])
    ]

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        group_instances = {
            name: group(**{field: values.pop(field) for field in group_parameters[name]})
            for name, group in groups.items()
        }
        with suppress_broken_pipe():  # Needed inside Typer too, which would report a broken pipe as a failure.
            command(**values, **group_instances)

    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return run_command

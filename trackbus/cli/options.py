"""Generating a command's flags from the settings."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from trackbus.config.settings import Settings, get_choices

_CONFIG_OPTION = typer.Option(
    envvar="TRACKBUS_CONFIG", show_envvar=False, metavar="FILE.toml", help="A site file, with settings and cameras."
)


def create_switch(flag: str, help: str) -> Any:
    """An option without a value. typer's help would otherwise show `<bool>`, as if it took one."""
    return typer.Option(flag, help=help, metavar="")


def format_default(name: str) -> str:
    default = Settings.model_fields[name].default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, list):
        return ", ".join(default)
    return "" if default is None else str(default)


def format_description(name: str) -> str:
    """The setting's description, with its choices if it has several."""
    field = Settings.model_fields[name]
    choices = get_choices(field.annotation)
    return f"{field.description} One of: {', '.join(choices)}." if len(choices) > 1 else str(field.description)


def _create_parameter(name: str) -> inspect.Parameter:
    """Values stay text, so that flags, variables and the file are validated by the same code."""
    field = Settings.model_fields[name]
    flag_name = name.replace("_", "-")
    flags = f"--{flag_name}"
    value_type: Any = str
    if field.annotation is bool:
        value_type = bool
        flags += f"/--no-{flag_name}"
    elif get_origin(field.annotation) is list:
        value_type = list[str]
    help_text = format_description(name)
    if default := format_default(name):
        help_text += f" Default: {default}."
    option = typer.Option(flags, help=help_text, metavar="", show_default=False, rich_help_panel=field.title)
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_settings(*groups: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the flags of these groups or single settings.

    The command's first two parameters get the flags that were given, and the path of --config.
    """
    names = [name for name, field in Settings.model_fields.items() if field.title in groups or name in groups]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def call_command(config: Path | None, **arguments: object) -> None:
            values = {name: arguments.pop(name) for name in names}
            flags = {name: value for name, value in values.items() if value not in (None, [])}
            command(flags, config, **arguments)

        command_parameters = list(inspect.signature(command).parameters.values())[2:]
        config_parameter = inspect.Parameter(
            "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[Path | None, _CONFIG_OPTION]
        )
        parameters = [*command_parameters, config_parameter, *map(_create_parameter, names)]
        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_command

    return decorate

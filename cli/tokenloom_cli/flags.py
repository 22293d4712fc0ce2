"""Command-line flags and environment variables, made from the fields of a settings class."""

import dataclasses
import inspect
import math
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

import typer

from tokenloom.internal.settings import ServiceSettings

Setting = dataclasses.Field[Any]
Settings = TypeVar("Settings", bound=ServiceSettings)
Command = Callable[..., None]


def variable_name(setting: Setting) -> str:
    return f"TOKENLOOM_{setting.name.upper()}"


def with_flags(settings: Iterable[Setting]) -> Callable[[Command], Command]:
    """Gives a command that takes `**values` one flag for each setting, after its own."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [*own, *map(_parameter, settings)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def build(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Takes the values that `kind` has a field for."""
    chosen: dict[str, Any] = {}
    for setting in dataclasses.fields(kind):
        if setting.name in values:
            value = values[setting.name]
            chosen[setting.name] = _split_commas(value or ()) if _is_repeated(setting) else value
    return kind(**chosen)


def arguments(settings: ServiceSettings) -> list[str]:
    """The command line that gives these settings."""
    line = []
    for setting in dataclasses.fields(settings):
        value = getattr(settings, setting.name)
        if isinstance(value, bool):
            line.append(f"--{'' if value else 'no-'}{_flag_name(setting)}")
        elif value is not None:
            items = value if _is_repeated(setting) else [value]
            line += [f"--{_flag_name(setting)}={item}" for item in items]
    return line


def _flag_name(setting: Setting) -> str:
    return setting.name.replace("_", "-")


def _is_repeated(setting: Setting) -> bool:
    return typing.get_origin(setting.type) is tuple


def _split_commas(items: Iterable[object]) -> tuple[object, ...]:
    """An environment variable can't be repeated, so it holds a list."""
    parts = (part for item in items for part in (item.split(",") if isinstance(item, str) else [item]))
    return tuple(part for part in parts if part != "")


def _parameter(setting: Setting) -> inspect.Parameter:
    name = _flag_name(setting)
    kind: Any = setting.type
    default = inspect.Parameter.empty if setting.default is dataclasses.MISSING else setting.default
    if _is_repeated(setting):
        kind = list[typing.get_args(kind)[0]]  # type: ignore[misc]
    option = typer.Option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        help=setting.metadata["help"],
        envvar=variable_name(setting),
        min=setting.metadata["at_least"],
        max=setting.metadata["at_most"],
        callback=refuse_non_finite,
    )
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def refuse_non_finite(value: Any) -> Any:
    """NaN passes every comparison with a bound."""
    if isinstance(value, float) and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value

"""Command-line flags and environment variables, made from the fields of a settings class."""

import dataclasses
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tokenloom_cli.variables import PREFIX, warn_of_unknown_variables

CommandFunction = Callable[..., None]


class GroupedCommand(TyperCommand):
    """Lists flags under their groups' titles. Typer's own panels would put errors in boxes too."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default = f"{parameter.param_type_name.title()}s"
                groups[getattr(parameter, "rich_help_panel", None) or default].append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def invoke(self, ctx: Any) -> Any:
        warn_of_unknown_variables(ctx)
        return super().invoke(ctx)


def with_flags(settings: Iterable[dataclasses.Field[Any]]) -> Callable[[CommandFunction], CommandFunction]:
    """Gives a command that takes `**values` one flag for each setting, after its own."""

    def decorate(command: CommandFunction) -> CommandFunction:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [*own, *map(_parameter, settings)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _parameter(setting: dataclasses.Field[Any]) -> inspect.Parameter:
    name, repeated = setting.name.replace("_", "-"), setting.type == Sequence[str]
    option = typer.Option(
        f"--{name}/--no-{name}" if setting.type is bool else f"--{name}",
        envvar=f"{PREFIX}{setting.name.upper()}",
        callback=_split_commas if repeated else refuse_non_finite,
        **setting.metadata,
    )
    default = inspect.Parameter.empty if setting.default is dataclasses.MISSING else setting.default
    kind: Any = Annotated[list[str] if repeated else setting.type, option]
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _split_commas(items: list[str]) -> list[str]:
    """An environment variable can't be repeated, so it holds a list."""
    return [part for item in items for part in item.split(",") if part]


def refuse_non_finite(value: Any) -> Any:
    """NaN passes every comparison with a bound."""
    if isinstance(value, float) and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value

"""`--config FILE`: the services' flags in TOML. Flags and variables come before it."""

import dataclasses
import difflib
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from tokenloom_common.failures import StartupError

Settings = Mapping[str, dataclasses.Field[Any]]


def read_config(
    path: str, known: Mapping[str, Settings], wanted: Mapping[str, Collection[str]]
) -> dict[str, Any]:
    """One file serves every service: the top is for all that have the key, and `[frontend]` is for one.

    `known` has each service's settings. `wanted` names those to take from each table, later tables winning.
    """
    try:
        document = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"--config {path} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"--config {path} isn't TOML in UTF-8: {error}") from error
    # `executor` is a table's name and a flag's.
    tables = {name: document.pop(name) for name in known if isinstance(document.get(name), dict)}
    every = {name: setting for settings in known.values() for name, setting in settings.items()}
    top = _checked(f"--config {path}:", document, every)
    checked = {
        name: _checked(f"--config {path}: [{name}]", tables.get(name, {}), known[name]) for name in known
    }
    values = dict(top)
    for service, names in wanted.items():
        values |= {name: value for name, value in checked[service].items() if name in names}
    return values


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    return "".join(
        f"; did you mean {each}?" for each in difflib.get_close_matches(name, list(known), 1, 0.75)
    )


def _checked(place: str, table: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    # It takes a tenth of a second to import, which `tokenloom health` shouldn't pay.
    import pydantic

    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in settings:
            raise StartupError(f"{place} {key!r} is not a setting{nearest(name, settings)}")
        if name in values:
            raise StartupError(f"{place} {key} is set twice")
        kind, bounds = settings[name].type, settings[name].metadata
        if kind == Sequence[str] and isinstance(value, str):
            value = [value]
        field: Any = Annotated[kind, pydantic.Field(ge=bounds.get("min"), le=bounds.get("max"))]
        try:
            # Text is parsed as a variable's is, since templates quote their numbers. But true isn't 1.
            values[name] = pydantic.TypeAdapter(field).validate_python(
                value, strict=not isinstance(value, str)
            )
        except pydantic.ValidationError as error:
            raise StartupError(f"{place} {key} is {value!r}: {error.errors()[0]['msg'].lower()}") from error
    return values

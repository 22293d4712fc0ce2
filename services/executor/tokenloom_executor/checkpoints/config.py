"""Checked access to a config.json, or to settings like it."""

import reprlib
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenloom.internal.startup import StartupError


@dataclass(frozen=True)
class Config:
    """A getter's default stands in for a missing key and for null. With no default, the key is required."""

    source: str
    values: Mapping[str, Any]
    prefix: str = ""

    def error(self, key: str, problem: str) -> StartupError:
        return StartupError(f"{self.source}: {self.prefix}{key} {problem}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: object) -> "Config":
        """For missing keys only, since null can mean something else: no window, say."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, **values: object) -> "Config":
        return replace(self, values={**self.values, **values})

    def section(self, key: str) -> "Config":
        values = self._get(key, {})
        if not isinstance(values, dict):
            raise self._wrong(key, "an object")
        return Config(self.source, values, f"{self.prefix}{key}.")

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 2**24) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            raise self._wrong(key, "a number above 0")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise self._wrong(key, f"a list of {count} numbers above 0")
        return [float(value) for value in values]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false")
        return value

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in supported:
            raise self.error(key, f"{reprlib.repr(value)} isn't supported, only {', '.join(supported)}")
        return value

    def refuse(self, *keys: str) -> None:
        """Fails if any of these settings is turned on."""
        for key in keys:
            if self.values.get(key):
                raise self.error(key, f"isn't supported, and is set to {reprlib.repr(self.values[key])}")

    def _get(self, key: str, default: object) -> Any:
        if not self.has(key) and default is None:
            raise self.error(key, "is missing")
        return self.values[key] if self.has(key) else default

    def _wrong(self, key: str, wanted: str) -> StartupError:
        return self.error(key, f"must be {wanted}, not {reprlib.repr(self.values.get(key))}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max

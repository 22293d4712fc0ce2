"""Parses a config.json, or settings like it, with pydantic. A bad value is one line that names its key."""

import contextlib
import reprlib
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenloom_common.failures import StartupError

Count = Annotated[int, Field(ge=1, le=2**24)]
Index = Annotated[int, Field(ge=0, le=2**24)]
Length = Annotated[int, Field(ge=2, le=2**24)]
LayerCount = Annotated[int, Field(ge=1, le=1024)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

T = TypeVar("T")


class ConfigError(Exception):
    """Starts with the key. `reading` adds the file."""


class Config(BaseModel):
    """Unknown keys are ignored. Null stands for the default, unless the field can be None."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)
    # Keys that would change the results and aren't implemented. Any of them that is turned on is refused.
    unsupported: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        for key in filter(values.get, cls.unsupported):
            raise ConfigError(f"{prefix}{key} isn't supported, and is set to {reprlib.repr(values[key])}")
        nullable = {key for key, field in cls.model_fields.items() if NoneType in get_args(field.annotation)}
        try:
            return cls.model_validate({k: v for k, v in values.items() if v is not None or k in nullable})
        except ValidationError as errors:
            error = errors.errors()[0]
            key, found = prefix + ".".join(map(str, error["loc"])), reprlib.repr(error["input"])
            if error["type"] == "missing":
                raise ConfigError(f"{key} is missing") from None
            if error["type"] == "literal_error":
                raise ConfigError(f"{key} {found} isn't supported, only {error['ctx']['expected']}") from None
            raise ConfigError(f"{key} {error['msg'].replace('Input should', 'must')}, not {found}") from None


def choose(options: Mapping[str, T], key: str, value: object) -> T:
    if not isinstance(value, str) or value not in options:
        raise ConfigError(f"{key} {reprlib.repr(value)} isn't supported, only {', '.join(options)}")
    return options[value]


@contextlib.contextmanager
def reading(source: object) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise StartupError(f"{source}: {error}") from None

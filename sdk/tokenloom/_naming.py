"""Errors that say which argument was wrong, and where in it. Protobuf's own say neither."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import grpc

from tokenloom._errors import make_error

T = TypeVar("T")

_WRONG = (ValueError, OverflowError, TypeError, AttributeError)


@contextlib.contextmanager
def naming(argument: str) -> Iterator[None]:
    """A bad value becomes an InvalidArgumentError, and a bad type a TypeError."""
    try:
        yield
    except _WRONG as error:
        place = argument + getattr(error, "place", "")
        if isinstance(error, TypeError | AttributeError):
            raise TypeError(f"{place} has the wrong type: {error}") from None
        metadata = {"field": argument}
        raise make_error(
            grpc.StatusCode.INVALID_ARGUMENT, f"{place}: {error}", "BAD_FIELD", metadata
        ) from None


@contextlib.contextmanager
def at(step: str) -> Iterator[None]:
    """Adds a step, such as `.content`, to the place that `naming` reports."""
    try:
        yield
    except _WRONG as error:
        vars(error)["place"] = step + getattr(error, "place", "")
        raise


def each(convert: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    converted = []
    for index, item in enumerate(items):
        with at(f"[{index}]"):
            converted.append(convert(item))
    return converted

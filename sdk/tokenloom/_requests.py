"""Keyword arguments to request messages. The server checks values; this checks only that they fit."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from tokenloom._errors import make_error
from tokenloom._options import CallOptions
from tokenloom._prompts import json_text, prompt_message, schema_text, tool_message
from tokenloom.v1 import common_pb2, inference_pb2

Request = TypeVar("Request", bound=Message)

_TOOL_MODES = {"auto": "TOOL_MODE_UNSPECIFIED", "none": "TOOL_MODE_NONE", "required": "TOOL_MODE_REQUIRED"}


def _listed(value: Any) -> Iterable[Any]:
    """A string would otherwise count as a list of its characters."""
    return [value] if isinstance(value, str) else value


def _enum(prefix: str, names: list[str], value: str) -> str:
    if value not in names:
        raise ValueError(f"{value!r} is not one of {', '.join(names)}")
    return f"{prefix}_{value.upper()}"


# The keywords that aren't simply a field's name and value.
_FIELDS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "prompt": lambda value: {"prompt": prompt_message(value)},
    "inputs": lambda value: {"inputs": [prompt_message(item) for item in _listed(value)]},
    "continuations": lambda value: {"continuations": [prompt_message(item) for item in _listed(value)]},
    "stop": lambda value: {"strings": _listed(value)},
    "stop_token_ids": lambda value: {"token_ids": value},
    "logit_bias": lambda value: {"logit_bias": dict(value)},
    "json_schema": lambda value: {"json_schema": schema_text(value)},
    "one_of": lambda value: {"one_of": inference_pb2.StringList(values=_listed(value))},
    "tools": lambda value: {"tools": [tool_message(tool) for tool in value]},
    "tool_choice": lambda value: (
        {"tool_mode": _TOOL_MODES[value]} if value in _TOOL_MODES else {"tool_name": value}
    ),
    "template_args": lambda value: {"template_args_json": json_text(value)},
    "adapter": lambda value: {"adapter": common_pb2.Adapter(name=value) if isinstance(value, str) else value},
    "priority": lambda value: {"priority": _enum("PRIORITY", ["low", "normal", "high"], value)},
    "pooling": lambda value: {"pooling": _enum("POOLING", ["last", "mean"], value)},
}


def build_request(kind: type[Request], allowed: Any, options: Mapping[str, Any], **required: Any) -> Request:
    """`allowed` is the TypedDict of the call's options."""
    for name in options:
        if name not in allowed.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
    chosen = {k: v for k, v in options.items() if v is not None and k not in CallOptions.__optional_keys__}
    request = kind()
    for name, value in (required | chosen).items():
        with naming(name):
            [(field, value)] = (_FIELDS[name](value) if name in _FIELDS else {name: value}).items()
            owner = _owner(request, field)
            owner.MergeFrom(type(owner)(**{field: value}))
    return request


@contextlib.contextmanager
def naming(field: str) -> Iterator[None]:
    """Protobuf's own errors don't say which argument was wrong."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        message = f"{field}: {error}"
        raise make_error(grpc.StatusCode.INVALID_ARGUMENT, message, "BAD_FIELD", {"field": field}) from None
    except (TypeError, AttributeError) as error:
        raise TypeError(f"{field} has the wrong type: {error}") from None


def _owner(request: Any, field: str) -> Any:
    """The part of the request that has this field. A second member of a oneof would erase the first."""
    if field in request.DESCRIPTOR.fields_by_name:
        return request
    if field in inference_pb2.Chat.DESCRIPTOR.fields_by_name:
        if not request.prompt.HasField("chat"):
            raise ValueError("needs a prompt that is a list of messages")
        return request.prompt.chat
    if field in inference_pb2.Constraint.DESCRIPTOR.fields_by_name:
        if other := request.constraint.WhichOneof("kind"):
            raise ValueError(f"can't be combined with {other}")
        return request.constraint
    return request.sampling if field in common_pb2.Sampling.DESCRIPTOR.fields_by_name else request.stopping

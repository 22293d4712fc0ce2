"""Keyword arguments to request messages. The server checks values; this checks only that they fit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message

from tokenloom._naming import each, naming
from tokenloom._options import CallOptions
from tokenloom._prompts import json_text, prompt_message
from tokenloom._schemas import answer_schema, response_format_field, tool_choice_field, tool_message
from tokenloom.v1 import common_pb2, inference_pb2

Request = TypeVar("Request", bound=Message)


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
    "inputs": lambda value: {"inputs": each(prompt_message, _listed(value))},
    "continuations": lambda value: {"continuations": each(prompt_message, _listed(value))},
    "documents": lambda value: {"documents": list(_listed(value))},
    "stop": lambda value: {"strings": _listed(value)},
    "stop_token_ids": lambda value: {"token_ids": value},
    "logit_bias": lambda value: {"logit_bias": dict(value)},
    "json_schema": lambda value: {"json_schema": answer_schema(value)},
    "response_format": response_format_field,
    "one_of": lambda value: {"one_of": inference_pb2.StringList(values=_listed(value))},
    "tools": lambda value: {"tools": each(tool_message, value)},
    "tool_choice": tool_choice_field,
    "template_args": lambda value: {"template_args_json": json_text(value)},
    "adapter": lambda value: {"adapter": common_pb2.Adapter(name=value) if isinstance(value, str) else value},
    "priority": lambda value: {"priority": _enum("PRIORITY", ["low", "normal", "high"], value)},
    "pooling": lambda value: {"pooling": _enum("POOLING", ["last", "mean", "first"], value)},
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
            for field, content in (_FIELDS[name](value) if name in _FIELDS else {name: value}).items():
                owner = _owner(request, field)
                owner.MergeFrom(type(owner)(**{field: content}))
    _simplify_auto(request)
    return request


def _simplify_auto(request: Any) -> None:
    """With no constraint, AUTO is the same as no choice, which is all that an older server understands."""
    has_constraint = isinstance(request, inference_pb2.GenerateRequest) and request.HasField("constraint")
    if "prompt" in request.DESCRIPTOR.fields_by_name and not has_constraint:
        chat = request.prompt.chat
        if chat.tool_mode == inference_pb2.TOOL_MODE_AUTO:
            chat.tool_mode = inference_pb2.TOOL_MODE_UNSPECIFIED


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

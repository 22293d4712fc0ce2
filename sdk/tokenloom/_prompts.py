"""Prompts, from Python values to messages. A chat may be in our own form or in OpenAI's."""

import base64
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from tokenloom._naming import at, each
from tokenloom._options import Prompt
from tokenloom.v1 import common_pb2, inference_pb2

M = TypeVar("M", bound=Message)

_DATA_URL = re.compile(r"data:[^,]*;base64,")
# OpenAI's messages may have these, and no chat template is given them.
_UNREAD = ("name", "annotations", "parsed")


def prompt_message(prompt: Prompt) -> inference_pb2.Prompt:
    if isinstance(prompt, inference_pb2.Prompt):
        return prompt
    if isinstance(prompt, str):
        return inference_pb2.Prompt(text=prompt)
    if (
        isinstance(prompt, bytes | bytearray | Mapping)
        or not isinstance(prompt, Iterable)
        or _is_model(prompt)
    ):
        raise TypeError(f"expected text, token ids or a list of messages, not {type(prompt).__name__}")
    items: list[Any] = list(prompt)
    if items and (isinstance(items[0], Mapping) or _is_model(items[0])):
        return inference_pb2.Prompt(chat=inference_pb2.Chat(messages=each(_chat_message, items)))
    return inference_pb2.Prompt(tokens=common_pb2.TokenIds(ids=items))


def fields_of(value: Any) -> dict[str, Any]:
    """Of a dict, or of one of the openai package's objects. None counts as absent."""
    if _is_model(value):
        value = value.model_dump(warnings=False)
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a dict, not {type(value).__name__}")
    return {name: item for name, item in value.items() if item is not None}


def unwrapped(value: Any) -> dict[str, Any]:
    """OpenAI puts a tool, a call and a tool choice inside {"type": "function", "function": ...}."""
    fields = fields_of(value)
    if (kind := fields.pop("type", "function")) != "function":
        with at(".type"):
            raise ValueError(f"only 'function' is supported, not {kind!r}")
    with at(".function"):
        return fields_of(fields.pop("function", {})) | fields


def filled(kind: type[M], fields: Mapping[str, Any]) -> M:
    """One field at a time, so that an error names it."""
    message = kind()
    for name, value in fields.items():
        with at(f".{name}"):
            message.MergeFrom(kind(**{name: value}))
    return message


def json_text(value: Mapping[str, Any]) -> str:
    return json.dumps(dict(value), ensure_ascii=False, allow_nan=False)


def _is_model(value: object) -> bool:
    return hasattr(value, "model_dump")


def _chat_message(message: Any) -> inference_pb2.ChatMessage:
    fields = {name: value for name, value in fields_of(message).items() if name not in _UNREAD}
    if fields.get("role") == "developer":
        fields["role"] = "system"
    for theirs, ours in ("reasoning_content", "reasoning"), ("refusal", "content"):
        if value := fields.pop(theirs, None):
            fields[ours] = fields.get(ours) or value
    if isinstance(fields.get("content"), list | tuple):
        with at(".content"):
            parts = each(_content_part, fields.pop("content"))
        has_image = any(part.HasField("image") for part in parts)
        fields |= {"parts": parts} if has_image else {"content": "".join(part.text for part in parts)}
    with at(".tool_calls"):
        fields["tool_calls"] = each(_tool_call, fields.get("tool_calls", ()))
    return filled(inference_pb2.ChatMessage, fields)


def _content_part(part: Any) -> inference_pb2.ContentPart:
    match {"text": part} if isinstance(part, str) else fields_of(part):
        case {"text": text} | {"refusal": text}:
            return filled(inference_pb2.ContentPart, {"text": text})
        case {"image": os.PathLike() as path}:
            return inference_pb2.ContentPart(image=Path(os.fsdecode(path)).read_bytes())
        case {"image": str()}:
            with at(".image"):
                raise TypeError("expected a file's bytes or a pathlib.Path, not a string")
        case {"image": image}:
            return filled(inference_pb2.ContentPart, {"image": image})
        case {"image_url": {"url": url} | url}:
            with at(".image_url"):
                if not (header := _DATA_URL.match(url)):
                    raise ValueError("must be a data: URL in base64, since nothing is fetched")
                return inference_pb2.ContentPart(image=base64.b64decode(url[header.end() :]))
        case other:
            raise ValueError(f"a part of type {other.get('type')!r} holds neither text nor an image")


def _tool_call(call: Any) -> inference_pb2.ToolCall:
    if isinstance(call, inference_pb2.ToolCall):
        return call
    fields = unwrapped(call)
    fields.pop("parsed_arguments", None)
    if (arguments := fields.pop("arguments", None)) is not None:
        with at(".arguments"):
            fields["arguments_json"] = arguments if isinstance(arguments, str) else json_text(arguments)
    return filled(inference_pb2.ToolCall, fields)

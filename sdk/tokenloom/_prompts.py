"""Prompts, tools and schemas, from Python values to messages."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenloom._options import Prompt, Schema, Tool
from tokenloom._results import ToolCall
from tokenloom.v1 import common_pb2, inference_pb2


def prompt_message(prompt: Prompt) -> inference_pb2.Prompt:
    if isinstance(prompt, inference_pb2.Prompt):
        return prompt
    if isinstance(prompt, str):
        return inference_pb2.Prompt(text=prompt)
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(f"expected text, token ids or a list of messages, not {type(prompt).__name__}")
    items: list[Any] = list(prompt)
    if items and isinstance(items[0], Mapping):
        return inference_pb2.Prompt(chat=inference_pb2.Chat(messages=map(_chat_message, items)))
    return inference_pb2.Prompt(tokens=common_pb2.TokenIds(ids=items))


def tool_message(tool: Tool) -> inference_pb2.Tool:
    if not isinstance(tool, Mapping):
        schema = tool.model_json_schema()
        description = schema.pop("description", "")
        tool = {"name": tool.__name__, "description": description, "parameters": schema}
    # The wrapper that chat templates and other APIs put around a tool.
    fields = dict(tool.get("function", tool))
    if (parameters := fields.pop("parameters", None)) is not None:
        fields["parameters_json"] = schema_text(parameters)
    return inference_pb2.Tool(**fields)


def schema_text(schema: Schema) -> str:
    if isinstance(schema, str):
        return schema
    return json_text(schema if isinstance(schema, Mapping) else schema.model_json_schema())


def json_text(value: Mapping[str, Any]) -> str:
    return json.dumps(dict(value), ensure_ascii=False, allow_nan=False)


def _chat_message(message: Mapping[str, Any]) -> inference_pb2.ChatMessage:
    fields = {**message}
    calls = fields.pop("tool_calls", None) or ()
    calls = [dataclasses.asdict(call) if isinstance(call, ToolCall) else call for call in calls]
    return inference_pb2.ChatMessage(**fields, tool_calls=calls)

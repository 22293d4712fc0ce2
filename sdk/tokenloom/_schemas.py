"""Tools and schemas, from Python values to fields. Each may be in our own form or in OpenAI's."""

import json
from collections.abc import Mapping
from typing import Any

from tokenloom._naming import at
from tokenloom._options import Schema, Tool
from tokenloom._prompts import fields_of, filled, json_text, unwrapped
from tokenloom.v1 import inference_pb2

_TOOL_MODES = {"auto": "TOOL_MODE_AUTO", "none": "TOOL_MODE_NONE", "required": "TOOL_MODE_REQUIRED"}
_WRAPPER_KEYS = {"type", "name", "description", "strict", "schema"}


def tool_message(tool: Tool) -> inference_pb2.Tool:
    if isinstance(tool, type):
        schema = tool.model_json_schema()
        description = schema.pop("description", "")
        tool = {"name": tool.__name__, "description": description, "parameters": schema}
    fields = unwrapped(tool)
    if (parameters := fields.pop("parameters", None)) is not None:
        with at(".parameters"):
            fields["parameters_json"] = _schema_text(parameters)
    return filled(inference_pb2.Tool, fields)


def tool_choice_field(choice: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(choice, str):
        return {"tool_mode": _TOOL_MODES[choice]} if choice in _TOOL_MODES else {"tool_name": choice}
    if not (name := unwrapped(choice).get("name")):
        raise ValueError("names no function")
    return {"tool_name": name}


def answer_schema(schema: Schema) -> str:
    """Takes off OpenAI's wrappers. As a schema, one would allow any JSON at all."""
    try:
        value = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        # The server says what is wrong with it.
        value = None
    match value:
        case {"type": "json_object"}:
            return json_text({"type": "object"})
        case {"type": "json_schema", "json_schema": wrapper}:
            with at(".json_schema"):
                return _inner_schema(fields_of(wrapper))
        case Mapping() if _is_wrapper(value):
            return _inner_schema(value)
    return _schema_text(schema)


def response_format_field(form: Schema) -> dict[str, Any]:
    return {} if form == {"type": "text"} else {"json_schema": answer_schema(form)}


def _is_wrapper(value: Mapping[str, Any]) -> bool:
    own_keys = value.keys() & {"name", "strict", "schema"}
    return bool(own_keys) and value.keys() <= _WRAPPER_KEYS and value.get("type") in (None, "json_schema")


def _inner_schema(wrapper: Mapping[str, Any]) -> str:
    with at(".schema"):
        if wrapper.get("schema") is None:
            raise ValueError("is missing")
        return _schema_text(wrapper["schema"])


def _schema_text(schema: Schema) -> str:
    if isinstance(schema, str):
        return schema
    return json_text(schema if isinstance(schema, Mapping) else schema.model_json_schema())

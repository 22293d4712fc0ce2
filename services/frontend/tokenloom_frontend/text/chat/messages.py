"""Checks a Chat, and gives its parts the shapes that chat templates expect."""

import re
from typing import Any

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import bad_field
from tokenloom_frontend.text import limits
from tokenloom_frontend.text.json_fields import object_field

# Each of the names under which templates look for earlier reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
USUAL_ROLES = ("system", "user", "assistant", "tool")
# Templates and tool formats write these unquoted, even inside the spelling of a special token.
_ROLE = re.compile(r"[\w.-]{1,64}")
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")

Message = dict[str, Any]


def read_chat(chat: inference_pb2.Chat, field: str) -> tuple[list[Message], list[Message], dict[str, Any]]:
    """Its messages, its tools and its template's variables."""
    messages, tools = _read_messages(chat, field), _read_tools(chat, field)
    variables = object_field(chat.template_args_json, f"{field}.template_args_json")
    for name in _OWN_VARIABLES:
        if name in variables:
            raise bad_field(f"{field}.template_args_json", f"can't set {name!r}, which the chat itself sets")
    return messages, tools, variables


def text_of(message: inference_pb2.ChatMessage) -> str:
    return message.content or "".join(part.text for part in message.parts)


def _read_messages(chat: inference_pb2.Chat, field: str) -> list[Message]:
    if not chat.messages:
        raise bad_field(f"{field}.messages", "is empty")
    limits.check_count(f"{field}.messages", len(chat.messages), limits.MAX_MESSAGES, "messages")
    messages = [_read_message(one, f"{field}.messages[{at}]") for at, one in enumerate(chat.messages)]
    if chat.continue_last_message and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
        problem = "needs a last message that is the assistant's, with no tool calls"
        raise bad_field(f"{field}.continue_last_message", problem)
    return messages


def _read_tools(chat: inference_pb2.Chat, field: str) -> list[dict[str, Any]]:
    limits.check_count(f"{field}.tools", len(chat.tools), limits.MAX_TOOLS, "tools")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(chat.tools):
        at = f"{field}.tools[{index}]"
        if not _TOOL_NAME.fullmatch(tool.name):
            raise bad_field(f"{at}.name", "must be 1 to 128 letters, digits or any of _ - . : /")
        if tool.name in functions:
            raise bad_field(f"{at}.name", f"is {tool.name!r}, as an earlier tool's is")
        parameters = object_field(tool.parameters_json, f"{at}.parameters_json")
        if parameters.get("type", "object") != "object":
            raise bad_field(f"{at}.parameters_json", 'must be a schema of "type": "object"')
        functions[tool.name] = {
            "name": tool.name,
            "description": tool.description,
            "parameters": parameters or {"type": "object", "properties": {}},
        }
    if chat.HasField("tool_name") and chat.tool_name not in functions:
        raise bad_field(f"{field}.tool_name", f"is {chat.tool_name[:128]!r}, which isn't among the tools")
    if chat.tool_mode not in inference_pb2.ToolMode.values():
        raise bad_field(f"{field}.tool_mode", f"has the unknown value {chat.tool_mode}")
    if chat.tool_mode == inference_pb2.TOOL_MODE_REQUIRED and not functions:
        raise bad_field(f"{field}.tool_mode", "requires a call, but there are no tools")
    return [{"type": "function", "function": function} for function in functions.values()]


def _read_message(source: inference_pb2.ChatMessage, field: str) -> Message:
    if not _ROLE.fullmatch(source.role):
        raise bad_field(f"{field}.role", f"must be one of {', '.join(USUAL_ROLES)}, or the template's own")
    role = source.role.lower() if source.role.lower() in USUAL_ROLES else source.role
    _check_parts(source, field)
    message: Message = {"role": role, "content": text_of(source)}
    for name, owner in (("tool_calls", "assistant"), ("reasoning", "assistant"), ("tool_call_id", "tool")):
        if getattr(source, name) and role != owner and role in USUAL_ROLES:
            raise bad_field(f"{field}.{name}", f"belongs in a message of the role {owner}, not {role}")
    if source.reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, source.reasoning)
    if source.tool_call_id:
        message["tool_call_id"] = source.tool_call_id
    if source.tool_calls:
        calls = enumerate(source.tool_calls)
        message["tool_calls"] = [_read_call(call, f"{field}.tool_calls[{index}]") for index, call in calls]
    return message


def _check_parts(message: inference_pb2.ChatMessage, field: str) -> None:
    if message.parts and message.content:
        raise bad_field(f"{field}.parts", "can't be combined with content")
    for index, part in enumerate(message.parts):
        if not part.WhichOneof("kind"):
            raise bad_field(f"{field}.parts[{index}]", "must hold text or an image")


def _read_call(call: inference_pb2.ToolCall, field: str) -> dict[str, Any]:
    if not call.name:
        raise bad_field(f"{field}.name", "is empty")
    function = {"name": call.name, "arguments": object_field(call.arguments_json, f"{field}.arguments_json")}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})

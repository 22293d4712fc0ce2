"""Writes tools, calls and results into ordinary messages, for a template that has no place for them."""

import json
from typing import Any

from tokenloom_frontend.text.chat.messages import Message
from tokenloom_frontend.text.formats.description import CallFormat


def describe_tools(
    messages: list[Message], tools: list[dict[str, Any]], form: CallFormat, has_system: bool
) -> list[Message]:
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = form.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
    description = (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\n"
        f"To call one, write its name and its arguments in this form:\n{example}"
    )
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{description}"}, *rest]
    if has_system or first["role"] != "user":
        return [{"role": "system" if has_system else "user", "content": description}, *messages]
    return [first | {"content": f"{description}\n\n{first['content']}"}, *rest]


def inline_calls(messages: list[Message], form: CallFormat) -> list[Message]:
    """Results in a row, and a question after them, become one user message: many templates want turns."""
    inlined: list[Message] = []
    after_result = False
    for message in map(dict, messages):
        role, content = message["role"], message["content"]
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        elif calls := message.pop("tool_calls", None):
            written = form.write([call["function"] for call in calls])
            message["content"] = f"{content}\n{written}" if content else written
        if after_result and message["role"] == "user":
            inlined[-1]["content"] += f"\n{message['content']}"
        else:
            inlined.append(message)
        after_result = role == "tool"
    return inlined

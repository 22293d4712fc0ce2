"""How models write reasoning and tool calls. The parser, the grammar and the prompt all follow this table."""

import json
from dataclasses import dataclass
from typing import Any

THINK_OPENING, THINK_CLOSING = "<think>", "</think>"
# In a layout, these stand for the tool's name and for its arguments.
NAME, ARGUMENTS = "{name}", "{arguments}"


@dataclass(frozen=True)
class ToolFormat:
    # What announces a call, and what ends it. Either may be a special token.
    opening: str
    closing: str
    # Several calls are written as: before, layout, between, layout, after.
    layout: tuple[str, ...]
    between: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    # An answer that starts with a call needs no opening.
    bare: bool = False

    def write(self, calls: list[dict[str, Any]]) -> str:
        def write_one(call: dict[str, Any]) -> str:
            values = {NAME: call["name"], ARGUMENTS: json.dumps(call["arguments"], ensure_ascii=False)}
            return "".join(values.get(part, part) for part in self.layout)

        return "".join([*self.before, self.between.join(map(write_one, calls)), *self.after])


def _as_object(key: str) -> tuple[str, ...]:
    return ('{"name": "', NAME, f'", "{key}": ', ARGUMENTS, "}")


HERMES = ToolFormat(
    "<tool_call>", "</tool_call>", ("<tool_call>", "\n", *_as_object("arguments"), "\n", "</tool_call>"), "\n"
)
LLAMA3 = ToolFormat("<|python_tag|>", "", _as_object("parameters"), "; ", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", "", _as_object("arguments"), ", ", ("[TOOL_CALLS]", "["), ("]",))
# Mistral's later models write the name outside the JSON.
CALL_ID_MARK, ARGUMENTS_MARK = "[CALL_ID]", "[ARGS]"
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", "", ("[TOOL_CALLS]", NAME, ARGUMENTS_MARK, ARGUMENTS), "")
TAGS = [THINK_OPENING, THINK_CLOSING, HERMES.opening, HERMES.closing, LLAMA3.opening, MISTRAL.opening]
TAGS += [CALL_ID_MARK, ARGUMENTS_MARK]


def choose_format(setting: str, template: str) -> ToolFormat | None:
    """None if the setting is `auto`, and the template writes calls in no format that is known here."""
    if setting == "mistral" or (setting == "auto" and MISTRAL.opening in template):
        return MISTRAL_NAMED if ARGUMENTS_MARK in template else MISTRAL
    if setting != "auto":
        return {"hermes": HERMES, "llama3": LLAMA3}[setting]
    if HERMES.opening in template:
        # Some families put XML, not JSON, between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA3 if "ipython" in template and '"parameters": ' in template else None

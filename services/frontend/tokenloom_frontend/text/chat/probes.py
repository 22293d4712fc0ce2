"""Made-up conversations, whose renderings show how a template writes a turn."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenloom_common.failures import RequestError
from tokenloom_frontend.text.chat.messages import REASONING_FIELDS, Message

# Words that no template writes of its own accord.
QUESTION, ANSWER, THOUGHT = "probequestion", "probeanswer", "probethought"
FIRST, SECOND = "probe_first", "probe_second"
CALL_ID = "probeid0"
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        f"key_{letter}": {"type": kind, "description": "A value."}
        for letter, kind in zip("abcde", ["string", "string", "number", "boolean", "object"], strict=True)
    },
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": SCHEMA}}
    for name in (FIRST, SECOND)
]

# Takes messages, tools and further variables.
Render = Callable[[list[Message], list[Message], dict[str, Any]], str]


@dataclass(frozen=True)
class Shape:
    """What a template needs of the assistant's messages, where that differs from the usual."""

    null_content: bool = False
    always_reasoning: bool = False
    arguments_as_text: bool = False
    # It writes only a call's id, which must hold the name, as Kimi K2's does.
    names_in_ids: bool = False
    # It refuses calls that come with both reasoning and content, as gpt-oss's does.
    reasoning_or_content: bool = False

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted, ids, count = [], {}, 0
        for message in map(dict, messages):
            if self.always_reasoning and message["role"] == "assistant":
                message.setdefault("reasoning_content", "")
            if calls := [dict(call) for call in message.get("tool_calls", ())]:
                message["tool_calls"] = calls
                if self.null_content and not message["content"]:
                    message["content"] = None
                if self.reasoning_or_content and message["content"]:
                    message = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            for call in calls:
                function = call["function"]
                if self.arguments_as_text:
                    text = json.dumps(function["arguments"], ensure_ascii=False)
                    call["function"] = function | {"arguments": text}
                if self.names_in_ids:
                    ids[call.get("id")] = named = f"functions.{function['name']}:{count}"
                    call["id"], count = named, count + 1
            if message.get("tool_call_id", "") in ids:
                message["tool_call_id"] = ids[message["tool_call_id"]]
            adapted.append(message)
        return adapted


_SHAPES = [
    Shape(),
    Shape(null_content=True),
    Shape(always_reasoning=True),
    Shape(arguments_as_text=True),
    Shape(names_in_ids=True),
]


def answering(content: Any = ANSWER, thinks: bool = False) -> Message:
    return {"role": "assistant", "content": content} | dict.fromkeys(REASONING_FIELDS * thinks, THOUGHT)


def calling(*arguments: dict[str, Any], content: str = "", thinks: bool = False) -> Message:
    """One call for each set of arguments."""
    calls = [
        {"type": "function", "id": f"{CALL_ID}{index}", "function": {"name": name, "arguments": values}}
        for index, (name, values) in enumerate(zip((FIRST, SECOND), arguments, strict=False))
    ]
    return answering(content, thinks) | {"tool_calls": calls}


@dataclass(frozen=True)
class Probes:
    render: Render
    variables: dict[str, Any]
    tools: Sequence[Message] = ()
    shape: Shape = Shape()

    def whole(self, *turns: Message, prompt: bool = False) -> str:
        """Empty if the template refuses the conversation."""
        messages = self.shape.adapt([{"role": "user", "content": QUESTION}, *turns])
        try:
            return self.render(messages, list(self.tools), self.variables | {"add_generation_prompt": prompt})
        except RequestError:
            return ""

    def after_question(self, *turns: Message, prompt: bool = False) -> str:
        return self.whole(*turns, prompt=prompt).rpartition(QUESTION)[2]

    def writes_calls(self) -> bool:
        return ANSWER in self.after_question(calling({"key_a": ANSWER})).partition(FIRST)[2]

    def fitted(self) -> "Probes":
        """With tools if the template takes them, and in the first shape in which it writes a call."""
        offering = replace(self, tools=_TOOLS)
        probes = next((each for each in (offering, self) if each.whole(prompt=True)), None)
        if probes is None:
            # Every further probe would fail too, and perhaps only at the template's time limit.
            return replace(self, render=lambda *_: "")
        shaped = (replace(probes, shape=shape) for shape in _SHAPES)
        probes = next((each for each in shaped if each.writes_calls()), probes)
        if not probes.whole(calling({}, content=ANSWER, thinks=True)):
            return replace(probes, shape=replace(probes.shape, reasoning_or_content=True))
        return probes

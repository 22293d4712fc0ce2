"""Renders a Chat with the model's template."""

import functools
from dataclasses import dataclass
from typing import Any

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.text.chat import tool_fallback
from tokenloom_frontend.text.chat.effort import effort_arguments
from tokenloom_frontend.text.chat.messages import USUAL_ROLES, Message, read_chat
from tokenloom_frontend.text.chat.template import Template
from tokenloom_frontend.text.tool_formats import HERMES, choose_format
from tokenloom_frontend.text.vocabulary.tokenizer import Vocabulary

# Put through a template to see whether, and where, it comes out.
_PROBE = "probe5f0c1e9b7d"
_USER_TURN = {"role": "user", "content": "?"}


@dataclass(frozen=True)
class RenderedChat:
    # With the breaks that keep users' text from spelling special tokens.
    escaped: str
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


class ChatRenderer:
    def __init__(self, vocabulary: Vocabulary, tool_format: str) -> None:
        self._spellings = vocabulary.tokenizer.spellings
        self._named_tokens = vocabulary.named_tokens
        sources = vocabulary.templates
        templates = {n: Template(sources[n], self._spellings) for n in {"default", "tool_use"} & {*sources}}
        self._plain = templates.get("default")
        self._for_tools = templates.get("tool_use", self._plain)
        self.mentions_thinking = any("think>" in template.source for template in templates.values())

        source = self._for_tools.source if self._for_tools else ""
        form = choose_format(tool_format, source)
        self.tool_format = form or HERMES
        tool = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        # A template that teaches the model a format that we can't parse isn't given the tools.
        self.takes_tools = bool(form) and self._shows([_USER_TURN], [{"type": "function", "function": tool}])
        self._knows_format = bool(form)
        self._shows_role = functools.lru_cache(maxsize=256)(self._probe_role)

    def render(self, chat: inference_pb2.Chat, field: str) -> RenderedChat:
        messages, tools, variables = read_chat(chat, field)
        if self._plain is None:
            problem = "the model has no chat template: send text, or start the frontend with --chat-template"
            raise RequestError("TEMPLATE", problem, field=field)
        for index, message in enumerate(messages):
            if message["role"] not in USUAL_ROLES and not self._shows_role(message["role"]):
                problem = f"is {message['role']!r}, which the chat template has no place for"
                raise bad_field(f"{field}.messages[{index}].role", problem)

        template = self._for_tools if tools and self.takes_tools else self._plain
        if not (self._knows_format and template and "tool_calls" in template.source):
            messages = tool_fallback.inline_calls(messages, self.tool_format)
        if tools and not self.takes_tools:
            has_system = self._shows_role("system")
            messages = tool_fallback.describe_tools(messages, tools, self.tool_format, has_system)
        messages = self._escape(messages)
        if chat.continue_last_message:
            messages[-1]["content"] += f"{_PROBE} "
        extra = self._escape(variables) | {"add_generation_prompt": not chat.continue_last_message}
        text = self._run(messages, self._escape(tools) if self.takes_tools else [], extra)
        if chat.continue_last_message:
            text, found, rest = text.rpartition(_PROBE)
            if not found:
                raise RequestError("TEMPLATE", "the chat template leaves out the message to continue")
            # A template that trims the space after the probe would have trimmed the message's own.
            text = text if rest.startswith(" ") else text.rstrip()
        return RenderedChat(text, tools, variables)

    def effort_arguments(self, effort: str) -> dict[str, Any]:
        def renders(variables: dict[str, Any]) -> bool:
            try:
                return bool(self._run([_USER_TURN], [], variables | {"add_generation_prompt": True}))
            except RequestError:
                return False

        return effort_arguments(effort, self._plain.source if self._plain else "", renders)

    def drops_messages(self) -> bool:
        """Whether a question is missing from its own prompt. A template that raises may only want more."""
        try:
            return _PROBE not in self._run([_USER_TURN | {"content": _PROBE}], [], {})
        except RequestError:
            return False

    def _run(self, messages: list[Message], tools: list[dict[str, Any]], extra: dict[str, Any]) -> str:
        template = self._for_tools if tools else self._plain
        variables = {"messages": messages, "tools": tools or None, "documents": None}
        return template.render(self._named_tokens | variables | extra) if template else ""

    def _shows(self, messages: list[Message], tools: list[dict[str, Any]]) -> bool:
        try:
            return _PROBE in self._run(messages, tools, {"add_generation_prompt": True})
        except RequestError:
            return False

    def _probe_role(self, role: str) -> bool:
        message = {"role": role, "content": _PROBE}
        return self._shows([message, _USER_TURN], []) or self._shows([_USER_TURN, message], [])

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        return self._spellings.escape(value) if isinstance(value, str) else value

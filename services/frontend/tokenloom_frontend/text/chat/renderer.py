"""Renders a Chat with the model's template."""

import functools
import json
import re
import time
from dataclasses import dataclass
from typing import Any

from tokenloom.v1 import inference_pb2
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.images.processors import ImageProcessor
from tokenloom_frontend.text import limits
from tokenloom_frontend.text.chat import tool_fallback
from tokenloom_frontend.text.chat.analysis import Analyser, Analysis
from tokenloom_frontend.text.chat.effort import EFFORTS, effort_arguments
from tokenloom_frontend.text.chat.messages import USUAL_ROLES, Message, read_chat
from tokenloom_frontend.text.chat.placeholders import refuse_images, texts_around_images, with_parts
from tokenloom_frontend.text.chat.probes import QUESTION, Probes, answering, calling
from tokenloom_frontend.text.chat.template import Template
from tokenloom_frontend.text.formats.atoms import Atoms
from tokenloom_frontend.text.formats.response_template import declared_format
from tokenloom_frontend.text.vocabulary.spellings import Spellings
from tokenloom_frontend.text.vocabulary.tokenizer import Vocabulary

# Put through a template to see whether, and where, it comes out.
_PROBE = "probe5f0c1e9b7d"
_USER_TURN = {"role": "user", "content": "?"}
# A longer variable is data, such as documents, and not a setting that could change the format.
_MAX_SETTING_CHARS = 64


@dataclass(frozen=True)
class RenderedChat:
    # With the breaks that keep users' text from spelling the template's tokens.
    escaped: str
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    analysis: Analysis


class ChatRenderer:
    def __init__(
        self, vocabulary: Vocabulary, tool_format: str, images: ImageProcessor | None = None
    ) -> None:
        tokenizer = self._tokenizer = vocabulary.tokenizer
        image_tokens = {images.placeholder, images.feature_token} if images else set()
        # A tokenizer that lacks them, as one that --tokenizer names may, can't carry images.
        known = tokenizer.spellings.ids.keys() | tokenizer.added_markers.keys()
        self.images = images if image_tokens <= known else None
        self._always_parts = False
        self._named_tokens = vocabulary.named_tokens
        sources, special = vocabulary.templates, tokenizer.spellings.ids
        templates = {
            n: Template(sources[n], lambda: tokenizer.structure) for n in {"default", "tool_use"} & {*sources}
        }
        self._words = {word for each in templates.values() for word in re.findall(r"\w+", each.source)}
        self._plain = templates.get("default")
        self._for_tools = templates.get("tool_use", self._plain)
        # Some templates for images write nothing for content that is a plain string.
        contents = _PROBE, [{"type": "text", "text": _PROBE}]
        shown = [
            _PROBE in (self._renders([{"role": "user", "content": each}], {}) or "") for each in contents
        ]
        self._always_parts = shown == [False, True]
        self._analyser = Analyser(
            atoms=Atoms(special | tokenizer.added_markers),
            special=special,
            eos={
                spelling
                for spelling, i in (special | tokenizer.added_markers).items()
                if i in vocabulary.eos_ids
            },
            override=tool_format,
            declared=declared_format(vocabulary.response_template),
        )
        self._efforts = {effort: self._effort_arguments(effort) for effort in EFFORTS}
        self._analysis = functools.lru_cache(maxsize=64)(self._analyse)
        self._shows_role = functools.lru_cache(maxsize=256)(self._probe_role)
        self._own_spellings = functools.lru_cache(maxsize=64)(self._spellings_for_assistant)
        system_first = [{"role": "system", "content": _PROBE}, _USER_TURN]
        self._takes_system = _PROBE in (self._renders(system_first, {}) or "")
        # With no variables set.
        self.usual = self._analysis(self._for_tools, "{}")
        tokenizer.protect(
            {*self._structure(list(templates.values())), *(image_tokens & {*tokenizer.added_markers})}
        )

    def render(self, chat: inference_pb2.Chat, field: str) -> RenderedChat:
        messages, tools, variables = read_chat(chat, field)
        if self.images is None:
            refuse_images(chat, field)
        if self._plain is None:
            problem = "the model has no chat template: send text, or start the frontend with --chat-template"
            raise RequestError("TEMPLATE", problem, field=field)
        for index, message in enumerate(messages):
            if message["role"] not in USUAL_ROLES and not self._shows_role(message["role"]):
                problem = f"is {message['role']!r}, which the chat template has no place for"
                raise bad_field(f"{field}.messages[{index}].role", problem)
        variables = self._with_effort(variables)
        guarded = self._tokenizer.structure
        # A variable that no template names changes nothing, and mustn't cost another analysis.
        settings = _settings({name: variables[name] for name in self._words & variables.keys()}, guarded)

        template = (
            self._for_tools
            if tools and self._analysis(self._for_tools, settings).takes_tools
            else self._plain
        )
        analysis = self._analysis(template, settings)
        form, own = analysis.syntax.form.calls[0], self._own_spellings(analysis)
        messages = [self._escape_message(*pair, own) for pair in zip(messages, chat.messages, strict=True)]
        offered = _escape(tools, guarded)
        if not analysis.takes_calls:
            messages = tool_fallback.inline_calls(messages, form)
        if tools and not analysis.takes_tools:
            messages, offered = (
                tool_fallback.describe_tools(messages, offered, form, self._takes_system),
                [],
            )
        if chat.continue_last_message:
            messages[-1]["content"] += f"{_PROBE} "
        extra = _escape(variables, own) | {"add_generation_prompt": not chat.continue_last_message}
        text = self._run(template, analysis.shape.adapt(messages), offered, extra)
        if chat.continue_last_message:
            text, found, rest = text.rpartition(_PROBE)
            if not found:
                raise RequestError("TEMPLATE", "the chat template leaves out the message to continue")
            # A template that trims the space after the probe would have trimmed the message's own.
            text = text if rest.startswith(" ") else text.rstrip()
        return RenderedChat(text, tools, variables, analysis)

    def drops_messages(self) -> bool:
        """Whether a question is missing from its own prompt. A template that raises may only want more."""
        text = self._probes(self._plain, {}).whole()
        return QUESTION not in text and (bool(text) or self._renders([_USER_TURN], {}) is not None)

    def _escape_message(self, message: Message, source: inference_pb2.ChatMessage, own: Spellings) -> Message:
        guarded = self._tokenizer.structure
        texts = map((own if message["role"] == "assistant" else guarded).escape, texts_around_images(source))
        escaped: Message = _escape(message | {"content": ""}, guarded)
        return escaped | {"content": (self.images.placeholder if self.images else "").join(texts)}

    def _run(
        self, template: Template | None, messages: list[Message], tools: list[Message], extra: dict[str, Any]
    ) -> str:
        if self.images:
            messages = [with_parts(each, self.images.placeholder, self._always_parts) for each in messages]
        variables = {"messages": messages, "tools": tools or None, "documents": None}
        return template.render(self._named_tokens | variables | extra) if template else ""

    def _renders(self, messages: list[Message], variables: dict[str, Any]) -> str | None:
        try:
            return self._run(self._plain, messages, [], variables | {"add_generation_prompt": True})
        except RequestError:
            return None

    def _probes(self, template: Template | None, variables: dict[str, Any]) -> Probes:
        """All the probes together get the time of one rendering. Any after that count as refused."""
        deadline = time.thread_time() + limits.MAX_TEMPLATE_SECONDS

        def render(messages: list[Message], tools: list[Message], extra: dict[str, Any]) -> str:
            return self._run(template, messages, tools, extra) if time.thread_time() < deadline else ""

        return Probes(render, variables)

    def _analyse(self, template: Template | None, settings: str) -> Analysis:
        probes = self._probes(template, json.loads(settings))
        return self._analyser.analyse(template.source if template else "", probes, self._efforts["high"])

    def _effort_arguments(self, effort: str) -> dict[str, Any]:
        source = self._plain.source if self._plain else ""
        return effort_arguments(effort, source, lambda each: self._renders([_USER_TURN], each) is not None)

    def _with_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """One of OpenAI's levels is put in the template's own words."""
        if (effort := variables.get("reasoning_effort")) not in EFFORTS:
            return variables
        return self._efforts[effort] | {
            name: value for name, value in variables.items() if name != "reasoning_effort"
        }

    def _probe_role(self, role: str) -> bool:
        message = {"role": role, "content": _PROBE}
        return any(
            _PROBE in (self._renders(turns, {}) or "")
            for turns in ([message, _USER_TURN], [_USER_TURN, message])
        )

    def _structure(self, templates: list[Template]) -> list[str]:
        """The added tokens that a template writes. It may put one together from parts."""
        texts = [template.source for template in templates]
        if self._tokenizer.added_markers:
            probes = self._probes(self._for_tools, self._efforts["high"]).fitted()
            result = {"role": "tool", "content": "?", "tool_call_id": calling({})["tool_calls"][0]["id"]}
            texts += [
                probes.whole(answering(thinks=True)),
                probes.whole(calling({"key_a": "?"}), result, prompt=True),
            ]
        text, markers = "\n".join(texts), self.usual.syntax.stand_ins
        return [
            name
            for name, token_id in self._tokenizer.added_markers.items()
            if name in text or token_id in markers
        ]

    def _spellings_for_assistant(self, analysis: Analysis) -> Spellings:
        """Its earlier turns, and template arguments, may hold the markers of its own reasoning and calls."""
        tokenizer, syntax = self._tokenizer, analysis.syntax
        markers = syntax.atoms.runs(
            f"{syntax.reasoning.opening} {syntax.reasoning.closing} {syntax.form.calls[0]}"
        )
        own = tokenizer.added_markers.keys() & markers
        return Spellings(
            {name: token_id for name, token_id in tokenizer.structure.ids.items() if name not in own}
        )


def _settings(variables: dict[str, Any], spellings: Spellings) -> str:
    """The variables that could change the format, as a key."""
    small = {
        name: value
        for name, value in variables.items()
        if isinstance(value, int | float | None)
        or (isinstance(value, str) and len(value) <= _MAX_SETTING_CHARS)
    }
    return json.dumps(_escape(small, spellings), sort_keys=True)


def _escape(value: Any, spellings: Spellings) -> Any:
    if isinstance(value, dict):
        return {spellings.escape(key): _escape(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item, spellings) for item in value]
    return spellings.escape(value) if isinstance(value, str) else value

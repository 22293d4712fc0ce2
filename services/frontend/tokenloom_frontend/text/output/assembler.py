"""Runs one choice's tokens through the stages: UTF-8, reasoning, tool calls, stop strings."""

import asyncio
import hashlib
from codecs import utf_8_decode
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.v1 import inference_pb2
from tokenloom_common.reasoning import Phase, ReasoningState, ReasoningTags
from tokenloom_frontend.text.formats.syntax import Syntax
from tokenloom_frontend.text.output.fit import Fit
from tokenloom_frontend.text.output.stop_strings import StopStrings
from tokenloom_frontend.text.output.tool_calls import CallsInReasoning, ToolCallParser

# Mistral's templates take back only ids of nine letters and digits.
_CALL_ID_CHARS = 9


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """What one request's choices share."""

    pieces: list[bytes]
    # The start of a character that the prompt leaves unfinished.
    partial: bytes
    syntax: Syntax
    tags: ReasoningTags
    # Where the output starts.
    phase: Phase
    # Each tool's schema. Empty if the output isn't searched for calls.
    tools: Mapping[str, Any]
    parallel: bool
    stop_strings: list[str]
    # Set if there is a constraint beside the stop strings.
    fit: Fit | None
    min_tokens: int


class Assembler:
    """Turns one choice's tokens into text, reasoning and tool calls. Cheap enough for the event loop."""

    def __init__(self, settings: OutputSettings, call_id_seed: bytes) -> None:
        self._pieces, self._tags, self._state = settings.pieces, settings.tags, ReasoningState(settings.phase)
        syntax, tools = settings.syntax, settings.tools
        parses = tools or syntax.silent or syntax.lead_ins
        self._parser = ToolCallParser(syntax, tools, settings.parallel) if parses else None
        self._unclosed = CallsInReasoning(syntax, tools, settings.parallel) if tools else None
        self._stand_ins = syntax.stand_ins if parses or settings.phase is not Phase.ANSWER else {}
        self._clean = syntax.clean
        strings, fit = settings.stop_strings, settings.fit
        self._stops = StopStrings(strings, fit and fit.for_another_choice()) if strings else None
        self._fit = fit
        self._early_tokens_left = settings.min_tokens
        self._call_id_seed = call_id_seed
        # The start of a character whose other bytes are still to come, and whether the prompt began it.
        self._partial, self._begun_by_prompt = settings.partial, bool(settings.partial)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        # Without the markers. A token that may be part of one is counted once it proves not to be.
        self.reasoning_tokens = self._unsettled_tokens = 0

    async def ready(self) -> None:
        """Waits for the grammar that stop strings need, if any. Cancelling this stops its compilation."""
        if self._fit:
            await asyncio.wrap_future(self._fit.compiled)

    def push(self, token_id: int) -> bool:
        """Takes a token that isn't an ending id. True if the choice ends with it: push no more."""
        self._early_tokens_left -= 1
        if token_id in self._stand_ins:
            text = self._decode(b"", last=True) + self._stand_ins[token_id]
        elif piece := self._pieces[token_id]:
            text = self._decode(piece)
        else:
            return False
        self._unsettled_tokens += self._state.phase is Phase.THINKING
        return self._feed(text)

    def take(self, choice: inference_pb2.Choice) -> None:
        """Writes what is settled, and not yet taken, to `text`, `reasoning` and `tool_calls`."""
        if self._text:
            choice.text += "".join(self._text)
            self._text.clear()
        if self._reasoning:
            choice.reasoning += self._clean("".join(self._reasoning))
            self._reasoning.clear()
        if self._parser and self._parser.deltas:
            for delta in self._parser.deltas:
                arguments = "".join(delta.arguments)
                call = choice.tool_calls.add(index=delta.index, name=delta.name, arguments_json=arguments)
                if delta.name:
                    digest = hashlib.sha256(self._call_id_seed + b"/%d" % delta.index)
                    call.id = digest.hexdigest()[:_CALL_ID_CHARS]
            self._parser.deltas.clear()

    def finish(self, choice: inference_pb2.Choice, reason: inference_pb2.FinishReason) -> None:
        """Takes the rest too, and sets `stop_string` and `finish_reason`: STOP may become TOOL_CALLS."""
        if not (self._stops and self._stops.found):
            self._feed(self._decode(b"", last=True), last=True)
            self._settle_unclosed(ended_turn=reason == inference_pb2.FINISH_REASON_STOP)
        self.take(choice)
        if self._stops and self._stops.found:
            choice.stop_string = self._stops.found
            if reason != inference_pb2.FINISH_REASON_ERROR:
                reason = inference_pb2.FINISH_REASON_STOP
        elif reason == inference_pb2.FINISH_REASON_STOP and self._parser and self._parser.has_whole_calls:
            reason = inference_pb2.FINISH_REASON_TOOL_CALLS
        choice.finish_reason = reason

    def _decode(self, piece: bytes, last: bool = False) -> str:
        data = self._partial + piece
        text, used = utf_8_decode(data, "replace", last)
        self._partial = data[used:]
        if self._begun_by_prompt and text:
            # If the model doesn't complete it, those bytes are the prompt's alone.
            self._begun_by_prompt, text = False, text.removeprefix("\ufffd")
        return text

    def _feed(self, text: str, last: bool = False) -> bool:
        if self._state.phase is not Phase.ANSWER:
            text = self._split_reasoning(text, last)
        parser = self._parser
        if parser and (text or last):
            text = parser.feed(text, last)
            if parser.afterthoughts:
                self._reasoning += parser.afterthoughts
                self.reasoning_tokens += 1
                parser.afterthoughts.clear()
        if self._stand_ins:
            text = self._clean(text)
        if self._stops:
            text = self._stops.feed(text, self._early_tokens_left < 0) + (self._stops.flush() if last else "")
        if text:
            self._text.append(text)
        return bool((self._stops and self._stops.found) or (parser and parser.is_full))

    def _split_reasoning(self, text: str, last: bool) -> str:
        """Returns the part that is the answer."""
        self._state, reasoning, text = self._tags.advance(self._state, text)
        if last:
            held_reasoning, held_text = self._state.flush()
            reasoning, text = reasoning + held_reasoning, text + held_text
        if self._unclosed:
            reasoning = self._unclosed.feed(reasoning)
            if self._state.phase is not Phase.THINKING:
                reasoning += self._unclosed.release()
        if reasoning:
            self._add_reasoning(reasoning)
        return text

    def _settle_unclosed(self, ended_turn: bool) -> None:
        if self._unclosed:
            if ended_turn and (parser := self._unclosed.calls_at_end()):
                self._parser = parser
            elif held := self._unclosed.release():
                self._add_reasoning(held)

    def _add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)
        self.reasoning_tokens += self._unsettled_tokens
        self._unsettled_tokens = 0

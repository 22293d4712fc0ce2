"""Runs one choice's tokens through the stages: UTF-8, reasoning, tool calls, stop strings."""

import hashlib
from codecs import utf_8_decode

from tokenloom.v1 import inference_pb2
from tokenloom_common.reasoning import Phase, ReasoningState, ReasoningTags
from tokenloom_frontend.text.output.pieces import OutputPieces
from tokenloom_frontend.text.output.stop_strings import StopStrings
from tokenloom_frontend.text.output.tool_calls import ToolCallParser

# Mistral's templates take back only ids of nine letters and digits.
_CALL_ID_CHARS = 9


class Assembler:
    """Turns one choice's tokens into text, reasoning and tool calls. Cheap enough for the event loop."""

    def __init__(
        self,
        pieces: OutputPieces,
        tags: ReasoningTags,
        phase: Phase,
        tools: ToolCallParser | None,
        stops: StopStrings | None,
        min_tokens: int,
        call_id_seed: bytes,
    ) -> None:
        self._pieces = pieces
        self._tags, self._state = tags if phase is not Phase.ANSWER else None, ReasoningState(phase)
        self._tools, self._stops = tools, stops
        self._early_tokens_left = min_tokens
        self._call_id_seed = call_id_seed
        # The start of a character whose other bytes are still to come.
        self._partial = b""
        self._text: list[str] = []
        self._reasoning: list[str] = []
        # Without the markers. A token that may be part of one is counted once it proves not to be.
        self.reasoning_tokens = self._unsettled_tokens = 0

    def push(self, token_id: int) -> bool:
        """Takes a token that isn't an ending id. True if it completes a stop string: push no more."""
        self._early_tokens_left -= 1
        self._unsettled_tokens += self._state.phase is Phase.THINKING
        if piece := self._pieces.visible[token_id]:
            data = self._partial + piece
            text, used = utf_8_decode(data, "replace", False)
            self._partial = data[used:]
        elif token_id in self._pieces.stand_ins and (self._tags or self._tools):
            text = self._take_partial() + self._pieces.stand_ins[token_id]
        else:
            return False
        return self._feed(text)

    def take(self, choice: inference_pb2.Choice) -> None:
        """Writes what is settled, and not yet taken, to `text`, `reasoning` and `tool_calls`."""
        if self._text:
            choice.text += "".join(self._text)
            self._text.clear()
        if self._reasoning:
            choice.reasoning += self._pieces.clean("".join(self._reasoning))
            self._reasoning.clear()
        if self._tools and self._tools.deltas:
            for delta in self._tools.deltas:
                arguments = self._pieces.clean("".join(delta.arguments))
                call = choice.tool_calls.add(index=delta.index, name=delta.name, arguments_json=arguments)
                if delta.name:
                    digest = hashlib.sha256(self._call_id_seed + b"/%d" % delta.index)
                    call.id = digest.hexdigest()[:_CALL_ID_CHARS]
            self._tools.deltas.clear()

    def finish(self, choice: inference_pb2.Choice, reason: inference_pb2.FinishReason) -> None:
        """Takes the rest too, and sets `stop_string` and `finish_reason`: STOP may become TOOL_CALLS."""
        if not (self._stops and self._stops.found):
            self._feed(self._take_partial(), last=True)
        self.take(choice)
        if self._stops and self._stops.found:
            choice.stop_string = self._stops.found
            if reason != inference_pb2.FINISH_REASON_ERROR:
                reason = inference_pb2.FINISH_REASON_STOP
        elif reason == inference_pb2.FINISH_REASON_STOP and self._tools and self._tools.has_whole_calls:
            reason = inference_pb2.FINISH_REASON_TOOL_CALLS
        choice.finish_reason = reason

    def _take_partial(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")

    def _feed(self, text: str, last: bool = False) -> bool:
        if self._tags and self._state.phase is not Phase.ANSWER:
            self._state, reasoning, text = self._tags.advance(self._state, text)
            if last:
                held_reasoning, held_text = self._state.flush()
                reasoning, text = reasoning + held_reasoning, text + held_text
            if reasoning:
                self._reasoning.append(reasoning)
                self.reasoning_tokens += self._unsettled_tokens
                self._unsettled_tokens = 0
        if self._tools:
            text = self._tools.feed(text) + (self._tools.flush() if last else "")
        if self._pieces.stand_ins:
            text = self._pieces.clean(text)
        if self._stops:
            text = self._stops.feed(text, self._early_tokens_left < 0) + (self._stops.flush() if last else "")
        if text:
            self._text.append(text)
        return bool(self._stops and self._stops.found)

"""Runs one choice's tokens through the stages: UTF-8, reasoning, tool calls, stop strings."""

import hashlib
from codecs import utf_8_decode

from tokenloom.v1 import inference_pb2
from tokenloom_frontend.text.interface import Assembler
from tokenloom_frontend.text.output.pieces import OutputPieces
from tokenloom_frontend.text.output.reasoning import ReasoningSplitter
from tokenloom_frontend.text.output.stop_strings import StopStrings
from tokenloom_frontend.text.output.tool_calls import ToolCallParser

# Mistral's templates take back only ids of nine letters and digits.
_CALL_ID_CHARS = 9


class StagedAssembler(Assembler):
    def __init__(
        self,
        pieces: OutputPieces,
        splitter: ReasoningSplitter | None,
        tools: ToolCallParser | None,
        stops: StopStrings | None,
        min_tokens: int,
        call_id_seed: bytes,
    ) -> None:
        self._pieces = pieces
        self._splitter, self._tools, self._stops = splitter, tools, stops
        self._early_tokens_left = min_tokens
        self._call_id_seed = call_id_seed
        # The start of a character whose other bytes are still to come.
        self._partial = b""
        self._text: list[str] = []
        self._reasoning: list[str] = []

    def push(self, token_id: int) -> bool:
        self._early_tokens_left -= 1
        if piece := self._pieces.visible[token_id]:
            data = self._partial + piece
            text, used = utf_8_decode(data, "replace", False)
            self._partial = data[used:]
        elif token_id in self._pieces.stand_ins and (self._splitter or self._tools):
            text = self._take_partial() + self._pieces.stand_ins[token_id]
        else:
            return False
        return self._feed(text)

    def take(self, choice: inference_pb2.Choice) -> None:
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
        if self._splitter:
            reasoning, text = self._splitter.feed(text)
            if last:
                held_reasoning, held_text = self._splitter.flush()
                reasoning, text = reasoning + held_reasoning, text + held_text
            if reasoning:
                self._reasoning.append(reasoning)
        if self._tools:
            text = self._tools.feed(text) + (self._tools.flush() if last else "")
        if self._pieces.stand_ins:
            text = self._pieces.clean(text)
        if self._stops:
            text = self._stops.feed(text, self._early_tokens_left < 0) + (self._stops.flush() if last else "")
        if text:
            self._text.append(text)
        return bool(self._stops and self._stops.found)

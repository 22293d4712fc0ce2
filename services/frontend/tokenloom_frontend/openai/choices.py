"""What Chat Completions and Completions share: an envelope of choices, whole or in chunks."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError
from tokenloom_frontend.openai.bodies import BodyPart, Json, Positive
from tokenloom_frontend.openai.errors import error_body
from tokenloom_frontend.openai.exchange import StreamableExchange, json_line
from tokenloom_frontend.openai.sampling import ResponseFormat, SamplingBody

# A choice that failed has none: the error follows it.
FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_CONTEXT_FULL: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class StreamOptions(BodyPart):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far in every chunk.")


class ChoicesBody(SamplingBody):
    n: Positive = 1
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    include_stop_str_in_output: bool = False
    return_token_ids: bool = Field(False, description="Add `prompt_token_ids` and `token_ids`.")


class ChoicesExchange(StreamableExchange):
    def __init__(self, body: ChoicesBody, request_id: str, id_prefix: str) -> None:
        super().__init__(body, request_id)
        self.id = id_prefix + request_id
        self.fingerprint = ""
        # So far, of all prompts.
        self.usage = pb.Usage()
        self.returns_ids = body.return_token_ids
        self.counts_as_it_goes = body.stream and body.stream_options.continuous_usage_stats
        self._ends_with_usage = body.stream_options.include_usage or self.counts_as_it_goes
        self._keeps_stop = body.include_stop_str_in_output

    def failure_events(self, error: RequestError) -> bytes:
        return _event(error_body(error))

    def note_source(self, response: pb.GenerateResponse | pb.GenerateStreamResponse) -> None:
        self.model = self.model or response.model
        self.fingerprint = self.fingerprint or response.fingerprint

    def text(self, choice: pb.Choice) -> str:
        return choice.text + choice.stop_string if self._keeps_stop else choice.text

    def choice(self, choice: pb.Choice, index: int, logprobs: Json | None, **content: Any) -> Json:
        reason = FINISH_REASONS.get(choice.finish_reason)
        described = {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}
        if choice.stop_string:
            described["stop_reason"] = choice.stop_string
        if self.returns_ids:
            described["token_ids"] = list(choice.token_ids)
        return described

    def whole(self, kind: str, choices: list[Json]) -> Json:
        return self._envelope(kind, choices) | {"usage": _usage(self.usage)}

    def chunk(self, kind: str, choice: Json, **more: Any) -> bytes:
        """Many clients read only a chunk's first choice, so each has one."""
        chunk = self._envelope(kind, [choice]) | more
        if self._ends_with_usage:
            chunk["usage"] = _usage(self.usage) if self.counts_as_it_goes else None
        return _event(chunk)

    def closing_events(self, kind: str) -> bytes:
        return (_event(self.whole(kind, [])) if self._ends_with_usage else b"") + b"data: [DONE]\n\n"

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.fingerprint or None,
            "choices": choices,
        }


def summed(usages: Iterable[pb.Usage]) -> pb.Usage:
    total = pb.Usage()
    for usage in usages:
        for field, count in usage.ListFields():
            setattr(total, field.name, getattr(total, field.name) + count)
    return total


def _usage(usage: pb.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % json_line(value)

"""What a call gives back, as plain frozen values."""

import enum
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tokenloom.v1 import inference_pb2


class FinishReason(enum.StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"
    ERROR = "error"
    CONTEXT_FULL = "context_full"
    # One that a newer server added.
    OTHER = "other"


_FINISH_REASONS: dict[int, FinishReason | None] = {
    inference_pb2.FINISH_REASON_UNSPECIFIED: None,
    inference_pb2.FINISH_REASON_STOP: FinishReason.STOP,
    inference_pb2.FINISH_REASON_LENGTH: FinishReason.LENGTH,
    inference_pb2.FINISH_REASON_TOOL_CALLS: FinishReason.TOOL_CALLS,
    inference_pb2.FINISH_REASON_ERROR: FinishReason.ERROR,
    inference_pb2.FINISH_REASON_CONTEXT_FULL: FinishReason.CONTEXT_FULL,
}


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    token_id: int
    # Bytes, because one token may hold part of a character.
    piece: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True, kw_only=True)
class ToolCall(dict[str, Any]):
    """Also a dict in OpenAI's form, so that a message that holds it can be written as JSON."""

    index: int
    id: str
    name: str
    arguments_json: str

    def __post_init__(self) -> None:
        function = {"name": self.name, "arguments": self.arguments_json}
        self.update(index=self.index, id=self.id, type="function", function=function)

    @property
    def arguments(self) -> Any:
        """Raises ValueError if the call is unfinished."""
        return json.loads(self.arguments_json or "{}")


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One answer. Its `finish_reason` is None until it has ended."""

    index: int = 0
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: FinishReason | None = None
    stop_string: str = ""

    @property
    def message(self) -> dict[str, Any]:
        """This answer as the next message of its chat. `json.dumps` takes it."""
        parts = {"content": self.text, "reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", **parts}


@dataclass(frozen=True, kw_only=True)
class Delta(Choice):
    """What choice `index` has gained since its last delta."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    # The part of `completion_tokens` that was reasoning.
    reasoning_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Generation:
    request_id: str
    model: str
    seed: int
    choices: tuple[Choice, ...]
    # None if the stream was cut off before its last message.
    usage: Usage | None
    # Names the weights that answered.
    fingerprint: str = ""

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text if self.choices else ""


@dataclass(frozen=True, kw_only=True)
class Score:
    logprob: float
    tokens: tuple[TokenLogprob, ...]
    is_greedy: bool


@dataclass(frozen=True, kw_only=True)
class Scores:
    results: tuple[Score, ...]
    usage: Usage
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    vectors: tuple[list[float], ...]
    usage: Usage
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    # In the documents that were sent.
    index: int
    # From 0 to 1: the sigmoid of `logit`.
    score: float
    logit: float


@dataclass(frozen=True, kw_only=True)
class Ranking:
    # Best first.
    results: tuple[RankedDocument, ...]
    usage: Usage
    fingerprint: str = ""


def read_ranking(response: inference_pb2.RerankResponse) -> Ranking:
    results = (
        RankedDocument(index=each.index, score=each.score, logit=each.logit) for each in response.results
    )
    return Ranking(results=tuple(results), usage=read_usage(response.usage), fingerprint=response.fingerprint)


def read_scores(response: inference_pb2.ScoreResponse) -> Scores:
    results = (
        Score(logprob=item.logprob, tokens=tuple(map(_read_logprob, item.tokens)), is_greedy=item.is_greedy)
        for item in response.results
    )
    return Scores(results=tuple(results), usage=read_usage(response.usage), fingerprint=response.fingerprint)


def read_embeddings(response: inference_pb2.EmbedResponse) -> Embeddings:
    vectors = tuple(list(vector.values) for vector in response.embeddings)
    return Embeddings(vectors=vectors, usage=read_usage(response.usage), fingerprint=response.fingerprint)


def read_delta(message: inference_pb2.Choice) -> Delta:
    return Delta(
        index=message.index,
        text=message.text,
        token_ids=tuple(message.token_ids),
        logprobs=tuple(map(_read_logprob, message.logprobs)),
        reasoning=message.reasoning,
        tool_calls=tuple(
            ToolCall(index=call.index, id=call.id, name=call.name, arguments_json=call.arguments_json)
            for call in message.tool_calls
        ),
        finish_reason=_FINISH_REASONS.get(message.finish_reason, FinishReason.OTHER),
        stop_string=message.stop_string,
    )


def read_usage(message: inference_pb2.Usage) -> Usage:
    return Usage(**{field.name: getattr(message, field.name) for field in fields(Usage)})


def read_generation(response: inference_pb2.GenerateResponse) -> Generation:
    return Generation(
        request_id=response.request_id,
        model=response.model,
        seed=response.seed,
        choices=tuple(join_deltas(choice.index, [read_delta(choice)]) for choice in response.choices),
        usage=read_usage(response.usage) if response.HasField("usage") else None,
        fingerprint=response.fingerprint,
    )


def join_deltas(index: int, deltas: Sequence[Delta]) -> Choice:
    ending = next((delta for delta in deltas if delta.finish_reason), Delta())
    return Choice(
        index=index,
        text="".join(delta.text for delta in deltas),
        token_ids=tuple(token_id for delta in deltas for token_id in delta.token_ids),
        logprobs=tuple(logprob for delta in deltas for logprob in delta.logprobs),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=_join_tool_calls(call for delta in deltas for call in delta.tool_calls),
        finish_reason=ending.finish_reason,
        stop_string=ending.stop_string,
    )


def _join_tool_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    calls: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return tuple(
        replace(parts[0], arguments_json="".join(part.arguments_json for part in parts))
        for parts in calls.values()
    )


def _read_logprob(message: inference_pb2.TokenLogprob) -> TokenLogprob:
    top = tuple(map(_read_logprob, message.top))
    return TokenLogprob(token_id=message.token_id, piece=message.piece, logprob=message.logprob, top=top)

"""A call's log line and span. Neither holds a prompt, or a failure's message, which may quote one."""

import time
from collections import Counter
from dataclasses import dataclass, field

import structlog

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.field_checks import MAX_NAME_LENGTH
from tokenloom_common.tracing import Attribute, TraceSpan

# OpenTelemetry's gen_ai names for the fields of Usage, and the fields of Sampling that it names alike.
_USAGE_NAMES = {
    "prompt_tokens": "input_tokens",
    "completion_tokens": "output_tokens",
    "cached_tokens": "cache_read.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
}
_SAMPLING_NAMES = {"temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty"}

ModelRequest = pb.GenerateRequest | pb.ScoreRequest | pb.EmbedRequest | pb.RerankRequest

log = structlog.get_logger()


@dataclass
class CallFacts:
    """Each is left empty until it is known."""

    request_id: str
    tenant: str
    model: str = ""
    fingerprint: str = ""
    adapter: str = ""
    # The one that had the call last.
    executor: str = ""
    # From its arrival at the executor to its first step.
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    usage: Counter[str] = field(default_factory=Counter)
    # By choice.
    finish_reasons: dict[int, pb.FinishReason] = field(default_factory=dict)
    failure: str = ""
    request: ModelRequest | None = None

    def describe(self, request: ModelRequest, model: str) -> None:
        self.request, self.model = request, model
        if isinstance(request, pb.GenerateRequest | pb.ScoreRequest):
            self.adapter = request.adapter.name[:MAX_NAME_LENGTH]


def log_call(method: str, facts: CallFacts, seconds: float, quiet: bool) -> None:
    line = {"request_id": facts.request_id, "tenant": facts.tenant, **_placement(facts)}
    line |= {"model": facts.model} if facts.model else {}
    if facts.executor:
        line |= {name: facts.usage[name] for name in _USAGE_NAMES}
    if facts.first_token_seconds is not None:
        line["first_token_seconds"] = round(facts.first_token_seconds, 4)
    if facts.finish_reasons:
        line["finish_reason"] = ",".join(dict.fromkeys(_finish_reasons(facts)))
    report = log.debug if quiet and not facts.failure else log.info
    report(method, outcome=facts.failure or "OK", seconds=round(seconds, 4), **line)


def end_span(span: TraceSpan, method: str, facts: CallFacts) -> None:
    if not span.recording:
        return
    attributes = {
        "request_id": facts.request_id,
        "tenant": facts.tenant,
        "method": method,
        **_placement(facts),
    }
    gen_ai: dict[str, Attribute] = {f"usage.{_USAGE_NAMES[name]}": n for name, n in facts.usage.items()}
    if facts.model:
        operation = _operation(method, facts)
        span.rename(f"{operation} {facts.model}")
        gen_ai |= {"operation.name": operation, "provider.name": "tokenloom", "response.id": facts.request_id}
        gen_ai |= {"request.model": facts.model, "response.model": facts.model}
    if isinstance(request := facts.request, pb.GenerateRequest):
        gen_ai |= _generation_attributes(request, facts) | {"request.stream": method == "GenerateStream"}
    elif isinstance(request, pb.EmbedRequest) and request.dimensions:
        gen_ai["embeddings.dimension.count"] = request.dimensions
    attributes |= {f"gen_ai.{name}": value for name, value in gen_ai.items()}
    span.end(time.monotonic(), attributes | dict(facts.usage), facts.failure)


def _placement(facts: CallFacts) -> dict[str, Attribute]:
    known: dict[str, Attribute] = {}
    if facts.executor:
        known |= {"executor": facts.executor, "fingerprint": facts.fingerprint}
    if facts.executor or facts.adapter:
        known["adapter"] = facts.adapter
    if facts.queue_seconds is not None:
        known["queue_seconds"] = round(facts.queue_seconds, 4)
    return known


def _operation(method: str, facts: CallFacts) -> str:
    if isinstance(facts.request, pb.GenerateRequest):
        return "chat" if facts.request.prompt.HasField("chat") else "text_completion"
    return {"Embed": "embeddings", "Open": "session"}.get(method, method.lower())


def _generation_attributes(request: pb.GenerateRequest, facts: CallFacts) -> dict[str, Attribute]:
    given = {field.name: value for field, value in request.sampling.ListFields()}
    # An attribute's integer is signed, so the upper half of the seeds can't be one.
    found = {f"request.{name}": given[name] for name in _SAMPLING_NAMES & given.keys() if given[name] < 2**63}
    if request.stopping.max_tokens:
        found["request.max_tokens"] = request.stopping.max_tokens
    if request.n > 1:
        found["request.choice.count"] = request.n
    if request.constraint.HasField("json_schema"):
        found["output.type"] = "json"
    if facts.finish_reasons:
        found["response.finish_reasons"] = _finish_reasons(facts)
    if facts.first_token_seconds is not None:
        found["response.time_to_first_chunk"] = facts.first_token_seconds
    return found


def _finish_reasons(facts: CallFacts) -> list[str]:
    names = [pb.FinishReason.Name(reason) for _, reason in sorted(facts.finish_reasons.items())]
    return [name.removeprefix("FINISH_REASON_").lower() for name in names]

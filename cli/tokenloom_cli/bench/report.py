"""What one run of the load generator measured."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass
class Trace:
    """One request. Times are of `time.perf_counter`."""

    # When it was due, so that a generator that falls behind can't hide a queue.
    start: float
    # Of each message that held tokens.
    arrivals: list[float] = field(default_factory=list)
    # Of all choices, in the order of arrival.
    token_ids: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # The failure's reason and message.
    reason: str = ""
    message: str = ""
    # Over HTTP there are no ids, only the server's count of them.
    counted_tokens: int = 0


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p99: float


@dataclass(frozen=True)
class Report:
    """Tokens and latencies are those of the requests that succeeded."""

    completed: int
    failures: dict[str, int]
    seconds: float
    # The generator's own. Near `seconds`, it was the bottleneck.
    cpu_seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    ttft_ms: Percentiles | None
    # Between a stream's messages, each of which holds one token or more.
    gap_ms: Percentiles | None
    # In the order of the prompts.
    traces: Sequence[Trace] = field(repr=False)


def summarize(traces: Sequence[Trace], seconds: float, cpu_seconds: float) -> Report:
    good = [trace for trace in traces if not trace.reason]
    prompt_tokens = sum(trace.prompt_tokens for trace in good)
    output_tokens = sum(trace.counted_tokens or len(trace.token_ids) for trace in good)
    return Report(
        completed=len(good),
        failures=dict(collections.Counter(trace.reason for trace in traces if trace.reason)),
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(trace.cached_tokens for trace in good),
        output_tokens=output_tokens,
        requests_per_second=len(good) / seconds,
        prompt_tokens_per_second=prompt_tokens / seconds,
        output_tokens_per_second=output_tokens / seconds,
        ttft_ms=_percentiles(trace.arrivals[0] - trace.start for trace in good if trace.arrivals),
        gap_ms=_percentiles(b - a for trace in good for a, b in itertools.pairwise(trace.arrivals)),
        traces=traces,
    )


def _percentiles(seconds: Iterable[float]) -> Percentiles | None:
    """By nearest rank, so that each is a time that was measured."""
    ordered = sorted(seconds)
    if not ordered:
        return None
    return Percentiles(*(1000 * ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (50, 99)))

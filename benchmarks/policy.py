"""What each --policy does to new prompts, and to the streams that are decoding when they arrive."""

import itertools
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import stack, wait_until
from tokenloom_cli.bench.load import run_load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, STREAM_TOKENS = 4, 300
PROMPTS, PROMPT_TOKENS = 6, 1024


def measure(policy):
    dice = random.Random(0)

    def prompts(count, tokens):
        return [dice.choices(range(1000, 40000), k=tokens) for _ in range(count)]

    with stack(MODEL, "--kv-pages", 512, "--policy", policy) as service, ThreadPoolExecutor() as background:
        streams = background.submit(
            run_load, service.address, prompts(STREAMS, 16), STREAM_TOKENS, concurrency=STREAMS
        )
        wait_until(lambda: service.stats().running == STREAMS)
        arrivals = run_load(service.address, prompts(PROMPTS, PROMPT_TOKENS), 1, concurrency=1)
        assert not streams.done(), "the streams ended before the last prompt"
        start, end = arrivals.traces[0].start, arrivals.traces[-1].arrivals[-1]
        pairs = (pair for trace in streams.result().traces for pair in itertools.pairwise(trace.arrivals))
        gaps = [1e3 * (later - earlier) for earlier, later in pairs if start < later and earlier < end]
    return (
        arrivals.ttft_ms.p50,
        statistics.mean(gaps),
        statistics.quantiles(gaps, n=100, method="inclusive")[-1],
    )


def main():
    print("policy      first token p50   gap mean    gap p99")
    for policy in ("latency", "balanced", "throughput"):
        print("{:12}{:12.0f} ms{:8.0f} ms{:8.0f} ms".format(policy, *measure(policy)), flush=True)


if __name__ == "__main__":
    main()

"""Alternating runs, and the tables that they end in."""

import random
import statistics
import uuid

from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom_cli.bench.load import run_load

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"


def medians(rounds, *contenders):
    """Each contender is called with the round's number. They take turns, so that drift hits all alike."""
    results = [[contender(number) for contender in contenders] for number in range(rounds)]
    return [statistics.median(figures) for figures in zip(*results, strict=True)]


def random_prompts(streams, length, seed):
    rng = random.Random(seed)
    return [[rng.randrange(1000, 40000) for _ in range(length)] for _ in range(streams)]


def load(service, prompts, tokens, overrides=None, concurrency=None, cached=False):
    """All prompts at once, unless `concurrency` says otherwise, and with no prefix hit unless `cached`."""
    overrides = overrides or [{}] * len(prompts)
    messages = [GenerateRequest(cache_salt="" if cached else uuid.uuid4().hex, **each) for each in overrides]
    report = run_load(
        service.address, prompts, tokens, concurrency=concurrency or len(prompts), overrides=messages
    )
    assert not report.failures, report.failures
    assert cached or not report.cached_tokens
    assert report.output_tokens == tokens * len(prompts)
    return report


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)

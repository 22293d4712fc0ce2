"""The cache's hit rate under each --routing: four executors, and shared prefixes too many for one of them."""

import contextlib
import random
import tempfile
from pathlib import Path

from tests.support.calls import all_stats
from tests.support.processes import START_SECONDS, Service, wait_until
from tests.support.tiny_models import VOCAB_SIZE, write_model
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom_cli.bench.load import run_load

EXECUTORS, REQUESTS, CONCURRENCY = 4, 1000, 8
PREFIXES, PREFIX_TOKENS, OWN_TOKENS, OUTPUT_TOKENS = 32, 384, 16, 8
# A prefix takes 24 pages, so one executor holds at most a third of them.
KV_PAGES = 256


def measure(model, executors, routing):
    dice, ids = random.Random(0), range(3, VOCAB_SIZE)
    prefixes = [dice.choices(ids, k=PREFIX_TOKENS) for _ in range(PREFIXES)]
    prompts = [dice.choice(prefixes) + dice.choices(ids, k=OWN_TOKENS) for _ in range(REQUESTS)]
    addresses = [f"--executor={executor.address}" for executor in executors]
    with Service("frontend", model, *addresses, "--routing", routing) as frontend:
        frontend.wait_ready()
        wait_until(lambda: all(stats.ready for stats in all_stats(frontend)), START_SECONDS)
        cold = GenerateRequest(cache_salt=routing)
        report = run_load(frontend.address, prompts, OUTPUT_TOKENS, concurrency=CONCURRENCY, overrides=cold)
    assert not report.failures, report.failures
    return report.cached_tokens / report.prompt_tokens


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model, flags = write_model(Path(folder)), ["--kv-pages", KV_PAGES, "--threads", 1]
        executors = [stack.enter_context(Service("executor", model, *flags)) for _ in range(EXECUTORS)]
        for routing in ("round-robin", "prefix"):
            print(f"{routing:12} {measure(model, executors, routing):.1%} of prompt tokens came from a cache")


if __name__ == "__main__":
    main()

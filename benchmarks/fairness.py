"""One tenant's time to its first token while another floods, and what sharing costs in throughput."""

import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.processes import stack
from tokenloom_cli.bench.load import run_load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOOD, OTHER = "flood-token", "other-token"
STREAMS, STREAM_TOKENS = 160, 48
PROMPTS, PROMPT_TOKENS, PROMPTS_A_SECOND = 16, 128, 1.25
ROUNDS = 3


def measure(auth_file, dice):
    def prompts(count, tokens):
        return [dice.choices(range(1000, 40000), k=tokens) for _ in range(count)]

    def flood():
        start, streams = time.perf_counter(), prompts(STREAMS, STREAM_TOKENS)
        run_load(service.address, streams, STREAM_TOKENS, concurrency=STREAMS, token=FLOOD)
        return time.perf_counter() - start

    def other(**pace):
        return run_load(service.address, prompts(PROMPTS, PROMPT_TOKENS), 1, token=OTHER, **pace).ttft_ms

    with stack(MODEL, "--kv-pages", 1200, "--auth-file", auth_file) as service, ThreadPoolExecutor() as pool:
        run_load(service.address, prompts(16, 16), 16, concurrency=16, token=FLOOD)
        # First, since steps stay short for a while once two tenants have met.
        flood_alone, alone = flood(), other(concurrency=1)
        flooding = pool.submit(flood)
        time.sleep(1)
        beside = other(rate=PROMPTS_A_SECOND)
        assert not flooding.done(), "the flood ended before the last prompt"
        one_after_the_other = flood_alone + PROMPTS * alone.p50 / 1e3
        return alone.p50, beside.p50, beside.p50 / alone.p50, one_after_the_other / flooding.result()


def main():
    with tempfile.TemporaryDirectory() as folder:
        auth_file = Path(folder, "auth.toml")
        auth_file.write_text(f'[tenants]\nflood = ["{FLOOD}"]\nother = ["{OTHER}"]\n')
        rounds = [measure(auth_file, random.Random(seed)) for seed in range(ROUNDS)]
    row = "{:>8}{:16.0f} ms{:13.0f} ms{:8.2f}{:21.2f}"
    print("   round  first token alone  under a flood   ratio  throughput, of apart")
    for name, figures in [
        *enumerate(rounds, 1),
        ("median", map(statistics.median, zip(*rounds, strict=True))),
    ]:
        print(row.format(name, *figures))


if __name__ == "__main__":
    main()

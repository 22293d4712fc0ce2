"""What HTTP costs against gRPC: one stream of a real model, and many with the stand-in runner."""

import argparse
import json
import statistics
import uuid

from benchmarks.cpu.rounds import SMALL, random_prompts
from benchmarks.token_path import measure, stand_in_stack
from tests.support.processes import free_port, stack
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom_cli.bench.load import run_load


def decode_speed(address, tokens, seed):
    """Tokens a second, after the first."""
    cold = GenerateRequest(cache_salt=uuid.uuid4().hex)
    report = run_load(address, random_prompts(1, 16, seed), tokens, concurrency=1, overrides=cold)
    assert report.output_tokens == tokens, report.failures
    (trace,) = report.traces
    return (tokens - 1) / (trace.arrivals[-1] - trace.arrivals[0])


def one_stream(rounds, tokens):
    port = free_port()
    with stack(SMALL, "--device", "cpu", "--log-level", "warning", "--http-port", port) as service:
        doors = [service.address, f"http://127.0.0.1:{port}"]
        pairs = []
        # The first round only warms up. Each door goes first in every other one.
        for number in range(rounds + 1):
            order = doors[:: 1 if number % 2 else -1]
            speeds = {door: decode_speed(door, tokens, number) for door in order}
            pairs.append([speeds[door] for door in doors])
    grpc, http = zip(*pairs[1:], strict=True)
    ratios = [ours / theirs for ours, theirs in zip(http, grpc, strict=True)]
    return {
        "streams": 1,
        "gRPC tokens a second": round(statistics.median(grpc), 1),
        "HTTP tokens a second": round(statistics.median(http), 1),
        "median ratio": round(statistics.median(ratios), 3),
        "least and greatest ratio": [round(min(ratios), 3), round(max(ratios), 3)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--one-stream-tokens", type=int, default=128)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1000)
    options = parser.parse_args()
    print(json.dumps(one_stream(options.rounds, options.one_stream_tokens)), flush=True)
    port = free_port()
    with stand_in_stack("--http-port", port) as (frontend, *executor):
        for door, url in ("gRPC", None), ("HTTP", f"http://127.0.0.1:{port}"):
            figures = measure(frontend, *executor, options.streams, options.tokens, url)
            print(json.dumps({"door": door, **figures}), flush=True)


if __name__ == "__main__":
    main()

"""Time and memory at ten times the size, for all the work around the model. A ratio near 10 is linear."""

import argparse
import random
import time
import tracemalloc

import torch

from benchmarks.cpu.rounds import SMALL, header, row
from benchmarks.host_step import idle_rig
from tokenloom.v1 import inference_pb2
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.text.loading import load_text


def executor_cases():
    def prompt(size):
        idle_rig(size // 8).run(range(size), 1)

    def output(size):
        idle_rig(size // 8).run([1], size)

    def streams(size):
        rig = idle_rig(1024)
        for number in range(size):
            rig.generate([number] * 20, 20)
        rig.settle()

    def cached_prefixes(size):
        rig = idle_rig(size)
        # Each is found once, and the pool holds a third of them, so most are evicted later.
        for number in range(2 * size):
            rig.run([number // 2] * 40, 1)

    return [(prompt, 12_000), (output, 1000), (streams, 500), (cached_prefixes, 300)]


def frontend_cases():
    text = load_text(FrontendSettings(model=SMALL))

    def chat(size):
        messages = [{"role": "user", "content": "The loom stands by the window."}] * size
        text.encode(inference_pb2.Prompt(chat={"messages": messages}), "prompt")

    def detokenizing_with_stop_strings(size):
        request = inference_pb2.GenerateRequest(
            prompt={"text": "a"}, stopping={"strings": ["THE END", "\n" * 9]}
        )
        assembler = text.prepare(request, 100).assembler()
        for token in random.Random(0).choices(range(100, 40_000), k=size):
            assembler.push(token)
            assembler.take(inference_pb2.Choice())

    return [(chat, 300), (detokenizing_with_stop_strings, 20_000)]


def cost(case, size):
    start = time.process_time()
    case(size)
    seconds = time.process_time() - start
    tracemalloc.start()
    case(size)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    header("What grows", "From", "To", "Time", "Python's peak memory")
    for case, size in [*executor_cases(), *frontend_cases()]:
        case(size)
        ratios = (large / small for small, large in zip(cost(case, size), cost(case, 10 * size), strict=True))
        row(case.__name__.replace("_", " "), size, 10 * size, *(f"{ratio:.1f}x" for ratio in ratios))

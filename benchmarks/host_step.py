"""The executor's own work for a decode step of 256 requests: plan, stage, retire and write the message.

The real engine and runner, with two steps in flight, over kernels that do nothing.
"""

import argparse
import gc
import statistics
import time

import torch

from tests.support.toy_runner import Rig, toy_layout
from tokenloom_executor.layers import Scope
from tokenloom_executor.pooling import Pooler
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.scheduling.plan import Limits
from tokenloom_executor.weights.sharding import Shard
from tokenloom_kernels.interface import Heads
from tokenloom_kernels.reference import ReferenceKernels

VOCAB_SIZE = 128256
MAX_TOKENS = 1 << 16


class NoKernels(ReferenceKernels):
    def replay(self, rows, key, work):
        pass


class NoAttention:
    heads = Heads(1, 1, 1, 1.0)

    def cache_spec(self, context_length):
        return NoModel.cache_layout.specs[0]


class NoModel:
    fingerprint = ""
    config_digest, pooler, capabilities, rotaries, cache_layout = b"", Pooler(), (), (), toy_layout()
    scope = Scope(NoKernels(), Shard())
    attention_layers, tower = (NoAttention(),), None


def idle_rig(pages):
    limits = Limits(NoModel.cache_layout, pages, 0, 1 << 20, VOCAB_SIZE, 1, 8192, 256, 1 << 22)
    runner = ModelRunner(NoModel(), limits)
    runner.overlaps = True
    runner._result_rows.zero_()
    rig = Rig(runner, token_count=VOCAB_SIZE)
    rig.link.send = lambda response: response.SerializeToString()
    return rig


def measure(requests, prompt_length, steps=128):
    rig = idle_rig((requests * (prompt_length + 2 * steps) + MAX_TOKENS) // 8)
    for number in range(requests):
        rig.generate([number] * (prompt_length - number % 16), MAX_TOKENS, sampling={"top_p": 0.9})
    while rig.scheduler.waiting or rig.scheduler.prefilling:
        rig.turn()
    gc.freeze()
    times = []
    for _ in range(steps):
        start = time.thread_time()
        rig.turn()
        times.append(time.thread_time() - start)
    return statistics.median(times)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    for requests, prompt_length in [(1, 128), (256, 128), (256, 4000)]:
        milliseconds = measure(requests, prompt_length) * 1e3
        print(f"{requests} requests of {prompt_length} tokens: {milliseconds:.3f} ms a step")

"""The bytes that a workload must read and the arithmetic that it must do, from a GGUF file's header."""

import math
from typing import NamedTuple

import gguf

from tokenloom_common.gguf_file import read_gguf


class Workload(NamedTuple):
    streams: int
    prompt: int
    output: int
    # The prompt is in the cache already.
    cached: bool = False

    @property
    def counted(self):
        return self.streams * (self.prompt if self.output == 1 else self.output)


def least_work(path, workload):
    """Bytes and operations, if all prompts shared one step and all streams shared every later one."""
    file = read_gguf(path)
    settings = {key.partition(".")[2]: value for key, value in file.metadata.items()}
    chosen = settings.get("expert_used_count", 0) / (settings.get("expert_count") or 1)
    output_layer = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
    streams, first = workload.streams, 1 if workload.cached else workload.prompt
    steps = [streams * first] + [streams] * (workload.output - 1)
    size = operations = 0
    for name, tensor in file.tensors.items():
        if name == "token_embd.weight" != output_layer:
            continue
        block, block_bytes = gguf.GGML_QUANT_SIZES[tensor.ggml_type]
        count, share = math.prod(tensor.shape), chosen if "_exps." in name else 1
        # An expert is read if any row chooses it.
        size += count // block * block_bytes * sum(1 - (1 - share) ** rows for rows in steps)
        operations += 2 * count * share * (streams * workload.output if name == output_layer else sum(steps))

    heads, layers = settings["attention.head_count"], settings["block_count"]
    head_size = settings.get("attention.key_length", settings["embedding_length"] // heads)
    # A hybrid model lists the key heads of each layer.
    kv_heads = settings.get("attention.head_count_kv", heads)
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * layers
    contexts = range(workload.prompt - first + 1, workload.prompt + workload.output)
    size += streams * sum(contexts[first - 1 :]) * sum(kv_heads) * head_size * 2 * 2
    operations += streams * sum(contexts) * sum(map(bool, kv_heads)) * heads * head_size * 4
    return size, operations

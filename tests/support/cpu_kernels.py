"""Kernel sets and inputs for the tests of the CPU kernels and of the reference."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants

from tokenloom_kernels.blocks import BLOCK_BYTES
from tokenloom_kernels.interface import Batch
from tokenloom_kernels.layout import PADDING_SLOT, PAGE_SIZE, SAMPLE_RESULT, SAMPLE_SETTINGS, split_mix
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_kernels.synthetic import random_blocks

REFERENCE = ReferenceKernels()


@cache
def cpu(threads=2):
    from tokenloom_kernels.cpu import CpuKernels

    return CpuKernels(threads)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def packed(kernels, matrix, format, bias=None):
    """In a format that the gguf package can't quantize to, random blocks of the matrix's shape."""
    if format not in BLOCK_BYTES:
        return kernels.pack(matrix.to(format.value), bias)
    if format.name in ("Q8_0", "Q4_0"):
        blocks = torch.from_numpy(quants.quantize(matrix.numpy(), GGMLQuantizationType[format.name]))
    else:
        blocks = random_blocks(*matrix.shape, format, torch.Generator().manual_seed(0))
    return kernels.pack_blocks(blocks, format, bias)


class Pass(NamedTuple):
    pages: list[int]
    slots: range
    # Run lengths by slot.
    masks: dict[int, list[int]] | None = None


def batch_of(passes, padding=0):
    lists, rows, pass_starts = [], [], []
    for pages, slots, masks in passes:
        pass_starts.append(len(rows))
        page_start = len(lists)
        lists += pages
        for slot in slots:
            runs = (masks or {}).get(slot, [])
            cache_slot = pages[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE
            rows.append((0, slot, slot, cache_slot, page_start, len(lists), len(runs)))
            lists += runs
    pass_starts += [len(rows)] * (len(rows) + padding + 1 - len(passes))
    rows += [(0, 0, 0, PADDING_SLOT, 0, 0, 0)] * padding
    return Batch(*map(ints, zip(*rows, strict=True)), ints(pass_starts), ints(lists))


def draw_keys(seeds, choices, positions):
    """All the randomness of each draw. A position is how many tokens the choice already has."""
    return split_mix(split_mix(split_mix(seeds, np.zeros_like(seeds)), choices), positions)


def draw(kernels, logits, seed=0, bias=None, allowed=None, prompt=(), output=(), **settings):
    """A SAMPLE_RESULT for each row of `logits`, all with the same settings but each with its own key."""
    rows, width = logits.shape
    records = np.zeros(rows, SAMPLE_SETTINGS)
    records["key"] = draw_keys(
        *np.broadcast_arrays(np.uint64(seed), np.uint64(0), np.arange(rows, dtype="u8"))
    )
    pairs = [word for id, value in (bias or {}).items() for word in (id, np.float32(value).view("i4"))]
    history = [*prompt, *output]
    bits = np.isin(np.arange(width + -width % 32), allowed) if allowed is not None else np.zeros(0, bool)
    words = np.packbits(bits, bitorder="little").view("i4").tolist()
    fields = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "token_count": width} | settings
    fields |= {"bias_start": 1, "bias_count": len(pairs) // 2, "prompt_count": len(prompt)}
    fields |= {"history_start": 1 + len(pairs), "history_count": len(history)}
    fields |= {"allowed_start": 1 + len(pairs) + len(history), "allowed_count": len(words)}
    for name, value in fields.items():
        records[name] = value
    results = torch.zeros(rows, SAMPLE_RESULT.itemsize // 4, dtype=torch.int32)
    table = torch.from_numpy(records.view("i4").reshape(rows, -1))
    kernels.sample(logits.clone(), table, ints([0, *pairs, *history, *words]), results)
    return results.numpy().view(SAMPLE_RESULT)[:, 0]

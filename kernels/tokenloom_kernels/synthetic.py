"""Made-up inputs for the kernels, for the start-up check, the tests and the benchmarks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from . import blocks
from .blocks import SCHEMES, Codes, dequantize, make_blocks
from .interface import Batch, WeightFormat
from .layout import PADDING_SLOT, PAGE_SIZE, SAMPLE_SETTINGS

_ROW_FIELDS = ("tokens", "positions", "slots", "cache_slots", "page_starts", "mask_starts", "mask_counts")
# Where each kind of head keeps the floats that all else in it multiplies, and their type.
_FACTORS: dict[object, tuple[int, torch.dtype]] = {
    blocks.one_half: (0, torch.float16),
    blocks.power_of_two: (0, torch.float8_e8m0fnu),
    blocks.six_bit_pairs: (0, torch.float16),
    blocks.signed_bytes: (16, torch.float16),
    blocks.signed_six_bits: (0, torch.float16),
    blocks.float_and_zero: (2, torch.bfloat16),
    blocks.one_float: (0, torch.float32),
}


@dataclass(frozen=True)
class Pass:
    """`rows` rows that follow `cached` slots of a page list. `masks` has run lengths by row."""

    cached: int
    rows: int
    pages: Sequence[int]
    masks: Mapping[int, Sequence[int]] = field(default_factory=dict)


def scattered_passes(lengths: Sequence[tuple[int, int]]) -> tuple[list[Pass], int]:
    """A pass for each (cached, rows), on shuffled pages, and the number of pages."""
    counts = [-(-(cached + rows) // PAGE_SIZE) for cached, rows in lengths]
    pages = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    return [Pass(*length, own.tolist()) for length, own in zip(lengths, pages, strict=True)], sum(counts)


def make_batch(passes: Sequence[Pass], device: torch.device, padding: int = 0) -> Batch:
    lists: list[int] = []
    rows: list[tuple[int, ...]] = []
    starts = []
    for one in passes:
        starts.append(len(rows))
        page_start = len(lists)
        lists += one.pages
        for row, slot in enumerate(range(one.cached, one.cached + one.rows)):
            runs = one.masks.get(row, ())
            cache_slot = one.pages[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE
            rows.append((0, slot, slot, cache_slot, page_start, len(lists), len(runs)))
            lists += runs
    starts += [len(rows)] * (len(rows) + padding + 1 - len(starts))
    rows += [(0, 0, 0, PADDING_SLOT, 0, 0, 0)] * padding
    columns = dict(zip(_ROW_FIELDS, zip(*rows, strict=True), strict=True), pass_starts=starts, lists=lists)
    tensors = {name: torch.tensor(each, dtype=torch.int32, device=device) for name, each in columns.items()}
    return Batch(**tensors, adapters=None, decoding=False, long_passes=())


def recurrent_batch(
    passes: Sequence[tuple[int, Sequence[int]]], device: torch.device, padding: int = 0
) -> Batch:
    """Each pass is its source state, and a target for each of its rows."""
    batch = make_batch(scattered_passes([(0, len(targets)) for _, targets in passes])[0], device, padding)
    pairs = [(source, target) for source, targets in passes for target in targets] + [(0, 0)] * padding
    sources, targets = torch.tensor(pairs, dtype=torch.int32, device=device).T.contiguous()
    return replace(batch, state_sources=sources, state_targets=targets)


def recurrent_steps(device: torch.device) -> tuple[list[Batch], int]:
    """Steps that save, share and overwrite states, and how many states they use."""
    steps = [
        [(0, [1] * 9 + [2] * 2), (0, [3])],
        [(1, [4, 5]), (2, [2]), (1, [6]), (3, [3, 7, 7])],
        [(state, [state]) for state in range(1, 8)],
    ]
    return [recurrent_batch(passes, device, padding=2) for passes in steps], 8


@dataclass(frozen=True)
class Draw:
    """One row's sampling. `numbers` are fields of SAMPLE_SETTINGS, which otherwise change nothing."""

    numbers: Mapping[str, float] = field(default_factory=dict)
    bias: Mapping[int, float] = field(default_factory=dict)
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    allowed: Sequence[int] | None = None


def make_settings(draws: Sequence[Draw], vocabulary: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The `settings` and `lists` of `Kernels.sample`. Each row's key is its number, unless it gives one."""
    records = np.zeros(len(draws), SAMPLE_SETTINGS)
    lists = [0]
    for row, draw in enumerate(draws):
        fields = {"key": row, "temperature": 1, "top_p": 1, "repetition_penalty": 1, **draw.numbers}
        fields |= {"bias_start": len(lists), "bias_count": len(draw.bias)}
        for token, bias in draw.bias.items():
            lists += [token, int(np.float32(bias).view(np.int32))]
        fields |= {"history_start": len(lists), "prompt_count": len(draw.prompt)}
        fields |= {"history_count": len(draw.prompt) + len(draw.output)}
        lists += [*draw.prompt, *draw.output]
        if draw.allowed is not None:
            bits = np.isin(np.arange(-(-vocabulary // 32) * 32), draw.allowed)
            fields |= {"allowed_start": len(lists), "allowed_count": len(bits) // 32}
            lists += np.packbits(bits, bitorder="little").view(np.int32).tolist()
        for name, value in ({"token_count": vocabulary} | fields).items():
            records[name][row] = value
    settings = torch.from_numpy(records[:, None].view(np.int32))
    return settings.to(device), torch.tensor(lists, dtype=torch.int32, device=device)


def random_blocks(outputs: int, inputs: int, format: WeightFormat, generator: torch.Generator) -> Tensor:
    """A quantized matrix whose product with standard normal inputs is about standard normal."""
    scheme = SCHEMES[format]
    shape, (at, dtype) = (outputs, inputs // scheme.size), _FACTORS[scheme.scales]
    heads = torch.randint(256, (*shape, len(scheme.head)), generator=generator, dtype=torch.uint8)
    codes = torch.randint(1 << scheme.bits, (*shape, scheme.size), generator=generator, dtype=torch.uint8)
    if scheme.scales is blocks.float_and_zero:
        heads[..., 0] >>= 8 - scheme.bits
    if scheme.codes is Codes.E4M3:
        codes[codes & 127 == 127] = 0
    sizes = 0.5 + torch.rand(*shape, 1, generator=generator)
    if scheme.scales is blocks.six_bit_pairs:
        # Minimums that leave the weights centred on 0.
        sizes = sizes * torch.tensor([1, ((1 << scheme.bits) - 1) / 2])

    def scaled(factor: float, rows: int) -> Tensor:
        stored = (sizes[:rows] * factor).to(dtype).view(torch.uint8)
        heads[:rows, :, at : at + stored.shape[2]] = stored
        return make_blocks(heads[:rows], codes[:rows], format)

    spread = float(dequantize(scaled(1.0, 16), format).square().mean().sqrt())
    return scaled(1 / (spread * inputs**0.5), outputs)

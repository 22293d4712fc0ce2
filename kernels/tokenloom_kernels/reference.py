"""The kernels in plain torch: slow, and short enough to be the definition that the others are tested by."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import reference_recurrence
from .blocks import inputs_of
from .interface import FP8, Activation, Adapters, Batch, Heads, Kernels, Norm, Weight, WeightFormat, saturated
from .layout import PADDING_SLOT, PAGE_SIZE, SAMPLE_RESULT, SAMPLE_SETTINGS
from .reference_experts import ReferenceExperts
from .reference_latent import ReferenceLatent
from .reference_products import multiply, rows_of
from .reference_sampler import sample_row

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
    Activation.GELU: functional.gelu,
}


class ReferenceKernels(ReferenceExperts, ReferenceLatent, Kernels):
    name = "reference"
    # torch picks a product's order of summation by its shape.
    reproducible = False

    convolve = staticmethod(reference_recurrence.convolve)
    delta_rule = staticmethod(reference_recurrence.delta_rule)

    def __init__(
        self, device: str = "cpu", dtype: torch.dtype = torch.float32, fp8_cache: bool = False
    ) -> None:
        self.device = torch.device(device)
        self.dtype, self.cache_dtype = dtype, FP8 if fp8_cache else dtype

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return Weight(matrix.to(self.device, self.dtype), bias, WeightFormat(self.dtype), outputs, inputs)

    def pack_blocks(self, blocks: Tensor, format: WeightFormat, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return Weight(blocks.to(self.device), bias, format, len(blocks), inputs_of(blocks, format))

    def embed(self, table: Weight, ids: Tensor, scale: float = 1.0) -> Tensor:
        return rows_of(table, ids, self.dtype) * scale

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return torch.cat([multiply(x, part) for part in weight.parts], -1)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self.linear(x, weight).float()

    def add_adapters(self, y: Tensor, x: Tensor, adapters: Adapters, site: int) -> None:
        inputs, outputs = x.shape[1], y.shape[1]
        for slot in adapters.row_slots.unique().tolist():
            offset, rank = adapters.table[slot, site].tolist()
            pair = adapters.memory[offset : offset + rank * (inputs + outputs)].float()
            down, up = pair[: rank * inputs].view(rank, inputs), pair[rank * inputs :].view(rank, outputs)
            rows = adapters.row_slots == slot
            y[rows] = (y[rows].float() + x[rows].float() @ down.T @ up).to(y.dtype)

    def norm(self, residual: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        if add is not None:
            residual.copy_(residual.float() + add.float() * norm.add_scale)
        x = residual.float()
        if norm.centered:
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.scale
        return (x if norm.bias is None else x + norm.bias).to(self.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        gate, up = x.float().chunk(2, -1) if gated else (x.float(), 1.0)
        return (_ACTIVATIONS[activation](gate) * up).to(self.dtype)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return self.activate(torch.cat([gates.flatten(1), x], 1), activation, gated=True)

    def add(self, residual: Tensor, update: Tensor, scale: float = 1.0) -> None:
        residual.copy_((residual.float() + update.float()) * scale)

    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        logits.copy_(cap * torch.tanh(logits * scale / cap) if cap else logits * scale)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        cache: Tensor,
        batch: Batch,
        heads: Heads,
        head_norms: Sequence[Norm] | None = None,
    ) -> None:
        others = qkv[:, heads.query_columns :].unflatten(1, (-1, heads.size))
        parts = [_query_heads(qkv, heads), others[:, : heads.keys], others[:, -heads.keys :].clone()]
        for part, norm in zip(parts, head_norms or (), strict=False):
            part.copy_(self.norm(part, norm))
        if rotary is not None:
            for part in parts[:2]:
                _rotate(part[..., : rotary.shape[1]], rotary[batch.positions])
        if heads.keys:
            _store(cache, batch, torch.stack(parts[1 : 2 if heads.latent else 3], 1))

    def attend(
        self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads, sinks: Tensor | None = None
    ) -> Tensor:
        result = queries.new_zeros(len(queries), heads.queries * heads.value_size)
        for first, end in pairwise(batch.pass_starts.unique_consecutive().tolist()):
            visible = _visible_slots(batch, first, end, heads.window)
            slots = torch.arange(visible.shape[1], device=self.device)
            pages = batch.lists[batch.page_starts[first] + slots // PAGE_SIZE]
            stored = _by_slot(cache)[pages, slots % PAGE_SIZE].float()
            stored = stored.repeat_interleave(heads.queries // heads.keys, 2)
            keys, values = stored[:, 0], stored[:, -1, :, -heads.value_size :]
            by_head = _query_heads(queries[first:end], heads).float()
            scores = torch.einsum("rhd,shd->hrs", by_head, keys) * heads.scale
            scores = scores.masked_fill(~visible, -math.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - first, 1)], -1)
            weights = scores.softmax(-1)[..., : len(slots)].masked_fill(~visible, 0)
            result[first:end] = torch.einsum("hrs,shd->rhd", weights, values).flatten(1)
        return result

    def rotate(self, x: Tensor, size: int, rotary: Tensor, positions: Tensor | None = None) -> None:
        angles = rotary[: len(x)] if positions is None else rotary[positions]
        _rotate(torch.unflatten(x, 1, (-1, size))[..., : rotary.shape[1]], angles)

    def attend_both_ways(
        self, qkv: Tensor, starts: Tensor, heads: Heads, rows: range | None = None
    ) -> Tensor:
        rows = range(len(qkv)) if rows is None else rows
        result = qkv.new_zeros(len(rows), heads.query_columns)
        by_head = torch.unflatten(qkv.float(), 1, (-1, heads.size))
        queries, *stored = torch.split(by_head, [heads.queries, heads.keys, heads.keys], 1)
        keys, values = (each.repeat_interleave(heads.queries // heads.keys, 1) for each in stored)
        for first, end in pairwise(starts.unique_consecutive().tolist()):
            seen = torch.arange(first, end, device=self.device)
            own = seen[(seen >= rows.start) & (seen < rows.stop)]
            scores = torch.einsum("rhd,shd->hrs", queries[own], keys[seen]) * heads.scale
            if heads.window is not None:
                scores = scores.masked_fill((own[:, None] - seen).abs() >= heads.window, -math.inf)
            attended = torch.einsum("hrs,shd->rhd", scores.softmax(-1), values[seen])
            result[own - rows.start] = attended.flatten(1).to(self.dtype)
        return result

    def copy_rows(self, target: Tensor, target_rows: Tensor, source: Tensor, source_rows: Tensor) -> None:
        target[target_rows] = source[source_rows]

    def sample(self, logits: Tensor, settings: Tensor, lists: Tensor, results: Tensor) -> None:
        records = settings.cpu().numpy().view(SAMPLE_SETTINGS)[:, 0]
        host_lists = lists.cpu().numpy()
        drawn = np.zeros((len(records), 1), SAMPLE_RESULT)
        for row, record, result in zip(logits.cpu().numpy(), records, drawn[:, 0], strict=True):
            sample_row(row, record, host_lists, result)
        results.copy_(torch.from_numpy(drawn.view(np.int32)))


def _query_heads(rows: Tensor, heads: Heads) -> Tensor:
    return torch.unflatten(rows[:, : heads.query_columns], 1, (heads.queries, -1))[..., : heads.size]


def _rotate(heads: Tensor, angles: Tensor) -> None:
    """Turns [rows, heads, width] in place, by each row's cosines and sines."""
    (cos, sin), (first, second) = angles[:, None].chunk(2, -1), heads.float().chunk(2, -1)
    heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _store(cache: Tensor, batch: Batch, rows: Tensor) -> None:
    real = batch.cache_slots != PADDING_SLOT
    slots = batch.cache_slots[real]
    _by_slot(cache)[slots // PAGE_SIZE, slots % PAGE_SIZE] = saturated(rows[real], cache.dtype)


def _by_slot(cache: Tensor) -> Tensor:
    """One layer's cache as [pages, slots, keys then values, heads, head size]."""
    return torch.unflatten(cache, -1, (PAGE_SIZE, -1)).permute(0, 3, 1, 2, 4)


def _visible_slots(batch: Batch, first: int, end: int, window: int | None) -> Tensor:
    """[rows, slots] for one pass: true where the row attends to the slot."""
    own = batch.slots[first:end, None]
    slots = torch.arange(int(own[-1]) + 1, device=own.device)
    visible = slots <= own
    if window is not None:
        visible &= slots > own - window
    masks = zip(batch.mask_starts[first:end].tolist(), batch.mask_counts[first:end].tolist(), strict=True)
    for row, (start, count) in enumerate(masks):
        if count:
            attended = torch.arange(count, device=own.device) % 2 == 0
            mask = attended.repeat_interleave(batch.lists[start : start + count])
            visible[row, : len(mask)] &= mask
    return visible

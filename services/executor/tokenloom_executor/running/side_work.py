"""A plan's edits and reads: the work around the forward pass, which is never recorded."""

import torch
from torch import Tensor

from tokenloom_executor.models.interface import Model
from tokenloom_executor.running.buffers import indices, to_device
from tokenloom_executor.scheduling.plan import (
    CopyPages,
    CopySlots,
    Distributions,
    Edit,
    Read,
    ReadStates,
    SumStates,
    WriteStates,
)
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.layout import PAGE_SIZE

# A slot copy goes a few layers at a time, so that it holds about this many elements.
_COPY_ELEMENTS = 1 << 24


class SideWork:
    def __init__(self, model: Model, kernels: Kernels, cache: Tensor, states: Tensor) -> None:
        self._model = model
        self._kernels = kernels
        self._cache = cache
        self._states = states

    def edit(self, edit: Edit) -> None:
        device = self._kernels.device
        match edit:
            case CopyPages(targets, sources):
                self._kernels.copy_pages(self._cache, indices(targets, device), indices(sources, device))
            case CopySlots():
                self._copy_slots(edit)
            case WriteStates(targets, values):
                rows = to_device(torch.from_numpy(values), device)
                self._states[indices(targets, device)] = rows.to(self._states.dtype)

    def read(self, read: Read) -> Tensor:
        """A new tensor, on the device."""
        match read:
            case SumStates(first, count):
                return self._states[first : first + count].sum(0, dtype=torch.float64)
            case ReadStates(states):
                return self._states[indices(states, self._kernels.device)].float()
            case Distributions():
                return self._distributions(read)

    def _copy_slots(self, edit: CopySlots) -> None:
        device = self._kernels.device
        slots = indices(edit.targets + edit.sources, device).view(2, -1)
        (pages, source_pages), (offsets, source_offsets) = slots // PAGE_SIZE, slots % PAGE_SIZE
        keys, values = self._kernels.by_slot(self._cache)
        layers, _, _, heads, size = keys.shape
        frequencies = self._model.key_frequencies() if edit.shift else None
        stride = max(1, _COPY_ELEMENTS // (len(edit.targets) * heads * size))
        for first in range(0, layers, stride):
            some = slice(first, first + stride)
            moved = keys[some, source_pages, source_offsets]
            if frequencies is not None:
                _rotate(moved, frequencies[some] * edit.shift)
            keys[some, pages, offsets] = moved
            values[some, pages, offsets] = values[some, source_pages, source_offsets]

    def _distributions(self, read: Distributions) -> Tensor:
        device, parts = self._kernels.device, []
        logits = self._model.logits(self._states[indices(read.states, device)])
        for row, (temperature, token_count, top_k, ids) in zip(logits, read.settings, strict=True):
            # GPUs flush smaller floats to zero.
            logprobs = ((row - row.max()) / max(temperature, torch.finfo(torch.float32).tiny)).log_softmax(0)
            best = _ranks(row[:token_count]).topk(top_k).indices.int()
            listed = torch.cat([best, indices(ids, device)]) if ids else best
            parts += [best, logprobs[listed].view(torch.int32)]
        return torch.cat(parts)


def _rotate(keys: Tensor, angles: Tensor) -> None:
    """Turns [layers, slots, heads, head size] in place, by float64 [layers, pairs] that are on the host."""
    cos, sin = to_device(torch.stack([angles.cos(), angles.sin()]).float(), keys.device)[:, :, None, None]
    turned = keys[..., : 2 * angles.shape[1]]
    first, second = turned.float().chunk(2, -1)
    turned.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _ranks(logits: Tensor) -> Tensor:
    """Integers in the order of the logits, with ties going to the lower id as they do in the sampler."""
    bits = logits.view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered << 32) - torch.arange(len(logits), device=logits.device)

"""A plan's edits and reads: the work around the forward pass, which is never recorded."""

import torch
from torch import Tensor

from tokenloom_executor.models.model import Model
from tokenloom_executor.running.buffers import indices, to_device
from tokenloom_executor.running.kv_cache import KvCache
from tokenloom_executor.running.pooled_reads import read_pooled
from tokenloom_executor.scheduling import plan


class SideWork:
    def __init__(self, model: Model, cache: KvCache, states: Tensor) -> None:
        self._model, self._cache, self._states, self._device = model, cache, states, states.device

    def edit(self, edit: plan.Edit) -> None:
        match edit:
            case plan.CopyBlocks(targets, sources):
                self._cache.copy_blocks(targets, sources)
            case plan.CopySlots():
                self._cache.copy_slots(edit)
            case plan.WriteStates(targets, values):
                rows = to_device(torch.from_numpy(values), self._device)
                self._states[indices(targets, self._device)] = rows.to(self._states.dtype)

    def read(self, read: plan.Read) -> Tensor:
        """A new tensor, on the device."""
        match read:
            case plan.SumStates() | plan.WeighStates() | plan.LargestStates():
                return read_pooled(self._states, read)
            case plan.ReadStates(states):
                return self._states[indices(states, self._device)].float()
            case plan.Distributions():
                return self._distributions(read)

    def _distributions(self, read: plan.Distributions) -> Tensor:
        device, parts = self._device, []
        logits = self._model.embedding.logits(self._states[indices(read.states, device)])
        for row, (temperature, token_count, top_k, ids) in zip(logits, read.settings, strict=True):
            # GPUs flush smaller floats to zero.
            logprobs = ((row - row.max()) / max(temperature, torch.finfo(torch.float32).tiny)).log_softmax(0)
            best = _ranks(row[:token_count]).topk(top_k).indices.int()
            listed = torch.cat([best, indices(ids, device)]) if ids else best
            parts += [best, logprobs[listed].view(torch.int32)]
        return torch.cat(parts)


def _ranks(logits: Tensor) -> Tensor:
    """Integers in the order of the logits, with ties going to the lower id as they do in the sampler."""
    bits = logits.view(torch.int32).long()
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered << 32) - torch.arange(len(logits), device=logits.device)

"""The memory behind the cache manager's blocks, and the rotary tables that go with it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_executor.cache.specs import WindowSpec
from tokenloom_executor.layers.base import LayerCache, StepContext
from tokenloom_executor.layers.rotary import RotaryTable
from tokenloom_executor.models.model import Model
from tokenloom_executor.running.buffers import indices, to_device
from tokenloom_executor.scheduling.plan import CopySlots
from tokenloom_kernels.interface import Batch, Heads, saturated
from tokenloom_kernels.layout import PAGE_SIZE


class KvCache:
    """One tensor of [slices, blocks, ...], of which each layer has a view. See `CacheLayout`."""

    def __init__(self, model: Model, blocks: int, context_length: int) -> None:
        self._kernels = kernels = model.scope.kernels
        layout, layers = model.cache_layout, model.attention_layers
        widest = max(layers, key=lambda layer: layer.cache_spec(context_length).width)
        # One more, for the manager's null block.
        self.tensor = kernels.new_cache(layout.slices, blocks + 1, widest.heads)
        if any(isinstance(spec, WindowSpec) for spec in layout.specs):
            self.tensor[:, blocks] = 0
        self._groups = [
            {
                layers[number]: self._view(layers[number].heads, *layout.place(group, n))
                for n, number in enumerate(numbers)
            }
            for group, numbers in enumerate(layout.layers)
        ]
        self._tables = {each: RotaryTable(each, context_length, kernels.device) for each in model.rotaries}

    def _view(self, heads: Heads, number: int, start: int) -> Tensor:
        shape = self._kernels.page_shape(heads)
        return torch.unflatten(self.tensor[number].flatten(1)[:, start : start + math.prod(shape)], 1, shape)

    def reach(self, position: int) -> None:
        """Call it before a step, with the step's highest position."""
        for table in self._tables.values():
            table.reach(position)

    def context(self, batches: Sequence[Batch]) -> StepContext:
        """Takes a batch for each group."""
        caches = {
            layer: LayerCache(batch, own, self._tables[layer.rotary].values if layer.rotary else None)
            for batch, group in zip(batches, self._groups, strict=True)
            for layer, own in group.items()
        }
        return StepContext(batches[0], caches)

    def copy_blocks(self, targets: list[int], sources: list[int]) -> None:
        device = self._kernels.device
        self._kernels.copy_pages(self.tensor, indices(targets, device), indices(sources, device))

    def copy_slots(self, edit: CopySlots) -> None:
        """Goes layer by layer, which bounds the memory for the copies."""
        slots = indices(edit.targets + edit.sources, self._kernels.device).view(2, -1)
        targets, sources = zip(slots // PAGE_SIZE, slots % PAGE_SIZE, strict=True)
        for layer, own in self._groups[edit.group].items():
            keys, *values = (part[0] for part in self._kernels.by_slot(own[None]))
            moved = keys[sources]
            if edit.shift and layer.rotary:
                _rotate(moved, layer.rotary.frequencies * edit.shift)
            keys[targets] = moved
            for part in values:
                part[targets] = part[sources]


def _rotate(keys: Tensor, angles: Tensor) -> None:
    """Turns [slots, heads, head size] in place, by float64 [pairs] that are on the host."""
    cos, sin = to_device(torch.stack([angles.cos(), angles.sin()]).float(), keys.device)
    turned = keys[..., : 2 * len(angles)]
    first, second = turned.float().chunk(2, -1)
    turned.copy_(
        saturated(torch.cat([first * cos - second * sin, second * cos + first * sin], -1), keys.dtype)
    )

"""The tiers' copies when the pool is sharded. Rank 0 keeps the records, each with every rank's part."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_executor.parallel.group import RankGroup
from tokenloom_executor.running.pool_memory import TensorMemory


@dataclass
class ShardCopy:
    """Goes to the followers between two plans."""

    kind: int
    places: list[int]
    to_host: bool


class ShardMemory(TensorMemory):
    def __init__(self, blocks: Tensor, states: Tensor | None, group: RankGroup) -> None:
        super().__init__(blocks, states)
        self._group = group
        self.sizes = [size * group.ranks for size in self.sizes]
        # NCCL needs one order of operations on every rank, so these copies take turns with the steps.
        self.stream = torch.cuda.current_stream() if blocks.is_cuda else None
        self.overlaps = False

    def copy(self, kind: int, places: list[int], slots: list[int], to_host: bool) -> None:
        self._group.share(order := ShardCopy(kind, places, to_host))
        self.take_part(order, slots)

    def take_part(self, order: ShardCopy, slots: Sequence[int] = ()) -> None:
        """Only rank 0 has `slots`."""
        device, group = self.device[order.kind], self._group
        parts = device.new_empty(group.ranks, *device.shape[1:])
        for index, place in enumerate(order.places):
            host = self.host[order.kind][slots[index]].view_as(parts) if slots else None
            if order.to_host:
                group.gather_tensors(parts, device[place].contiguous())
                if host is not None:
                    host.copy_(parts, non_blocking=True)
            else:
                if host is not None:
                    parts.copy_(host, non_blocking=True)
                group.share_tensor(parts)
                device[place] = parts[group.rank]

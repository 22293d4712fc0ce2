"""Copies blocks and recurrent states between the pool's tensors and host memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_common.failures import StartupError
from tokenloom_executor.cache.pool import Fence
from tokenloom_executor.cache.tiers.memory import Bytes, PoolMemory
from tokenloom_executor.models.memory import free_host_bytes


class TensorMemory(PoolMemory):
    """On CUDA the host's side is pinned, and copies run on a stream of their own, beside the steps.

    That stream never waits for a step: a record is copied only once the steps that touch it have retired.
    """

    def __init__(self, blocks: Tensor, states: Tensor | None) -> None:
        """Takes [slices, blocks, ...] and [states, size]."""
        # Each is [places, ..., bytes].
        self.device = [blocks.flatten(2).view(torch.uint8).transpose(0, 1)]
        self.device += [] if states is None else [states.view(torch.uint8)]
        self.sizes: Sequence[int] = [tensor[0].numel() for tensor in self.device]
        self.host: list[Tensor] = []
        self.stream = torch.cuda.Stream(blocks.device) if blocks.is_cuda else None
        self.overlaps = blocks.is_cuda

    def allocate(self, counts: Sequence[int]) -> list[Bytes]:
        shapes = list(zip(counts, self.sizes, strict=True))
        if (needed := sum(count * size for count, size in shapes)) > (free := free_host_bytes()):
            raise StartupError(
                f"the cache's tiers need {needed >> 20} MiB of host memory, and {free >> 20} MiB are free: "
                "set a lower --kv-host-megabytes"
            )
        self.host = [torch.empty(shape, dtype=torch.uint8) for shape in shapes]
        if self.stream is not None:
            for tensor in self.host:
                _pin(tensor)
        return [tensor.numpy() for tensor in self.host]

    def copy(self, kind: int, places: list[int], slots: list[int], to_host: bool) -> None:
        device, host = self.device[kind], self.host[kind].view(-1, *self.device[kind].shape[1:])
        with torch.cuda.StreamContext(self.stream):
            for place, slot in zip(places, slots, strict=True):
                target, source = (host[slot], device[place]) if to_host else (device[place], host[slot])
                target.copy_(source, non_blocking=True)

    def fence(self) -> Fence | None:
        return None if self.stream is None else _StreamFence(self.stream.record_event())


class _StreamFence(Fence):
    def __init__(self, event: torch.cuda.Event) -> None:
        self._event = event

    def passed(self) -> bool:
        return bool(self._event.query())

    def delay_steps(self) -> None:
        if not self.passed():
            self._event.wait()


def _pin(tensor: Tensor) -> None:
    """In place, since torch's pinned allocator would round the size up to a power of two."""
    if status := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        raise StartupError(
            f"{tensor.nbytes >> 20} MiB of host memory can't be pinned (CUDA error {status}): "
            "set a lower --kv-host-megabytes"
        )

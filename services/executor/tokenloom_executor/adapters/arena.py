"""The fixed memory that loaded adapters share, and the leases that keep them in it."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenloom_executor.adapters.peft_folder import Lora

ALIGNMENT = 16


@dataclass(frozen=True)
class PackedAdapter:
    """One adapter as `Adapters` lays it out, on the CPU, with offsets that count from its own start."""

    table: Tensor
    memory: Tensor
    digest: bytes
    image_refusal: str


def lay_out(lora: Lora, sites: int, dtype: torch.dtype, salt: bytes) -> PackedAdapter:
    table, pieces, offset = [(0, 0)] * sites, [], 0
    for pair in lora.pairs:
        table[pair.site.number] = (offset, pair.rank)
        down, up = lora.tensors[pair.down], lora.tensors[pair.up].T * pair.scale
        padding = torch.zeros(-(down.numel() + up.numel()) % ALIGNMENT)
        pieces.append(torch.cat([down.flatten(), up.flatten(), padding]).to(dtype))
        offset += len(pieces[-1])
    memory = torch.cat(pieces)
    digest = hashlib.sha256(repr((table, salt)).encode())
    digest.update(memory.view(torch.uint8).numpy().data)
    return PackedAdapter(torch.tensor(table, dtype=torch.int32), memory, digest.digest(), lora.image_refusal)


@dataclass(eq=False)
class Lease:
    """Keeps an adapter in its slot. Release it once the last step that names the slot has finished."""

    slot: int
    # Of the weights as the kernels see them, and of the noise's settings.
    digest: bytes
    # Empty if it can be used with images.
    image_refusal: str
    _on_release: Callable[["Lease"], None]

    def release(self) -> None:
        """From any thread. A second call does nothing."""
        self._on_release(self)


@dataclass
class _Resident:
    slot: int
    start: int
    end: int
    digest: bytes
    image_refusal: str
    leases: set[Lease] = field(default_factory=set)


class AdapterMemory:
    """Any thread may lease and release, but only one may call `admit`."""

    def __init__(
        self, slots: int, sites: int, elements: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.table = torch.zeros(slots, sites, 2, dtype=torch.int32, device=device)
        self.memory = torch.empty(elements, dtype=dtype, device=device)
        # Uploads take a stream of their own, so that they neither wait for steps nor hold them up.
        self._stream = torch.Stream(device) if device.type == "cuda" else None
        if self._stream:
            torch.cuda.synchronize(device)
        self._changed = threading.Condition()
        # The least recently leased comes first.
        self._residents: dict[Hashable, _Resident] = {}

    def lease(self, key: Hashable) -> Lease | None:
        with self._changed:
            resident = self._residents.pop(key, None)
            return self._lease(key, resident) if resident else None

    def admit(
        self, key: Hashable, packed: PackedAdapter, seconds: float, abandoned: Callable[[], bool]
    ) -> Lease | None:
        """Waits for room if leased adapters fill the memory. None if none comes, or once `abandoned`."""
        with self._changed:
            self._changed.wait_for(lambda: abandoned() or self._find_room(packed, leased_only=True), seconds)
            if abandoned() or not self._find_room(packed, leased_only=True):
                return None
            while not (resident := self._find_room(packed, leased_only=False)):
                del self._residents[next(old for old, each in self._residents.items() if not each.leases)]
        with self._stream or contextlib.nullcontext():
            self.memory[resident.start : resident.end].copy_(packed.memory)
            self.table[resident.slot].copy_(packed.table + packed.table.new_tensor([resident.start, 0]))
        if self._stream:
            self._stream.synchronize()
        with self._changed:
            return self._lease(key, resident)

    def wake(self) -> None:
        """Makes a waiting `admit` ask `abandoned` again."""
        with self._changed:
            self._changed.notify_all()

    def _lease(self, key: Hashable, resident: _Resident) -> Lease:
        def release(lease: Lease) -> None:
            with self._changed:
                resident.leases.discard(lease)
                self._changed.notify_all()

        lease = Lease(resident.slot, resident.digest, resident.image_refusal, release)
        resident.leases.add(lease)
        self._residents[key] = resident
        return lease

    def _find_room(self, packed: PackedAdapter, leased_only: bool) -> _Resident | None:
        """A free slot, and the first gap that is wide enough."""
        staying = [each for each in self._residents.values() if each.leases or not leased_only]
        slots = set(range(1, len(self.table))) - {each.slot for each in staying}
        starts = [0, *sorted(each.end for each in staying)]
        ends = [*sorted(each.start for each in staying), len(self.memory)]
        for start, end in zip(starts, ends, strict=True):
            if slots and end - start >= len(packed.memory):
                end = start + len(packed.memory)
                return _Resident(min(slots), start, end, packed.digest, packed.image_refusal)
        return None

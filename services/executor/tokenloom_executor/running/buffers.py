"""Fixed int32 buffers between the host and the device, which recorded steps can keep pointing at."""

import numpy as np
import numpy.typing as npt
import torch

Int32s = npt.NDArray[np.int32]


class Mirror:
    """A device buffer and its host side.

    On CUDA the host side is two pinned buffers, used in turn: a copy may still be reading or writing one
    while the next step fills the other.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.device = torch.empty(size, dtype=torch.int32, device=device)
        self._hosts = [self.device]
        if device.type == "cuda":
            self._hosts = [torch.empty(size, dtype=torch.int32, pin_memory=True) for _ in range(2)]
        self._arrays = [host.numpy() for host in self._hosts]
        self._turn = 0

    def next_host(self) -> Int32s:
        self._turn = (self._turn + 1) % len(self._hosts)
        return self._arrays[self._turn]

    def upload(self, start: int, end: int) -> None:
        if (host := self._hosts[self._turn]) is not self.device:
            self.device[start:end].copy_(host[start:end], non_blocking=True)

    def download(self, end: int) -> Int32s:
        """The result is there once the device has caught up, and stays for one more download."""
        array = self.next_host()[:end]
        if (host := self._hosts[self._turn]) is self.device:
            return array.copy()
        host[:end].copy_(self.device[:end], non_blocking=True)
        return array


def indices(values: list[int], device: torch.device) -> torch.Tensor:
    """For the rare steps that need more than the fixed buffers hold."""
    return to_device(torch.tensor(values, dtype=torch.int32), device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A copy from pageable memory would make the host wait for the step before.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def recover_device(device: torch.device, error: Exception) -> bool:
    """After a step has raised: whether it lacked memory. Raises if the device can't be used again."""
    if device.type == "cuda":
        # An error that has poisoned the context is raised again here.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    # torch's CPU allocator and cuBLAS report a lack of memory as plain runtime errors.
    shortages = ("can't allocate memory", "ALLOC_FAILED", "out of memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in shortages)

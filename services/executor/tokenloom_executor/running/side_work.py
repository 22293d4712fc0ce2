"""A plan's edits and reads: the work around the forward pass, which is never recorded."""

import torch
from torch import Tensor

from tokenloom_executor.models.interface import Model
from tokenloom_executor.running.buffers import indices
from tokenloom_executor.scheduling.plan import CopyPages, Edit, Read, SumStates
from tokenloom_kernels.interface import Kernels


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

    def read(self, read: Read) -> Tensor:
        """A new tensor, on the device."""
        match read:
            case SumStates(first, count):
                return self._states[first : first + count].sum(0, dtype=torch.float64)

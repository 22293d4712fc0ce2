"""The kernel interface, over this package's operations."""

import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from tokenloom_kernels.blocks import BLOCK_BYTES, BLOCK_SIZE
from tokenloom_kernels.cpu import attention, panels, rowwise, sampler
from tokenloom_kernels.cpu.adapters import add_adapters
from tokenloom_kernels.cpu.linear import linear
from tokenloom_kernels.cpu.memory import Arena, reserve
from tokenloom_kernels.cpu.rotary import rotate_and_store
from tokenloom_kernels.cpu.tape import Recorder
from tokenloom_kernels.cpu.threads import usable_cores
from tokenloom_kernels.interface import (
    Activation,
    Adapters,
    Batch,
    Heads,
    Kernels,
    Norm,
    Weight,
    WeightFormat,
)
from tokenloom_kernels.layout import PAGE_SIZE


class CpuKernels(Kernels):
    """Every operation is compiled, or loaded from the cache, before the constructor returns."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    cache_dtype = torch.float16
    reproducible = True

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.threads = threads or usable_cores()
        self._recorder = Recorder(self.threads)
        self._arena = Arena()

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        rows = matrix.detach().contiguous().view(torch.uint8)
        return panels.pack(self._arena, rows, WeightFormat(matrix.dtype), matrix.shape[1], bias)

    def pack_blocks(self, blocks: Tensor, format: WeightFormat, bias: Tensor | None = None) -> Weight:
        inputs = blocks.shape[1] // BLOCK_BYTES[format] * BLOCK_SIZE
        return panels.pack(self._arena, blocks.contiguous(), format, inputs, bias)

    def embed(self, table: Weight, ids: Tensor, scale: float = 1.0) -> Tensor:
        return panels.embed(self._recorder, table, ids, scale)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return linear(self._recorder, x, weight)

    def add_adapters(self, y: Tensor, x: Tensor, adapters: Adapters, site: int) -> None:
        add_adapters(self._recorder, y, x, adapters, site)

    def norm(self, residual: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        return rowwise.norm(self._recorder, residual, norm, add)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return rowwise.activate(self._recorder, x, activation, gated)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        cache: Tensor,
        batch: Batch,
        heads: Heads,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        rotate_and_store(self._recorder, qkv, rotary, cache, batch, heads, head_norms)

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads) -> Tensor:
        return attention.attend(self._recorder, queries, cache, batch, heads)

    def copy_rows(self, target: Tensor, target_rows: Tensor, source: Tensor, source_rows: Tensor) -> None:
        rowwise.copy_rows(self._recorder, target, target_rows, source, source_rows)

    def sample(self, logits: Tensor, settings: Tensor, lists: Tensor, results: Tensor) -> None:
        sampler.sample(self._recorder, logits, settings, lists, results)

    def new_cache(self, layers: int, pages: int, heads: Heads) -> Tensor:
        shape = (layers, pages, 2, heads.keys, PAGE_SIZE * heads.size)
        block = reserve(math.prod(shape) * self.cache_dtype.itemsize)
        return torch.from_numpy(block).view(self.cache_dtype).view(shape)

    def by_slot(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        keys = torch.unflatten(cache[:, :, 0], -1, (-1, PAGE_SIZE)).permute(0, 1, 4, 2, 3)
        return keys, super().by_slot(cache)[1]

    def replay(self, rows: int, key: Hashable, work: Callable[[], None]) -> None:
        self._recorder.replay((rows, key), work)

"""The kernel interface, over this package's operations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..blocks import inputs_of
from ..experts import Groups
from ..interface import Heads, Kernels, Weight, WeightFormat
from ..layout import PAGE_SIZE
from . import attention, embedding, experts, panels, rowwise, sampler
from .adapters import add_adapters
from .bidirectional import attend_both_ways
from .convolution import convolve
from .delta_rule import delta_rule
from .latent import add_head_adapters, join_latents, multiply_heads, pack_heads
from .linear import linear
from .memory import Arena, reserve
from .rotary import rotate, rotate_and_store
from .tape import Recorder
from .threads import usable_cores


class CpuKernels(Recorder, Kernels):
    """Operations are compiled, or loaded from the cache, by the constructor; a format's, at first use."""

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    cache_dtype = torch.float16
    reproducible = True

    # Each takes the recorder first, which makes it a method.
    embed, linear, attend, sample = embedding.embed, linear, attention.attend, sampler.sample
    norm, activate, copy_rows = rowwise.norm, rowwise.activate, rowwise.copy_rows
    gate, add, scale_logits = rowwise.gate, rowwise.add, rowwise.scale_logits
    pack_heads, multiply_heads = pack_heads, multiply_heads
    add_head_adapters, join_latents = add_head_adapters, join_latents
    add_adapters, rotate_and_store = add_adapters, rotate_and_store
    route, clamped_swiglu, combine = experts.route, experts.clamped_swiglu, experts.combine
    convolve, delta_rule = convolve, delta_rule
    rotate, attend_both_ways = rotate, attend_both_ways

    def __init__(self, threads: int | None = None, fast: bool = False) -> None:
        if threads is not None and threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        super().__init__(threads or usable_cores())
        self._arena, self._fast = Arena(), fast
        if fast:
            narrowed = (
                {panels.choose_layout(format, each) for format in WeightFormat} for each in (True, False)
            )
            self.variant = " ".join(sorted(map(str, set.difference(*narrowed))))

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        rows = matrix.detach().contiguous().view(torch.uint8)
        layout = panels.choose_layout(WeightFormat(matrix.dtype), self._fast)
        return panels.pack(self._arena, rows, layout, matrix.shape[1], bias, self.threads)

    def pack_blocks(self, blocks: Tensor, format: WeightFormat, bias: Tensor | None = None) -> Weight:
        layout, inputs = panels.choose_layout(format, self._fast), inputs_of(blocks, format)
        return panels.pack(self._arena, blocks.contiguous(), layout, inputs, bias, self.threads)

    def grouped_linear(self, x: Tensor, stack: Weight, groups: Groups) -> Tensor:
        return linear(self, x, stack, groups)

    def new_cache(self, layers: int, pages: int, heads: Heads) -> Tensor:
        shape = (layers, pages, *self.page_shape(heads))
        block = reserve(math.prod(shape) * self.cache_dtype.itemsize)
        return torch.from_numpy(block).view(self.cache_dtype).view(shape)

    def new_states(self, count: int, size: int) -> Tensor:
        return torch.from_numpy(reserve(4 * count * size)).view(torch.float32).view(count, size)

    def by_slot(self, cache: Tensor) -> Sequence[Tensor]:
        keys = torch.unflatten(cache[:, :, 0], -1, (-1, PAGE_SIZE)).permute(0, 1, 4, 2, 3)
        return keys, *super().by_slot(cache)[1:]

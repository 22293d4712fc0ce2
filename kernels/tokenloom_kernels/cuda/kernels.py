"""The kernel set: each operation's launch, and CUDA graphs of small steps."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..interface import (
    FP8,
    Activation,
    Adapters,
    Batch,
    Heads,
    Norm,
    head_norm_fields,
)
from ..layout import LONG_PASS_ROWS
from ..recurrence import Convolution, DeltaRule
from . import attention, long_prefill, recurrence, sampling
from .bidirectional import CudaBidirectional
from .experts import CudaExperts
from .gpu import Gpu, NvidiaGpu, Work
from .latent import CudaLatent
from .launcher import Launcher, spanned
from .linear import CudaProducts
from .program import Program
from .tuner import Tuner

NORM = Program("norm_rows", threads=512)
ACTIVATE = Program("activate")
ADD = Program("add_rows")
SCALE_LOGITS = Program("scale_logits", threads=512)
# By the largest head that each takes, and whether the cache is FP8.
ROTATE = {
    (64 * pairs, fp8): Program("rotate_and_store", macros=(("LANE_PAIRS", pairs), ("FP8_CACHE", int(fp8))))
    for pairs in (1, 2, 4, 9)
    for fp8 in (False, True)
}
COPY = Program("copy_rows", threads=256)
ADAPTER_DOWN = Program("adapter_down")
ADAPTER_UP = Program("adapter_up")

# 256 streams beside the default share of prompts. A larger step keeps the GPU busy for longer than Python
# takes to launch it.
MAX_RECORDED_ROWS = 2304
# Up to each number of rows, the distance between recorded sizes.
_SIZE_SPACINGS = {2: 1, 8: 4, 32: 8, 128: 16, 512: 32, 1024: 64, MAX_RECORDED_ROWS: 128}
_MAX_RANK = 256
_RANK_SHARES = 8


class _StepPlan(NamedTuple):
    # It is held so that its id stays its own.
    batch: Batch
    paged: list[attention.AttentionPlan]
    tiled: list[long_prefill.TiledPass]


class CudaKernels(CudaBidirectional, CudaExperts, CudaLatent, CudaProducts):
    name = "cuda"
    # Raise it when only this set's bits change.
    variant = "revision=2"
    # How many rows cuDNN attends with at a time.
    prefill_tile = LONG_PASS_ROWS

    def __init__(
        self,
        dtype: torch.dtype,
        reproducible: bool,
        gpu: Gpu | None = None,
        fp8_cache: bool = False,
        fast_products: bool = False,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"the CUDA kernels compute in bfloat16 or float16, not {dtype}")
        self._gpu = gpu or NvidiaGpu()
        self.device = self._gpu.device
        self.dtype, self.cache_dtype = dtype, FP8 if fp8_cache else dtype
        self.reproducible, self.fast_products = reproducible, fast_products
        self.formats = set()
        self._launch = Launcher(self._gpu, dtype)
        self.tuner = Tuner.of(self._gpu, dtype, reproducible)
        self._recording = False
        self._recordings: dict[tuple[int, Hashable], Work] = {}
        # Layers share a plan, but only inside `replay`: outside it, a batch's contents may change.
        self._plans: dict[tuple[int, Heads], _StepPlan] | None = None

    def add_adapters(self, y: Tensor, x: Tensor, adapters: Adapters, site: int) -> None:
        rows, inputs, outputs = len(x), x.shape[1] // 8, y.shape[1] // 8
        low = self._launch.empty(rows, _MAX_RANK, dtype=torch.float32)
        lookup = (adapters.row_slots, adapters.table[:, site], adapters.memory)
        self._launch(ADAPTER_DOWN, (rows, _RANK_SHARES), low, x, *lookup, inputs)
        self._launch(ADAPTER_UP, (rows, -(-outputs // ADAPTER_UP.threads)), y, low, *lookup, inputs, outputs)

    def norm(self, residual: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        rows, width = residual.shape
        out = self._launch.empty(rows, width)
        settings = (norm.scale, norm.bias, width // 8, norm.epsilon, norm.centered, norm.add_scale)
        self._launch(NORM, (rows,), out, residual, add, *settings)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = x.shape[1] // (2 if gated else 1)
        return self.gate(x[:, width:] if gated else None, x[:, None, :width], activation)

    def gate(self, x: Tensor | None, gates: Tensor, activation: Activation) -> Tensor:
        rows, runs, run = gates.shape
        if run % 8:
            raise ValueError(f"activate: the width must be a multiple of 8, not {run}")
        out = self._launch.empty(rows, runs * run)
        grid = (rows, -(-runs * run // (8 * ACTIVATE.threads)))
        kind = (
            activation is Activation.GELU_TANH,
            activation is Activation.SIGMOID,
            activation is Activation.GELU,
        )
        self._launch(ACTIVATE, grid, out, *spanned(gates, 8), x, runs * run // 8, run // 8, *kind)
        return out

    def add(self, residual: Tensor, update: Tensor, scale: float = 1.0) -> None:
        rows, width = residual.shape
        self._launch(ADD, (rows, -(-width // (8 * ADD.threads))), residual, update, width // 8, scale)

    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        rows, width = logits.shape
        self._launch(SCALE_LOGITS, (rows, -(-width // SCALE_LOGITS.threads)), logits, width, scale, cap or 0)

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        cache: Tensor,
        batch: Batch,
        heads: Heads,
        head_norms: Sequence[Norm] | None = None,
    ) -> None:
        program = ROTATE[min(size for size, _ in ROTATE if size >= heads.size), self.cache_dtype == FP8]
        grid = (len(qkv), -(-(heads.queries + heads.keys + heads.values) * 32 // program.threads))
        self._launch(
            program, grid, qkv, attention.pages_of(cache), batch.cache_slots, batch.positions, rotary,
            0 if rotary is None else rotary.shape[1], heads.queries, heads.keys, heads.values, heads.size,
            heads.query_stride, heads.keys_as_values, *head_norm_fields(head_norms),
        )  # fmt: skip

    def attend(
        self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads, sinks: Tensor | None = None
    ) -> Tensor:
        # cuDNN's calls depend on the passes, which a graph doesn't know.
        cudnn = bool(batch.long_passes) and not self._recording and self._prefers_cudnn(heads)
        return self.attend_with(queries, cache, batch, heads, sinks, cudnn)

    def attend_with(
        self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads, sinks: Tensor | None, cudnn: bool
    ) -> Tensor:
        plans, key = {} if self._plans is None else self._plans, (id(batch), heads)
        if key not in plans:
            tiled = long_prefill.tiled_passes(batch, self.prefill_tile) if cudnn else []
            # Where a context is split depends on its company.
            split, elsewhere = not self.reproducible, long_prefill.marked_rows(tiled, batch)
            paged = attention.plan_attention(
                self._launch, batch, heads, split, self.cache_dtype == FP8, elsewhere
            )
            plans[key] = _StepPlan(batch, paged, tiled)
        out = attention.attend(self._launch, plans[key].paged, queries, cache, batch, heads, sinks)
        for one in plans[key].tiled:
            long_prefill.attend(self._launch, out, one, queries, cache, heads, sinks, self.prefill_tile)
        return out

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        return recurrence.convolve(self._launch, x, convolution, states, batch)

    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        return recurrence.delta_rule(self._launch, qkv, z, ba, rule, states, batch)

    def copy_rows(self, target: Tensor, target_rows: Tensor, source: Tensor, source_rows: Tensor) -> None:
        if target.dtype != source.dtype or target.shape[1:] != source.shape[1:]:
            raise TypeError("copy_rows: the rows of the target and the source differ in dtype or shape")
        target, source = _row_bytes(target), _row_bytes(source)
        self._launch(COPY, (len(target_rows),), target, target_rows, source, source_rows, target.shape[1], 0)

    def sample(self, logits: Tensor, settings: Tensor, lists: Tensor, results: Tensor) -> None:
        sampling.sample(self._launch, logits, settings, lists, results)

    def page_shape(self, heads: Heads) -> tuple[int, int, int]:
        # Refuses a head size at start, and not in the first step.
        attention.tilings(heads.size, heads.latent)
        return super().page_shape(heads)

    def copy_pages(self, cache: Tensor, targets: Tensor, sources: Tensor) -> None:
        layers, pages = cache.shape[:2]
        data = _row_bytes(cache.view(layers * pages, -1))
        targets, sources = targets.to(self.device, torch.int32), sources.to(self.device, torch.int32)
        self._launch(COPY, (len(targets), layers), data, targets, data, sources, data.shape[1], pages)

    def padded(self, rows: int) -> int:
        spacing = next((spacing for most, spacing in _SIZE_SPACINGS.items() if rows <= most), 1)
        return -(-rows // spacing) * spacing

    def replay(self, rows: int, key: Hashable, work: Callable[[], None]) -> None:
        def step() -> None:
            self._plans, self._recording = {}, rows <= MAX_RECORDED_ROWS
            try:
                work()
            finally:
                self._plans, self._recording = None, False

        if rows > MAX_RECORDED_ROWS:
            step()
        elif recording := self._recordings.get((rows, key)):
            recording()
        else:
            self._recordings[rows, key] = self._gpu.run_and_record(step)

    def _prefers_cudnn(self, heads: Heads) -> bool:
        return self.tuner.chosen(long_prefill.tuning_key(heads, self.cache_dtype)) == long_prefill.CUDNN


def _row_bytes(tensor: Tensor) -> Tensor:
    return (tensor[:, None] if tensor.ndim == 1 else tensor.view(len(tensor), -1)).view(torch.uint8)

"""The kernel set: each operation's launch, and CUDA graphs of small steps."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..blocks import inputs_of
from ..interface import (
    Activation,
    Adapters,
    Batch,
    Heads,
    Kernels,
    Norm,
    Weight,
    WeightFormat,
    head_norm_fields,
)
from ..recurrence import Convolution, DeltaRule
from . import attention, bricks, products, recurrence
from .bidirectional import CudaBidirectional
from .experts import CudaExperts
from .gpu import Gpu, NvidiaGpu, Work
from .latent import CudaLatent
from .launcher import Launcher, spanned
from .program import Program

NORM = Program("norm_rows", threads=512)
ACTIVATE = Program("activate")
ADD = Program("add_rows")
SCALE_LOGITS = Program("scale_logits", threads=512)
# By the largest head that each takes.
ROTATE = {64 * pairs: Program("rotate_and_store", macros=(("LANE_PAIRS", pairs),)) for pairs in (1, 2, 4, 9)}
COPY = Program("copy_rows", threads=256)
ADAPTER_DOWN = Program("adapter_down")
ADAPTER_UP = Program("adapter_up")
SAMPLE = Program("sample", threads=512)

# 256 streams beside the default share of prompts. A larger step keeps the GPU busy for longer than Python
# takes to launch it.
MAX_RECORDED_ROWS = 2304
# Up to each number of rows, the distance between recorded sizes.
_SIZE_SPACINGS = {2: 1, 8: 4, 32: 8, 128: 16, 512: 32, 1024: 64, MAX_RECORDED_ROWS: 128}
_MAX_RANK = 256
_RANK_SHARES = 8


class CudaKernels(CudaBidirectional, CudaExperts, CudaLatent, Kernels):
    name = "cuda"

    def __init__(self, dtype: torch.dtype, reproducible: bool, gpu: Gpu | None = None) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"the CUDA kernels compute in bfloat16 or float16, not {dtype}")
        self._gpu = gpu or NvidiaGpu()
        self.device = self._gpu.device
        self.dtype = self.cache_dtype = dtype
        self.reproducible = reproducible
        # The quantized ones that have been packed.
        self.formats: set[WeightFormat] = set()
        self._launch = Launcher(self._gpu, dtype)
        self._recordings: dict[tuple[int, Hashable], Work] = {}
        # Layers share a plan, but only inside `replay`: outside it, a batch's contents may change.
        self._plans: dict[tuple[int, Heads], tuple[Batch, list[attention.AttentionPlan]]] | None = None

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        if inputs % 8:
            raise ValueError(
                f"CUDA needs widths that are multiples of 8, not {inputs}: use --kernels reference"
            )
        data, bias = self._upload(matrix), None if bias is None else self._upload(bias)
        return Weight(data, bias, WeightFormat(self.dtype), outputs, inputs)

    def pack_blocks(self, blocks: Tensor, format: WeightFormat, bias: Tensor | None = None) -> Weight:
        self.formats.add(format)
        bands = bricks.to_bands(blocks, format, self.device)
        bias = None if bias is None else self._upload(bias)
        return Weight(bands, bias, format, len(blocks), inputs_of(blocks, format))

    def embed(self, table: Weight, ids: Tensor, scale: float = 1.0) -> Tensor:
        out = self._launch.empty(len(ids), table.inputs)
        program = products.embedding(table.format)
        self._launch(program, (len(ids),), out, table.data.view(torch.uint8), ids, table.inputs // 8, scale)
        return out

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if self._suits_cublas(weight):
            return functional.linear(x, weight.data, weight.bias)
        return products.multiply(self._launch, x, weight, self.dtype)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        if self._suits_cublas(weight) and weight.bias is None:
            return torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return products.multiply(self._launch, x, weight, torch.float32)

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
        program = ROTATE[min(size for size in ROTATE if size >= heads.size)]
        grid = (len(qkv), -(-(heads.queries + heads.keys + heads.values) * 32 // program.threads))
        self._launch(
            program, grid, qkv, cache.flatten(1), batch.cache_slots, batch.positions, rotary,
            0 if rotary is None else rotary.shape[1], heads.queries, heads.keys, heads.values, heads.size,
            heads.query_stride, heads.keys_as_values, *head_norm_fields(head_norms),
        )  # fmt: skip

    def attend(
        self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads, sinks: Tensor | None = None
    ) -> Tensor:
        plans = {} if self._plans is None else self._plans
        key = (id(batch), heads)
        if key not in plans:
            # Where a context is split depends on its company. The batch is held so that its id stays its own.
            plans[key] = batch, attention.plan_attention(self._launch, batch, heads, not self.reproducible)
        return attention.attend(self._launch, plans[key][1], queries, cache, batch, heads, sinks)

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
        rows, vocabulary = logits.shape
        scratch = self._launch.empty(rows, vocabulary, dtype=torch.float32)
        self._launch(SAMPLE, (rows,), results, scratch, logits, settings, lists, vocabulary)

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
            self._plans = {}
            try:
                work()
            finally:
                self._plans = None

        if rows > MAX_RECORDED_ROWS:
            step()
        elif recording := self._recordings.get((rows, key)):
            recording()
        else:
            self._recordings[rows, key] = self._gpu.run_and_record(step)

    def _suits_cublas(self, weight: Weight) -> bool:
        return not self.reproducible and weight.format.value == self.dtype and weight.rest is None

    def _upload(self, tensor: Tensor) -> Tensor:
        # Always a copy, which is aligned, as a view of a checkpoint's file may not be.
        return tensor.to(self.device, self.dtype, copy=True).contiguous()


def _row_bytes(tensor: Tensor) -> Tensor:
    return (tensor[:, None] if tensor.ndim == 1 else tensor.view(len(tensor), -1)).view(torch.uint8)

"""What a kernel set must do. `reference.py` says what each operation computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .experts import Groups, Router, Routing
from .layout import PAGE_SIZE
from .operands import Activation as Activation
from .operands import Norm as Norm
from .operands import Normed as Normed
from .operands import ProductUse as ProductUse
from .operands import Weight as Weight
from .operands import WeightFormat as WeightFormat
from .recurrence import Convolution, DeltaRule

# Raise this whenever a kernel's bits change.
ARITHMETIC_VERSION = 1
# The KV cache's optional type. It has no scales, so a page's size follows from its shape.
FP8 = torch.float8_e4m3fn


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds for the KV cache. FP8 has no infinity, so what is too large becomes its largest number."""
    if dtype == FP8:
        values = values.clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
    return values.to(dtype)


def head_norm_fields(norms: Sequence[Norm] | None) -> list[Any]:
    """A scale and an epsilon for queries, keys and values, as kernels take them. None is for no norm."""
    fields = [field for norm in norms or () for field in (norm.scale, norm.epsilon)]
    return [*fields, *[None, 0.0] * 3][:6]


@dataclass(frozen=True)
class Heads:
    """The shape of one attention layer."""

    queries: int
    keys: int
    size: int
    scale: float
    # A row sees this many slots, its own included. None: all earlier ones.
    window: int | None = None
    # In a row, each query head is followed by as many other elements, which the kernels leave alone.
    spaced: bool = False
    # A row has no columns for values. They are its keys, as those are before any norm or rotation.
    keys_as_values: bool = False
    # Latent attention: the cache holds only keys, and this many elements at the end of each are its value.
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def values(self) -> int:
        """How many heads of values the cache holds."""
        return 0 if self.latent else self.keys

    @property
    def query_stride(self) -> int:
        return self.size * (1 + self.spaced)

    @property
    def query_columns(self) -> int:
        return self.queries * self.query_stride

    @property
    def columns(self) -> int:
        """Of a row of queries, keys and values."""
        return self.query_columns + (self.keys + self.values * (not self.keys_as_values)) * self.size


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters that are loaded, and which one each row of a step runs with.

    A site is one matrix of the checkpoint. `table` is int32 [slots, sites, 2]: an offset into `memory`,
    which is a multiple of 16, and a rank, which is 0 where the adapter leaves the site alone. From that
    offset `memory`, a flat tensor of `narrow_dtype`, holds [rank, inputs] and then [rank, outputs].
    """

    # int32, one for each row. Slot 0 has rank 0 everywhere.
    row_slots: Tensor
    table: Tensor
    memory: Tensor


@dataclass(frozen=True)
class LongPass:
    """A pass with no masks, as the host knows it."""

    first_row: int
    first_slot: int
    rows: int


@dataclass(frozen=True)
class Batch:
    """The ragged rows of one step, as contiguous int32 tensors on the device.

    A pass is a run of rows that fill consecutive slots of one page list. Every shape but that of `lists`
    follows from the number of rows, so a recorded step can be replayed on other contents. Padding rows
    come last, belong to no pass, have the cache slot PADDING_SLOT and are 0 elsewhere.
    """

    tokens: Tensor
    positions: Tensor
    # Each row's place in its page list, and the same place in the pool: page * PAGE_SIZE + offset.
    slots: Tensor
    cache_slots: Tensor
    # Where each row's page list starts in `lists`. The rows of one pass, and no others, share it.
    page_starts: Tensor
    # Each row's run lengths in `lists`: attended, hidden, attended, ... over slots 0 to its own.
    # A row with none is causal.
    mask_starts: Tensor
    mask_counts: Tensor
    # rows + 1 entries: each pass's first row, then the number of real rows, repeated to the end.
    pass_starts: Tensor
    lists: Tensor
    # None when no row has one.
    adapters: Adapters | None = None
    # For recurrent layers, by row. A pass starts from the state that its first row names as the source. Each
    # run of rows with one target leaves there the state after it. No other pass reads or writes a target.
    state_sources: Tensor | None = None
    state_targets: Tensor | None = None
    # The last two only spare a set some work. If `decoding`, every pass is one row, in each replay too.
    decoding: bool = False
    # Those of LONG_PASS_ROWS or more, or some of them. A recording ignores them.
    long_passes: Sequence[LongPass] = ()


class Kernels(ABC):
    """Activations are [rows, width] tensors of `dtype`. Their rows may be strided, their columns not."""

    name: str
    # Whatever else the bits depend on, such as the processor's instructions.
    variant = ""
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    # Whether a row's results are the same bits in any batch.
    reproducible: bool

    @property
    def narrow_dtype(self) -> torch.dtype:
        """For adapters and heads' matrices. It is the cache's, unless that has only 8 bits."""
        return self.dtype if self.cache_dtype == FP8 else self.cache_dtype

    @abstractmethod
    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        """Takes a checkpoint's [outputs, inputs] matrix, on the CPU, in any float WeightFormat."""

    @abstractmethod
    def pack_blocks(self, blocks: Tensor, format: WeightFormat, bias: Tensor | None = None) -> Weight:
        """Takes a quantized matrix as rows of blocks: uint8 [outputs, a row's bytes], on the CPU."""

    @abstractmethod
    def embed(self, table: Weight, ids: Tensor, scale: float = 1.0) -> Tensor:
        """The table's rows times `scale`, so that a tied output layer needs no second copy."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight) -> Tensor: ...

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        """`linear` with a float32 result. A set with narrower activations overrides it."""
        return self.linear(x, weight)

    def fused_linear(
        self, x: Tensor | Normed, weight: Weight, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        """`norm` if asked, `linear`, and `activate` if asked. A set may do them in one kernel."""
        y = self.linear(self.norm(*x) if isinstance(x, Normed) else x, weight)
        return self.activate(y, activation, gated) if activation else y

    @abstractmethod
    def add_adapters(self, y: Tensor, x: Tensor, adapters: Adapters, site: int) -> None:
        """Adds x @ down.T @ up to `y` in place, each row with its own adapter's pair. Ranks go up to 256."""

    @abstractmethod
    def norm(self, residual: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """Adds `add` to `residual` in place, and returns the sum normalized."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """When `gated`, the first half of the columns is activated and multiplies the second."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """`x` times the activated `gates`, which are [rows, runs, a run's columns] with any outer strides."""

    @abstractmethod
    def add(self, residual: Tensor, update: Tensor, scale: float = 1.0) -> None:
        """residual = (residual + update) * scale."""

    @abstractmethod
    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        """Multiplies float32 `logits` in place. With a `cap`, each x then becomes cap * tanh(x / cap)."""

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        cache: Tensor,
        batch: Batch,
        heads: Heads,
        head_norms: Sequence[Norm] | None = None,
    ) -> None:
        """Rotates the queries in place, and writes rotated keys and values to one layer's cache.

        `rotary` is float32 [positions, width]: width / 2 cosines, then the sines. Element i of a head
        pairs with element i + width / 2, and elements past `width` stay as they are.
        `head_norms` are RMS norms with no bias, applied before that to each query head, each key head and,
        if there is a third, each value head. With `heads.keys` 0, nothing is written. Here and in `attend`,
        the cache's pages may be strided.
        """

    @abstractmethod
    def attend(
        self, queries: Tensor, cache: Tensor, batch: Batch, heads: Heads, sinks: Tensor | None = None
    ) -> Tensor:
        """Each row attends to the slots that both its mask and the window allow.

        `sinks` has a float32 score for each query head, which joins the softmax and has no value.
        Slots past a pass's last row may hold anything, NaN included. The result is finite for a padding
        row, and 0 for a row that sees nothing.
        """

    @abstractmethod
    def rotate(self, x: Tensor, size: int, rotary: Tensor, positions: Tensor | None = None) -> None:
        """Rotates every head of `size` in place, as `rotate_and_store` does. Row n is at n by default."""

    @abstractmethod
    def attend_both_ways(
        self, qkv: Tensor, starts: Tensor, heads: Heads, rows: range | None = None
    ) -> Tensor:
        """Each row attends to all of its sequence, or to the rows less than `heads.window` away. No cache.

        `starts` is int32: each sequence's first row, then the number of real rows, which may be repeated.
        Later rows are padding, and give 0. With `rows`, the result has only those.
        """

    def pack_heads(self, matrices: Tensor) -> Weight:
        """Takes a float matrix for each head: [heads, outputs, inputs]."""
        data = matrices.to(self.device, self.narrow_dtype, copy=True).contiguous()
        return Weight(data, None, WeightFormat(data.dtype), *data.shape[1:])

    @abstractmethod
    def multiply_heads(self, x: Tensor, weight: Weight) -> Tensor:
        """[rows, heads * outputs], from [rows, heads, inputs] with any outer strides."""

    @abstractmethod
    def add_head_adapters(
        self, y: Tensor, x: Tensor, adapters: Adapters, site: int, width: int, transposed: bool
    ) -> None:
        """The adapters' part of `y = multiply_heads(x, ...)`, for a site with `width` outputs for each head.

        A head's matrix is the last of its rows there or, if `transposed`, the transpose of the first.
        """

    @abstractmethod
    def join_latents(
        self, turning: Tensor, absorbed: Tensor, key: Tensor, latent: Tensor, interleaved: bool
    ) -> Tensor:
        """Rows for `rotate_and_store`: each head's `turning` and `absorbed` parts, then `key` and `latent`.

        `turning` is [rows, heads, width]. If `interleaved`, it and `key` get their even elements first.
        """

    @abstractmethod
    def route(self, logits: Tensor, router: Router, batch: Batch) -> Routing:
        """Chooses experts by float32 [rows, experts] logits, and sorts the pairs by expert."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, stack: Weight, groups: Groups) -> Tensor:
        """`stack` is matrices of one shape, joined by rows. Only those that have a group are read."""

    @abstractmethod
    def clamped_swiglu(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        """gpt-oss's gated activation, with the gate in the first half of the columns."""

    @abstractmethod
    def combine(self, y: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None) -> Tensor:
        """Each row's weighted sum of its pairs' results in `y`, best first.

        Then adds `shared`, times the sigmoid of the float32 [rows, 1] `gate`.
        """

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        """A state holds taps - 1 rows of channels. The result is finite for a padding row."""

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        """Gated DeltaNet's recurrence, with each head's output normalized and multiplied by SiLU(z).

        `ba` has each value head's b, whose sigmoid is the update's strength, and then each one's a. It may
        overwrite `qkv`. The result is finite for a padding row.
        """

    @abstractmethod
    def copy_rows(self, target: Tensor, target_rows: Tensor, source: Tensor, source_rows: Tensor) -> None:
        """target[target_rows] = source[source_rows], for int32 indices."""

    @abstractmethod
    def sample(self, logits: Tensor, settings: Tensor, lists: Tensor, results: Tensor) -> None:
        """Draws one token for each row of float32 `logits`, which it may overwrite.

        `settings` and `results` are contiguous int32 tensors whose rows are SAMPLE_SETTINGS and
        SAMPLE_RESULT records.
        """

    def page_shape(self, heads: Heads) -> tuple[int, int, int]:
        """[keys then values, heads, elements in the set's own order]. ValueError if it can't attend."""
        return 1 if heads.latent else 2, heads.keys, PAGE_SIZE * heads.size

    def new_cache(self, layers: int, pages: int, heads: Heads) -> Tensor:
        shape = (layers, pages, *self.page_shape(heads))
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    def new_states(self, count: int, size: int) -> Tensor:
        """Zeros for recurrent states."""
        return torch.zeros(count, size, dtype=torch.float32, device=self.device)

    def by_slot(self, cache: Tensor) -> Sequence[Tensor]:
        """Views of the whole cache's keys and any values, each [layers, pages, slots, heads, head size].

        A set that doesn't store a page slot by slot overrides it.
        """
        return torch.unflatten(cache, -1, (PAGE_SIZE, -1)).transpose(3, 4).unbind(2)

    def copy_pages(self, cache: Tensor, targets: Tensor, sources: Tensor) -> None:
        """Copies pages in every layer. No page is both a source and a target. Never called in `replay`."""
        cache[:, targets] = cache[:, sources]

    def padded(self, rows: int) -> int:
        """The size to pad a batch to, so that few recordings serve all sizes."""
        return rows

    def replay(self, rows: int, key: Hashable, work: Callable[[], None]) -> None:
        """Does `work` on `rows` padded rows. A set may record it once for each size and key, then replay.

        So `work` may only call this set's operations and take views of tensors; it reads and writes the
        same buffers whenever those are the same, and none of its intermediate results outlive it.
        """
        work()

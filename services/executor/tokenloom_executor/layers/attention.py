"""Causal self-attention over the paged KV cache, with grouped heads and an optional sliding window."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_executor.cache.specs import AttentionSpec, LatentSpec, WindowSpec
from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.layers.linear import Linear, by_name
from tokenloom_executor.layers.norm import RmsNorm
from tokenloom_executor.layers.rotary import Rotary
from tokenloom_executor.weights.checkpoint import Checkpoint, TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_kernels.interface import Activation, Heads, Normed


class PagedAttention(Layer):
    """A layer that has pages in the cache."""

    # This rank's.
    heads: Heads
    rotary: Rotary | None

    def cache_spec(self, context_length: int) -> AttentionSpec:
        heads = self.heads
        if heads.latent:
            return LatentSpec(heads.keys, heads.size)
        if heads.window is None or heads.window >= context_length:
            return AttentionSpec(heads.keys, heads.size)
        return WindowSpec(heads.keys, heads.size, heads.window)


class Attention(PagedAttention):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: Heads,
        rotary: Rotary | None,
        *,
        qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
        bias: bool = False,
        output_bias: bool = True,
        transposed: bool = False,
        head_norm: Callable[..., RmsNorm] | None = None,
        norm_names: Sequence[str] = ("q_norm", "k_norm"),
        value_norm: Callable[..., RmsNorm] | None = None,
        sinks: bool = False,
        gated: bool = False,
    ) -> None:
        """`bias` covers the output too, unless `output_bias` is false.

        `head_norm` makes the norms that each query head and each key head pass through. With `sinks`, each
        head has a learned score that takes a share of its softmax. If `gated`, the query matrix follows each
        head with a gate, whose sigmoid multiplies that head's result.
        """
        super().__init__(scope)
        heads = replace(heads, spaced=gated)
        queries = scope.shard.divide(heads.queries, "attention heads")
        # With more ranks than heads of keys, each rank computes the one that its queries use.
        keys = 1 if scope.shard.ranks % heads.keys == 0 else scope.shard.divide(heads.keys, "key-value heads")
        self.heads, self.rotary = replace(heads, queries=queries, keys=keys), rotary
        widths = [heads.query_columns, *[heads.keys * heads.size] * (1 if heads.keys_as_values else 2)]
        matrices = by_name(qkv[: len(widths)], widths)
        self._qkv = Linear(scope, matrices, hidden_size, bias, transposed, head_size=heads.size)
        self._norms = [head_norm(scope / name, size=heads.size) for name in norm_names if head_norm]
        if value_norm:
            self._norms.append(value_norm(scope / "v_norm", size=heads.size))
        bias, inputs = bias and output_bias, heads.queries * heads.size
        self._output = Linear(scope, {output: [hidden_size]}, inputs, bias, transposed, row_parallel=True)
        if sinks:
            self.specs = [TensorSpec(f"{self.name}.sinks", (heads.queries,), split_outputs=(heads.queries,))]

    def load(self, loader: WeightLoader) -> None:
        self._sinks = loader.vector(self.specs[0]).to(self.kernels.device) if self.specs else None

    def __call__(self, x: Tensor | Normed, step: StepContext) -> Tensor:
        (batch, cache, rotary_table), heads = step.caches[self], self.heads
        qkv, norms = self._qkv(x, step), [norm.weights for norm in self._norms]
        self.kernels.rotate_and_store(qkv, rotary_table, cache, batch, heads, norms)
        queries = qkv[:, : heads.query_columns]
        result = self.kernels.attend(queries, cache, batch, heads, self._sinks)
        for rows, own, window in step.two_way.get(self, ()):
            result[rows] = self.kernels.attend(
                queries[rows], cache, own, replace(heads, window=window), self._sinks
            )
        if heads.spaced:
            gates = torch.unflatten(queries, 1, (heads.queries, -1))[..., heads.size :]
            result = self.kernels.gate(result, gates, Activation.SIGMOID)
        return self._output(result, step)


class SharedKvAttention(Layer):
    """Has only queries. It attends to the keys and values of `source`, an earlier layer of the same shape."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: Heads,
        source: Attention,
        *,
        bias: bool,
        head_norm: Callable[..., RmsNorm],
    ) -> None:
        super().__init__(scope)
        self._source, width = source, heads.queries * heads.size
        self._queries = Linear(scope, {"q_proj": [width]}, hidden_size, bias, False)
        self._norm = head_norm(scope / "q_norm", size=heads.size)
        self._output = Linear(scope, {"o_proj": [hidden_size]}, width, bias, False, row_parallel=True)
        matrix = heads.keys * heads.size, hidden_size
        self._unused = {"k_proj.weight": matrix, "v_proj.weight": matrix, "k_norm.weight": (heads.size,)}

    def tensors(self, checkpoint: Checkpoint) -> list[TensorSpec]:
        """Published checkpoints have weights for this layer's keys and values, which nothing reads."""
        specs = (TensorSpec(f"{self.name}.{name}", shape) for name, shape in self._unused.items())
        return [spec for spec in specs if checkpoint.has(spec.name)]

    def __call__(self, x: Tensor | Normed, step: StepContext) -> Tensor:
        (batch, cache, rotary_table), heads = step.caches[self._source], self._source.heads
        queries = self._queries(x, step)
        self.kernels.rotate_and_store(
            queries, rotary_table, cache, batch, replace(heads, keys=0), [self._norm.weights]
        )
        return self._output(self.kernels.attend(queries, cache, batch, heads), step)

"""Causal self-attention over the paged KV cache, with grouped heads and an optional sliding window."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from tokenloom_executor.cache.specs import AttentionSpec, WindowSpec
from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.layers.linear import Linear, by_name
from tokenloom_executor.layers.norm import RmsNorm
from tokenloom_executor.layers.rotary import Rotary
from tokenloom_kernels.interface import Heads


class Attention(Layer):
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
    ) -> None:
        """`bias` covers the output too, unless `output_bias` is false.

        `head_norm` makes the norms that each query head and each key head pass through.
        """
        super().__init__(scope)
        queries = scope.shard.divide(heads.queries, "attention heads")
        self.heads = replace(heads, queries=queries, keys=scope.shard.divide(heads.keys, "key-value heads"))
        self.rotary = rotary
        widths = [count * heads.size for count in (heads.queries, heads.keys, heads.keys)]
        self._qkv = Linear(scope, by_name(qkv, widths), hidden_size, bias, transposed)
        self._norms = [head_norm(scope / name, size=heads.size) for name in ("q_norm", "k_norm") if head_norm]
        bias &= output_bias
        self._output = Linear(scope, {output: [hidden_size]}, widths[0], bias, transposed, row_parallel=True)

    def cache_spec(self, context_length: int) -> AttentionSpec:
        heads = self.heads
        if heads.window is None or heads.window >= context_length:
            return AttentionSpec(heads.keys, heads.size)
        return WindowSpec(heads.keys, heads.size, heads.window)

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        (batch, cache, rotary_table), heads = step.caches[self], self.heads
        norms = (self._norms[0].weights, self._norms[1].weights) if self._norms else None
        qkv = self._qkv(x, step)
        self.kernels.rotate_and_store(qkv, rotary_table, cache, batch, heads, norms)
        queries = qkv[:, : heads.queries * heads.size]
        return self._output(self.kernels.attend(queries, cache, batch, heads), step)

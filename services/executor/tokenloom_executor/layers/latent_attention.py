"""DeepSeek's latent attention, in which the cache holds one compressed vector for each token.

The model defines each head's key and value as projections of that vector. Here the first projection is folded
into the queries, and the second is applied to the result. So no key or value is ever expanded, and a row has
the same arithmetic in a prompt as in decoding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_executor.layers.attention import PagedAttention
from tokenloom_executor.layers.base import Scope, StepContext
from tokenloom_executor.layers.linear import Linear
from tokenloom_executor.layers.norm import RmsNorm
from tokenloom_executor.layers.rotary import Rotary
from tokenloom_executor.weights.checkpoint import Checkpoint, TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_executor.weights.quantization import to_floats
from tokenloom_kernels.interface import Heads, ProductUse, Weight

# The norms inside the layer have this, whatever the config says of the others.
_EPSILON = 1e-6


class LatentShape(NamedTuple):
    heads: int
    # The width that queries are compressed to, if they are, and that of keys and values.
    query_rank: int | None
    rank: int
    # Of a head: the part of its key that has no rotary encoding, and its value.
    plain_size: int
    value_size: int


class LatentAttention(PagedAttention):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        shape: LatentShape,
        rotary: Rotary,
        *,
        interleaved: bool,
        bias: bool,
    ) -> None:
        """If `interleaved`, the encoding turns neighbouring elements, and not a head's two halves."""
        super().__init__(scope)
        self._shape, self._interleaved, self.rotary = shape, interleaved, rotary
        key_size, compressed_size = shape.plain_size + rotary.width, shape.rank + rotary.width
        scale, heads = (
            key_size**-0.5 * rotary.config.score_gain,
            scope.shard.divide(shape.heads, "attention heads"),
        )
        self.heads = Heads(heads, 1, compressed_size, scale, latent=shape.rank)
        queries = [shape.heads * key_size]
        if rank := shape.query_rank:
            self._compress_queries = Linear(
                scope, {"q_a_proj": [rank]}, hidden_size, bias, False, replicated=["q_a_proj"]
            )
            self._query_norm = RmsNorm(scope / "q_a_layernorm", rank, _EPSILON)
        self._queries = Linear(
            scope, {"q_b_proj" if rank else "q_proj": queries}, rank or hidden_size, False, False
        )
        compressing = {"kv_a_proj_with_mqa": [compressed_size]}
        self._compress = Linear(scope, compressing, hidden_size, bias, False, replicated=compressing)
        self._norm = RmsNorm(scope / "kv_a_layernorm", shape.rank, _EPSILON)
        self._expansion = _Expansion(scope, shape)
        values = shape.heads * shape.value_size
        self._output = Linear(scope, {"o_proj": [hidden_size]}, values, bias, False, row_parallel=True)

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        (batch, cache, rotary_table), heads, shape = step.caches[self], self.heads, self._shape
        narrow = self._query_norm(self._compress_queries(x, step)) if shape.query_rank else x
        queries = torch.unflatten(self._queries(narrow, step), 1, (heads.queries, -1))
        absorbed = self._expansion.absorb(queries[..., : shape.plain_size], step)
        compressed = self._compress(x, step)
        latent, key = self._norm(compressed[:, : shape.rank]), compressed[:, shape.rank :]
        rows = self.kernels.join_latents(
            queries[..., shape.plain_size :], absorbed, key, latent, self._interleaved
        )
        self.kernels.rotate_and_store(rows, rotary_table, cache, batch, heads)
        result = self.kernels.attend(rows[:, : heads.query_columns], cache, batch, heads)
        return self._output(
            self._expansion.expand(torch.unflatten(result, 1, (heads.queries, -1)), step), step
        )


class _Expansion(Linear):
    """`kv_b_proj`, as two small matrices for each head. They are held as floats, even if stored quantized."""

    def __init__(self, scope: Scope, shape: LatentShape) -> None:
        self._shape, self._width = shape, shape.plain_size + shape.value_size
        super().__init__(scope, {"kv_b_proj": [shape.heads * self._width]}, shape.rank, False, False)
        (self._site,) = self.sites.values()
        count = shape.heads // scope.shard.ranks
        self._held = range(scope.shard.rank * count, (scope.shard.rank + 1) * count)

    def tensors(self, checkpoint: Checkpoint) -> list[TensorSpec]:
        """llama.cpp's converter has already split it."""
        heads, _, rank, plain_size, value_size = self._shape
        keys = TensorSpec(f"{self.name}.k_b_proj.weight", (heads, rank, plain_size), held=self._held)
        values = TensorSpec(f"{self.name}.v_b_proj.weight", (heads, value_size, rank), held=self._held)
        return [keys, values] if checkpoint.has(keys.name) else self.specs

    def load(self, loader: WeightLoader) -> None:
        stored = (to_floats(loader.matrix(spec, None)) for spec in self.tensors(loader.checkpoint))
        parts = [torch.unflatten(matrix, 0, (len(self._held), -1)) for matrix in stored]
        if len(parts) == 1:
            parts = [parts[0][:, : self._shape.plain_size].mT, parts[0][:, self._shape.plain_size :]]
        self._keys, self._values = map(self.kernels.pack_heads, parts)

    def products(self) -> list[ProductUse]:
        return []

    def absorb(self, queries: Tensor, step: StepContext) -> Tensor:
        """What to multiply a latent by, for the product of `queries` with the keys that it stands for."""
        return self._multiply(queries, self._keys, step, transposed=True)

    def expand(self, latents: Tensor, step: StepContext) -> Tensor:
        return self._multiply(latents, self._values, step, transposed=False)

    def _multiply(self, x: Tensor, weight: Weight, step: StepContext, transposed: bool) -> Tensor:
        y = self.kernels.multiply_heads(x, weight)
        if (adapters := step.batch.adapters) is not None:
            self.kernels.add_head_adapters(y, x, adapters, self._site.number, self._width, transposed)
        return y

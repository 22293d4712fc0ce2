"""Self-attention in both directions, for encoders and vision towers. It keeps nothing between steps."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.layers.linear import Linear, by_name
from tokenloom_kernels.interface import Heads


class BidirectionalAttention(Layer):
    """`starts` and `rows` are those of `Kernels.attend_both_ways`, and the rotary table that of `rotate`."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: Heads,
        *,
        qkv: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
        bias: bool = True,
    ) -> None:
        super().__init__(scope)
        queries, keys = (
            scope.shard.divide(count, "attention heads") for count in (heads.queries, heads.keys)
        )
        # This rank's.
        self.heads = replace(heads, queries=queries, keys=keys)
        widths = [heads.query_columns, *[heads.keys * heads.size] * 2]
        self._qkv = Linear(scope, by_name(qkv, widths), hidden_size, bias, False, head_size=heads.size)
        self._output = Linear(scope, {output: [hidden_size]}, widths[0], bias, False, row_parallel=True)

    def __call__(
        self, x: Tensor, starts: Tensor, rotary: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        return self.attend(self.project(x, rotary, positions), starts)

    def project(
        self,
        x: Tensor,
        rotary: Tensor | None = None,
        positions: Tensor | None = None,
        step: StepContext | None = None,
    ) -> Tensor:
        """Each row's queries, keys and values, which depend on no other row."""
        qkv, heads = self._qkv(x, step), self.heads
        if rotary is not None:
            turning = qkv[:, : (heads.queries + heads.keys) * heads.size]
            self.kernels.rotate(turning, heads.size, rotary, positions)
        return qkv

    def attend(
        self, qkv: Tensor, starts: Tensor, rows: range | None = None, step: StepContext | None = None
    ) -> Tensor:
        return self._output(self.kernels.attend_both_ways(qkv, starts, self.heads, rows), step)

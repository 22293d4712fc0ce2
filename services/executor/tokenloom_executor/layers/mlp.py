"""The feed-forward block."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.layers.linear import Linear, by_name
from tokenloom_kernels.interface import Activation, Normed

ActivationName = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"]


def activation_named(name: ActivationName) -> Activation:
    if name == "gelu":
        return Activation.GELU
    return Activation.GELU_TANH if name.startswith("gelu") else Activation.SILU


class Mlp(Layer):
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it isn't `gated`."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        inner_size: int,
        activation: ActivationName,
        *,
        gated: bool = True,
        up: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__(scope)
        scope.shard.divide(inner_size, "MLP columns")
        matrices, function = by_name(up, [inner_size] * (1 + gated)), activation_named(activation)
        self._up = Linear(scope, matrices, hidden_size, bias, transposed, activation=function, gated=gated)
        self._down = Linear(scope, {down: [hidden_size]}, inner_size, bias, transposed, row_parallel=True)

    def __call__(self, x: Tensor | Normed, step: StepContext | None = None) -> Tensor:
        return self._down(self._up(x, step), step)

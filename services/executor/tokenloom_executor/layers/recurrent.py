"""Layers that carry a state of fixed size from token to token: short convolutions and Gated DeltaNet."""

from dataclasses import replace

from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.layers.linear import Linear
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_kernels.recurrence import Convolution, DeltaHeads, DeltaRule

# In floats. Every layer's part of a state starts on a cache line.
_ALIGNMENT = 16


class RecurrentLayer(Layer):
    def __init__(self, scope: Scope, state_size: int) -> None:
        super().__init__(scope)
        self._used = state_size
        self.state_size = state_size + -state_size % _ALIGNMENT

    def states(self, step: StepContext) -> Tensor:
        return step.states[self][:, : self._used]

    def vectors(self, loader: WeightLoader) -> list[Tensor]:
        return [loader.vector(spec).to(self.kernels.device) for spec in self.specs]


class CausalConvolution(RecurrentLayer):
    """`widths` are the runs of channels, of each of which a rank holds a share."""

    def __init__(self, scope: Scope, widths: list[int], taps: int, bias: bool, gated: bool) -> None:
        channels = sum(widths)
        super().__init__(scope, (taps - 1) * channels // scope.shard.ranks)
        self.taps, self._gated = taps, gated
        shapes = {"weight": (channels, 1, taps)} | ({"bias": (channels,)} if bias else {})
        self.specs = [
            TensorSpec(f"{self.name}.{k}", v, split_outputs=tuple(widths)) for k, v in shapes.items()
        ]

    def load(self, loader: WeightLoader) -> None:
        weight, *bias = self.vectors(loader)
        self._weights = Convolution(weight.flatten(1).T.contiguous(), bias[0] if bias else None, self._gated)

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        return self.kernels.convolve(x, self._weights, self.states(step), step.batch)


class ShortConvolution(Layer):
    """out(b * convolve(a * c)), where a, b and c are projections of the input."""

    def __init__(self, scope: Scope, hidden_size: int, taps: int, bias: bool) -> None:
        super().__init__(scope)
        scope.shard.divide(hidden_size, "convolution channels")
        self._input = Linear(scope, {"in_proj": [hidden_size] * 3}, hidden_size, bias, False)
        self._convolution = CausalConvolution(scope / "conv", [hidden_size], taps, bias, gated=True)
        self._output = Linear(scope, {"out_proj": [hidden_size]}, hidden_size, bias, False, row_parallel=True)

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        return self._output(self._convolution(self._input(x, step), step), step)


class GatedDeltaNet(RecurrentLayer):
    """Linear attention: each head keeps a matrix from keys to values, which decays and is corrected."""

    def __init__(self, scope: Scope, hidden_size: int, heads: DeltaHeads, taps: int, epsilon: float) -> None:
        keys = scope.shard.divide(heads.keys, "linear attention key heads")
        self.heads = replace(heads, keys=keys, values=heads.values // scope.shard.ranks)
        super().__init__(scope, self.heads.state_size)
        self._epsilon, widths, count = epsilon, heads.widths, heads.values
        self._input = Linear(
            scope, {"in_proj_qkv": widths, "in_proj_z": widths[2:]}, hidden_size, False, False
        )
        # Apart from the others, since quantized files often keep these small ones in another format.
        self._gates = Linear(scope, {"in_proj_b": [count], "in_proj_a": [count]}, hidden_size, False, False)
        self._convolution = CausalConvolution(scope / "conv1d", widths, taps, bias=False, gated=False)
        self._output = Linear(scope, {"out_proj": [hidden_size]}, widths[2], False, False, row_parallel=True)
        self.specs = [
            *(
                TensorSpec(f"{self.name}.{name}", (count,), split_outputs=(count,))
                for name in ("A_log", "dt_bias")
            ),
            TensorSpec(f"{self.name}.norm.weight", (heads.value_size,)),
        ]

    def load(self, loader: WeightLoader) -> None:
        log_rate, rate_bias, scale = self.vectors(loader)
        # Through float64, so that every host rounds it alike.
        self._rule = DeltaRule(self.heads, log_rate.double().exp().float(), rate_bias, scale, self._epsilon)

    def __call__(self, x: Tensor, step: StepContext) -> Tensor:
        projected, width = self._input(x, step), sum(self.heads.widths)
        qkv, z, ba = self._convolution(projected[:, :width], step), projected[:, width:], self._gates(x, step)
        return self._output(
            self.kernels.delta_rule(qkv, z, ba, self._rule, self.states(step), step.batch), step
        )

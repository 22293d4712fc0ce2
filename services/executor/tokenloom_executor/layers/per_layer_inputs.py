"""Gemma 4's per-layer inputs: a small vector for each token and layer, which a gate adds to the stream."""

import torch
from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.layers.linear import Linear
from tokenloom_executor.layers.norm import RmsNorm
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_kernels.interface import Activation, WeightFormat


class PerLayerInputs(Layer):
    """Each is the scaled sum of a table's entry and a projection of the token's embedding."""

    def __init__(
        self, scope: Scope, vocab_size: int, hidden_size: int, layers: int, size: int, epsilon: float
    ) -> None:
        super().__init__(scope)
        self._size, self.specs = (
            size,
            [TensorSpec("embed_tokens_per_layer.weight", (vocab_size, layers * size))],
        )
        self._projection = _whole(scope, "per_layer_model_projection", hidden_size, layers * size)
        # The model divides the projection by the root of `hidden_size`. Only the norm's epsilon feels it.
        self._norm = RmsNorm(scope / "per_layer_projection_norm", size, epsilon * hidden_size)

    def load(self, loader: WeightLoader) -> None:
        self._table = loader.pack(loader.matrix(self.specs[0], loader.format and WeightFormat.Q8_0))

    def __call__(self, embeddings: Tensor, step: StepContext) -> tuple[Tensor, ...]:
        """[rows, size] for each layer."""
        inputs = self.kernels.embed(self._table, step.batch.tokens, self._size**0.5)
        projected = self._norm(self._projection(embeddings, step).view(-1, self._size))
        self.kernels.add(inputs, projected.view(inputs.shape), 0.5**0.5)
        return torch.split(inputs, self._size, 1)


class PerLayerGate(Layer):
    def __init__(
        self, scope: Scope, hidden_size: int, size: int, activation: Activation, epsilon: float
    ) -> None:
        super().__init__(scope)
        self._activation = activation
        self._gate = _whole(scope, "per_layer_input_gate", hidden_size, size)
        self._projection = _whole(scope, "per_layer_projection", size, hidden_size)
        self._norm = RmsNorm(scope / "post_per_layer_input_norm", hidden_size, epsilon)

    def __call__(self, residual: Tensor, inputs: Tensor, step: StepContext) -> Tensor:
        gated = self.kernels.gate(inputs, self._gate(residual, step)[:, None], self._activation)
        return self._norm(self._projection(gated, step))


def _whole(scope: Scope, name: str, inputs: int, outputs: int) -> Linear:
    """These are too small to be worth an exchange between ranks."""
    return Linear(scope, {name: [outputs]}, inputs, False, False, replicated=[name])

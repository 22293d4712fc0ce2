"""The head of a sequence classifier, which gives a pair's relevance as one logit."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from tokenloom_executor.layers.base import Layer, Scope
from tokenloom_executor.pooling import ACTIVATIONS, Dense, Pooler, Transform, VectorNorm
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader


class Classifier(Layer):
    """output(norm(activation(dense(pooled)))), of which only `output` is always there.

    With two labels the logit is the second's less the first's, whose sigmoid is the second's probability.
    """

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        labels: int,
        pooler: Pooler,
        *,
        output: str,
        dense: str = "",
        activation: str = "tanh",
        norm: str = "",
        epsilon: float = 0.0,
        biases: Mapping[str, bool] = {},
    ) -> None:
        """Each part has a bias, unless `biases` says otherwise."""
        super().__init__(scope)
        self.pooler, self._activation, self._epsilon = pooler, activation, epsilon
        self._output, self._dense, self._norm = output, dense, norm
        shapes = {dense: (hidden_size, hidden_size), norm: (hidden_size,), output: (labels, hidden_size)}
        for name in filter(None, shapes):
            self.specs.append(TensorSpec(f"{name}.weight", shapes[name]))
            if biases.get(name, True):
                self.specs.append(TensorSpec(f"{name}.bias", shapes[name][:1]))

    def load(self, loader: WeightLoader) -> None:
        def weights(name: str) -> list[npt.NDArray[np.float32]]:
            own = (spec for spec in self.specs if spec.name.rpartition(".")[0] == name)
            return [loader.vector(spec).cpu().numpy() for spec in own]

        transforms: list[Transform] = []
        if self._dense:
            transforms += [Dense(*weights(self._dense)), ACTIVATIONS[self._activation]]
        if self._norm:
            transforms.append(VectorNorm(self._epsilon, *weights(self._norm)))
        transforms += [Dense(*weights(self._output)), lambda logits: np.diff(logits, prepend=0)[-1:]]
        self.pooler = replace(self.pooler, transforms=tuple(transforms), size=1)

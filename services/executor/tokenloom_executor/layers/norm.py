"""Norms, which also add a block's output to the residual stream, since one kernel does both."""

import torch
from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_kernels.interface import Norm, Normed


class RmsNorm(Layer):
    centered = biased = False

    def __init__(
        self, scope: Scope, size: int, epsilon: float, offset: float = 0.0, update_scale: float = 1.0
    ) -> None:
        """`offset` is added to the stored weight, and `update_scale` multiplies each call's `update`."""
        super().__init__(scope)
        self._epsilon, self._offset, self._update_scale = epsilon, offset, update_scale
        parts = ["weight", "bias"] if self.biased else ["weight"]
        self.specs = [TensorSpec(f"{self.name}.{part}", (size,)) for part in parts]

    def load(self, loader: WeightLoader) -> None:
        scale, *bias = (loader.vector(spec).to(self.kernels.device) for spec in self.specs)
        settings = self._epsilon, self.centered, self._update_scale
        self.weights = Norm(scale + self._offset, bias[0] if bias else None, *settings)

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum normalized."""
        return self.kernels.norm(residual, self.weights, update)

    def fused(self, residual: Tensor, update: Tensor | None = None) -> Normed:
        """The same, but left to the one product that takes the result, which may save a kernel."""
        return Normed(residual, self.weights, update)


class CenteredNorm(RmsNorm):
    """Also subtracts the mean."""

    centered = True


class LayerNorm(CenteredNorm):
    """Also adds a bias."""

    biased = True


class UnitNorm(RmsNorm):
    """Has no weight."""

    def __init__(self, scope: Scope, size: int, epsilon: float) -> None:
        super().__init__(scope, size, epsilon)
        self.specs, self._size = [], size

    def load(self, loader: WeightLoader) -> None:
        self.weights = Norm(torch.ones(self._size, device=self.kernels.device), None, self._epsilon, False)

"""The layers at both ends of a vision tower that aren't in a language model."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from tokenloom_executor.layers.base import Layer, Scope
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader

# CUDA's products take inputs in runs of this many.
_ALIGNMENT = 8


class PatchEmbedding(Layer):
    """A convolution whose stride is its size, which makes it one product for each patch."""

    def __init__(
        self, scope: Scope, hidden_size: int, kernel: Sequence[int], scales: Tensor, shifts: Tensor
    ) -> None:
        """`kernel` may start with a count of frames. Each channel's bytes are scaled, and then shifted."""
        super().__init__(scope)
        self._area, self._padding = math.prod(kernel[-2:]), -3 * math.prod(kernel[-2:]) % _ALIGNMENT
        self._scales, self._shifts = (each.to(self.kernels.device)[:, None] for each in (scales, shifts))
        self.specs = [
            TensorSpec(f"{self.name}.weight", (hidden_size, 3, *kernel)),
            TensorSpec(f"{self.name}.bias", (hidden_size,)),
        ]

    def load(self, loader: WeightLoader) -> None:
        weight, bias = map(loader.vector, self.specs)
        # All frames of a still image are the same.
        matrix = weight.view(len(bias), 3, -1, self._area).sum(2).flatten(1)
        self._weight = loader.pack(functional.pad(matrix, (0, self._padding)), bias)

    def __call__(self, patches: Tensor) -> Tensor:
        """Takes uint8 [patches, channels, pixels]."""
        x = (patches * self._scales + self._shifts).flatten(1).to(self.kernels.dtype)
        return self.kernels.linear(functional.pad(x, (0, self._padding)), self._weight)


class GridEmbedding(Layer):
    """A learned vector for each point of a square grid."""

    def __init__(self, scope: Scope, side: int, hidden_size: int) -> None:
        super().__init__(scope)
        self.side = side
        self.specs = [TensorSpec(f"{self.name}.weight", (side * side, hidden_size))]

    def load(self, loader: WeightLoader) -> None:
        self._table = loader.vector(self.specs[0]).view(self.side, self.side, -1).to(self.kernels.device)

    def at(self, places: Tensor) -> Tensor:
        """float32, for whole [patches, a row and a column]."""
        return self._table[places[:, 0], places[:, 1]]

    def between(self, places: Tensor) -> Tensor:
        """The same for fractional places, by bilinear interpolation."""
        before = places.long()
        (top, left), (bottom, right) = before.T, (before + 1).clamp(max=self.side - 1).T
        down, across = (places - before).T[..., None]
        upper, lower = (
            self._table[y, left] * (1 - across) + self._table[y, right] * across for y in (top, bottom)
        )
        blended: Tensor = upper * (1 - down) + lower * down
        return blended


class BareMatrix(Layer):
    """A product with a parameter that belongs to no module, and is stored as [inputs, outputs]."""

    def __init__(self, scope: Scope, inputs: int, outputs: int) -> None:
        super().__init__(scope)
        self.specs = [TensorSpec(self.name, (outputs, inputs), transposed=True)]

    def load(self, loader: WeightLoader) -> None:
        self._weight = loader.pack(loader.matrix(self.specs[0], None))

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self._weight)

"""From an input's hidden states to its vector, or to a reranker's logit.

What follows the pooling is a product or two for each input. It runs on the host, one vector at a time, so
its bits can't depend on the batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np
import numpy.typing as npt

Vector = npt.NDArray[np.float64]
Transform = Callable[[Vector], Vector]


class PoolingMode(Enum):
    """By sentence-transformers' names, in the order in which its older configs join several."""

    FIRST = "cls"
    MAX = "max"
    MEAN = "mean"
    ROOT_MEAN = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"
    LAST = "lasttoken"

    def slots(self, length: int, skipped: int) -> range:
        """Those that it reads, of an input whose first `skipped` tokens don't count."""
        first = length - 1 if self is PoolingMode.LAST else min(skipped, length - 1)
        return range(first, first + 1 if self is PoolingMode.FIRST else length)

    def divisor(self, slots: range) -> float:
        if self is PoolingMode.WEIGHTED_MEAN:
            return sum(slots) + len(slots)
        return {PoolingMode.MEAN: len(slots), PoolingMode.ROOT_MEAN: math.sqrt(len(slots))}.get(self, 1)


@dataclass(frozen=True)
class Pooler:
    # The results of several are joined end to end.
    modes: tuple[PoolingMode, ...] = (PoolingMode.LAST,)
    transforms: tuple[Transform, ...] = ()
    # Of the result. 0 stands for the hidden size.
    size: int = 0
    skips_prefix: bool = False
    # A decoder's classifier reads the last token that isn't this one.
    padding_id: int | None = None


@dataclass(frozen=True)
class Dense:
    matrix: npt.NDArray[np.float32]
    bias: npt.NDArray[np.float32] | float = 0.0

    def __call__(self, x: Vector) -> Vector:
        # Not BLAS, whose threads would spin on the kernels' cores.
        product = np.einsum("oi,i->o", self.matrix, x.astype(np.float32))
        return np.asarray(product, np.float64) + self.bias


@dataclass(frozen=True)
class VectorNorm:
    """A layer norm."""

    epsilon: float
    scale: npt.NDArray[np.float32]
    bias: npt.NDArray[np.float32] | float = 0.0

    def __call__(self, x: Vector) -> Vector:
        return np.asarray((x - x.mean()) / math.sqrt(x.var() + self.epsilon) * self.scale + self.bias)


def unit_length(x: Vector) -> Vector:
    return x / (float(np.linalg.norm(x)) or 1.0)


def sigmoid(x: Vector) -> Vector:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


# By the names of torch's modules, in lower case.
ACTIVATIONS: dict[str, Transform] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * np.array([math.erfc(-each / math.sqrt(2)) for each in x]),
}

"""What all layers share.

A layer is made in two stages. Its constructor only declares shapes, so that a whole checkpoint can be checked
from its headers. `load` then reads the weights. Calling a layer may only use the kernel set and take views,
because the set records the step once and replays it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from tokenloom_executor.weights.checkpoint import Checkpoint, TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_executor.weights.sharding import Shard
from tokenloom_kernels.interface import Batch, Kernels, ProductUse


@dataclass(frozen=True)
class Scope:
    """A place in the checkpoint's names: `scope / "layers.0" / "mlp"` is that of `layers.0.mlp.*`."""

    kernels: Kernels
    shard: Shard
    name: str = ""
    # Every layer of the model, in the order in which they were made. All of its scopes share the list.
    layers: list["Layer"] = field(default_factory=list)

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, name=f"{self.name}.{name}".lstrip("."))

    def numbered(self, name: str, count: int) -> list[tuple[int, "Scope"]]:
        return [(index, self / f"{name}.{index}") for index in range(count)]


class Layer:
    def __init__(self, scope: Scope) -> None:
        self.name, self.kernels, self.shard = scope.name, scope.kernels, scope.shard
        self.specs: list[TensorSpec] = []
        scope.layers.append(self)

    def tensors(self, checkpoint: Checkpoint) -> list[TensorSpec]:
        """Those that `load` will read. The layers inside this one list and load their own."""
        return self.specs

    def load(self, loader: WeightLoader) -> None:
        pass

    def products(self) -> list[ProductUse]:
        """Its own matrix products, once it is loaded."""
        return []


class LayerCache(NamedTuple):
    """What one attention layer gets for a step."""

    batch: Batch
    keys_and_values: Tensor
    rotary_table: Tensor | None


class TwoWayRows(NamedTuple):
    """Rows of an image that also attend to each other, with the batch and the window that let them."""

    rows: slice
    batch: Batch
    window: int | None


class StepContext(NamedTuple):
    batch: Batch
    # By attention layer.
    caches: Mapping[Any, LayerCache]
    # By recurrent layer: its part of every state.
    states: Mapping[Any, Tensor] = {}
    # Only in a step with images. By attention layer, and what to add to each of the first layers' outputs.
    two_way: Mapping[Any, Sequence[TwoWayRows]] = {}
    deep_features: Sequence[Tensor] = ()

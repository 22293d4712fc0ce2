"""Matrix products, with their LoRA adapters and their split over ranks."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_kernels.interface import Activation, Adapters, Normed, ProductUse


class Site(NamedTuple):
    """A matrix that an adapter can change. `number` is its column of `Adapters.table`."""

    number: int
    inputs: int
    outputs: int
    # In a vision tower, which an adapter for the language model alone leaves out.
    optional: bool = False


class Linear(Layer):
    """One product with several of the checkpoint's matrices, which take the same input, joined by rows.

    `matrices` has each one's name and the widths that its outputs consist of, as in {"qkv": [64, 16, 16]}.
    A rank holds a share of each width. With `row_parallel`, it holds a share of the inputs instead.
    It holds the whole of each matrix that `replicated` names, and never less than `head_size` of a width.
    An `activation` is applied to the result, as `Kernels.activate` does.
    """

    def __init__(
        self,
        scope: Scope,
        matrices: Mapping[str, Sequence[int]],
        inputs: int,
        bias: bool,
        transposed: bool,
        row_parallel: bool = False,
        replicated: Collection[str] = (),
        head_size: int = 1,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> None:
        first = next((layer.next_site for layer in reversed(scope.layers) if isinstance(layer, Linear)), 0)
        super().__init__(scope)
        self.sites: dict[str, Site] = {}
        self.next_site: int = first + len(matrices)
        self._row_parallel, self._activation, self._gated = row_parallel, activation, gated
        self._weights: list[TensorSpec] = []
        self._biases: list[TensorSpec] = []
        for number, (part, widths) in enumerate(matrices.items(), first):
            name, outputs = (scope / part).name, sum(widths)
            split = () if row_parallel or part in replicated else tuple(widths)
            self.sites[name] = Site(number, inputs, outputs)
            spec = partial(TensorSpec, split_outputs=split, split_inputs=row_parallel, head_size=head_size)
            self._weights.append(spec(f"{name}.weight", (outputs, inputs), transposed))
            if bias:
                self._biases.append(spec(f"{name}.bias", (outputs,)))
        self.specs = self._weights + self._biases

    def load(self, loader: WeightLoader) -> None:
        matrices = [loader.matrix(spec, loader.format) for spec in self._weights]
        bias = torch.cat([loader.vector(spec) for spec in self._biases]) if self._biases else None
        self._weight = loader.pack_joined(matrices, bias)

    def products(self) -> list[ProductUse]:
        fused = not self._row_parallel
        return [ProductUse(self._weight, fused=fused, activation=self._activation, gated=self._gated)]

    def __call__(self, x: Tensor | Normed, step: StepContext | None = None) -> Tensor:
        """With no `step`, it has no adapters."""
        if step and step.batch.adapters:
            y = self._adapted(self.kernels.norm(*x) if isinstance(x, Normed) else x, step.batch.adapters)
        else:
            y = self.kernels.fused_linear(x, self._weight, self._activation, self._gated)
        if self._row_parallel:
            self.shard.all_reduce(y)
        return y

    def _adapted(self, x: Tensor, adapters: Adapters) -> Tensor:
        y, column = self.kernels.linear(x, self._weight), 0
        for site in self.sites.values():
            self.kernels.add_adapters(y[:, column : column + site.outputs], x, adapters, site.number)
            column += site.outputs
        return self.kernels.activate(y, self._activation, self._gated) if self._activation else y


def by_name(names: Sequence[str], widths: Sequence[int]) -> dict[str, Sequence[int]]:
    """A checkpoint has either one matrix for each width, or one that joins them all."""
    return {names[0]: widths} if len(names) == 1 else {n: [w] for n, w in zip(names, widths, strict=True)}

"""A mixture of experts: a router, the experts that it chooses from, and perhaps one that every row uses."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_executor.layers.base import Layer, Scope, StepContext
from tokenloom_executor.layers.expert_layouts import COMMON_LAYOUTS, ONE_BY_ONE, ExpertLayout, ExpertStack
from tokenloom_executor.layers.mlp import ActivationName, Mlp, activation_named
from tokenloom_executor.weights.checkpoint import Checkpoint, TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_executor.weights.quantization import join
from tokenloom_kernels.experts import Groups, Router, RoutingRule
from tokenloom_kernels.interface import ProductUse, Weight


class Shared(NamedTuple):
    """An MLP that every row uses. `gate` names a projection to one number, whose sigmoid scales it."""

    name: str
    inner_size: int
    gate: str | None = None


class ClampedSwiglu(NamedTuple):
    alpha: float
    limit: float


class _Tensors(NamedTuple):
    """Where one checkpoint has the layer's weights."""

    up: ExpertStack
    down: ExpertStack
    # The router's matrix, then the shared expert's gate: they are one product.
    router: list[TensorSpec]
    vectors: dict[str, TensorSpec]

    def specs(self, experts: range) -> list[TensorSpec]:
        return [*self.router, *self.vectors.values(), *self.up.specs(experts), *self.down.specs(experts)]


class Moe(Layer):
    """Under tensor parallelism every rank routes, and holds a share of the experts whole."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        inner_size: int,
        activation: ActivationName | ClampedSwiglu,
        rule: RoutingRule,
        *,
        router: str = "gate",
        correction_bias: bool = False,
        scale: float = 1.0,
        expert_scales: str | None = None,
        shared: Shared | None = None,
        bias: bool = False,
        layout: ExpertLayout = ONE_BY_ONE,
        renamed: tuple[str, str] = ("", ""),
    ) -> None:
        """`scale` multiplies every routed expert, and `expert_scales` names a factor for each.

        `bias` covers the router too. `layout` is that of the makers' checkpoints, and the common ones load
        as well. `renamed` is a part of their names, and what newer releases of transformers call it.
        """
        super().__init__(scope)
        count = scope.shard.divide(rule.experts, "experts")
        self._held = range(scope.shard.rank * count, (scope.shard.rank + 1) * count)
        self._hidden_size, self._inner_size, self._activation = hidden_size, inner_size, activation
        self._rule, self._scale, self._bias = rule, scale, bias
        self._layouts, self._renamed = (layout, *COMMON_LAYOUTS), renamed
        self._router_rows = {router: rule.experts} | ({shared.gate: 1} if shared and shared.gate else {})
        self._vector_names = {
            "bias": f"{router}.bias" if bias else None,
            "correction": f"{router}.e_score_correction_bias" if correction_bias else None,
            "scales": expert_scales,
        }
        self._shared = None
        if shared:
            assert isinstance(activation, str)
            # The ranks' parts of it are summed with those of the routed experts, in one exchange.
            unsummed = replace(scope / shared.name, shard=replace(scope.shard, all_reduce=lambda _: None))
            self._shared = Mlp(unsummed, hidden_size, shared.inner_size, activation)

    def tensors(self, checkpoint: Checkpoint) -> list[TensorSpec]:
        return self._find(checkpoint).specs(range(self._rule.experts))

    def load(self, loader: WeightLoader) -> None:
        found, device, ones = (
            self._find(loader.checkpoint),
            self.kernels.device,
            torch.ones(self._rule.experts),
        )
        vectors = {role: loader.vector(spec) for role, spec in found.vectors.items()}
        # Never quantized: it is small, and an error in it changes which experts run.
        matrix = join([loader.matrix(spec, None) for spec in found.router])
        self._router_weight = loader.pack(matrix, vectors.get("bias"))
        correction, scales = vectors.get("correction", 0 * ones), vectors.get("scales", ones) * self._scale
        self.router = Router(self._rule, correction.to(device), scales.to(device), self._held)
        self._up, self._down = found.up.load(loader, self._held), found.down.load(loader, self._held)

    def products(self) -> list[ProductUse]:
        stacks = [ProductUse(stack, matrices=len(self._held)) for stack in (self._up, self._down)]
        # Each rank tunes for itself, and routers with different methods would disagree on a near tie.
        return [ProductUse(self._router_weight, logits=True), *stacks] if self.shard.ranks == 1 else stacks

    def __call__(self, x: Tensor, step: StepContext, router_input: Tensor | None = None) -> Tensor:
        kernels, experts = self.kernels, self._rule.experts
        logits, gate = kernels.logits(x if router_input is None else router_input, self._router_weight), None
        if logits.shape[1] > experts:
            logits, gate = logits[:, :experts], logits[:, experts:]
        routing = kernels.route(logits, self.router, step.batch)
        inner = self._activate(self._multiply(x, self._up, routing.groups, 2 * self._inner_size))
        y = self._multiply(inner, self._down, replace(routing.groups, sources=None), self._hidden_size)
        total = kernels.combine(y, routing, self._shared(x, step) if self._shared else None, gate)
        self.shard.all_reduce(total)
        return total

    def _multiply(self, x: Tensor, stack: Weight, groups: Groups, outputs: int) -> Tensor:
        padded = self.kernels.grouped_linear(x, stack, groups)
        return padded if padded.shape[1] == outputs else padded[:, :outputs]

    def _activate(self, x: Tensor) -> Tensor:
        if isinstance(self._activation, ClampedSwiglu):
            return self.kernels.clamped_swiglu(x, *self._activation)
        return self.kernels.activate(x, activation_named(self._activation), gated=True)

    def _find(self, checkpoint: Checkpoint) -> _Tensors:
        """The naming that fits best, so that a tensor that is missing is named as its neighbours are."""

        def fit(tensors: _Tensors) -> int:
            # The first and the last expert stand for the rest.
            ends = range(0, self._rule.experts, max(1, self._rule.experts - 1))
            return sum(checkpoint.has(spec.name) for spec in tensors.specs(ends))

        options = [
            self._declare(layout, renamed)
            for renamed in (("", ""), self._renamed)
            for layout in self._layouts
        ]
        return max(options, key=fit)

    def _declare(self, layout: ExpertLayout, renamed: tuple[str, str]) -> _Tensors:
        def full(name: str) -> str:
            return f"{self.name}.{name}".replace(*renamed)

        experts, hidden, inner = self._rule.experts, self._hidden_size, self._inner_size
        stored = self._bias, layout.transposed
        return _Tensors(
            ExpertStack([*map(full, layout.up)], experts, 2 * inner, hidden, *stored, layout.interleaved),
            ExpertStack([full(layout.down)], experts, hidden, inner, *stored),
            [TensorSpec(full(f"{name}.weight"), (rows, hidden)) for name, rows in self._router_rows.items()],
            {role: TensorSpec(full(name), (experts,)) for role, name in self._vector_names.items() if name},
        )

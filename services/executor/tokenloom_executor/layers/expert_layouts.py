"""The ways in which checkpoints store a layer's experts, and how each becomes one stack of matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_executor.weights.checkpoint import TensorSpec
from tokenloom_executor.weights.loader import WeightLoader
from tokenloom_executor.weights.quantization import join
from tokenloom_kernels.experts import STACK_ALIGNMENT
from tokenloom_kernels.interface import Weight


@dataclass(frozen=True)
class ExpertLayout:
    """Tensors' names. `{}` stands for an expert's number, and a name without it holds every expert."""

    # Gate and up, or one tensor that joins them.
    up: tuple[str, ...]
    down: str
    # Each matrix is stored as [inputs, outputs].
    transposed: bool = False
    # The joined rows alternate between gate and up.
    interleaved: bool = False


def one_by_one(gate: str, up: str, down: str) -> ExpertLayout:
    return ExpertLayout(
        (f"experts.{{}}.{gate}.weight", f"experts.{{}}.{up}.weight"), f"experts.{{}}.{down}.weight"
    )


ONE_BY_ONE = one_by_one("gate_proj", "up_proj", "down_proj")
# Any family may come in these: as transformers saves them, and then as GGUF does.
COMMON_LAYOUTS = (
    ONE_BY_ONE,
    ExpertLayout(("experts.gate_up_proj",), "experts.down_proj"),
    ExpertLayout(("experts.gate_proj.weight", "experts.up_proj.weight"), "experts.down_proj.weight"),
    ExpertLayout(("experts.gate_up_proj.weight",), "experts.down_proj.weight"),
)


@dataclass(frozen=True)
class ExpertStack:
    """One projection of every expert. `names` are the parts of its outputs, as in `ExpertLayout`."""

    names: Sequence[str]
    experts: int
    outputs: int
    inputs: int
    bias: bool
    transposed: bool
    interleaved: bool = False

    @property
    def fused(self) -> bool:
        return "{}" not in self.names[0]

    def specs(self, experts: Sequence[int]) -> list[TensorSpec]:
        """The tensors that hold these experts."""
        matrices = self._matrices(experts)
        return matrices + [_bias_of(matrix) for matrix in matrices if self.bias]

    def load(self, loader: WeightLoader, held: range) -> Weight:
        """The experts in order, each with its gate's rows first."""
        specs, order = self._matrices(held), self._row_order(held)
        own, bias = slice(held.start, held.stop) if self.fused else slice(None), None
        if self.bias:
            bias = torch.cat([loader.vector(_bias_of(spec))[own].flatten() for spec in specs])[order]
        stack = join(
            [loader.matrix(replace(spec, held=held) if self.fused else spec, loader.format) for spec in specs]
        )
        if not torch.equal(order, torch.arange(len(stack.data))):
            rows = stack.data.index_select(0, order.to(stack.data.device))
            stack = rows if isinstance(stack, Tensor) else replace(stack, data=rows)
        return loader.pack(stack, bias)

    def _matrices(self, experts: Sequence[int]) -> list[TensorSpec]:
        shape = self.outputs // len(self.names), self.inputs
        if self.fused:
            return [TensorSpec(name, (self.experts, *shape), self.transposed) for name in self.names]
        return [TensorSpec(name.format(n), shape, self.transposed) for n in experts for name in self.names]

    def _row_order(self, held: range) -> Tensor:
        """Which rows of the joined tensors make up the stack."""
        if self.fused:
            rows = torch.arange(len(held) * self.outputs).view(len(self.names), len(held), -1)
            rows = rows.transpose(0, 1).flatten(1)
        else:
            rows = torch.arange(len(held) * self.outputs).view(len(held), -1)
        if self.interleaved:
            rows = torch.cat([rows[:, 0::2], rows[:, 1::2]], 1)
        # Any row will do as padding, since its results are dropped.
        return torch.nn.functional.pad(rows, (0, -self.outputs % STACK_ALIGNMENT)).flatten()


def _bias_of(matrix: TensorSpec) -> TensorSpec:
    name = matrix.name
    name = name.removesuffix("weight") + "bias" if name.endswith(".weight") else f"{name}_bias"
    return TensorSpec(name, matrix.shape[:-1])

"""A family's description of a model: its tensors, by bare name, and how they are wired."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.checkpoints.interface import Entry
from tokenloom_executor.models.rotary import Rotary
from tokenloom_kernels.interface import Activation, Heads

MAX_LAYERS = 1024
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], Activation.SILU),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], Activation.GELU_TANH),
}


def read_activation(config: Config, key: str, default: str) -> Activation:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def within(length: int, limit: int | None) -> int:
    return min(length, limit or length)


@dataclass(frozen=True)
class Matrix:
    name: str
    outputs: int
    inputs: int
    has_bias: bool = False
    transposed: bool = False

    @property
    def weight(self) -> Entry:
        return Entry(f"{self.name}.weight", (self.outputs, self.inputs), self.transposed)

    @property
    def bias(self) -> Entry:
        return Entry(f"{self.name}.bias", (self.outputs,))


@dataclass(frozen=True)
class NormStyle:
    epsilon: float
    # Layer norm with a bias, in place of RMS norm.
    centered: bool = False
    # Added to the stored weight.
    offset: float = 0.0

    def entries(self, name: str, size: int) -> list[Entry]:
        parts = ["weight", "bias"] if self.centered else ["weight"]
        return [Entry(f"{name}.{part}", (size,)) for part in parts]


@dataclass(frozen=True)
class LayerPlan:
    """Matrices that share a tuple take the same input, and are joined into one product."""

    heads: Heads
    rotary: Rotary | None
    attention_norm: str
    qkv: tuple[Matrix, ...]
    attention_out: Matrix
    mlp_norm: str
    # The gate's rows and then the other's, if there is a gate.
    mlp_in: tuple[Matrix, ...]
    mlp_out: Matrix
    # On each query head and each key head.
    head_norms: tuple[str, str] | None = None
    # On the outputs of attention and of the MLP, before each joins the residual.
    output_norms: tuple[str, str] | None = None

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (*self.qkv, self.attention_out, *self.mlp_in, self.mlp_out)


@dataclass(frozen=True)
class Blueprint:
    context_length: int
    embedding: Matrix
    # The output layer may be left out of the checkpoint, and is then the embedding.
    tied: bool
    layers: tuple[LayerPlan, ...]
    final_norm: str
    norms: NormStyle
    activation: Activation
    embedding_scale: float = 1.0
    # Learned, and added to the inputs.
    positions: Matrix | None = None

    def inner_entries(self) -> Iterator[Entry]:
        """Every tensor but the embedding and the output layer."""
        hidden = self.embedding.inputs
        if self.positions:
            yield self.positions.weight
        for layer in self.layers:
            for matrix in layer.matrices:
                yield from [matrix.weight, matrix.bias] if matrix.has_bias else [matrix.weight]
            for name in (layer.attention_norm, layer.mlp_norm, *(layer.output_norms or ())):
                yield from self.norms.entries(name, hidden)
            for name in layer.head_norms or ():
                yield from self.norms.entries(name, layer.heads.size)
        yield from self.norms.entries(self.final_norm, hidden)

    def with_layers(self, change: Callable[[int, LayerPlan], LayerPlan]) -> "Blueprint":
        return replace(self, layers=tuple(change(index, layer) for index, layer in enumerate(self.layers)))

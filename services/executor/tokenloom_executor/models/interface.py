"""What the runner needs from a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tokenloom_kernels.interface import Batch, Heads


@dataclass(frozen=True)
class Shape:
    # Rows of the output layer.
    vocab_size: int
    hidden_size: int
    layers: int
    # Layers may differ from this in their window alone.
    heads: Heads
    # The model's own, or less if less was asked for.
    context_length: int


@dataclass(frozen=True)
class Site:
    """A matrix that an adapter can change."""

    # Its column of `Adapters.table`.
    index: int
    inputs: int
    outputs: int


class Model(ABC):
    """Its methods call only its kernel set and take views, so that the set can record and replay them."""

    shape: Shape
    # config.json's `model_type`.
    architecture: str
    # What holds most of the layers' weights in memory: f32, f16, bf16, q8_0 or q4_0.
    weight_format: str
    # As ModelFiles.config_digest gives it.
    config_digest: bytes
    # By the matrix's bare name, such as `layers.0.mlp.up_proj`.
    sites: dict[str, Site]
    # How Embed pools when a request doesn't say: by the mean, or else by the last token.
    pools_by_mean: bool = False
    # False if `forward` does something that its kernel set can't record.
    recordable: bool = True

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """[rows, hidden_size]: what transformers takes as `inputs_embeds`."""

    @abstractmethod
    def forward(self, inputs: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Runs every layer, and returns the hidden states after the last norm. May overwrite `inputs`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab_size]."""

    @abstractmethod
    def key_frequencies(self) -> Tensor | None:
        """float64 [layers, rotary width / 2]: radians a position. None if the model isn't rotary."""

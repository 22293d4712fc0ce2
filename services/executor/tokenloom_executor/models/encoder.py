"""What an encoder family must provide. It sees whole inputs, and keeps nothing between steps."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from tokenloom_executor.layers import Rotary, StepContext
from tokenloom_executor.models.config import ModelConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.config import ConfigError, Count, LayerCount
from tokenloom_kernels.interface import Heads


class EncoderConfig(ModelConfig):
    unsupported = ("is_decoder", "add_cross_attention")
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count

    def heads(self, window: int | None = None) -> Heads:
        count = self.num_attention_heads
        size, rest = divmod(self.hidden_size, count)
        if rest:
            raise ConfigError(f"num_attention_heads is {count}, which doesn't divide {self.hidden_size}")
        return Heads(count, count, size, size**-0.5, window)


class EncoderBatch(NamedTuple):
    """A step's inputs, end to end, as int32 tensors."""

    tokens: Tensor
    positions: Tensor
    token_types: Tensor
    # Each input's first row, then the number of real rows, repeated to the end.
    starts: Tensor
    rotary_tables: Mapping[Rotary, Tensor]


class Encoder(Model):
    # How many it has an embedding for.
    token_types = 1

    @abstractmethod
    def encode(self, batch: EncoderBatch) -> Tensor:
        """Every row's last hidden state."""

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        raise TypeError("an encoder has no KV cache to step through: call `encode`")

    def positions_of(self, tokens: npt.NDArray[np.int32]) -> npt.NDArray[np.integer]:
        """For one input."""
        return np.arange(len(tokens))

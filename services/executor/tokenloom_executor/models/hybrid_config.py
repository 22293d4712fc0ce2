"""The settings of decoders in which only some layers attend, and the others are recurrent."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from tokenloom_executor.models.config import DecoderConfig
from tokenloom_executor.weights.config import ConfigError

# A convolution's. On CUDA its window is held in registers.
Taps = Annotated[int, Field(ge=2, le=16)]


class HybridConfig(DecoderConfig):
    layer_types: Sequence[str] | None = None

    def attends_by_default(self, layer: int) -> bool:
        """For configs that don't list `layer_types`."""
        return True

    def attends(self, layer: int) -> bool:
        count = self.num_hidden_layers
        if self.layer_types is None:
            attending = list(map(self.attends_by_default, range(count)))
        else:
            attending = [kind == "full_attention" for kind in self.layer_types]
        if len(attending) != count:
            raise ConfigError(f"layer_types must be a list of {count}, one for each layer")
        if not any(attending):
            raise ConfigError("layer_types with no full_attention layer aren't supported")
        return attending[layer]

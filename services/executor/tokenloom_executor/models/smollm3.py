"""SmolLM3: Llama in which every fourth layer has no rotary encoding."""

from pydantic import Field

from tokenloom_executor.models.config import WindowedConfig
from tokenloom_executor.models.llama import Llama
from tokenloom_executor.weights.config import ConfigError, Count, Index, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class SmolLm3Config(WindowedConfig):
    max_position_embeddings: Length = 32_768
    num_key_value_heads: Count | None = 4
    rope_theta: Positive | None = 2_000_000.0
    tied: bool = Field(True, alias="tie_word_embeddings")
    use_sliding_window: bool = False
    sliding_window: Index | None = None
    # Despite the name, 1 means that a layer has the encoding.
    no_rope_layers: list[int | bool] | None = None
    no_rope_layer_interval: Count = 4

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ConfigError("no_rope_layers must have an entry for each layer")
        return bool(self.no_rope_layers[layer])

    def slides_by_default(self, layer: int) -> bool:
        return not self.rotates(layer)

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and super().slides(layer)


class SmolLm3(Llama):
    config_class = SmolLm3Config
    gguf = GgufDialect("smollm3", interleaved_rotary=True, keys={"attention.rope_pattern": "no_rope_layers"})

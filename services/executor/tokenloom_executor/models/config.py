"""The settings that families have in common. A family's config adds its own, and changes defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field

from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.layers.rotary import RopeConfig, parse_rope
from tokenloom_executor.weights.config import Config, ConfigError, Count, Index, LayerCount, Length, Positive
from tokenloom_kernels.interface import Heads

Section = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]
_EXTRA_LAYER_KEYS = AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
ExtraLayers = Annotated[int, Field(ge=0, le=64, validation_alias=_EXTRA_LAYER_KEYS)]


class ModelConfig(Config):
    is_causal: Literal[True] = True
    # "vision" concerns only the tokens of pictures.
    use_bidirectional_attention: Literal[False, "vision"] = False
    max_position_embeddings: Length = 2048

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def extra_layers(self) -> range:
        """Those after the last, which predict further tokens and aren't used."""
        return range(0)


class DecoderConfig(ModelConfig):
    """For decoders with rotary positions, RMS norms and grouped heads."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    num_nextn_predict_layers: ExtraLayers = 0
    tied: bool = Field(False, alias="tie_word_embeddings")
    rope_parameters: Section = Field(default_factory=dict)
    # Older configs spell the rotary settings with these.
    rope_scaling: Section = Field(default_factory=dict)
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None
    original_max_position_embeddings: Length | None = None
    rope_aliases: ClassVar[dict[str, str]] = {}

    @property
    def context_length(self) -> int:
        return self.rope().context_length

    @property
    def extra_layers(self) -> range:
        return range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)

    @property
    def head_size(self) -> int:
        size = self.head_dim or self.hidden_size // self.num_attention_heads
        if not 1 <= size <= 4096:
            raise ConfigError(f"head_dim must be from 1 to 4096, not {size}")
        return size

    def heads(self, layer: int) -> Heads:
        queries, keys = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        if queries % keys:
            raise ConfigError(f"num_key_value_heads is {keys}, which doesn't divide {queries} query heads")
        return Heads(queries, keys, self.head_size, self.head_size**-0.5, self.window(layer))

    def window(self, layer: int) -> int | None:
        return None

    def rotates(self, layer: int) -> bool:
        return True

    def rope(self) -> RopeConfig:
        return self.merge_rope(self.rope_parameters, self.rope_scaling, self.rope_theta)

    def merge_rope(self, parameters: Section, scaling: Section, theta: float | None) -> RopeConfig:
        """Model cards say to add `rope_scaling` even to a config that keeps its base in `rope_parameters`."""
        section, length = scaling or parameters, self.max_position_embeddings
        values = {
            "rope_type": section.get("type"),
            "rope_theta": parameters.get("rope_theta", theta),
            "partial_rotary_factor": parameters.get("partial_rotary_factor", self.partial_rotary_factor),
            "max_position_embeddings": length,
            "original_max_position_embeddings": length,
        } | {key: value for key, value in section.items() if value is not None}
        if self.original_max_position_embeddings:
            values["original_max_position_embeddings"] = self.original_max_position_embeddings
        prefix, kind = "rope_scaling." if scaling else "rope_parameters.", values["rope_type"] or "default"
        return parse_rope(self.rope_aliases.get(str(kind), kind), values, prefix)


class WindowedConfig(DecoderConfig):
    sliding_window: Index | None = 4096
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None

    def slides_by_default(self, layer: int) -> bool:
        """For older configs, which don't list `layer_types`."""
        return True

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        if len(self.layer_types) != self.num_hidden_layers:
            raise ConfigError(f"layer_types must be a list of {self.num_hidden_layers}, one for each layer")
        return self.layer_types[layer] == "sliding_attention"

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.sliding_window and self.slides(layer) else None


class OptionalWindowConfig(WindowedConfig):
    """A window that a flag turns on, for the layers from `max_window_layers` up."""

    unsupported = ("dual_chunk_attention_config",)
    use_sliding_window: bool = False
    max_window_layers: Index = 28

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        window_off = {} if values.get("use_sliding_window") else {"sliding_window": None}
        return super().parse({**values, **window_off}, prefix)

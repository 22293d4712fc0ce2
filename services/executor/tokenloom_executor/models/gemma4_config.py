"""Gemma 4's settings, from config.json in either of its spellings or from a GGUF file."""

from itertools import takewhile
from typing import Annotated, Any

from pydantic import AliasPath, ConfigDict, Field

from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.layers.rotary import RopeConfig
from tokenloom_executor.models.config import Section, WindowedConfig
from tokenloom_executor.models.moe_config import Choices, ExpertCount
from tokenloom_executor.weights.config import Config, ConfigError, Count, Index, LayerCount, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect
from tokenloom_kernels.experts import RoutingRule
from tokenloom_kernels.interface import Heads

_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0}
HeadSize = Annotated[int, Field(ge=1, le=4096)]


class _LayerOverrides(Config):
    model_config = ConfigDict(extra="forbid")
    head_dim: HeadSize | None = None
    num_key_value_heads: Count | None = None
    intermediate_size: Count | None = None


class Gemma4Config(WindowedConfig):
    unsupported = ("attn_logit_softcapping", "rope_scaling")
    vocab_size: Count = 262_144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    max_position_embeddings: Length = 131_072
    sliding_window: Index | None = 512
    tied: bool = Field(True, alias="tie_word_embeddings")
    final_logit_softcapping: Positive | None = None
    global_section: Section = Field(
        _GLOBAL_ROPE, validation_alias=AliasPath("rope_parameters", "full_attention")
    )
    local_section: Section = Field({}, validation_alias=AliasPath("rope_parameters", "sliding_attention"))
    # The published configs describe the global layers with the first two, and transformers saves the third.
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[Annotated[str, Field(pattern=r"^[0-9]{1,4}$")], _LayerOverrides] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262_144
    hidden_size_per_layer_input: Annotated[Index, Field(multiple_of=16)] | None = 256
    enable_moe_block: bool = False
    # Dense models leave these null.
    num_experts: Index | None = None
    top_k_experts: Index | None = None
    moe_intermediate_size: Index | None = None

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def slides(self, layer: int) -> bool:
        """transformers makes the last layer global, whatever the list says."""
        return super().slides(layer) and layer < self.num_hidden_layers - 1

    def heads(self, layer: int) -> Heads:
        own, queries = self._overrides(layer), self.num_attention_heads
        keys = own.num_key_value_heads or self.num_key_value_heads or queries
        if queries % keys:
            raise ConfigError(f"num_key_value_heads is {keys}, which doesn't divide {queries} query heads")
        same = self.attention_k_eq_v and not self.slides(layer)
        return Heads(
            queries, keys, own.head_dim or self.head_size, 1.0, self.window(layer), keys_as_values=same
        )

    def kv_source(self, layer: int) -> int:
        """Whose keys and values it attends to: its own, or those of the last of its kind to have any."""
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if layer < first_shared:
            return layer
        source = max((n for n in range(first_shared) if self.slides(n) == self.slides(layer)), default=None)
        if source is None or self.heads(source) != self.heads(layer):
            raise ConfigError(
                f"num_kv_shared_layers leaves layer {layer} no layer of its kind to take keys from"
            )
        return source

    def mlp_size(self, layer: int) -> int:
        doubled = self.use_double_wide_mlp and self.kv_source(layer) != layer
        return (self._overrides(layer).intermediate_size or self.intermediate_size) * (1 + doubled)

    def routing(self) -> RoutingRule:
        return _ExpertSettings.parse(self.model_dump(include=set(_ExpertSettings.model_fields))).routing()

    def rope(self) -> RopeConfig:
        return self.merge_rope(self.global_section, {}, 1_000_000.0)

    def local_rope(self) -> RopeConfig:
        return self.merge_rope(self.local_section, {}, 10_000.0)

    def _overrides(self, layer: int) -> _LayerOverrides:
        if self.per_layer_config is not None:
            listed = (own for number, own in self.per_layer_config.items() if int(number) == layer)
            return next(listed, _LayerOverrides())
        if self.slides(layer):
            return _LayerOverrides()
        keys = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _LayerOverrides(head_dim=self.global_head_dim, num_key_value_heads=keys)


class _ExpertSettings(Config):
    num_experts: ExpertCount
    top_k_experts: Choices
    moe_intermediate_size: Count

    def routing(self) -> RoutingRule:
        if self.top_k_experts > self.num_experts:
            raise ConfigError(f"top_k_experts must be at most the number of experts, {self.num_experts}")
        return RoutingRule(self.num_experts, self.top_k_experts)


class _GgufLayers(Config):
    """llama.cpp gives some of these for each layer."""

    slides: list[bool] = Field(alias="attention.sliding_window_pattern")
    keys: list[Count] | Count = Field(alias="attention.head_count_kv")
    mlp_sizes: list[Count] | Count = Field(alias="feed_forward_length")
    local_size: Count = Field(alias="attention.key_length_swa")
    local_rotary_width: Count | None = Field(None, alias="rope.dimension_count_swa")


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    own, count, tensors = (
        _GgufLayers.parse(values["metadata"], "gemma4."),
        values["num_hidden_layers"],
        values["tensors"],
    )
    keys, mlp_sizes = (
        each if isinstance(each, list) else [each] * count for each in (own.keys, own.mlp_sizes)
    )
    if {len(own.slides), len(keys), len(mlp_sizes)} != {count}:
        raise ConfigError(f"gemma4.block_count is {count}, and a list by layer has another length")
    sizes = [own.local_size if slides else values["head_dim"] for slides in own.slides]
    layers = [
        {"head_dim": size, "num_key_value_heads": heads, "intermediate_size": inner}
        for size, heads, inner in zip(sizes, keys, mlp_sizes, strict=True)
    ]
    first_global = sum(takewhile(bool, own.slides))
    local = {"partial_rotary_factor": (own.local_rotary_width or own.local_size) / own.local_size}
    return layers[0] | {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in own.slides],
        "per_layer_config": {str(number): layer for number, layer in enumerate(layers)},
        # The converter stills the pairs that don't turn with huge divisors.
        "rope_parameters": {
            "full_attention": values["rope_scaling"] | {"rope_theta": values["rope_theta"]},
            "sliding_attention": local | {"rope_theta": values["rope_local_base_freq"]},
        },
        "rope_scaling": None,
        "attention_k_eq_v": f"blk.{first_global}.attn_k.weight" in tensors
        and f"blk.{first_global}.attn_v.weight" not in tensors,
        "vocab_size_per_layer_input": values["vocab_size"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "top_k_experts": values["num_experts_per_tok"],
    }


GEMMA4_GGUF = GgufDialect(
    "gemma4",
    keys={
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "final_logit_softcapping": "final_logit_softcapping",
        # `_from_gguf` reads these.
        "attention.sliding_window_pattern": "layer_types",
        "attention.head_count_kv": "num_key_value_heads",
        "feed_forward_length": "intermediate_size",
    },
    names={
        r"layers\.(\d+)\.layer_scalar": r"blk.\1.layer_output_scale.weight",
        r"layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
        r"layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    },
    adjust=_from_gguf,
)

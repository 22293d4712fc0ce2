"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from functools import partial
from typing import Any, Literal

from pydantic import AliasChoices, Field
from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.recurrent import ShortConvolution
from tokenloom_executor.models.hybrid_config import HybridConfig, Taps
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.config import ConfigError, Count, Index, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class Lfm2Config(HybridConfig):
    unsupported = ("sliding_window",)
    intermediate_size: Count = Field(
        12_288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 128_000
    rope_theta: Positive | None = 1_000_000.0
    norm_eps: Positive = 1e-5
    tied: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[Index] | None = None
    conv_bias: bool = False
    taps: Taps = Field(3, alias="conv_L_cache")
    block_use_swiglu: Literal[True] = True
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    def attends_by_default(self, layer: int) -> bool:
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    @property
    def inner_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        size = int(self.block_ffn_dim_multiplier * size)
        return size + -size % self.block_multiple_of


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    """A convolution is a layer with no KV heads."""
    heads = values.get("kv_heads_by_layer")
    if not isinstance(heads, list) or len(set(heads) - {0}) != 1:
        raise ConfigError(
            "lfm2.attention.head_count_kv must list one count for attention layers, and 0 for others"
        )
    return {
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "num_key_value_heads": max(heads),
        "norm_eps": values["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in values["tensors"]),
    }


class Lfm2(Model):
    config_class = Lfm2Config
    gguf = GgufDialect(
        "lfm2",
        keys={"attention.head_count_kv": "kv_heads_by_layer", "shortconv.l_cache": "conv_L_cache"},
        adjust=_from_gguf,
    )
    unused_tensors = r"^(vision_tower|multi_modal_projector)\."
    multimodal = True

    def __init__(self, scope: Scope, config: Lfm2Config) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.norm_eps)
        attention = partial(
            Attention, output="out_proj", head_norm=norm, norm_names=("q_layernorm", "k_layernorm")
        )
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "operator_norm"),
                attention(at / "self_attn", hidden, config.heads(index), rotary)
                if config.attends(index)
                else ShortConvolution(at / "conv", hidden, config.taps, config.conv_bias),
                norm(at / "ffn_norm"),
                Mlp(at / "feed_forward", hidden, config.inner_size, "silu", up=("w1", "w3"), down="w2"),
            )
            for index, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "embedding_norm")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for mixer_norm, mixer, mlp_norm, mlp in self.blocks:
            update = mixer(mixer_norm(residual, update), step)
            update = mlp(mlp_norm(residual, update), step)
        return self.norm(residual, update)

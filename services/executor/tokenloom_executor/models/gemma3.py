"""Gemma 3: norms on both sides of each block, and local layers with their own rotary base."""

from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import AliasPath, Field
from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.mlp import ActivationName
from tokenloom_executor.layers.rotary import RopeConfig
from tokenloom_executor.models.config import Section, WindowedConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.vision.siglip import Gemma3Tower
from tokenloom_executor.weights.config import Count, LayerCount, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect
from tokenloom_kernels.interface import Heads


class Gemma3Config(WindowedConfig):
    unsupported = ("attn_logit_softcapping", "final_logit_softcapping")
    # The published configs leave out whatever equals these.
    vocab_size: Count = 262_208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    max_position_embeddings: Length = 131_072
    query_pre_attn_scalar: Positive = 256.0
    global_section: Section = Field({}, validation_alias=AliasPath("rope_parameters", "full_attention"))
    local_section: Section = Field({}, validation_alias=AliasPath("rope_parameters", "sliding_attention"))
    rope_theta: Positive | None = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    sliding_window_pattern: Count = 6
    tied: bool = Field(True, alias="tie_word_embeddings")

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def heads(self, layer: int) -> Heads:
        return replace(super().heads(layer), scale=self.query_pre_attn_scalar**-0.5)

    def rope(self) -> RopeConfig:
        return self.merge_rope(self.global_section, self.rope_scaling, self.rope_theta)

    def local_rope(self) -> RopeConfig:
        return self.merge_rope(self.local_section, {}, self.rope_local_base_freq)


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    """The file lacks the query scale. Only 27B's differs, and like llama.cpp we know that size by depth."""
    by_width = values["hidden_size"] // values["num_attention_heads"]
    return {"query_pre_attn_scalar": by_width if values["num_hidden_layers"] == 62 else values["head_dim"]}


class Gemma3(Model):
    config_class = Gemma3Config
    gguf = GgufDialect("gemma3", norm_offset=1.0, adjust=_from_gguf)
    tower_class = Gemma3Tower
    unused_tensors = Gemma3Tower.own_tensors
    multimodal = needs_bfloat16 = True

    def __init__(self, scope: Scope, config: Gemma3Config) -> None:
        super().__init__(scope, config)
        vocab, hidden, inner = config.vocab_size, config.hidden_size, config.intermediate_size
        rotaries = [Rotary(rope, config.head_size) for rope in (config.rope(), config.local_rope())]
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps, offset=1.0)
        attention = partial(Attention, bias=config.attention_bias, head_norm=norm)
        self.embedding = TokenEmbedding(scope / "embed_tokens", vocab, hidden, config.tied, scale=hidden**0.5)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                attention(at / "self_attn", hidden, config.heads(index), rotaries[config.slides(index)]),
                norm(at / "post_attention_layernorm"),
                norm(at / "pre_feedforward_layernorm"),
                Mlp(at / "mlp", hidden, inner, config.hidden_activation, bias=config.mlp_bias),
                norm(at / "post_feedforward_layernorm"),
            )
            for index, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "norm")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for before_attention, attention, after_attention, before_mlp, mlp, after_mlp in self.blocks:
            update = after_attention(attention(before_attention.fused(residual, update), step))
            update = after_mlp(mlp(before_mlp.fused(residual, update), step))
        return self.norm(residual, update)

"""DeepSeek-V3 and R1, and the models that share their architecture: latent attention, and experts."""

from functools import partial
from typing import Any

from pydantic import AliasChoices, Field
from torch import Tensor

from tokenloom_executor.layers import RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.latent_attention import LatentAttention, LatentShape
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.moe_config import Choices, ExpertCount, SigmoidMoeConfig
from tokenloom_executor.weights.config import Config, ConfigError, Count, Index, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class DeepseekV3Config(SigmoidMoeConfig):
    # Sparse attention, and queries scaled by their position.
    unsupported = ("index_topk", "llama_4_scaling")
    max_position_embeddings: Length = 4096
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    n_routed_experts: ExpertCount = 256
    moe_intermediate_size: Count = 2048
    n_group: Choices = 8
    topk_group: Choices = 4
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: Index = 3

    @property
    def latent_shape(self) -> LatentShape:
        ranks = self.q_lora_rank, self.kv_lora_rank
        return LatentShape(self.num_attention_heads, *ranks, self.qk_nope_head_dim, self.v_head_dim)


class _GgufSizes(Config):
    """Newer files give the sizes of an expanded head under keys of their own."""

    key_size: Count = Field(validation_alias=AliasChoices("attention.key_length_mla", "attention.key_length"))
    value_size: Count = Field(
        validation_alias=AliasChoices("attention.value_length_mla", "attention.value_length")
    )
    rotary_width: Count = Field(alias="rope.dimension_count")
    query_rank: Index = Field(0, alias="attention.q_lora_rank")
    log_multiplier: float = Field(0.0, alias="rope.scaling.yarn_log_multiplier")


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    sizes = _GgufSizes.parse(values["metadata"], "deepseek2.")
    has_experts = values["first_k_dense_replace"] < values["num_hidden_layers"]
    mscale = 10 * sizes.log_multiplier
    return {
        "model_type": "deepseek_v3",
        "q_lora_rank": sizes.query_rank or None,
        "qk_nope_head_dim": sizes.key_size - sizes.rotary_width,
        "qk_rope_head_dim": sizes.rotary_width,
        "v_head_dim": sizes.value_size,
        "partial_rotary_factor": None,
        "rope_scaling": values["rope_scaling"] | {"mscale": mscale, "mscale_all_dim": mscale},
        # DeepSeek-V2 has this architecture too. Its files name no function, and its router is refused.
        "scoring_func": (values["scoring_func"] or "softmax") if has_experts else None,
    }


_GGUF_KEYS = {
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.temperature_scale": "llama_4_scaling",
    "rope.scaling.yarn_log_multiplier": "yarn_log_multiplier",
}


class DeepseekV3(Model):
    config_class = DeepseekV3Config
    gguf = GgufDialect("deepseek2", partial_rotary=True, keys=_GGUF_KEYS, adjust=_from_gguf)

    def __init__(self, scope: Scope, config: DeepseekV3Config) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.qk_rope_head_dim)
        if rotary.width != config.qk_rope_head_dim:
            raise ConfigError("partial_rotary_factor isn't supported with latent attention")
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        attention = partial(LatentAttention, interleaved=config.rope_interleave, bias=config.attention_bias)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                attention(at / "self_attn", hidden, config.latent_shape, rotary),
                norm(at / "post_attention_layernorm"),
                config.feed_forward(at / "mlp", index),
            )
            for index, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "norm")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for attention_norm, attention, mlp_norm, mlp in self.blocks:
            update = attention(attention_norm(residual, update), step)
            update = mlp(mlp_norm(residual, update), step)
        return self.norm(residual, update)

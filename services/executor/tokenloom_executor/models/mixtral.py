"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from functools import partial

from torch import Tensor

from tokenloom_executor.layers import Attention, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.expert_layouts import one_by_one
from tokenloom_executor.layers.moe import Moe
from tokenloom_executor.models.config import WindowedConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.moe_config import MoeConfig
from tokenloom_executor.weights.config import Count, Index, Length, Positive


class MixtralConfig(WindowedConfig, MoeConfig):
    max_position_embeddings: Length = 131_072
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive | None = 1_000_000.0
    sliding_window: Index | None = None


class Mixtral(Model):
    """Its GGUF files have Llama's architecture."""

    config_class = MixtralConfig

    def __init__(self, scope: Scope, config: MixtralConfig) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        moe = partial(Moe, layout=one_by_one("w1", "w3", "w2"), renamed=("block_sparse_moe", "mlp"))
        inner, rule = config.intermediate_size, config.routing()
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                Attention(at / "self_attn", hidden, config.heads(index), rotary),
                norm(at / "post_attention_layernorm"),
                moe(at / "block_sparse_moe", hidden, inner, config.hidden_act, rule),
            )
            for index, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "norm")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for attention_norm, attention, mlp_norm, mlp in self.blocks:
            update = attention(attention_norm.fused(residual, update), step)
            update = mlp(mlp_norm(residual, update), step)
        return self.norm(residual, update)

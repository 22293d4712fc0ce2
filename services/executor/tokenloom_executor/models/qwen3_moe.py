"""Qwen3 with experts, in every layer or among dense ones."""

from functools import partial

from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.moe import Moe
from tokenloom_executor.models.config import OptionalWindowConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.moe_config import Choices, ExpertCount, MoeConfig
from tokenloom_executor.weights.config import Count, Index, Length
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class Qwen3MoeConfig(OptionalWindowConfig, MoeConfig):
    max_position_embeddings: Length = 32_768
    num_key_value_heads: Count | None = 4
    intermediate_size: Count = 6144
    moe_intermediate_size: Count = 768
    num_experts: ExpertCount = 128
    num_experts_per_tok: Choices = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[Index] | None = None

    def slides(self, layer: int) -> bool:
        """Unlike the dense Qwen3, it has its window in every layer or in none."""
        return True

    def feed_forward(self, scope: Scope, layer: int) -> Mlp | Moe:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return Mlp(scope, self.hidden_size, self.intermediate_size, self.hidden_act)
        rule = self.routing(self.norm_topk_prob)
        return Moe(scope, self.hidden_size, self.moe_intermediate_size, self.hidden_act, rule)


class Qwen3Moe(Model):
    config_class = Qwen3MoeConfig
    # The file doesn't say, and every release normalizes.
    gguf = GgufDialect("qwen3moe", adjust=lambda _: {"model_type": "qwen3_moe", "norm_topk_prob": True})

    def __init__(self, scope: Scope, config: Qwen3MoeConfig) -> None:
        super().__init__(scope, config)
        hidden, bias = config.hidden_size, config.attention_bias
        rotary = Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                Attention(at / "self_attn", hidden, config.heads(index), rotary, bias=bias, head_norm=norm),
                norm(at / "post_attention_layernorm"),
                config.feed_forward(at / "mlp", index),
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

"""GLM-4.5 and its successors: DeepSeek-V3's experts, with ordinary attention that rotates half of a head."""

from functools import partial
from typing import Any

from torch import Tensor

from tokenloom_executor.layers import Attention, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.moe_config import SigmoidMoeConfig
from tokenloom_executor.weights.config import Count, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class Glm4MoeConfig(SigmoidMoeConfig):
    max_position_embeddings: Length = 131_072
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Positive | None = 0.5
    use_qk_norm: bool = False


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    tensors = values["tensors"]
    return {
        "model_type": "glm4_moe",
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }


class Glm4Moe(Model):
    config_class = Glm4MoeConfig
    gguf = GgufDialect("glm4moe", partial_rotary=True, adjust=_from_gguf)

    def __init__(self, scope: Scope, config: Glm4MoeConfig) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        head_norm = norm if config.use_qk_norm else None
        attention = partial(Attention, bias=config.attention_bias, output_bias=False, head_norm=head_norm)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                attention(at / "self_attn", hidden, config.heads(index), rotary),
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

"""Qwen2 and 2.5: biases on q, k and v, and an optional window on the later layers."""

from functools import partial

from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.models.config import OptionalWindowConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.config import Count, Length
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class Qwen2Config(OptionalWindowConfig):
    max_position_embeddings: Length = 32_768
    num_key_value_heads: Count | None = 32


class Qwen2(Model):
    config_class = Qwen2Config
    gguf = GgufDialect("qwen2")

    def __init__(self, scope: Scope, config: Qwen2Config) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        attention = partial(Attention, bias=True, output_bias=False)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                attention(at / "self_attn", hidden, config.heads(index), rotary),
                norm(at / "post_attention_layernorm"),
                Mlp(at / "mlp", hidden, config.intermediate_size, config.hidden_act, bias=config.mlp_bias),
            )
            for index, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "norm")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for attention_norm, attention, mlp_norm, mlp in self.blocks:
            update = attention(attention_norm.fused(residual, update), step)
            update = mlp(mlp_norm.fused(residual, update), step)
        return self.norm(residual, update)

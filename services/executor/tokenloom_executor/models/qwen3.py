"""Qwen3: a norm on each query and key head, and an optional window on the later layers."""

from functools import partial

from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.models.config import OptionalWindowConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.config import Count, Length
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class Qwen3Config(OptionalWindowConfig):
    max_position_embeddings: Length = 32_768
    num_key_value_heads: Count | None = 32
    head_dim: Count | None = 128


class Qwen3(Model):
    config_class = Qwen3Config
    gguf = GgufDialect("qwen3")

    def __init__(self, scope: Scope, config: Qwen3Config) -> None:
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

"""Phi-3: its checkpoints have already joined q, k and v, and gate and up."""

from functools import partial
from typing import ClassVar

from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.models.config import WindowedConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.config import Index, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect


class Phi3Config(WindowedConfig):
    max_position_embeddings: Length = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Index | None = None
    # Early releases gave LongRoPE these names.
    rope_aliases: ClassVar = {"su": "longrope", "yarn": "longrope"}


class Phi3(Model):
    config_class = Phi3Config
    gguf = GgufDialect("phi3", partial_rotary=True)

    def __init__(self, scope: Scope, config: Phi3Config) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                Attention(at / "self_attn", hidden, config.heads(index), rotary, qkv=["qkv_proj"]),
                norm(at / "post_attention_layernorm"),
                Mlp(at / "mlp", hidden, config.intermediate_size, config.hidden_act, up=["gate_up_proj"]),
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

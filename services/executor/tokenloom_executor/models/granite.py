"""Granite: Llama with multipliers on the embedding, the attention scores, each update and the logits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.models.config import DecoderConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.config import Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect
from tokenloom_kernels.interface import Heads

_GGUF_KEYS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    # llama.cpp takes it for a switch of the rotary encoding.
    "rope.scaling.finetuned": "rope_finetuned",
}


class GraniteConfig(DecoderConfig):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    rope_finetuned: Literal[True] = True

    def heads(self, layer: int) -> Heads:
        return replace(super().heads(layer), scale=self.attention_multiplier)


class Granite(Model):
    config_class = GraniteConfig
    gguf: ClassVar[GgufDialect] = GgufDialect("granite", interleaved_rotary=True, keys=_GGUF_KEYS)

    def __init__(self, scope: Scope, config: GraniteConfig) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(
            RmsNorm, size=hidden, epsilon=config.rms_norm_eps, update_scale=config.residual_multiplier
        )
        scales = config.embedding_multiplier, 1 / config.logits_scaling
        self.embedding = TokenEmbedding(
            scope / "embed_tokens", config.vocab_size, hidden, config.tied, *scales
        )
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                Attention(at / "self_attn", hidden, config.heads(index), rotary, bias=config.attention_bias),
                norm(at / "post_attention_layernorm"),
                self.feed_forward(at, config),
            )
            for index, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "norm")

    def feed_forward(self, at: Scope, config: Any) -> Callable[[Tensor, StepContext], Tensor]:
        return Mlp(
            at / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias
        )

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for attention_norm, attention, mlp_norm, mlp in self.blocks:
            update = attention(attention_norm.fused(residual, update), step)
            update = mlp(mlp_norm(residual, update), step)
        return self.norm(residual, update)

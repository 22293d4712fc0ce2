"""Llama 2 and 3, and the many models that share their architecture."""

from functools import partial
from typing import Any

from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.models.config import DecoderConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.weights.gguf_tensors import GgufDialect


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp stores these under Llama's architecture too, and only experts or a window tell them apart."""
    if values["num_experts"]:
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if values["sliding_window"] else {}


class Llama(Model):
    config_class = DecoderConfig
    gguf = GgufDialect("llama", interleaved_rotary=True, adjust=_from_gguf)

    def __init__(self, scope: Scope, config: DecoderConfig) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        attention = partial(Attention, bias=config.attention_bias)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                attention(at / "self_attn", hidden, config.heads(n), rotary if config.rotates(n) else None),
                norm(at / "post_attention_layernorm"),
                Mlp(at / "mlp", hidden, config.intermediate_size, config.hidden_act, bias=config.mlp_bias),
            )
            for n, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "norm")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        # Each norm first adds the output before it to the residual stream.
        update = None
        for attention_norm, attention, mlp_norm, mlp in self.blocks:
            update = attention(attention_norm.fused(residual, update), step)
            update = mlp(mlp_norm.fused(residual, update), step)
        return self.norm(residual, update)

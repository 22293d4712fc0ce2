"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and clamps."""

from functools import partial
from typing import Any

from torch import Tensor

from tokenloom_executor.layers import Attention, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.expert_layouts import ExpertLayout
from tokenloom_executor.layers.moe import ClampedSwiglu, Moe
from tokenloom_executor.layers.rotary import RopeConfig
from tokenloom_executor.models.config import WindowedConfig
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.moe_config import Choices, ExpertCount, MoeConfig
from tokenloom_executor.weights.config import Count, Index, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect

_PUBLISHED = ExpertLayout(("experts.gate_up_proj",), "experts.down_proj", transposed=True, interleaved=True)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(WindowedConfig, MoeConfig):
    max_position_embeddings: Length = 131_072
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive | None = 150_000.0
    attention_bias: bool = True
    sliding_window: Index | None = 128
    sliding_window_pattern: Count = 2
    num_experts: ExpertCount = 128
    num_experts_per_tok: Choices = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self) -> RopeConfig:
        return self.merge_rope(self.rope_parameters or _YARN, self.rope_scaling, self.rope_theta)


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    """Older files don't say that the ends of YaRN's ramp aren't rounded, as in every release."""
    scaling = values["rope_scaling"]
    return {"model_type": "gpt_oss", "rope_scaling": scaling | {"truncate": bool(scaling["truncate"])}}


class GptOss(Model):
    config_class = GptOssConfig
    gguf = GgufDialect("gpt-oss", adjust=_from_gguf)
    needs_bfloat16 = True

    def __init__(self, scope: Scope, config: GptOssConfig) -> None:
        super().__init__(scope, config)
        hidden, rotary = config.hidden_size, Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=config.rms_norm_eps)
        attention = partial(Attention, bias=config.attention_bias, sinks=True)
        moe = partial(Moe, router="router", bias=True, layout=_PUBLISHED)
        activation = ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                attention(at / "self_attn", hidden, config.heads(index), rotary),
                norm(at / "post_attention_layernorm"),
                moe(at / "mlp", hidden, config.intermediate_size, activation, config.routing()),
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

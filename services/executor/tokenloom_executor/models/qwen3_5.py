"""Qwen3.5, dense or with experts: Gated DeltaNet in most layers, and gated attention in the rest."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from pydantic import Field
from torch import Tensor

from tokenloom_executor.layers import Attention, Mlp, RmsNorm, Rotary, Scope, StepContext, TokenEmbedding
from tokenloom_executor.layers.moe import Moe, Shared
from tokenloom_executor.layers.recurrent import GatedDeltaNet
from tokenloom_executor.models.hybrid_config import HybridConfig, Taps
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.moe_config import Choices, ExpertCount, MoeConfig
from tokenloom_executor.models.vision.qwen import Qwen35Tower
from tokenloom_executor.weights import gguf_delta_net
from tokenloom_executor.weights.config import Config, ConfigError, Count, Length, Positive
from tokenloom_executor.weights.gguf_tensors import GgufDialect
from tokenloom_kernels.recurrence import DeltaHeads


class Qwen35Config(HybridConfig):
    max_position_embeddings: Length = 32_768
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    partial_rotary_factor: Positive | None = 0.25
    # The convolutions use it too.
    hidden_act: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True
    # Gated DeltaNet's.
    output_gate_type: Literal["silu", "swish"] = "silu"
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Taps = 4
    linear_num_key_heads: Count = 16
    linear_key_head_dim: Count = 128
    linear_num_value_heads: Count = 32
    linear_value_head_dim: Count = 128

    def attends_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.full_attention_interval == 0

    def delta_heads(self) -> DeltaHeads:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise ConfigError(f"linear_num_key_heads is {keys}, which doesn't divide {values} value heads")
        return DeltaHeads(keys, self.linear_key_head_dim, values, self.linear_value_head_dim)

    def feed_forward(self, scope: Scope) -> Mlp | Moe:
        return Mlp(scope, self.hidden_size, self.intermediate_size, self.hidden_act)


class Qwen35MoeConfig(Qwen35Config, MoeConfig):
    unsupported = ("mlp_only_layers",)
    num_key_value_heads: Count | None = 2
    # No layer is dense.
    intermediate_size: Count = 1
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: Choices = 8
    norm_topk_prob: Literal[True] = True

    def feed_forward(self, scope: Scope) -> Mlp | Moe:
        shared = Shared("shared_expert", self.shared_expert_intermediate_size, gate="shared_expert_gate")
        rule = self.routing(normalize=True)
        return Moe(scope, self.hidden_size, self.moe_intermediate_size, self.hidden_act, rule, shared=shared)


class _GgufSettings(Config):
    linear_conv_kernel_dim: Taps = Field(alias="ssm.conv_kernel")
    linear_num_key_heads: Count = Field(alias="ssm.group_count")
    linear_key_head_dim: Count = Field(alias="ssm.state_size")
    linear_num_value_heads: Count = Field(alias="ssm.time_step_rank")
    values_width: Count = Field(alias="ssm.inner_size")


def _from_gguf(values: dict[str, Any]) -> dict[str, Any]:
    own = _GgufSettings.parse(values["metadata"], f"{values['model_type']}.")
    recurrent = (f"blk.{layer}.ssm_a" in values["tensors"] for layer in range(values["num_hidden_layers"]))
    return own.model_dump() | {
        "model_type": {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}[values["model_type"]],
        "norm_topk_prob": True,
        "linear_value_head_dim": own.values_width // own.linear_num_value_heads,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "attention_bias": any(name.endswith("attn_output.bias") for name in values["tensors"]),
    }


_GGUF = GgufDialect(
    "qwen35",
    partial_rotary=True,
    norm_offset=1.0,
    names=gguf_delta_net.NAMES,
    adjust=_from_gguf,
    reader=gguf_delta_net.DeltaNetCheckpoint,
)


class Qwen35(Model):
    config_class = Qwen35Config
    gguf = _GGUF
    tower_class = Qwen35Tower
    unused_tensors = Qwen35Tower.own_tensors
    multimodal = True

    def __init__(self, scope: Scope, config: Qwen35Config) -> None:
        super().__init__(scope, config)
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        rotary = Rotary(config.rope(), config.head_size)
        norm = partial(RmsNorm, size=hidden, epsilon=epsilon, offset=1.0)
        attention = partial(Attention, bias=config.attention_bias, head_norm=norm, gated=True)
        delta_net = partial(GatedDeltaNet, taps=config.linear_conv_kernel_dim, epsilon=epsilon)
        self.embedding = TokenEmbedding(scope / "embed_tokens", config.vocab_size, hidden, config.tied)
        self.blocks = [
            (
                norm(at / "input_layernorm"),
                attention(at / "self_attn", hidden, config.heads(index), rotary)
                if config.attends(index)
                else delta_net(at / "linear_attn", hidden, config.delta_heads()),
                norm(at / "post_attention_layernorm"),
                config.feed_forward(at / "mlp"),
            )
            for index, at in scope.numbered("layers", config.num_hidden_layers)
        ]
        self.norm = norm(scope / "norm")

    def forward(self, residual: Tensor, step: StepContext) -> Tensor:
        update = None
        for mixer_norm, mixer, mlp_norm, mlp in self.blocks:
            update = mixer(mixer_norm(residual, update), step)
            update = mlp(mlp_norm(residual, update), step)
        return self.norm(residual, update)


class Qwen35Moe(Qwen35):
    config_class = Qwen35MoeConfig
    gguf = replace(_GGUF, architecture="qwen35moe")

"""Gemma 3 for text: norms on both sides of each block, and local layers with their own rotary base."""

from dataclasses import replace

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import Blueprint, LayerPlan, read_activation
from tokenloom_executor.models.families import llama, qwen3
from tokenloom_executor.models.rotary import read_rotary, rope_settings
from tokenloom_executor.models.windows import FULL, SLIDING, listed_or, with_windows

# The published configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def describe_text_part(config: Config, context_limit: int | None) -> Blueprint:
    """The larger sizes come with a vision tower, which text never passes through."""
    return describe(config.section("text_config"), context_limit)


def describe(config: Config, context_limit: int | None) -> Blueprint:
    config.refuse("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    config = config.with_defaults(**_DEFAULTS)
    ropes = config.section("rope_parameters")
    base = llama.describe(config.with_values(rope_parameters=ropes.section(FULL).values), context_limit)
    local = config.with_values(
        rope_parameters=ropes.section(SLIDING).values,
        rope_scaling=None,
        rope_theta=config.number("rope_local_base_freq", 10_000),
    )
    local_rotary = read_rotary(rope_settings(local), base.layers[0].heads.size, base.context_length)
    period = config.integer("sliding_window_pattern", 6)
    slides = listed_or(config, lambda index: (index + 1) % period != 0)

    def change(index: int, layer: LayerPlan) -> LayerPlan:
        at = f"layers.{index}"
        return replace(
            qwen3.add_head_norms(index, layer),
            heads=replace(layer.heads, scale=config.number("query_pre_attn_scalar", 256) ** -0.5),
            rotary=local_rotary if slides(index) else layer.rotary,
            mlp_norm=f"{at}.pre_feedforward_layernorm",
            output_norms=(f"{at}.post_attention_layernorm", f"{at}.post_feedforward_layernorm"),
        )

    return replace(
        with_windows(base.with_layers(change), config, slides),
        norms=replace(base.norms, offset=1.0),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_scale=base.embedding.inputs**0.5,
    )

"""Qwen2 and 2.5: Llama with biases on q, k and v, and an optional window on the later layers."""

from dataclasses import replace

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import Blueprint, LayerPlan
from tokenloom_executor.models.families import llama
from tokenloom_executor.models.windows import listed_or, with_windows


def describe(config: Config, context_limit: int | None) -> Blueprint:
    def add_biases(_: int, layer: LayerPlan) -> LayerPlan:
        return replace(layer, qkv=tuple(replace(matrix, has_bias=True) for matrix in layer.qkv))

    # Some configs say `attention_bias`, but the output projection never has one.
    return windowed_llama(config.with_values(attention_bias=False), context_limit).with_layers(add_biases)


def windowed_llama(config: Config, context_limit: int | None) -> Blueprint:
    config.refuse("dual_chunk_attention_config")
    config = config.with_defaults(max_position_embeddings=32_768, num_key_value_heads=32, sliding_window=4096)
    blueprint = llama.describe(config, context_limit)
    first = config.integer("max_window_layers", 28, least=0)
    slides = listed_or(config, lambda index: index >= first)
    return with_windows(blueprint, config, slides) if config.flag("use_sliding_window") else blueprint

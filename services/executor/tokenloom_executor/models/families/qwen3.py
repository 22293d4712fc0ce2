"""Qwen3: Qwen2 with norms on each query and key head, in place of the biases."""

from dataclasses import replace

from tokenloom_executor.checkpoints.config import Config
from tokenloom_executor.models.blueprint import Blueprint, LayerPlan
from tokenloom_executor.models.families import qwen2


def describe(config: Config, context_limit: int | None) -> Blueprint:
    return qwen2.windowed_llama(config.with_defaults(head_dim=128), context_limit).with_layers(add_head_norms)


def add_head_norms(index: int, layer: LayerPlan) -> LayerPlan:
    at = f"layers.{index}.self_attn"
    return replace(layer, head_norms=(f"{at}.q_norm", f"{at}.k_norm"))
